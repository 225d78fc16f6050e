"""Typed output with tools, where a schema would shut the tools out."""

import pytest
from pydantic import BaseModel

from phaseo_async import Agent, AgentGatewayError, tool
from phaseo_async.testing import Call, FakeGateway, HttpError, Stall

pytestmark = pytest.mark.anyio


class Stock(BaseModel):
    count: int


@tool
async def count() -> int:
    """Count the teapots."""
    return 42


def clerk(*steps, tools=(count,)):
    fake = FakeGateway(*steps, api="chat", defer_schema=True)
    return Agent("clerk", client=fake, tools=tools, output_type=Stock), fake


async def test_tools_and_schema_never_go_together_and_the_dropped_reply_is_paid_for_unseen():
    agent, fake = clerk(["Counting.", Call("count", {})], "There are 42.", '{"count": 42}')
    stream = agent.stream("How many?")
    assert "".join([text async for text in stream.text_stream()]) == 'Counting.{"count": 42}'
    result = await stream.result()
    assert result.output == Stock(count=42)
    assert [step.usage.total_tokens for step in result.steps] == [15, 30]
    sent = [(request.tools, "response_format" in request.json) for request in fake.requests]
    assert sent == [(["count"], False), (["count"], False), ([], True)]
    assert fake.requests[2].tool_results == {"call_1": "42"}


async def test_with_no_tools_there_is_one_request():
    agent, _ = clerk('{"count": 1}', tools=())
    assert (await agent.run("How many?")).output == Stock(count=1)


async def test_a_failure_of_the_second_request_keeps_the_usage_of_the_first():
    agent, _ = clerk("None.", HttpError(401))
    with pytest.raises(AgentGatewayError) as raised:
        await agent.run("How many?")
    assert raised.value.result.usage.total_tokens == 15


async def test_leaving_hangs_up_on_the_second_request():
    agent, fake = clerk("None.", ['{"count"', Stall()])
    async with agent.stream("How many?") as stream:
        async for _ in stream.text_stream():
            break
    await fake.wait_for_hangups()
    assert fake.requests[1].hung_up
