"""The fake's own guards."""

import httpx
import pytest

from phaseo_async import AgentConfigError
from phaseo_async.testing import Drop, FakeHostedService, HostedFailure, HttpError, Stall

BETA = {"OpenAI-Beta": "agents=v1"}


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: FakeHostedService([Stall(), "Never"]),
        lambda: FakeHostedService(HttpError(500)),
        lambda: FakeHostedService().fail("events", Drop()),
        lambda: FakeHostedService().fail("submit", 500),
        lambda: HostedFailure("x", layer="request"),
    ],
)
def test_a_script_that_cannot_be_played_is_refused(mistake):
    with pytest.raises(AgentConfigError):
        mistake()


def test_verify_names_what_was_left_over():
    with pytest.raises(AssertionError, match=r"1 turn.*1 fault\(s\) of submit"):
        FakeHostedService("Unused").fail("submit", Drop()).verify()


def test_it_refuses_what_the_service_would(fake, url):
    fake.add(Stall())
    with httpx.Client(base_url=url, headers=BETA) as http:
        body = {"agent": {"model": "m"}}
        assert http.post("/agents/sessions", json=body).json()["error"]["param"] == "input"
        path = (
            "/agents/sessions/"
            + http.post("/agents/sessions", json=body | {"input": "Hi"}).json()["id"]
        )
        message = {"type": "agent.session.input.message", "input": [{"content": []}]}
        assert http.post(f"{path}/events", json={"events": [message]}).status_code == 409
        assert http.post(f"{path}/events", content=b"{").status_code == 400
        assert http.get(f"{path}/items", params={"limit": 101}).status_code == 400
        assert (
            http.get(path, headers={"OpenAI-Beta": "x"}).json()["error"]["code"] == "invalid_beta"
        )
