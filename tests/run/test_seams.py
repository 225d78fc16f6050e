"""What the loop offers to clients that stand for more than a plain model."""

import pytest

from phaseo_async import (
    Agent,
    AgentConfigError,
    AgentStreamError,
    Message,
    ModelDelta,
    ModelResponse,
    ResponseReset,
    TextDelta,
    tool,
)
from phaseo_async.models import Native, user_message
from phaseo_async.stores import MemoryStore
from phaseo_async.testing import Call, FakeGateway

pytestmark = pytest.mark.anyio


class Corrects:
    async def stream(self, request):
        yield ModelDelta("text", "Helo")
        yield ModelDelta("reset", "")
        yield ModelDelta("text", "Hello")
        yield ModelResponse(Message("assistant", "Hello"))


async def test_a_client_can_void_what_it_has_streamed():
    events = [event async for event in Agent("a", client=Corrects()).stream("Hi")]
    seen = [getattr(e, "delta", None) for e in events if isinstance(e, TextDelta | ResponseReset)]
    assert seen == ["Helo", None, "Hello"]


async def test_an_iterator_that_shows_no_resets_gets_an_error_and_not_a_repeat():
    text = Agent("a", client=Corrects()).stream("Hi").text_stream()
    assert await anext(text) == "Helo"
    with pytest.raises(AgentStreamError, match="withdrew"):
        await anext(text)


async def test_a_tools_exception_can_be_kept_from_the_model_alone():
    @tool(on_error="return-to-model")
    async def look(n: int) -> str:
        raise RuntimeError("password=hunter2")

    fake = FakeGateway([Call("look", {"n": 1}), Call("look", {"n": "x"})], "Sorry")
    result = await Agent("a", client=fake, tools=[look], expose_tool_errors=False).run("Hi")
    sent = fake.requests[1].tool_results
    assert sent["call_1"] == '{"error":"Tool handler failed."}'
    assert "Invalid tool input" in sent["call_2"]
    assert result.steps[0].tool_results[0].error == "password=hunter2"


async def test_a_stream_can_give_way_to_another_call_or_to_a_result():
    agent = Agent("a", client=FakeGateway("One", "Two"), state=MemoryStore())
    await agent.run("Hi", run_id="r")

    async def next_message(is_iterated):
        assert not is_iterated
        return agent.continue_stream(run_id="r", human_input="More")

    second = await agent.stream("More", run_id="r").defer_to(next_message).result()
    assert second.output == "Two"

    async def as_it_stands(is_iterated):
        assert is_iterated
        return second

    stream = agent.stream("Unused", run_id="r").defer_to(as_it_stands)
    assert [event.type async for event in stream] == ["run.completed"]
    assert (await stream.result()).output == "Two"
    with pytest.raises(AgentConfigError, match="cannot stand for"):
        [event async for event in agent.stream("Hi", run_id="other").defer_to(as_it_stands)]


async def test_a_users_message_is_taken_as_it_is():
    message = Message("user", "More", native=Native("mine", "", [{"mark": 1}]))
    agent = Agent("a", client=FakeGateway("One", "Two"))
    result = await agent.continue_run(await agent.run("Hi"), human_input=message)
    assert result.messages[2] == user_message(message) == message
