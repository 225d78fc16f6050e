"""One module for each contender. Its `session(setup)` gives a function that makes one run."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ..workloads import ToolFunction

Run = Callable[[str], Awaitable[list[str]]]
"""Takes a prompt, streams the run, and returns the text deltas that it saw."""

MAX_STEPS = 10_000
TIMEOUT = 300
"""In a crowd, the peers' own 5 seconds for connecting pass while their event loop is busy."""


@dataclass(frozen=True)
class Setup:
    url: str
    tools: list[ToolFunction]
    at_once: int
    variant: str
    """The contender's own setting, if it is measured with more than one."""
    database: str | None
    """A new SQLite file to keep the runs in."""
