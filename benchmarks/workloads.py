"""What every contender is asked to do, and the tools that it does it with."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Self

MODEL = "scripted"
INSTRUCTIONS = "Look things up when you need to, and then answer."

_PROMPT = re.compile(
    rb"Play (\d+) steps of (\d+) calls for (\d+) bytes, then (\d+) deltas (\d+) ms apart, (\w+)"
)


@dataclass(frozen=True)
class Script:
    """What the model does in one run. It travels as the prompt, so the server keeps no state."""

    steps: int = 0
    calls: int = 1
    result_bytes: int = 50
    deltas: int = 20
    gap_ms: int = 0
    ending: str = "complete"
    """Or `cut`, to hang up in the answer, or `refuse`, for an HTTP 400 in its place."""

    @property
    def prompt(self) -> str:
        return (
            f"Play {self.steps} steps of {self.calls} calls for {self.result_bytes} bytes, "
            f"then {self.deltas} deltas {self.gap_ms} ms apart, {self.ending}."
        )

    @property
    def answer(self) -> list[str]:
        return [f" w{number}" for number in range(self.deltas)]

    @classmethod
    def found_in(cls, request: bytes) -> Self | None:
        if (match := _PROMPT.search(request)) is None:
            return None
        steps, calls, result_bytes, deltas, gap_ms = map(int, match.groups()[:5])
        return cls(steps, calls, result_bytes, deltas, gap_ms, match[6].decode())


@dataclass(frozen=True)
class Workload:
    title: str
    script: Script
    tools: int = 1
    at_once: int = 1
    repeats: int = 1
    """Runs in a round, one after another, so that a round is long enough to time."""
    rounds: int = 7


_ANSWER = Workload("One answer of 2,000 deltas", Script(deltas=2000), repeats=5, rounds=15)
_STEPS = Workload("5 steps of 2 calls", Script(steps=5, calls=2), tools=2, repeats=15, rounds=21)
_LONG = Workload("200 steps", Script(steps=200, result_bytes=1000), tools=10, rounds=5)
_CROWD = Workload(
    "1,000 runs at once", Script(steps=1, deltas=50, gap_ms=20), tools=1, at_once=1000, rounds=3
)

WARM_UP = Script(steps=1, deltas=5)

WORKLOADS = {
    "warm-up": Workload("Warm-up", WARM_UP),
    "answer": _ANSWER,
    "steps": _STEPS,
    "long": _LONG,
    "crowd": _CROWD,
    "answer x10": replace(_ANSWER, title="20,000 deltas", script=Script(deltas=20_000), repeats=1),
    "long x10": replace(_LONG, title="2,000 steps", script=replace(_LONG.script, steps=2000)),
    "crowd x10": replace(_CROWD, title="10,000 runs at once", at_once=10_000),
}


MAIN_WORKLOADS = ("answer", "steps", "long", "crowd")

ToolFunction = Callable[..., Awaitable[str]]


class Toolbox:
    """Plain async functions, which each framework wraps in its own way."""

    def __init__(self, size: int) -> None:
        self.calls = 0
        self.functions = [self._function(f"look_up_{number}") for number in range(size)]

    def _function(self, name: str) -> ToolFunction:
        async def look_up(key: str, size: int) -> str:
            """Look a record up.

            Args:
                key: The name of the record.
                size: How many characters of it to return.
            """
            self.calls += 1
            return key.ljust(size, ".")

        look_up.__name__ = look_up.__qualname__ = name
        return look_up
