"""A hosted session, as its caller sees it."""

import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Protocol, Unpack

from .. import (
    AgentConfigError,
    AgentConflictError,
    AgentRunNotFoundError,
    AgentStateError,
    Approval,
    Message,
    Rejection,
    RunResult,
    RunStream,
)
from ..stores import cancel_run
from ._actions import action_id, cancel_event, id_of, is_approval, is_sign_in
from ._bodies import checked_message, settings
from ._errors import AgentHostedError
from ._feed import is_busy, wait_until_idle
from ._files import FileGate, FileLike, attach_all, checked_files
from ._follow_up import FollowUps
from ._history import UNREAD_MESSAGE
from ._model import SessionModel
from ._options import CallOptions, Local, check_names, checked_name, listed
from ._outbox import Letter
from ._remote import Remote, naming
from ._retries import Retries
from ._transcript import Bookmark
from ._verdicts import session_error
from ._wire import HostedTurn

CREATION_TAG = "phaseo_async_creation"

_Choice = RunStream[str] | RunResult[Any] | None


class _CancelEvent(Protocol):
    def is_set(self) -> bool: ...

    async def wait(self) -> object: ...


class HostedSession:
    """A conversation whose loop runs on the service, and whose function tools run here.

    It is also one local run, with the session's id as `run_id`: results, events and pauses are
    those of an `Agent`. Leaving a stream stops the local tools, and the remote turn goes on.
    """

    def __init__(
        self, remote: Remote, local: Local, gate: FileGate, first_message: Message | None = None
    ) -> None:
        self._remote = remote
        self._local = local
        self._gate = gate
        self._first_message = first_message

    def __repr__(self) -> str:
        return f"HostedSession({self.id!r}, status={self.status!r})"

    @property
    def id(self) -> str:
        return self._remote.id

    @property
    def status(self) -> str:
        """As last seen: `idle`, `in_progress`, `requires_action`, `failed` or `budget_reached`."""
        return self._remote.state.status

    @property
    def error(self) -> str | None:
        """The service's words on why the session failed, as last seen."""
        return self._remote.http.quote(self._remote.state.error) or None

    @property
    def metadata(self) -> dict[str, str]:
        saved = self._remote.state.metadata or {}
        return {name: value for name, value in saved.items() if name != CREATION_TAG}

    async def refresh(self) -> None:
        """Read `status`, `error` and `metadata` again."""
        with naming(self.id):
            await self._remote.refresh()

    async def run(
        self,
        input: Any,
        *,
        context: Any = None,
        cancel_on: _CancelEvent | None = None,
        **options: Unpack[CallOptions],
    ) -> RunResult[str]:
        """Send a message, and return once its turn completes, pauses or is cancelled."""
        return await self._send(input, self._call(context, cancel_on, options)).result()

    def stream(
        self,
        input: Any,
        *,
        context: Any = None,
        cancel_on: _CancelEvent | None = None,
        **options: Unpack[CallOptions],
    ) -> RunStream[str]:
        """Send a message, and stream its turn.

        An earlier turn that this run left unfinished is cancelled first. Any other running turn
        is waited for.
        """
        return self._send(input, self._call(context, cancel_on, options))

    def attach(
        self,
        *,
        context: Any = None,
        cancel_on: _CancelEvent | None = None,
        **options: Unpack[CallOptions],
    ) -> RunStream[str]:
        """Take up the latest turn, whoever began it, and whether or not it has ended.

        This is how to go on after `create_session(input=...)`, a `break`, an error or a restart.
        """
        call = self._call(context, cancel_on, options)
        stream = self._local.agent.continue_stream(run_id=self.id, **call)
        return _bound(stream, call, lambda: self._turn_to_attach(call))

    async def continue_run(
        self,
        *,
        approvals: Iterable[str | Approval] | None = None,
        rejections: Iterable[str | Rejection] | None = None,
        tool_outputs: Mapping[str, Any] | None = None,
        decided_by: str | None = None,
        context: Any = None,
        cancel_on: _CancelEvent | None = None,
        **options: Unpack[CallOptions],
    ) -> RunResult[str]:
        """Answer a pause, and return once the turn completes, pauses again or is cancelled."""
        call = self._call(context, cancel_on, options)
        return await self._answer(approvals, rejections, tool_outputs, decided_by, call).result()

    def continue_stream(
        self,
        *,
        approvals: Iterable[str | Approval] | None = None,
        rejections: Iterable[str | Rejection] | None = None,
        tool_outputs: Mapping[str, Any] | None = None,
        decided_by: str | None = None,
        context: Any = None,
        cancel_on: _CancelEvent | None = None,
        **options: Unpack[CallOptions],
    ) -> RunStream[str]:
        """Answer a pause, and stream the rest of the turn.

        A call that the service no longer waits for cannot be approved.
        """
        call = self._call(context, cancel_on, options)
        return self._answer(approvals, rejections, tool_outputs, decided_by, call)

    async def cancel(self) -> None:
        """Cancel the remote turn, and with it the local call or pause, if there is one."""
        remote, key = self._remote, uuid.uuid4().hex

        async def submit() -> None:
            try:
                await remote.submit(cancel_event(), key)
            except AgentHostedError as error:
                if error.status != 409:
                    raise
                await remote.refresh()
                if is_busy(remote):
                    raise

        with naming(self.id):
            await remote.http.retrying(submit)
        with suppress(AgentRunNotFoundError):
            await cancel_run(self._local.store, self.id)
        await self.refresh()

    async def update(self, *, model: str | None = None, service_tier: str | None = None) -> None:
        """Switch the model or the service tier of later turns."""
        if not (changes := settings(model, service_tier)):
            raise AgentConfigError("update() needs a model or a service_tier")
        await self._change(lambda: self._remote.update(changes))

    async def add_files(self, files: Iterable[FileLike]) -> None:
        """Put files in the environment. A hosted error's `details` lists those that got there."""
        checked = checked_files(files)
        environment_id = (self._remote.state.environment or {}).get("id")
        if not isinstance(environment_id, str):
            raise AgentStateError(f"Session {self.id} has no environment to put files in")
        with naming(self.id):
            await attach_all(self._remote.http, self._gate, environment_id, checked)

    async def turns(self) -> list[HostedTurn]:
        """Every saved turn, oldest first."""
        with naming(self.id):
            return await self._remote.turns()

    async def items(self, turn_id: str | None = None) -> list[dict[str, Any]]:
        """Every saved item of the session or of one turn, oldest first, as the service has it."""
        turn_id = None if turn_id is None else checked_name("turn_id", turn_id)
        with naming(self.id, turn_id):
            return await self._remote.items(turn_id)

    async def delete(self) -> None:
        """Delete the session, unless it is gone already. Its run stays in the `state` store."""
        try:
            await self._change(lambda: self._remote.http.send("DELETE", self._remote.path))
        except AgentHostedError as error:
            if error.status != 404:  # As after an attempt whose reply was lost.
                raise

    async def _change(self, attempt: Callable[[], Awaitable[object]]) -> None:
        remote, retries = self._remote, Retries(self._remote.http.retry)
        with naming(self.id):
            while True:
                try:
                    await attempt()
                    return
                except AgentHostedError as error:
                    if not await retries.wait(error):
                        raise
                    if error.code == "conflict_error" and not await wait_until_idle(remote):
                        raise

    def _call(
        self, context: Any, cancel_on: _CancelEvent | None, options: CallOptions
    ) -> dict[str, Any]:
        """The keywords for one call of the local agent."""
        check_names(options, CallOptions)
        local, retry = self._local, self._remote.http.retry
        follow_ups = FollowUps(
            retry, local.on_follow_up, local.fallback_models, local.fallback_tier
        )
        model = SessionModel(self._remote, follow_ups, local.sign_in)
        own = {"client": model, "model_retry": model.loop_policy}
        return {"context": context, "cancel_on": cancel_on, **options, **own}

    def _send(self, input: Any, call: dict[str, Any]) -> RunStream[str]:
        checked_message(input)
        call["client"].has_new_message = True
        agent = self._local.agent

        async def next_message() -> _Choice:
            if await self._local.store.summary(self.id) is None:
                return None
            return agent.continue_stream(run_id=self.id, human_input=input, **call)

        return _bound(agent.stream(input, run_id=self.id, **call), call, next_message)

    async def _turn_to_attach(self, call: dict[str, Any]) -> _Choice:
        agent, model = self._local.agent, call["client"]
        saved = await self._local.store.load(self.id)
        details = (saved and saved.error_details) or {}
        # A message that met someone else's waiting turn stays unsent: that turn comes first.
        if saved and saved.status != "completed" and details.get("code") != "session_busy":
            if details.get("layer") == "turn":
                model.charged_turn_id = details.get("turn_id")
            return saved if saved.pause else None
        with naming(self.id):
            turn = await self._remote.latest_turn()
            if saved is not None and (not turn or turn.id == saved.steps[-1].native_response_id):
                return saved
            if turn is not None:
                model.start = Bookmark(turn.id)
                text = (await self._remote.opening_text(turn.id) or "").strip() or UNREAD_MESSAGE
            elif self._first_message is not None:
                model.start = Letter(self._first_message, accepted=True, may_have_arrived=True)
                text = self._first_message.text or UNREAD_MESSAGE
            else:
                raise AgentStateError(f"Session {self.id} has no turn to attach to")
        if saved is None:
            return agent.stream(text, run_id=self.id, **call)
        return agent.continue_stream(run_id=self.id, human_input=text, **call)

    def _answer(
        self,
        approvals: Iterable[str | Approval] | None,
        rejections: Iterable[str | Rejection] | None,
        tool_outputs: Mapping[str, Any] | None,
        decided_by: str | None,
        call: dict[str, Any],
    ) -> RunStream[str]:
        given = [] if approvals is None else listed("approvals", approvals)
        stream = self._local.agent.continue_stream(
            run_id=self.id,
            approvals=given,
            rejections=rejections,
            tool_outputs=tool_outputs,
            decided_by=decided_by,
            **call,
        )
        return _bound(stream, call, lambda: self._check_approvals(given))

    async def _check_approvals(self, approvals: list[Any]) -> None:
        """A pause may last for days, and its turn may not: no tool should run for a dead one."""
        saved = await self._local.store.load(self.id)
        if saved is None:
            raise AgentRunNotFoundError(
                f"Run {self.id} not found. Pass the session's state= store, "
                "or call attach() first to read the pause from the service."
            )
        given = [Approval(a) if isinstance(a, str) else a for a in approvals]
        inputs = {a.id: a.input for a in given if isinstance(a, Approval) and isinstance(a.id, str)}
        pending = saved.pause.pending_tool_calls if saved.pause else ()
        # A sub-agent's calls are unknown to the service, and have no ids of its.
        calls = [p.call for p in pending if p.call.id in inputs and any(id_of(p.call))]
        if not calls:
            return
        with naming(self.id, id_of(calls[0])[0]):
            await self._remote.refresh()
            if self.status == "failed":
                raise session_error(self._remote, "session", self._remote.cause)
        awaited = set(map(action_id, self._remote.state.required_actions or ()))
        for call in calls:
            if is_approval(call) and inputs[call.id] is not None:
                message = f"The service's request {call.id} can be approved only as it stands"
                raise AgentStateError(message, code="invalid_answer")
            if is_approval(call) and is_sign_in(call.input) and self._local.sign_in is None:
                raise AgentConfigError(f"Approving {call.id} needs the session's sign_in= function")
            if id_of(call) not in awaited:
                raise AgentConflictError(
                    f"The service no longer waits for call {call.id}, so it can only be rejected",
                    code="already_answered",
                )


def _bound(
    stream: RunStream[str], call: dict[str, Any], choose: Callable[[], Awaitable[_Choice]]
) -> RunStream[str]:
    model: SessionModel = call["client"]
    model.cancel = stream.cancel

    def begin(is_iterated: bool) -> Awaitable[_Choice]:
        model.is_iterated = is_iterated
        return choose()

    return stream.defer_to(begin)
