"""A service that says less than the fake does. What it has saved is the truth."""

import pytest

from phaseo_async.testing import Call, Wait
from phaseo_async.testing._hosted.streams import Broadcast

from .support import collect, counting, shown

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def hush(monkeypatch):
    """Leave out the events whose names begin so, and the given fields of the others."""
    send = Broadcast.send
    monkeypatch.setattr("phaseo_async.hosted._watch._GRACE_SECONDS", 0.05)

    def leave_out(*names, fields=()):
        def quietly(self, event):
            if not event["type"].removeprefix("agent.session.").startswith(names):
                send(self, {name: value for name, value in event.items() if name not in fields})

        monkeypatch.setattr(Broadcast, "send", quietly)

    return leave_out


async def pay_once(fake, client):
    pay, paid = counting("pay")
    fake.add([Wait(0.05), "Paying. ", Call("pay"), Wait(0.05), "Paid."])
    session = await client.create_session(model="m", tools=[pay])
    events, result = await collect(session.stream("Pay", timeout=40))
    assert (shown(events), result.output) == ("Paying. Paid.", "Paid.")
    assert (paid, fake.messages) == ([0], ["Pay"])


@pytest.mark.parametrize("names", ["turn.item", "turn.item.done", "turn.item turn.output_text"])
async def test_items_that_were_not_announced_are_read(fake, client, hush, names):
    hush(*names.split())
    await pay_once(fake, client)
