import pickle

import httpx
import pytest

from phaseo_async import AgentConfigError, AgentGatewayError
from phaseo_async.models import GatewayClient, Limits

from .support import Wired, list_ids, refusal

KEY = "sk-secret-123456"


def sent(**options):
    wired = Wired(**options)
    wired.read()
    return wired.requests[0]


def test_the_gateway_needs_a_key():
    with pytest.raises(AgentConfigError, match=r"^PHASEO_API_KEY is required"):
        GatewayClient()


def test_a_pasted_key_and_url_just_work(monkeypatch):
    monkeypatch.setenv("PHASEO_API_KEY", f"{KEY}\r\n")
    monkeypatch.setenv("PHASEO_BASE_URL", " http://model.test/v1/\n")
    request = sent(base_url=None)
    assert request.url == "http://model.test/v1/responses"
    assert request.headers["authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    ("url", "gets_key"),
    [
        ("https://eu.phaseo.app/v1", True),
        ("http://mine.test/v1/", True),
        ("http://mine.test:81/v1", False),
        ("https://notphaseo.app/v1", False),
        ("https://phaseo.app.model.test/v1", False),
        ("https://model.test/phaseo.app", False),
    ],
)
def test_the_environments_key_goes_only_where_it_belongs(monkeypatch, url, gets_key):
    monkeypatch.setenv("PHASEO_API_KEY", KEY)
    monkeypatch.setenv("PHASEO_BASE_URL", "http://mine.test/v1")
    assert ("authorization" in sent(base_url=url).headers) == gets_key


def test_the_environments_key_is_not_sent_to_the_gateway_in_the_clear(monkeypatch):
    monkeypatch.setenv("PHASEO_API_KEY", KEY)
    with pytest.raises(AgentConfigError, match="only over https"):
        GatewayClient(base_url="http://api.phaseo.app/v1")


@pytest.mark.parametrize(
    ("url", "names"),
    [
        ("https://api.anthropic.com", {"x-api-key"}),
        ("https://api.phaseo.app/v1", {"authorization"}),
        ("http://model.test/v1", {"x-api-key", "authorization"}),
    ],
)
def test_messages_authenticates_as_each_server_wants(url, names):
    request = sent(api="messages", api_key=KEY, base_url=url)
    assert {name for name, value in request.headers.items() if KEY in value} == names
    assert (request.url.path, request.headers["anthropic-version"]) == (
        "/v1/messages",
        "2023-06-01",
    )


def test_given_headers_replace_ours():
    assert sent(headers={"User-Agent": "shop\n"}).headers.get_list("user-agent") == ["shop"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("api", "completions"),
        ("api_key", f"{KEY} x"),
        ("api_key", KEY.encode()),
        ("base_url", "localhost:8080"),
        ("base_url", KEY),
        ("base_url", f"http://me:{KEY}@model.test"),
        ("base_url", f"http://model.test?key={KEY}"),
        ("base_url", "http://model.test:99999"),
        ("headers", {"x": f"{KEY}\r\ny: 1"}),
        ("idle_timeout", 0),
        ("transport", "curl"),
        ("http_client", httpx.Client),
        ("limits", {}),
        ("model", " "),
        ("temperature", 3),
        ("max_output_tokens", 0),
        ("reasoning", "high"),
        ("request_options", {"stream": False}),
    ],
)
def test_a_bad_setting_is_named_at_once_without_showing_a_key(name, value):
    with pytest.raises(AgentConfigError, match=name.removesuffix("s")) as caught:
        GatewayClient(**{"base_url": "http://model.test/v1", name: value})
    assert KEY not in str(caught.value)


def test_a_bad_limit():
    with pytest.raises(AgentConfigError, match=r"Limits\.tool_calls"):
        Limits(tool_calls=0)


def test_a_client_does_not_give_its_key_away():
    client = GatewayClient(KEY)
    assert KEY not in repr(client)
    with pytest.raises(TypeError, match="holds a key"):
        pickle.dumps(client)


def test_the_gateways_models_are_paged_by_offset():
    pages = ({"offset": n, "total": 2, "models": [{"id": f"m{n}"}]} for n in range(2))
    wired = Wired(*(refusal(200, page) for page in pages))
    assert list_ids(wired.client, provider=["a", "b"]) == ["m0", "m1"]
    assert dict(wired.requests[1].url.params) == {"provider": "a,b", "offset": "1"}


def test_a_server_that_ignores_paging_is_not_asked_for_ever():
    wired = Wired(*(refusal(200, {"data": [{"id": "a"}], "has_more": True}) for _ in range(2)))
    assert list_ids(wired.client) == ["a"]
    assert wired.requests[1].url.params["after_id"] == "a"


def test_a_page_that_is_no_list_of_models():
    with pytest.raises(AgentGatewayError, match="not a list of models"):
        list_ids(Wired(refusal(200, b"<html>")).client)
