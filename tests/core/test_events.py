"""Events on the wire."""

import json
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phaseo_async import (
    AgentConfigError,
    TextDelta,
    ToolCompleted,
    UnknownEvent,
    decode_event,
    encode_event,
)

COMMON = {"run_id": "r", "agent_id": "a", "timestamp": datetime(2030, 1, 2, 3, tzinfo=UTC)}
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner | st.text()) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(json_values)
def test_any_json_payload_survives(output):
    event = ToolCompleted(
        **COMMON, status="running", step_index=0, tool_call_id="c", tool_name="t", output=output
    )
    assert decode_event(encode_event(event)) == event


def test_an_event_is_one_line_whatever_its_text():
    event = TextDelta(**COMMON, step_index=0, delta="a\n\r\x0b\x1c\x85\u2028\u2029data: b")
    encoded = encode_event(event)
    assert encoded.splitlines() == [encoded]
    assert json.loads(encoded)["timestamp"] == "2030-01-02T03:00:00Z"
    assert decode_event(encoded.encode()) == event


def test_a_later_releases_event_and_fields_can_be_read():
    fields = {
        **COMMON,
        "timestamp": "2030-01-02T03:00:00Z",
        "step_index": 0,
        "delta": "x",
        "new": 1,
    }
    known = decode_event(json.dumps(fields | {"type": "response.output_text.delta"}))
    assert known == TextDelta(**COMMON, step_index=0, delta="x")
    unknown = decode_event(json.dumps(fields | {"type": "run.teleported"}))
    assert isinstance(unknown, UnknownEvent)
    assert json.loads(encode_event(unknown)) == fields | {"type": "run.teleported"}


@pytest.mark.parametrize(
    "data", ["", "[]", "{}", b"\xff", '{"type": "run.started"}', "[" * 100_000], ids=len
)
def test_what_is_not_an_event_is_a_typed_error(data):
    with pytest.raises(AgentConfigError, match="Not an event"):
        decode_event(data)
