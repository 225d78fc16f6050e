"""Calling one tool by itself."""

from collections.abc import Mapping
from typing import Any, TypeVar

from .. import Agent, AgentConfigError, Tool, ToolResult
from ._gateway import FakeGateway
from ._script import Call

_Context = TypeVar("_Context")


async def call_tool(
    tool: Tool[_Context],
    arguments: Mapping[str, Any] | None = None,
    *,
    context: _Context | None = None,
) -> ToolResult:
    """Run a tool as an agent would, with its validation and timeout, approving it if it asks.

    Raises:
        AgentError: What would fail the run. Under `on_error="return-to-model"` the failure is
            the result's `error` instead.
    """
    agent: Agent[Any, str] = Agent("test", tools=[tool])
    call = Call(tool.name, arguments or {})
    fake = FakeGateway(lambda request: call if request.number == 1 else "Done.", repeat=True)
    result = await agent.run("Call the tool.", client=fake, context=context)
    while result.pause:
        if result.pause.kind != "tool_approval":
            raise AgentConfigError(f"Tool {tool.name} waits for a person to supply its output")
        approvals = [pending.call.id for pending in result.pause.pending_tool_calls]
        result = await agent.continue_run(result, approvals=approvals, client=fake, context=context)
    return result.steps[0].tool_results[0]
