"""`cancel_run` ends a run by its id, wherever the run is."""

from contextlib import suppress

import anyio
import pytest

from phaseo_async import AgentRunNotFoundError, AgentStateError, AgentTimeoutError
from phaseo_async.stores import cancel_run
from phaseo_async.testing import FakeGateway, Wait
from tests.durability.shop import ONCE_EACH, SHORT_LEASE
from tests.durability.workers import stand_still, tell

pytestmark = pytest.mark.anyio


async def approve_and_hang(shop, deaf=False):
    async def hang():
        (stand_still if deaf else tell)("inside")
        await anyio.sleep_forever()

    shop.inside["refund"] = hang
    return (await shop.approve()).status


async def test_a_run_in_another_process_is_cancelled_without_waiting_for_a_renewal(shop, workers):
    await shop.start()
    worker = workers.start(approve_and_hang, shop.with_store(lease=3600))
    assert await worker.hear() == "inside"
    await anyio.sleep(0.5)  # By now it is usually listening, which is the path to try.
    assert (await cancel_run(shop.store, "run")).status == "cancelled"
    assert await worker.hear() == "cancelled"

    assert (await shop.resume()).status == "completed"
    assert (await shop.outcomes())["refund"] == "unknown"
    assert shop.effects() == ONCE_EACH


async def test_a_request_that_timed_out_still_stands(shop, workers):
    await shop.start()
    worker = workers.start(approve_and_hang, shop.with_store(lease=3600), True)
    assert await worker.hear() == "inside"
    with pytest.raises(AgentTimeoutError, match="still going after 1s"):
        await cancel_run(shop.store, "run", timeout=1)
    worker.go()
    assert await worker.hear() == "cancelled"


async def test_a_run_whose_worker_died_is_cancelled_once_its_lease_lapses(shop, workers):
    await shop.start()
    worker = workers.start(approve_and_hang, shop.with_store(lease=SHORT_LEASE))
    assert await worker.hear() == "inside"
    worker.kill()
    result = await cancel_run(shop.store, "run", reason="Fraud")
    assert (result.status, result.error) == ("cancelled", "Fraud")
    assert await shop.store.list(interrupted=True) == []


@pytest.mark.parametrize("nested", [False, True], ids=["agent", "sub-agent"])
async def test_a_cancelled_pause_can_never_be_approved(shop, nested):
    shop.nested = nested
    await shop.start()
    assert (await cancel_run(shop.store, "run")).status == "cancelled"
    with pytest.raises(AgentStateError, match="refund"):
        await shop.approve()
    assert (await shop.resume()).status == "completed"
    assert shop.effects()["refund"] == 0


async def test_a_cancellation_that_races_an_approval_leaves_one_story(shop):
    async def approve(run_id):
        with suppress(AgentStateError):
            await shop.approve(run_id)

    for head_start in range(8):
        run_id = str(head_start)
        await shop.start(run_id)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(approve, run_id)
            await anyio.sleep(head_start / 1000)
            result = await cancel_run(shop.store, run_id)
        assert result.status == (await shop.store.load(run_id)).status
        await shop.resume(run_id)
        story = (await shop.outcomes(run_id))["refund"], shop.effects(run_id)["refund"]
        assert story in [("not_run", 0), ("unknown", 1), ("completed", 1)]


async def test_the_message_after_a_cancellation_is_not_cancelled_too(shop):
    returned = anyio.Event()
    fake = FakeGateway([Wait(3600)], [Wait(returned), "Hello again"])
    results = []

    async def chat():
        results.append(await shop.start(client=fake))
        results.append(await shop.resume(client=fake, human_input="Hello?"))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(chat)
        await fake.wait_for_requests()
        assert (await cancel_run(shop.store, "run")).status == "cancelled"
        returned.set()
    assert [result.status for result in results] == ["cancelled", "completed"]


async def test_a_finished_run_is_unchanged_and_an_unknown_one_is_an_error(shop):
    await shop.finish()
    journal = await shop.store.read("run")
    assert (await cancel_run(shop.store, "run")).status == "completed"
    assert await shop.store.read("run") == journal
    with pytest.raises(AgentRunNotFoundError, match="Run nobody not found"):
        await cancel_run(shop.store, "nobody")
