"""The client's half of a turn: open it in the store, and see that a worker takes it up."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio

from .. import Agent, AgentConflictError, AgentError, AgentStateError, Event, RunResult, RunStream
from ..stores import Replay, Store
from ._queue import Queue
from ._rehearsal import Rehearsal, Write
from ._turn import UNFINISHED, not_found, openings, read_latest_turn


class Dispatcher:
    def __init__(
        self, agent: Agent[Any, Any], store: Store, queue: Queue, *, require_worker: bool
    ) -> None:
        self.agent = agent
        self.store = store
        self._queue = queue
        self._require_worker = require_worker

    async def open_turn(
        self,
        run_id: str,
        call: Callable[..., RunStream[Any]],
        *,
        watched: bool,
        has_message: bool = False,
    ) -> Event:
        """Save the call's opening and return its first event, or raise what refuses it."""
        rehearsal = Rehearsal(self.store)
        try:
            # Only a completed run with nothing new gets this far without a write.
            return [event async for event in call(**rehearsal.options)][-1]
        except AgentConflictError:
            if rehearsal.write is None:
                raise
        write, replay = rehearsal.write, Replay(rehearsal.journal)
        before = replay.result() if rehearsal.journal else None
        try:
            await self._check_free(run_id, before, has_message)
            await self._hand_over(run_id, write, watched=watched)
        except AgentError as error:
            error.run_id, error.result = run_id, before
            raise
        # A result that was ahead of the store brings its earlier turns along.
        return openings(replay, write.entries)[-1]

    async def find_turn(self, run_id: str) -> Event:
        """The first event of the run's latest turn."""
        await self.check_ours(run_id)
        return (await read_latest_turn(self.store, run_id)).opening

    async def check_ours(self, run_id: str) -> None:
        if not isinstance(run_id, str):
            raise AgentStateError(f"run_id must be text, not {type(run_id).__name__}")
        if (summary := await self.store.summary(run_id)) is None:
            raise not_found(run_id)
        if summary.agent_id != self.agent.id:
            message = f"Run {run_id} belongs to agent {summary.agent_id}"
            raise AgentStateError(message, code="wrong_agent")

    async def check_progress(self, run_id: str) -> None:
        """For a turn that has gone quiet: raise if no worker will come for it."""
        if (summary := await self.store.summary(run_id)) is None:
            raise not_found(run_id)
        if not summary.interrupted:
            return
        try:
            if not await self._queue.is_scheduled(run_id):
                await self._queue.wake(run_id, summary.position, watched=False)
            if self._require_worker:
                await self._queue.require_worker()
        except AgentError as error:
            if await self.store.summary(run_id) == summary:
                error.run_id, error.result = run_id, await self.store.load(run_id)
                error.add_note("The turn is saved, and has not been cancelled.")
                raise

    async def result_at(self, run_id: str, position: int | None, status: str) -> RunResult[Any]:
        """The run as a turn left it, even if another has begun since."""
        rehearsal = Rehearsal(self.store, until=position)
        if status == "completed":  # The agent alone can give the output its type.
            return await self.agent.continue_run(run_id=run_id, **rehearsal.options)
        return Replay(await rehearsal.read(run_id)).result()

    async def _check_free(
        self, run_id: str, before: RunResult[Any] | None, has_message: bool
    ) -> None:
        if before is None:
            if await self.store.summary(run_id):
                raise AgentConflictError(f"Run {run_id} already exists", code="run_exists")
        elif has_message and before.status in UNFINISHED:
            # A turn that waits for a worker holds no lease, so the store would let this in.
            raise AgentConflictError(f"Run {run_id} has a turn that is still active")

    async def _hand_over(self, run_id: str, write: Write, *, watched: bool) -> None:
        """Temporal is told first, and its worker waits one lease for the write.

        If this process dies in between, nothing has changed. In the other order, it would leave
        an accepted turn that nobody knows of.
        """
        if self._require_worker:
            await self._queue.require_worker()
        position, began = write.expected + 1, anyio.current_time()
        await self._queue.wake(run_id, position, watched=watched)
        await self.store.append(
            run_id,
            write.entries,
            expected=write.expected,
            holder=write.holder,
            summary=write.summary,
            release=True,
        )
        if anyio.current_time() - began > self.store.lease / 2:  # The worker may have given up.
            with suppress(
                AgentError
            ):  # It is too late to refuse, and `check_progress` tries again.
                await self._queue.wake(run_id, position, watched=watched)
