"""Each kind of envelope that a refusal comes in."""

import gzip
import json
import pickle
import time
from email.utils import formatdate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phaseo_async.models import error_from_response

from .support import Wired, read_bytes, refusal, says, sse

KEY = "sk-secret/123456"


def refused(status, body, headers=None, **options):
    return Wired(refusal(status, body, headers), **options).read().error


def upstream(*statuses, **error):
    return {"error": "upstream_error", "failed_statuses": statuses, "upstream_error": error}


@pytest.mark.parametrize(
    ("status", "body", "recovery"),
    [
        (401, {"error": "unauthorised", "description": "invalid_key_format"}, "fix_credentials"),
        (429, {"error": "key_limit_exceeded"}, "fix_billing"),
        (429, {"error": "key_limit_exceeded", "reason": "customer_requests_per_minute"}, "wait"),
        (502, upstream(400), "fix_input"),
        (502, upstream(400, 429), "wait"),
        (502, upstream(400, message="prompt is too long: 9 tokens"), "shorten_input"),
        (502, upstream(), "retry"),
        (429, {"error": {"type": "insufficient_quota", "code": None}}, "fix_billing"),
        (400, {"error": {"code": "context_length_exceeded"}}, "shorten_input"),
        (401, {"error": {"type": "invalid_request_error"}}, "fix_credentials"),
        (529, {"type": "error", "error": {"type": "overloaded_error"}}, "wait"),
        (400, {"error": {"message": "Your credit balance is too low"}}, "fix_billing"),
        (400, {"error": {"code": 400, "type": "exceed_context_size_error"}}, "shorten_input"),
        (429, [{"error": {"code": 429, "status": "RESOURCE_EXHAUSTED"}}], "wait"),
        (
            400,
            [{"error": {"message": "API key not valid. Please pass a valid API key."}}],
            "fix_credentials",
        ),
        (
            400,
            {"error": {"message": "The input token count (9) exceeds the maximum"}},
            "shorten_input",
        ),
        (400, {"object": "error", "message": "maximum context length is 8"}, "shorten_input"),
        (413, {"error": {"code": "rate_limit_exceeded", "type": "tokens"}}, "shorten_input"),
        (400, {"error": {"code": 400, "metadata": {"raw": "prompt is too long"}}}, "shorten_input"),
        (422, {"detail": [{"loc": ["body"], "msg": "Field required"}]}, "fix_input"),
        (502, b"<html>Bad Gateway</html>", "retry"),
        (500, b"", "retry"),
        (500, b"\xff" + b"[" * 100_000, "retry"),
        (500, b"[" * 100_000, "retry"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_is_classified(status, body, recovery):
    error = refused(status, body)
    assert (error.status, error.recovery) == (status, recovery)
    assert pickle.loads(pickle.dumps(error)).to_details() == error.to_details()


def test_retry_after_in_each_form():
    def wait(**headers):
        return refused(
            429, {}, {k.replace("_", "-"): v for k, v in headers.items()}
        ).retry_after_seconds

    assert wait(retry_after="2") == 2
    assert wait(retry_after="2", retry_after_ms="1500") == 1.5
    assert 3000 < wait(retry_after=formatdate(time.time() + 3600, usegmt=True)) <= 3600
    assert [wait(retry_after=text) for text in ("soon", "nan", "-1")] == [None] * 3


def test_a_key_that_the_server_repeats_is_redacted():
    body = json.dumps({"error": {"message": f"Bad key {KEY}"}}).replace("/", "\\/")
    for error in (
        refused(401, body.encode(), {"x-echo": KEY}, api_key=KEY),
        read_bytes("responses", sse(body), headers={"api-key": KEY}).error,
    ):
        assert "Bad key [redacted]" in str(error)
        assert "123456" not in repr(error.to_details())


def test_a_message_is_one_safe_line_and_a_body_is_bounded():
    error = refused(500, b"a\n\x1b[2Jb" + b"x" * 3_000_000)
    assert str(error).isprintable()
    assert len(str(error)) < 2100
    assert len(error.body) == 2**20


NAMES = "error code type message metadata failed_statuses upstream_error details reason param"
JSON = st.recursive(
    st.sampled_from([None, True, 429, 1e400, "", "x", "\ud800"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(NAMES.split()), inner),
    max_leaves=12,
)


@given(JSON)
def test_any_body_gives_an_error_that_can_be_saved(body):
    details = error_from_response(500, {}, json.dumps(body).encode()).to_details()
    assert json.loads(json.dumps(details, ensure_ascii=False, allow_nan=False).encode()) == details


def test_a_body_that_is_compressed_twice_is_not_unpacked():
    body = gzip.compress(gzip.compress(says("responses", "Hi")))
    assert refused(200, body, {"content-encoding": "gzip, gzip"}).code == "invalid_response"
