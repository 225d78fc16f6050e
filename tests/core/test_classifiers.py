"""The three classifiers, which take any exception."""

import pytest

from phaseo_async import (
    AgentGatewayError,
    agent_error_is_context_overflow,
    agent_error_is_retryable,
    agent_retry_after_ms,
)


@pytest.mark.parametrize(
    ("error", "retryable", "after_ms", "overflow"),
    [
        (ValueError("prompt is too long"), False, None, False),
        (KeyboardInterrupt(), False, None, False),
        (AgentGatewayError("", status=429, retry_after_seconds=0), True, 0, False),
        (
            AgentGatewayError("too many tokens", status=429, retry_after_seconds=2),
            True,
            2000,
            False,
        ),
        (AgentGatewayError("", status=429, code="insufficient_quota"), False, None, False),
        (AgentGatewayError("Prompt is too long", status=400), False, None, True),
        (AgentGatewayError("", status=400, code="exceed_context_size_error"), False, None, True),
        (AgentGatewayError("", status=500, code="never_heard_of"), True, None, False),
        (AgentGatewayError("", code="never_heard_of"), False, None, False),
    ],
)
def test_classifiers(error, retryable, after_ms, overflow):
    assert agent_error_is_retryable(error) is retryable
    assert agent_retry_after_ms(error) == after_ms
    assert agent_error_is_context_overflow(error) is overflow
