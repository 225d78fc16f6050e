"""`AgentService` with its turns on a fleet, over a socket."""

import json
import socket
from contextlib import asynccontextmanager

import anyio
import httpx
import pytest
import uvicorn

from phaseo_async import Agent, ToolContext, tool
from phaseo_async.testing import Call, FakeGateway, Stall, Wait
from phaseo_async.web import AgentService, owner_only

pytestmark = pytest.mark.anyio


@tool(require_approval=True)
async def refund(ctx: ToolContext[str]) -> str:
    return f"paid to {ctx.context}"


@asynccontextmanager
async def browser(fleet, **options):
    """The web tier's agent has no model client: it could not run a turn itself."""
    agent = Agent("a", tools=[refund], context_type=str, state=fleet.store)
    runner = fleet.remote(agent, **options).runner
    service = AgentService(agent, authenticate=lambda _: "ada", authorize=owner_only, runner=runner)
    config = uvicorn.Config(service, lifespan="off", log_level="warning", ws="none")
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with service, anyio.create_task_group() as tasks:
            tasks.start_soon(server.serve, [listener])
            async with httpx.AsyncClient(base_url=url, timeout=None) as http:
                yield http
            server.should_exit = True


async def events_of(response):
    async for line in response.aiter_lines():
        if line.startswith("data:"):
            yield json.loads(line.removeprefix("data:"))


def run_events(events):
    return [event["type"] for event in events if event["type"].startswith("run.")]


async def test_a_browser_streams_approves_and_replays_a_run_on_the_fleet(fleet):
    heard = anyio.Event()
    model = FakeGateway(["One", Wait(heard), " moment", Call("refund")], "Done")
    agent = Agent("a", client=model, tools=[refund], context_type=str)
    async with fleet.worker(agent, context=lambda run: run.owner), browser(fleet) as http:
        first = []
        async with http.stream("POST", "/runs", json={"input": "Go", "run_id": "r"}) as response:
            async for event in events_of(response):
                first.append(event)
                if event.get("delta") == "One":
                    heard.set()
        assert (await http.post("/runs/r/continue", json={})).status_code == 422
        approval = {"approvals": ["call_1"]}
        second = [e async for e in events_of(await http.post("/runs/r/continue", json=approval))]
        assert (await http.post("/runs/r/continue", json=approval)).status_code == 409
        replayed = [event async for event in events_of(await http.get("/runs/r/events"))]
    assert run_events(first) == ["run.started", "run.waiting_for_human"]
    assert run_events(second) == ["run.resumed", "run.completed"]
    assert run_events(replayed) == run_events(first + second)
    assert model.requests[1].tool_results == {"call_1": "paid to ada"}


async def test_a_browser_keeps_its_stream_through_a_drain_and_cancels(fleet):
    model, events = FakeGateway(Stall(), Stall()), []

    async def read():
        async with http.stream("POST", "/runs", json={"input": "Go", "run_id": "r"}) as response:
            events.extend([event async for event in events_of(response)])

    async with browser(fleet) as http, anyio.create_task_group() as tasks:
        tasks.start_soon(read)
        async with fleet.worker(Agent("a", client=model)):
            await model.wait_for_requests(1)
        message = await http.post("/runs/r/continue", json={"human_input": "Hello?"})
        assert message.status_code == 409
        async with fleet.worker(Agent("a", client=model)):
            await model.wait_for_requests(2)
            assert (await http.post("/runs/r/cancel", json={})).json()["status"] == "cancelled"
    assert run_events(events) == ["run.started", "run.cancelled"]


async def test_a_browser_is_told_that_there_is_no_worker(fleet):
    async with browser(fleet, timeout=2) as http:
        response = await http.post("/runs", json={"input": "Go"})
    assert (response.status_code >= 500, response.json()["error"]["code"]) == (True, "no_worker")
