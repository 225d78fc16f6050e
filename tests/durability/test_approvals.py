"""However many people click, and however late, an approved call runs once."""

from collections import Counter

import anyio
import pytest

from phaseo_async import Agent, AgentConflictError, AgentStoreError, tool
from phaseo_async.testing import Call, FakeGateway
from tests.durability.shop import ONCE_EACH
from tests.durability.workers import stand_still

pytestmark = pytest.mark.anyio

both_shapes = pytest.mark.parametrize("nested", [False, True], ids=["agent", "sub-agent"])


async def click(answer, **options):
    try:
        return (await answer(**options)).status
    except AgentConflictError as error:
        return "began, and lost" if error.code == "lease_lost" else "conflict"


async def click_together(answers):
    outcomes = []

    async def one(answer):
        outcomes.append(await click(answer))

    async with anyio.create_task_group() as tasks:
        for answer in answers:
            tasks.start_soon(one, answer)
    return Counter(outcomes)


@both_shapes
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_twenty_tasks_approve_at_once(shop, nested):
    shop.nested = nested
    await shop.start()
    assert await click_together([shop.approve] * 20) == {"completed": 1, "conflict": 19}
    assert shop.effects() == ONCE_EACH


async def click_on_a_signal(shop):
    """It has read the pause and is about to answer it, which is the closest that a race can be."""
    waited = False

    async def wait_once(append, entries):
        nonlocal waited
        if not waited:
            waited = True
            stand_still("ready")
        return await append()

    shop.intercept(wait_once)
    return await click(shop.approve)


@both_shapes
async def test_six_processes_approve_at_once(shop, workers, nested):
    shop.nested = nested
    await shop.start()
    clickers = [workers.start(click_on_a_signal, shop) for _ in range(6)]
    assert [await clicker.hear() for clicker in clickers] == ["ready"] * 6
    for clicker in clickers:
        clicker.go()
    outcomes = Counter([await clicker.hear() for clicker in clickers])
    assert outcomes == {"completed": 1, "conflict": 5}
    assert shop.effects() == ONCE_EACH


async def test_a_process_that_read_the_pause_long_ago_cannot_answer_it(shop, workers):
    await shop.start()
    slow = workers.start(click_on_a_signal, shop)
    assert await slow.hear() == "ready"
    await shop.approve()
    slow.go()
    assert await slow.hear() == "conflict"
    assert shop.effects() == ONCE_EACH


async def test_of_approvals_and_rejections_at_once_one_decides(shop):
    await shop.start()
    answers = [lambda: shop.resume(rejections=["refund"]), shop.approve] * 10
    assert await click_together(answers) == {"completed": 1, "conflict": 19}
    decided = (await shop.outcomes())["refund"], shop.effects()["refund"]
    assert decided in [("completed", 1), ("rejected", 0)]


async def test_clicks_that_all_had_to_retry_do_not_take_the_winners_save_for_their_own(shop):
    await shop.start()
    failed = set()

    async def fail_each_task_once(append, entries):
        task = anyio.get_current_task().id
        if entries[0] == "turn_started" and task not in failed:
            failed.add(task)
            raise AgentStoreError("The connection was reset")
        return await append()

    shop.intercept(fail_each_task_once)
    assert await click_together([shop.approve] * 20) == {"completed": 1, "conflict": 19}
    assert len(failed) > 1
    assert shop.effects() == ONCE_EACH


async def test_an_old_result_cannot_be_approved_again(shop):
    paused, agent = await shop.start(), shop.agent()
    await agent.continue_run(run=paused, approvals=["refund"], context="run")
    with pytest.raises(AgentConflictError):
        await agent.continue_run(run=paused, approvals=["refund"], context="run")
    assert shop.effects() == ONCE_EACH


async def status_after(method):
    return (await method()).status


@both_shapes
async def test_each_turn_may_be_in_a_new_process(shop, workers, nested):
    shop.nested = nested
    assert await workers.start(status_after, shop.start).hear() == "waiting_for_human"
    assert shop.effects()["refund"] == 0
    assert await workers.start(status_after, shop.approve).hear() == "completed"
    again = await workers.start(status_after, shop.approve).hear()
    assert (type(again), again.code) == (AgentConflictError, "already_answered")
    assert shop.effects() == ONCE_EACH


@pytest.mark.parametrize("shape", ["agent", "sub-agent", "a new sub-agent each time"])
async def test_a_late_click_never_approves_a_new_call_with_a_reused_id(shop, shape):
    paid = []

    @tool(require_approval=True)
    async def refund(cents: int):
        """Pay."""
        paid.append(cents)

    small, large = (Call("refund", {"cents": cents}, id="call_0") for cents in (1, 1_000_000))
    delegate = Call("billing", {"input": "Refund it"}, id="call_0")
    script = {
        "agent": [small, large],
        "sub-agent": [delegate, small, large, "Paid"],
        "a new sub-agent each time": [delegate, small, "Paid", delegate, large, "Paid"],
    }[shape]
    billing = Agent("billing", tools=[refund]).as_tool(name="billing", description="Refunds.")
    client = FakeGateway(*script, "Done")
    agent = Agent("support", tools=[refund, billing], client=client, state=shop.store)

    [old] = (await agent.run("It broke", run_id="run")).pause.pending_tool_calls
    second = await agent.continue_run(run_id="run", approvals=[old.call.id])
    [new] = second.pause.pending_tool_calls
    before = await shop.store.read("run")
    with pytest.raises(AgentConflictError, match="already answered"):
        await agent.continue_run(run_id="run", approvals=[old.call.id])
    assert (paid, await shop.store.read("run")) == ([1], before)

    await agent.continue_run(run_id="run", approvals=[new.call.id])
    assert paid == [1, 1_000_000]
