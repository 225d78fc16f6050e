"""One turn on a fleet: a client opens it, and one or more workers take it up."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .. import AgentRunNotFoundError, Event, RunResult, RunResumed, RunStarted, RunStatus
from ..stores import Replay, Store

UNFINISHED: tuple[RunStatus, ...] = ("queued", "running", "waiting_for_tools", "suspended")


@dataclass(frozen=True, slots=True)
class LatestTurn:
    """`attempts` counts the workers that took it up, except after another's orderly drain."""

    run: RunResult[Any]
    position: int
    opening: Event
    attempts: int


async def read_latest_turn(store: Store, run_id: str) -> LatestTurn:
    replay, opening, attempts = Replay(), None, 0
    for event in openings(replay, await store.read(run_id)):
        if not (isinstance(event, RunResumed) and event.previous_status in UNFINISHED):
            opening, attempts = event, 0
        elif event.previous_status != "suspended":
            attempts += 1
    if opening is None:
        raise not_found(run_id)
    return LatestTurn(replay.result(), replay.position, opening, attempts)


def openings(replay: Replay, entries: Iterable[bytes]) -> list[Event]:
    """Add the entries, and return their `run.started` and `run.resumed` events."""
    events = (event for entry in entries for event in replay.add(entry))
    return [event for event in events if isinstance(event, RunStarted | RunResumed)]


def not_found(run_id: str) -> AgentRunNotFoundError:
    error = AgentRunNotFoundError(
        f"Run {run_id if run_id.isprintable() else repr(run_id)} not found"
    )
    error.run_id = run_id
    return error
