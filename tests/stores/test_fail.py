import pytest

import phaseo_async
from phaseo_async import (
    Agent,
    AgentConflictError,
    AgentError,
    AgentGatewayError,
    AgentRunNotFoundError,
    AgentSchemaValidationError,
    tool,
)
from phaseo_async.stores import MemoryStore, fail_run
from phaseo_async.testing import Call, FakeGateway

pytestmark = pytest.mark.anyio

ERROR_CLASSES = [
    getattr(phaseo_async, name) for name in phaseo_async.__all__ if name.endswith("Error")
]


@tool(require_approval=True)
def pay() -> str:
    return "paid"


@pytest.mark.parametrize("cls", ERROR_CLASSES)
def test_an_error_is_rebuilt_from_its_details(cls):
    error = cls("tool_input", "no") if cls is AgentSchemaValidationError else cls("No")
    if isinstance(error, AgentGatewayError):
        error = cls("No", code="odd", status=429, retry_after_seconds=3)
    rebuilt = AgentError.from_details(error.to_details())
    assert type(rebuilt) is cls
    assert (str(rebuilt), vars(rebuilt)) == (str(error), vars(error))


def test_an_error_of_a_later_release_is_rebuilt_as_the_base_class():
    rebuilt = AgentError.from_details({"kind": "new", "message": "No"})
    assert (type(rebuilt), str(rebuilt), rebuilt.retryable) == (AgentError, "No", False)


async def test_fail_run_ends_an_idle_run_only_at_the_expected_position():
    store, error = MemoryStore(), AgentError("No key", code="missing_api_key")
    await Agent("a", client=FakeGateway(Call("pay")), tools=[pay], state=store).run("x", run_id="r")
    position = (await store.summary("r")).position
    with pytest.raises(AgentConflictError):
        await fail_run(store, "r", error, expected=position - 1)
    with pytest.raises(AgentRunNotFoundError):
        await fail_run(store, "other", error, expected=position)
    await fail_run(store, "r", error, expected=position)
    run = await store.load("r")
    assert (run.status, run.error, run.error_details) == ("failed", "No key", error.to_details())
    assert (await store.summary("r")).status == "failed"
