"""What a running tool can see and do."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

from .._core.messages import ToolCall

Context_co = TypeVar("Context_co", covariant=True, default=Any)


# No slots: with them, Python 3.11 cannot call a frozen generic as `ToolContext[C](...)`.
@dataclass(frozen=True, kw_only=True)
class ToolContext(Generic[Context_co]):
    """Injected into a tool whose first parameter is annotated with it.

    Attributes:
        context: The live object that was passed to this call of the agent.
        idempotency_key: Unique to this call, and the same across restarts and workers. Pass it
            to any service that must not act twice.
    """

    context: Context_co = field(repr=False)
    run_id: str
    agent_id: str
    step_index: int
    call: ToolCall
    idempotency_key: str
    _report: Callable[[Any], Awaitable[None]] | None = field(default=None, repr=False)

    async def progress(self, value: Any) -> None:
        """Send a `tool.preliminary_result` event. It never waits for a slow consumer.

        From a sync tool, call `anyio.from_thread.run(ctx.progress, value)`.
        """
        if self._report is not None:
            await self._report(value)
