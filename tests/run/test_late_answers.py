"""A store's answer may be out of date by the time that it arrives."""

import anyio
import pytest

from phaseo_async import Agent, AgentConflictError
from phaseo_async.stores import MemoryStore
from phaseo_async.testing import Call, FakeGateway
from tests.run.support import counting

pytestmark = pytest.mark.anyio

LEASE = 0.1


class SlowLine:
    """From the intent of a call on, the store acts at once but its answers are held up."""

    def __init__(self, store):
        self._store = store
        self._intent_is_saved = False
        self.renewing = anyio.Event()
        self.deliver = anyio.Event()

    def __getattr__(self, name):
        return getattr(self._store, name)

    async def append(self, run_id, entries, **terms):
        answer = await self._store.append(run_id, entries, **terms)
        if b"call_started" in entries[-1]:
            await anyio.sleep(LEASE)
            self._intent_is_saved = True
        return answer

    def subscribe(self, channel):
        return self

    async def __aenter__(self):
        await anyio.sleep_forever()  # Keeps the periodic renewals out of it.

    async def __aexit__(self, *exception):
        pass

    async def renew(self, run_id, holder):
        answer = await self._store.renew(run_id, holder)
        if self._intent_is_saved:
            self.renewing.set()
            await self.deliver.wait()
        return answer


async def test_a_renewal_that_arrives_after_a_takeover_starts_no_tool():
    pay, paid = counting("pay")
    store = MemoryStore(lease=LEASE)
    line = SlowLine(store)
    agent = Agent("a", tools=[pay], client=FakeGateway(Call("pay"), "Checked"), state=store)

    async def take_over():
        await line.renewing.wait()
        await anyio.sleep(LEASE * 1.5)
        assert (await agent.continue_run(run_id="run")).output == "Checked"
        line.deliver.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(take_over)
        with pytest.raises(AgentConflictError) as caught:
            await agent.run("Pay", run_id="run", state=line)
    assert (caught.value.code, paid) == ("lease_lost", [])
