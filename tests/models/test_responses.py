"""The irregular streams of servers that speak Responses."""

import pytest

from .support import HELLO, USAGE, Wired, ask, completed, read_bytes, sse, text_frame

HI = text_frame("responses", "Hi")
CALL = {"type": "function_call", "id": "fc", "call_id": "c", "name": "f", "arguments": '{"a":1}'}
OPENED = CALL | {"arguments": ""}


def event(kind, **fields):
    return {"type": f"response.{kind}", **fields}


def added(item, **fields):
    return event("output_item.added", item=item, **fields)


def done(item, **fields):
    return event("output_item.done", item=item, **fields)


def fragment(text, **fields):
    return event("function_call_arguments.delta", delta=text, **fields)


def arguments_done(**fields):
    return event("function_call_arguments.done", arguments='{"a":1}', **fields)


SHAPES = {
    "only in the final response": [completed(CALL)],
    "only as a finished item": [done(CALL), completed()],
    "only as finished arguments": [arguments_done(item_id="c", name="f"), completed()],
    "only as an announcement": [added(CALL), completed()],
    "first fragment repeated": [
        added(CALL | {"arguments": '{"a"'}),
        fragment('{"a"', item_id="fc"),
        fragment(":1}", item_id="fc"),
        completed(),
    ],
    "no item id or index": [added(OPENED | {"id": None}), fragment('{"a":1}'), completed()],
    "a new item id in every event": [
        added(OPENED, output_index=0),
        fragment('{"a":1}', item_id="2", output_index=0),
        arguments_done(item_id="3", name="f", output_index=0),
        done(CALL | {"id": "4"}, output_index=0),
        completed(),
    ],
    "another call id at the end": [added(OPENED | {"call_id": "old"}), completed(CALL)],
    "finished twice": [done(CALL), done(CALL), completed()],
    "arguments as an object": [completed(CALL | {"arguments": {"a": 1}})],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_call_is_found_once(receive, shape):
    assert receive("responses", sse(*SHAPES[shape])).calls == [("c", "f", {"a": 1})]


def test_calls_that_share_an_index_stay_apart():
    frames = [arguments_done(item_id=id, name="f", output_index=0) for id in "xy"]
    assert [call[0] for call in read_bytes("responses", sse(*frames, completed())).calls] == [
        "x",
        "y",
    ]


def test_events_named_only_on_the_event_line(receive):
    body = (
        b'event: response.output_text.delta\ndata: {"delta": "Hi"}\n\n'
        b'event: response.completed\ndata: {"id": "G-1", "response": {"id": "resp_1"}}\n\n'
    )
    response = receive("responses", body).response
    assert response.message.text == "Hi"
    assert (response.request_id, response.native_response_id) == ("G-1", "resp_1")


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}, "length"),
        (
            {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}},
            "content_filter",
        ),
        ({"status": "incomplete"}, "response_incomplete"),
        ({"status": "failed"}, "response_failed"),
        ({"status": "cancelled"}, "response_cancelled"),
        ({"status": "in_progress"}, "stream_truncated"),
        ({"error": {"code": "server_error"}}, "server_error"),
    ],
)
def test_the_status_decides_and_not_the_events_name(receive, fields, outcome):
    reading = receive("responses", sse(HI, completed(**fields)))
    assert (reading.error.code if reading.error else reading.response.finish_reason) == outcome
    assert (reading.error or reading.response).usage.total_tokens == 5


def test_done_is_not_a_final_status():
    assert read_bytes("responses", sse(HI, done(CALL), "[DONE]")).error.code == "stream_truncated"


@pytest.mark.parametrize(("spare", "reason"), [(0, "length"), (1, "stop")])
def test_an_answer_that_fills_the_limit_was_cut_by_it(spare, reason):
    request = ask(max_output_tokens=USAGE["output_tokens"] + spare)
    assert read_bytes("responses", sse(HI, completed()), request).response.finish_reason == reason


def test_a_refusal_is_text_with_its_own_finish_reason():
    response = read_bytes(
        "responses", sse(event("refusal.delta", delta="No."), completed())
    ).response
    assert (response.message.text, response.finish_reason) == ("No.", "refusal")


def test_a_call_that_the_gateway_ran_is_only_recorded(receive):
    response = receive("responses", sse(done(CALL | {"output": "noon"}), HI, completed())).response
    assert response.message.tool_calls == ()
    assert [item["type"] for item in response.server_items] == ["tool_call", "tool_result"]


def test_reasoning_is_sent_back_only_with_its_substance_and_what_followed_it():
    sealed = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"}
    bare = {"type": "reasoning", "id": "rs_2", "summary": []}
    wired = Wired(sse(completed(bare, sealed, CALL, sealed)))
    wired.read(ask(HELLO, wired.read().message))
    assert wired.body["input"][1:] == [sealed, CALL]
