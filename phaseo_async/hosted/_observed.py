"""What is known of a session and of our turn in it, from saved state and from events."""

from msgspec.structs import replace

from ._actions import ActionId, action_id
from ._outbox import Letter
from ._remote import Remote
from ._transcript import Bookmark, Transcript
from ._wire import ENDED, PREFIX, Cause, Event, HostedTurn, cause_in

_DELTAS = (PREFIX + "turn.output_text.delta", PREFIX + "turn.reasoning_summary_text.delta")
_STATUSES = ("idle", "requires_action", "failed", "budget_reached")
_SESSION_CHANGES = tuple(PREFIX + status for status in _STATUSES)


class Observed:
    """Either `letter` waits for its turn, or `transcript` follows one.

    Attributes:
        is_current: Whether the saved state has been read since the session last changed hands.
        turn_is_due: Whether an earlier message's turn is queued, or has yet to appear.
        announced: Calls whose items were heard. They become required actions a moment later.
        last_error: The latest `error` event. It is no verdict, but it has a failed session's code.
    """

    def __init__(self, remote: Remote, start: Letter | Bookmark) -> None:
        self._remote = remote
        self.letter = start if isinstance(start, Letter) else None
        self.transcript = Transcript(start) if isinstance(start, Bookmark) else None
        self.turn: HostedTurn | None = None
        self.is_current = False
        self.last_error: Cause | None = None
        self.environment_error: Cause | None = None
        self.expired = self.turn_is_due = False
        self.announced: set[ActionId] = set()

    @property
    def turn_status(self) -> str | None:
        return self.turn.status if self.turn else None

    async def read_saved_state(self) -> None:
        """The turn comes first: if it has ended, what is read after it is complete."""
        remote, letter = self._remote, self.letter
        if self.transcript is not None:
            turn = await remote.turn(self.transcript.turn_id)
            self.turn = self.turn if self.turn_status in ENDED else turn
        elif letter is not None and letter.may_have_arrived:
            later = [t for t in await remote.turns_since(letter.after) if t.id != letter.after]
            if later:
                self._adopt(later[0])
        await remote.refresh()
        if letter is not None and not letter.may_have_arrived:
            latest = await remote.latest_turn()
            letter.after = latest.id if latest else None
            self.turn_is_due = remote.awaits_turn or bool(latest and latest.status not in ENDED)
        await self._read_items()
        self.is_current = True

    async def read_items_unless_last(self, kind: str) -> None:
        """Before a step ends, unless what is known already leads up to that ending."""
        if self.transcript is not None and not self.transcript.ends_with(kind):
            await self._read_items()

    async def _read_items(self) -> None:
        if (transcript := self.transcript) is not None:
            items = await self._remote.items_after(transcript.turn_id, transcript.floor)
            transcript.merge_saved(items, turn_ended=self.turn_status in ENDED)

    def apply(self, event: Event) -> None:
        if event.type in _DELTAS:
            if self.transcript and event.item_id and event.delta:
                self.transcript.text_added(event.item_id, event.delta)
        elif event.type == "error":
            self.last_error = event.error or self.last_error
        elif event.type == PREFIX + "environment.failed":
            self.environment_error = cause_in((event.environment or {}).get("error"))
        elif event.type.startswith(PREFIX + "turn."):
            self._apply_to_turn(event.type.removeprefix(PREFIX + "turn."), event)
        else:
            self._apply_to_session(event)

    def _apply_to_session(self, event: Event) -> None:
        if event.session is not None and event.session.id != self._remote.id:
            return
        self.expired |= event.type == PREFIX + "expired"
        if event.session is None:
            self.is_current &= event.type not in _SESSION_CHANGES
        elif self._remote.state.status != "failed":  # A held event may be older than that.
            self._remote.state = event.session
        if event.type == PREFIX + "idle":
            self.last_error = None
            self.is_current &= self.turn_status in ENDED

    def _apply_to_turn(self, kind: str, event: Event) -> None:
        transcript, turn, letter = self.transcript, event.turn, self.letter
        if turn is None and kind in ("created", *ENDED):
            self.is_current = False
        if kind == "item.added" and event.item and (ids := action_id(event.item)):
            self.announced.add(ids)
        if transcript is None:
            is_root = kind == "created" and turn is not None and turn.subagent_id is None
            if turn and is_root and letter and letter.may_have_arrived and turn.id != letter.after:
                self._adopt(turn)
                if self._remote.state.status == "idle":
                    self._remote.state.status = "in_progress"
        elif kind == "item.added" and event.item:
            transcript.item_added(event.item)
        elif kind == "item.done" and event.item:
            transcript.item_done(event.item)
        elif kind in ("output_text.done", "reasoning_summary_text.done"):
            if event.item_id and event.text and not (event.content_index or event.summary_index):
                transcript.first_part_done(event.item_id, event.text)
        elif kind in ENDED and turn is not None and turn.id == transcript.turn_id:
            self.turn = replace(turn, status=kind, usage=turn.usage or event.usage)
            state = self._remote.state
            actions = state.required_actions or ()
            state.required_actions = [a for a in actions if a.get("turn_id") != turn.id]

    def _adopt(self, turn: HostedTurn) -> None:
        self._remote.note_turn(turn.id)
        self.letter, self.turn, self.transcript = None, turn, Transcript(Bookmark(turn.id))
