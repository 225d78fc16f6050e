"""A run has one worker: a slow one keeps it, and one that was frozen cannot come back."""

import anyio
import pytest

from phaseo_async import AgentConflictError, ToolStarted
from tests.durability.shop import ONCE_EACH, SHORT_LEASE
from tests.durability.workers import stand_still, tell

pytestmark = pytest.mark.anyio


async def approve_and_stand_still(shop, when, entry):
    async def around(append, entries):
        if when == "before" and entry in entries:
            stand_still("there")
        answer = await append()
        if when == "after" and entry in entries:
            stand_still("there")
        return answer

    shop.intercept(around)
    await shop.approve()


@pytest.mark.parametrize(
    ("when", "entry", "lost"),
    [
        ("before", "call_started receipt", None),
        ("after", "call_started refund", "refund"),
        ("before", "call_finished refund", None),
    ],
    ids=["before its intent", "between intent and tool", "before its result"],
)
async def test_a_thawed_worker_appends_nothing_and_starts_no_tool(shop, workers, when, entry, lost):
    await shop.start()
    frozen = workers.start(approve_and_stand_still, shop.with_store(lease=SHORT_LEASE), when, entry)
    assert await frozen.hear() == "there"
    await frozen.freeze(shop.location)
    frozen.go()
    await shop.lapse()
    assert (await shop.resume()).status == "completed"
    journal = await shop.store.read("run")

    frozen.thaw()
    error = await frozen.hear()
    assert (type(error), error.code) == (AgentConflictError, "lease_lost")
    assert await shop.store.read("run") == journal
    assert dict(shop.effects()) == {name: 1 for name in ONCE_EACH if name != lost}


async def approve_slowly(shop):
    async def work_until_cancelled():
        tell("inside")
        try:
            await anyio.sleep_forever()
        finally:
            tell("cancelled")

    shop.inside["refund"] = work_until_cancelled
    await shop.approve()


async def test_a_thawed_workers_running_tool_is_cancelled(shop, workers):
    await shop.start()
    frozen = workers.start(approve_slowly, shop.with_store(lease=SHORT_LEASE))
    assert await frozen.hear() == "inside"
    await frozen.freeze(shop.location)
    await shop.lapse()

    async def thaw_it_in_mid_turn():
        frozen.thaw()
        assert await frozen.hear() == "cancelled"
        assert (await frozen.hear()).code == "lease_lost"

    shop.inside["receipt"] = thaw_it_in_mid_turn
    assert (await shop.resume()).status == "completed"
    assert shop.effects() == ONCE_EACH


async def test_a_thawed_worker_goes_on_if_nobody_took_its_run(shop, workers):
    await shop.start()
    slow = shop.with_store(lease=SHORT_LEASE)
    frozen = workers.start(approve_and_stand_still, slow, "after", "call_started refund")
    assert await frozen.hear() == "there"
    await frozen.freeze(shop.location)
    frozen.go()
    await shop.lapse()
    frozen.thaw()
    assert await frozen.hear() is None
    assert set((await shop.outcomes()).values()) == {"completed"}
    assert shop.effects() == ONCE_EACH


async def test_a_tool_that_outlasts_the_lease_keeps_it(shop):
    await shop.start()
    worker = shop.with_store(lease=2)

    async def fend_off_a_rival():
        deadline = anyio.current_time() + 1.5 * worker.store.lease
        while anyio.current_time() < deadline:
            await anyio.sleep(0.25)
            with pytest.raises(AgentConflictError):
                await shop.resume()
            assert await shop.store.list(interrupted=True) == []

    worker.inside["refund"] = fend_off_a_rival
    async with worker.store:
        assert (await worker.approve()).status == "completed"
    assert shop.effects() == ONCE_EACH


@pytest.mark.parametrize("nested", [False, True], ids=["agent", "sub-agent"])
async def test_a_suspended_run_is_free_at_once_and_loses_nothing(shop, nested):
    shop.nested = nested
    await shop.start()
    stream = shop.agent().continue_stream(run_id="run", approvals=[shop.refund_id], context="run")

    async def shut_down():
        stream.suspend()

    shop.inside["refund"] = shut_down
    assert (await stream.result()).status == "suspended"
    assert shop.effects()["receipt"] == 0
    assert [run.run_id for run in await shop.store.list(interrupted=True)] == ["run"]

    assert (await shop.resume()).status == "completed"
    assert set((await shop.outcomes()).values()) == {"completed"}
    assert shop.effects() == ONCE_EACH


async def test_an_approval_outlives_a_suspension_that_came_before_its_call(shop):
    await shop.start()
    stream = shop.agent().continue_stream(run_id="run", approvals=["refund"], context="run")
    async for event in stream:
        assert not isinstance(event, ToolStarted)
        stream.suspend()
    assert (await shop.store.summary("run")).status == "suspended"
    assert (await shop.resume()).status == "completed"
    assert shop.effects() == ONCE_EACH


async def test_a_released_lease_is_not_taken_for_a_lost_one(shop):
    """That would cut short an observer that is still busy with the last event."""
    seen = []

    async def slow_observer(event):
        if event.type == "run.waiting_for_human":
            await anyio.sleep(2 * SHORT_LEASE)
            seen.append(event.type)

    worker = shop.with_store(lease=SHORT_LEASE)
    async with worker.store:
        await worker.start(on_event=slow_observer)
    assert seen == ["run.waiting_for_human"]
