"""Typed output."""

import json
from dataclasses import dataclass
from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel
from typing_extensions import TypedDict

from phaseo_async import Agent, AgentSchemaValidationError, AgentStateError, RunResult
from phaseo_async.testing import FakeGateway, Say
from tests.run.support import collect, of_type, types

pytestmark = pytest.mark.anyio


class Refund(BaseModel):
    cents: int
    due: date


@dataclass
class Denial:
    why: str


class Row(TypedDict):
    n: int


@pytest.mark.parametrize(
    ("output_type", "text", "value", "wrapped"),
    [
        (Refund, '{"cents": 5, "due": "2030-01-02"}', Refund(cents=5, due=date(2030, 1, 2)), False),
        (Denial, '{"why": "no"}', Denial("no"), False),
        (Row, '{"n": 1}', {"n": 1}, False),
        (list[Denial], '{"value": [{"why": "no"}]}', [Denial("no")], True),
        (Refund | Denial, '{"value": {"why": "no"}}', Denial("no"), True),
        (Literal["yes", "no"], '{"value": "no"}', "no", True),
        (int | None, '{"value": null}', None, True),
    ],
)
async def test_any_type_is_asked_for_as_an_object_and_round_trips(
    output_type, text, value, wrapped
):
    fake = FakeGateway(text)
    result = await Agent("a", client=fake, output_type=output_type).run("hi")
    assert result.output == result.require_output() == value
    schema = fake.requests[0].json["text"]["format"]["schema"]
    assert (schema["type"], "value" in schema["properties"]) == ("object", wrapped)
    assert RunResult.from_json(result.to_json(), output_type).output == value
    plain = json.loads(text)
    assert RunResult.from_json(result.to_json()).output == (plain["value"] if wrapped else plain)


async def test_prose_is_an_error_that_holds_the_text():
    with pytest.raises(AgentSchemaValidationError, match="Invalid agent output") as raised:
        await Agent("a", client=FakeGateway("Sure!"), output_type=Row).run("hi")
    assert (raised.value.target, raised.value.text) == ("agent_output", "Sure!")
    with pytest.raises(AgentStateError, match="has no output: it is failed"):
        raised.value.result.require_output()


async def test_the_validators_complaint_is_fed_back_a_bounded_number_of_times():
    fake = FakeGateway('{"n": "x"}', '{"n": 1}', "a", "b")
    agent = Agent("a", client=fake, output_type=Row, output_retries=1)
    events, _ = await collect(agent.stream("hi"))
    assert (types(events).count("step.failed"), events[-1].output) == (1, {"n": 1})
    assert "n: Input should be a valid integer" in fake.requests[1].user_text
    with pytest.raises(AgentSchemaValidationError):
        await agent.run("hi")
    fake.verify()


async def test_parse_output_comes_before_validation_and_its_errors_are_typed():
    def parse(text):
        return {"n": int(text.removeprefix("n="))}

    fake = FakeGateway("n=4", "four")
    agent = Agent("a", client=fake, parse_output=parse, output_type=Row)
    assert (await agent.run("hi")).output == {"n": 4}
    assert "text" not in fake.requests[0].json
    with pytest.raises(AgentSchemaValidationError) as raised:
        await agent.run("hi")
    assert isinstance(raised.value.__cause__, ValueError)


@pytest.mark.parametrize("asked", [True, False])
async def test_partial_output_grows_only_when_asked_for(asked):
    fake = FakeGateway(Say(['{"value": ["a', 'b", ', '"c"]', "}"]))
    agent = Agent("a", client=fake, output_type=list[str])
    events, _ = await collect(agent.stream("hi", partial_output=asked))
    partials = [event.output for event in of_type(events, "response.output.partial")]
    assert partials == ([["a"], ["ab"], ["ab", "c"]] if asked else [])


async def test_all_the_partial_outputs_together_are_linear_in_the_length():
    count = 20_000
    fake = FakeGateway(Say(['{"value": [', *["1,"] * count, "1]}"]))
    agent = Agent("a", client=fake, output_type=list[int], partial_output=True)
    events, _ = await collect(agent.stream("hi"))
    sizes = [len(event.output) for event in of_type(events, "response.output.partial")]
    assert sizes[-1] == count + 1
    assert sum(sizes) < 20 * count
