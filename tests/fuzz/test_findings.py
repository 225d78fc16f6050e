"""What campaigns have found, in its simplest form."""

import json

import httpx
import pytest

from phaseo_async import (
    Agent,
    AgentConfigError,
    AgentStoreError,
    GatewayClient,
    RunResult,
    Tool,
    has_tool_call,
    tool,
)
from phaseo_async.models import Limits
from phaseo_async.stores import MemoryStore
from phaseo_async.testing import Call, FakeGateway
from phaseo_async.web import AgentService, owner_only
from tests.run.support import counting

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize(
    "output", ["seven", json.loads("[" * 400 + "]" * 400)], ids=["type", "depth"]
)
async def test_a_supplied_output_that_does_not_fit_is_the_callers_mistake(output):
    ask = Tool("ask", "", {"type": "object"}, output_type=int)
    agent = Agent("a", client=FakeGateway(Call("ask")), tools=[ask], state=MemoryStore())
    await agent.run("Hi", run_id="r", owner="ann")
    async with AgentService(agent, authenticate=lambda _: "ann", authorize=owner_only) as service:
        client = httpx.AsyncClient(transport=httpx.ASGITransport(service))
        body = {"tool_outputs": {"call_1": output}}
        response = await client.post("http://web.invalid/runs/r/continue", json=body)
    error = response.json()["error"]
    assert (response.status_code, error["recovery"]) == (422, "fix_input")
    assert error["message"].startswith("Invalid tool output")


async def test_stored_next_turn_params_are_read_like_any_other_field():
    f, _ = counting("f", next_turn_params={"temperature": 0.5, "tools": ["f"]})
    fake = FakeGateway(Call("f"), "Done")
    agent = Agent("a", client=fake, tools=[f])
    saved = (await agent.run("Hi", stop_when=has_tool_call("f"))).to_json()

    with pytest.raises(AgentStoreError, match="damaged"):
        RunResult.from_json(saved.replace('"tools":["f"]', '"tools":7'))
    newer = RunResult.from_json(saved.replace('"temperature"', '"seed":1,"temperature"'))
    assert (await agent.continue_run(newer)).output == "Done"
    assert fake.requests[-1].json["temperature"] == 0.5


async def test_a_stored_call_of_any_depth_that_loads_has_its_items():
    ask = Tool("f", "", {"type": "object"})
    agent = Agent("a", client=FakeGateway(Call("f", {"a": "deep"})), tools=[ask])
    nested = "[" * 600 + "]" * 600
    loaded = RunResult.from_json((await agent.run("Hi")).to_json().replace('"deep"', nested))
    assert loaded.items[0]["input"] == {"a": json.loads(nested)}


async def test_arguments_as_deep_as_the_highest_limit_can_wait_for_approval():
    with pytest.raises(AgentConfigError, match="at most 200"):
        Limits(argument_depth=201)
    ran = []

    @tool(require_approval=True)
    async def f(a: list) -> None:
        ran.append(a)

    arguments = '{"a":' + "[" * 199 + "]" * 199 + "}"
    with FakeGateway(Call("f", arguments), "Done").serve() as url:
        async with GatewayClient(base_url=url, limits=Limits(argument_depth=200)) as client:
            agent = Agent("a", client=client, tools=[f])
            paused = RunResult.from_json((await agent.run("Hi")).to_json())
            assert (await agent.continue_run(paused, approvals=["call_1"])).output == "Done"
    assert ran == [json.loads(arguments)["a"]]
