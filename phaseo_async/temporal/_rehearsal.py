"""Making a local call as far as its first write, and no further.

Whatever refuses a call does so before that write, and no hook, tool or model runs until it has
succeeded. So a client refuses exactly what a local call would, with the agent's own code, and
what it saves is what a local call would have saved.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from .. import AgentConflictError
from ..stores import RunSummary, Store


@dataclass(frozen=True, slots=True)
class Write:
    entries: Sequence[bytes]
    expected: int
    holder: str
    summary: RunSummary


class Rehearsal:
    """Stands in for a call's store, model client and context. `until` cuts the journal short."""

    def __init__(self, store: Store, *, until: int | None = None) -> None:
        self._store = store
        self._until = until
        self.lease = store.lease
        self.journal: list[bytes] = []
        self.write: Write | None = None

    @property
    def options(self) -> dict[str, Any]:
        """A client needs neither the model's key nor a context, and observers are the workers'."""
        return {"state": self, "client": self, "context": self, "on_event": None, "devtools": False}

    async def read(self, run_id: str, after: int = 0) -> list[bytes]:
        self.journal = (await self._store.read(run_id))[: self._until]
        return self.journal[after:]

    async def append(
        self,
        run_id: str,
        entries: Sequence[bytes],
        *,
        expected: int,
        holder: str,
        summary: RunSummary,
        release: bool = False,
    ) -> bool:
        if not release:
            self.write = Write(entries, expected, holder, summary)
            self._stop()
        # No opening, but the end of an earlier turn whose last save had failed.
        self.journal = [*self.journal, *entries]
        return await self._store.append(
            run_id, entries, expected=expected, holder=holder, summary=summary, release=True
        )

    async def renew(self, run_id: str, holder: str) -> NoReturn:
        self._stop()

    def stream(self, request: object) -> NoReturn:
        self._stop()

    def _stop(self) -> NoReturn:
        raise AgentConflictError("The turn belongs to a worker")
