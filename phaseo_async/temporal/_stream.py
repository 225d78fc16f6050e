"""A turn that runs on a worker, as its client sees it."""

import math
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, Generic, Self

import anyio
from typing_extensions import TypeVar

from .. import AgentError, Event, RunFailed, RunResult, TerminalEvent, TextDelta
from ..stores import follow
from ._dispatch import Dispatcher
from ._turn import is_handover

Output_co = TypeVar("Output_co", covariant=True, default=str)

# Long enough that a slow read of the journal is not cut off again and again.
_SHORTEST_SILENCE = 2


class RemoteStream(Generic[Output_co]):
    """One turn on a fleet. Nothing starts until `start()`, `result()` or an iteration.

    The turn does not depend on its readers: leaving a loop, or this process, does not cancel it.
    Each iteration begins at the turn's first event.

    Attributes:
        run_id: Known before the turn starts.
    """

    def __init__(
        self, dispatcher: Dispatcher, run_id: str, open_turn: Callable[[], Awaitable[Event]]
    ) -> None:
        self.run_id = run_id
        self._dispatcher = dispatcher
        self._open_turn = open_turn
        self._opening = anyio.Lock()
        self._first: Event | None = None
        self._ending: tuple[TerminalEvent, int | None] | None = None

    def __repr__(self) -> str:
        return f"RemoteStream(run_id={self.run_id!r})"

    async def start(self) -> Self:
        """Return once the turn is saved and queued. A refusal raises, and changes nothing."""
        await self._first_event()
        return self

    def __aiter__(self) -> AsyncIterator[Event]:
        return self._events()

    async def text_stream(self) -> AsyncIterator[str]:
        """Iterate over the text deltas alone. After a crash, part of the text may come twice."""
        async with aclosing(self._events()) as events:
            async for event in events:
                if isinstance(event, TextDelta):
                    yield event.delta

    async def result(self) -> RunResult[Output_co]:
        """Wait for the turn to end. Raises what it failed with."""
        if self._ending is None:
            async for _ in self._events():
                pass
        assert self._ending is not None
        event, position = self._ending
        result = await self._dispatcher.result_at(self.run_id, position, event.status)
        if isinstance(event, RunFailed):
            raise _failure(event, result)
        return result

    async def _first_event(self) -> Event:
        async with self._opening:
            self._first = self._first or await self._open_turn()
            return self._first

    async def _events(self) -> AsyncGenerator[Event]:
        first, store = await self._first_event(), self._dispatcher.store
        if isinstance(first, TerminalEvent):
            self._ending = first, None
            yield first
            return
        async with follow(store, self.run_id, turn=first.timestamp, patience=math.inf) as follower:
            while True:
                event_id, event = await self._pull(follower)
                if isinstance(event, TerminalEvent):
                    self._ending = event, int(event_id) if event_id else None
                    break
                if event == first or not is_handover(event):
                    yield event
        yield event
        if isinstance(event, RunFailed):
            await self.result()

    async def _pull(
        self, follower: AsyncIterator[tuple[str | None, Event]]
    ) -> tuple[str | None, Event]:
        while True:
            with anyio.move_on_after(max(self._dispatcher.store.lease, _SHORTEST_SILENCE)):
                return await anext(follower)
            await self._dispatcher.check_progress(self.run_id)


def _failure(event: RunFailed, result: RunResult[Any]) -> AgentError:
    error = AgentError.from_details(event.error_details or {"message": event.error})
    error.run_id, error.result = result.run_id, result
    return error
