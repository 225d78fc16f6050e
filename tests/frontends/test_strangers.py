"""Bad input and other people's runs, on every front-end route."""

import json

import pytest

from .support import HOSTILE, REFUND, call

PATHS = ["/ag-ui", "/ai-sdk/v6", "/ai-sdk/v7"]


def message(path, chat="c1", text="Hi"):
    if path == "/ag-ui":
        said = {"id": "m", "role": "user", "content": text}
        return {"threadId": chat, "runId": "r", "messages": [said]}
    return {
        "id": chat,
        "messages": [{"id": "m", "role": "user", "parts": [{"type": "text", "text": text}]}],
    }


def approval(path, chat="c1"):
    if path == "/ag-ui":
        resume = {"interruptId": "call_1", "status": "resolved", "payload": {"approved": True}}
        return {"threadId": chat, "runId": "r", "messages": [], "resume": [resume]}
    part = {"type": "tool-refund", "state": "approval-responded"}
    part["approval"] = {"id": "call_1", "approved": True}
    return {"id": chat, "messages": [{"id": "m", "role": "assistant", "parts": [part]}]}


@pytest.fixture
def url(shop, serve):
    """A service on which Ann's run c1 waits for an approval, and must be left just so."""
    url = serve(shop.service())
    shop.model.add(REFUND)
    call("POST", f"{url}/runs", json={"input": "Refund me", "run_id": "c1"})
    before = call("GET", f"{url}/runs").json()
    assert before["runs"][0]["status"] == "waiting_for_human"
    yield url
    assert call("GET", f"{url}/runs").json() == before
    assert (shop.refunds, len(shop.model.requests)) == ([], 1)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("user", "status"), [("bob", 404), (None, 401)])
def test_a_stranger_can_neither_read_nor_move_a_run(url, path, user, status):
    responses = [
        call("POST", url + path, user, json=body)
        for body in (message(path), approval(path), message(path) | {"messages": []})
    ]
    if path != "/ag-ui":
        responses += [call("GET", f"{url}{path}/c1/{end}", user) for end in ("stream", "messages")]
    assert {response.status_code for response in responses} == {status}


@pytest.mark.parametrize("path", PATHS)
def test_a_form_post_can_neither_start_nor_approve(url, path):
    for body in (message(path, "c2"), approval(path)):
        for kind in ("text/plain", "application/x-www-form-urlencoded", "multipart/form-data"):
            headers = {"content-type": kind, "origin": "http://elsewhere.invalid"}
            response = call("POST", url + path, headers=headers, content=json.dumps(body))
            assert response.status_code == 415


@pytest.mark.parametrize("path", PATHS)
def test_bad_bodies_get_a_clear_4xx(url, path):
    cases = [
        (b"{", 400),
        (b"\xff", 400),
        (b"[]", 422),
        (b"", 422),
        (message(path, "c2") | {"messages": "Hi"}, 422),
        (message(path, "c2") | {"messages": []}, 422),
        (message(path, "c2", 7), 422),
        (message(path, "c2", " \n"), 422),
        (message(path, "c2", "x" * 100_000), 413),
        (approval(path, "c2"), 404),
        *((message(path, chat), 422) for chat in ("", "..", "a/b", "c2\n", "\0", "x" * 129, 7)),
    ]
    for body, status in cases:
        content = body if isinstance(body, bytes) else json.dumps(body)
        headers = {"content-type": "application/json"}
        response = call("POST", url + path, headers=headers, content=content)
        assert response.status_code == status, content[:200]
        assert response.json()["error"]["message"]


def test_an_unknown_version_names_the_known_ones(url):
    response = call("POST", f"{url}/ai-sdk/v5", json=message("/ai-sdk/v5", "c2"))
    assert response.status_code == 404
    assert "/ai-sdk/v7" in response.json()["error"]["message"]


@pytest.mark.parametrize("path", PATHS)
def test_text_cannot_break_out_of_its_frame(shop, serve, path):
    shop.model.add(HOSTILE)
    response = call("POST", serve(shop.service()) + path, json=message(path, text=HOSTILE))
    lines = [line for line in response.text.splitlines() if line not in ("", "data: [DONE]")]
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert "".join(chunk.get("delta", "") for chunk in chunks) == HOSTILE
