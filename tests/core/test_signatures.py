"""A tool's name, description and schema, read off a function."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING, Annotated, Literal

import anyio
import jsonschema
import pytest
from pydantic import BaseModel, Field

from phaseo_async import Agent, AgentConfigError, Tool, ToolContext, tool
from phaseo_async.testing import Call, FakeGateway

if TYPE_CHECKING:
    from decimal import Context


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


class Address(BaseModel):
    city: str


def outcome(made, arguments):
    fake = FakeGateway(Call(made.name, arguments), "ok")
    agent = Agent("a", client=fake, tools=[made], on_tool_error="return-to-model")
    return anyio.run(agent.run, "hi").steps[0].tool_results[0]


def test_arguments_arrive_as_their_annotated_types():
    @dataclass
    class Parcel:
        grams: int

    received = []

    @tool
    async def ship(
        ctx: ToolContext[Context],
        to: Address,
        parcels: list[Parcel],
        on: date | Literal["today"],
        speed: Speed = Speed.SLOW,
        copies: Annotated[int, Field(ge=1, description="Labels")] = 1,
    ):
        """Send parcels.

        Slowly, by default.

        Args:
            to: Where they go.
        """
        received.extend([to, parcels, on, speed, copies])

    arguments = {"to": {"city": "Oslo"}, "parcels": [{"grams": 5}], "on": "2030-01-02"}
    assert (ship.name, ship.description) == ("ship", "Send parcels.\n\nSlowly, by default.")
    properties = ship.parameters["properties"]
    assert list(properties) == ["to", "parcels", "on", "speed", "copies"]
    assert ship.parameters["required"] == ["to", "parcels", "on"]
    assert properties["to"]["description"] == "Where they go."
    assert (properties["copies"]["minimum"], properties["copies"]["description"]) == (1, "Labels")
    jsonschema.validate(arguments, ship.parameters)
    outcome(ship, arguments)
    assert received == [Address(city="Oslo"), [Parcel(5)], date(2030, 1, 2), Speed.SLOW, 1]
    assert "copies: Input should be greater" in outcome(ship, arguments | {"copies": 0}).error
    assert "dry_run: Extra inputs" in outcome(ship, arguments | {"dry_run": True}).error


@pytest.mark.parametrize(
    "docstring",
    [
        "Do it.\n\nArgs:\n    n: How many.",
        "Do it.\n\n:param n: How many.",
        "Do it.\n\nParameters\n----------\nn : int\n    How many.",
    ],
    ids=["google", "sphinx", "numpy"],
)
def test_docstring_styles(docstring):
    def do(n: int): ...

    do.__doc__ = docstring
    made = tool(do)
    assert made.description == "Do it."
    assert made.parameters["properties"]["n"]["description"] == "How many."


def test_parameter_names_that_pydantic_reserves():
    @tool
    def echo(schema: str, model_config: str, _private: str):
        return schema + model_config + _private

    assert outcome(echo, {"schema": "a", "model_config": "b", "_private": "c"}).result == "abc"


def test_methods_partials_and_callable_objects():
    class Greeter:
        async def greet(self, name: str, greeting: str = "Hi"):
            return f"{greeting} {name}"

        async def __call__(self, name: str):
            return name.upper()

    bound = tool(functools.partial(Greeter().greet, greeting="Hello"))
    assert list(bound.parameters["properties"]) == ["name"]
    assert outcome(bound, {"name": "x"}).result == "Hello x"
    assert outcome(tool(Greeter().greet), {"name": "x"}).result == "Hi x"
    assert outcome(tool(Greeter()), {"name": "x"}).result == "X"


def test_results_are_text_or_compact_json():
    @tool
    def report():
        return {"to": Address(city="Tromsø"), "on": date(2030, 1, 2), "odd": "\ud800\0"}

    assert outcome(report, {}).result == {
        "to": {"city": "Tromsø"},
        "on": "2030-01-02",
        "odd": "\ufffd\0",
    }


def variadic(*values: int): ...
def late(n: int, ctx: ToolContext): ...
def opaque(event: anyio.Event): ...
def unresolved(context: Context): ...
def plain(): ...
def generator():
    yield


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tool(variadic), "passed by name"),
        (lambda: tool(late), "must come first"),
        (lambda: tool(opaque), "cannot be validated"),
        (lambda: tool(unresolved), "cannot be resolved"),
        (lambda: tool(generator), "must be `async def`"),
        (lambda: tool(lambda: 1), "Illegal tool name '<lambda>'"),
        (lambda: tool(plain, name="a b"), "Illegal tool name"),
        (lambda: tool(plain, timeout=0), "positive number"),
        (lambda: tool(plain, cancellable=False), "needs a timeout"),
        (lambda: tool(plain, require_aproval=True), "no option 'require_aproval'"),
        (lambda: tool(plain, next_turn_params={"colour": 1}), "next_turn_params"),
        (lambda: Tool("t", "", {"type": "array"}), "must describe an object"),
        (lambda: Tool("t", "", {"type": "objekt"}), "not a valid JSON Schema"),
    ],
)
def test_what_cannot_be_a_tool_is_refused_at_once(make, message):
    with pytest.raises(AgentConfigError, match=message):
        make()
