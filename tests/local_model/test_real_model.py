"""The main job, on a real model. These assert structure, never wording."""

import pytest
from pydantic import BaseModel

from phaseo_async import Agent, GatewayClient, Message, step_count_is, tool, trim_history
from tests.run.support import collect, of_type, types

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(600)]

QUESTION = "What is the weather in Paris?"
STEADY = {"temperature": 0, "max_output_tokens": 200}


@pytest.fixture
async def client(model_url, request):
    async with GatewayClient(
        base_url=model_url, api=getattr(request, "param", "responses")
    ) as made:
        yield made


@pytest.fixture
def weather():
    @tool
    async def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        get_weather.cities.append(city)
        return "18 degrees and sunny"

    get_weather.cities = []
    return get_weather


@pytest.mark.parametrize("client", ["responses", "chat", "messages"], indirect=True)
async def test_it_calls_a_tool_and_streams_an_answer(client, weather):
    stream = Agent("weather", client=client, tools=[weather], **STEADY).stream(QUESTION)
    events, _ = await collect(stream)
    result = await stream.result()
    assert (result.status, len(result.steps), len(weather.cities)) == ("completed", 2, 1)
    assert result.steps[0].tool_results[0].result == "18 degrees and sunny"
    deltas = [e.delta for e in of_type(events, "response.output_text.delta") if e.step_index == 1]
    assert len(deltas) > 1
    assert "".join(deltas) == result.output
    assert result.usage.output_tokens > 0


async def test_a_cancel_in_mid_stream_ends_the_run_and_frees_the_server(client):
    agent = Agent("teller", client=client, temperature=0)
    stream = agent.stream("Write a very long story about a lighthouse.")
    async for _ in stream.text_stream():
        stream.cancel()
    result = await stream.result()
    assert (result.status, result.messages[-1].interrupted) == ("cancelled", True)
    assert result.text
    assert (await agent.run("What is 2 + 2?", **STEADY)).status == "completed"


@pytest.mark.parametrize("client", ["chat"], indirect=True)
async def test_typed_output(client):
    class Capital(BaseModel):
        city: str

    agent = Agent("atlas", client=client, output_type=Capital, **STEADY)
    assert (await agent.run("What is the capital of France?")).output.city


async def test_typed_output_that_needs_a_tool(model_url, weather):
    class Weather(BaseModel):
        degrees: int

    async with GatewayClient(base_url=model_url, api="chat", defer_schema=True) as client:
        agent = Agent("weather", client=client, tools=[weather], output_type=Weather, **STEADY)
        result = await agent.run(QUESTION)
    assert len(weather.cities) == 1
    assert isinstance(result.output, Weather)


async def test_it_recovers_from_a_real_context_overflow(client):
    history = [Message("user", "Remember: " + "one two three " * 900), Message("assistant", "OK.")]
    agent = Agent("sums", client=client, prepare_messages=trim_history(), **STEADY)
    events, _ = await collect(agent.stream("What is 2 + 2?", messages=history))
    assert "context size" in of_type(events, "model.retrying")[0].error
    assert events[-1].type == "run.completed"


async def test_it_carries_on_after_a_call_with_broken_arguments(client, model_url, weather):
    agent = Agent("weather", client=client, tools=[weather], on_tool_error="return-to-model")
    whole = await agent.run(QUESTION, stop_when=step_count_is(1), **STEADY)
    weather.cities.clear()
    # This server reports a call that its own limit has cut as complete. Ours is not told of it.
    limit = {"n_predict": whole.usage.output_tokens - 8}
    async with GatewayClient(base_url=model_url, request_options=limit) as cutting:
        stream = agent.stream(QUESTION, client=cutting, temperature=0, stop_when=step_count_is(1))
        events, _ = await collect(stream)
    broken = await stream.result()
    assert "not valid JSON" in broken.steps[0].tool_calls[0].input_error
    assert ("tool.started" in types(events), weather.cities) == (False, [])

    later = await agent.continue_run(broken, stop_when=step_count_is(2), **STEADY)
    assert later.steps[1].status == "checkpointed"
