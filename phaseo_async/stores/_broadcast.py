"""A turn that this event loop is executing, as its followers see it."""

from collections import deque
from datetime import datetime
from weakref import WeakSet

import anyio
from anyio.lowlevel import RunVar

from .._core.events import Event, RunFailed
from ._notes import Delta, Draft, Note, Tally, is_stored
from .protocol import Store

_MAILBOX_NOTES = 256
_RECENT_NOTES = 16

_broadcasts: RunVar[dict[tuple[int, str], "Broadcast"]] = RunVar("phaseo_async.broadcasts")


class Broadcast:
    """Posting never waits, so no follower can slow the run or another follower."""

    def __init__(self, store: Store, run_id: str, turn: datetime) -> None:
        self.closed = False
        self.failure: RunFailed | None = None
        self.mailboxes: WeakSet[Mailbox] = WeakSet()
        self._key = (id(store), run_id)
        self._turn = turn
        self._stored = Tally()
        self._serial = 0
        self._draft = Draft()
        self._recent: deque[Note] = deque(maxlen=_RECENT_NOTES)
        self._registry = _registry()
        self._registry[self._key] = self

    @staticmethod
    def find(store: Store, run_id: str) -> "Broadcast | None":
        return _registry().get((id(store), run_id))

    def post(self, event: Event) -> None:
        if isinstance(event, Delta):
            note = Note(self._turn, self._stored.count, event, self._draft.add(event))
        elif is_stored(event):
            self._stored.add(event)
            self._draft = Draft()
            self.failure = event if isinstance(event, RunFailed) else None
            note = self.bookmark()
        else:
            self._serial += 1
            self._recent.append(note := Note(self._turn, self._stored.count, event, self._serial))
        for mailbox in self.mailboxes:
            mailbox.put(note)

    def bookmark(self) -> Note:
        return Note(self._turn, self._stored.count)

    def so_far(self) -> list[Note]:
        """What brings a follower up to date, whatever it has missed."""
        texts = (Note(self._turn, self._stored.count, delta) for delta in self._draft.whole())
        return [*self._recent, *texts, self.bookmark()]

    def close(self) -> None:
        self.closed = True
        if self._registry.get(self._key) is self:
            del self._registry[self._key]
        for mailbox in self.mailboxes:
            mailbox.wake()


class Mailbox:
    """One follower's notes. If it falls far behind, they give way to the text so far."""

    __slots__ = ("__weakref__", "_arrival", "_notes", "broadcast")

    def __init__(self, broadcast: Broadcast) -> None:
        self.broadcast = broadcast
        self._notes: list[Note] | None = None
        self._arrival: anyio.Event | None = None
        broadcast.mailboxes.add(self)

    def put(self, note: Note) -> None:
        if self._notes is not None:
            self._notes.append(note)
            if len(self._notes) > _MAILBOX_NOTES:
                self._notes = None
        self.wake()

    def start_over(self) -> None:
        self._notes = None
        self.wake()

    def wake(self) -> None:
        if self._arrival is not None:
            self._arrival.set()
            self._arrival = None

    async def take(self) -> list[Note]:
        """The next notes, or none once the turn is over."""
        while self._notes == [] and not self.broadcast.closed:
            self._arrival = anyio.Event()
            await self._arrival.wait()
        notes, self._notes = self._notes, []
        return self.broadcast.so_far() if notes is None else notes

    def close(self) -> None:
        self.broadcast.mailboxes.discard(self)


def _registry() -> dict[tuple[int, str], Broadcast]:
    if (registry := _broadcasts.get(None)) is None:
        _broadcasts.set(registry := {})
    return registry
