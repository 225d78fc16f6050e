"""One tool, called as an agent would call it."""

from datetime import date

import pytest

from phaseo_async import (
    AgentConfigError,
    AgentSchemaValidationError,
    AgentToolError,
    Tool,
    ToolContext,
    tool,
)
from phaseo_async.testing import call_tool

pytestmark = pytest.mark.anyio


@tool(require_approval=True)
async def book(ctx: ToolContext[dict], day: date):
    await ctx.progress("Booking")
    ctx.context[ctx.idempotency_key] = day
    return {"day": day}


def broken():
    raise KeyError("stock")


async def test_it_approves_validates_and_injects_a_context():
    diary = {}
    for _ in range(2):
        called = await call_tool(book, {"day": "2030-01-02"}, context=diary)
    assert list(diary.values()) == [date(2030, 1, 2)] * 2
    assert (called.result, called.preliminary_results) == ({"day": "2030-01-02"}, ("Booking",))
    with pytest.raises(AgentSchemaValidationError):
        await call_tool(book, {"day": "soon"}, context=diary)


async def test_a_failure_follows_the_tools_policy():
    with pytest.raises(AgentToolError) as raised:
        await call_tool(tool(broken))
    assert isinstance(raised.value.__cause__, KeyError)
    assert "stock" in (await call_tool(tool(broken, on_error="return-to-model"))).error


async def test_a_manual_tool_is_refused():
    with pytest.raises(AgentConfigError, match="supply its output"):
        await call_tool(Tool("ask", "", {"type": "object"}))
