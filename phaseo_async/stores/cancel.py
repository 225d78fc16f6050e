"""Cancelling a run by its id, from any process."""

from contextlib import suppress
from typing import Any

import anyio

from .._core import checks
from .._core.errors import AgentConflictError, AgentRunNotFoundError, AgentTimeoutError
from .._core.journal import TurnEnded, decode_entries
from .._core.plain import clean_text, encode_json
from .._core.result import RunResult, snapshot
from .._core.state import RunState
from .protocol import Store
from .summary import summary_of

_FINISHED = ("completed", "stopped", "cancelled", "failed")


async def cancel_run(
    store: Store, run_id: str, *, reason: str = "Agent run cancelled", timeout: float = 60
) -> RunResult[Any]:
    """Cancel a run that is live, paused, suspended or orphaned, and return it once it has ended.

    A live run is cancelled by its own worker, which does not learn the `reason`. A run that had
    already ended comes back unchanged. After `timeout` seconds this raises `AgentTimeoutError`,
    and the request stands.
    """
    checks.check_seconds("timeout", timeout)
    with anyio.move_on_after(timeout):
        wait = 0.01
        # The run may pause, or change hands, between any two of these steps.
        while True:
            if not await store.request_cancel(run_id):
                with suppress(AgentConflictError):
                    return await _cancel_idle(store, run_id, clean_text(reason))
            await anyio.sleep(wait := min(wait * 2, 0.5))
    raise AgentTimeoutError(
        f"Run {run_id} was asked to cancel, and is still going after {timeout}s"
    )


async def _cancel_idle(store: Store, run_id: str, reason: str) -> RunResult[Any]:
    if not (stored := await store.read(run_id)):
        raise AgentRunNotFoundError(f"Run {run_id} not found")
    state = RunState.of(decode_entries(stored))
    if state.status not in _FINISHED:
        state.apply(ending := TurnEnded(status="cancelled", error=reason))
        await store.append(
            run_id,
            [encode_json(ending)],
            expected=len(stored),
            holder="cancel_run",
            summary=summary_of(state),
            release=True,
        )
    return snapshot(state)
