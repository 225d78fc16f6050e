"""The saved results here are written from a description of the format, not recorded from it."""

import json
from datetime import UTC, datetime

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phaseo_async import (
    Agent,
    AgentConflictError,
    AgentStateError,
    AgentStoreError,
    RunResult,
    Tool,
    Usage,
    tool,
)
from phaseo_async.stores import SQLiteStore
from phaseo_async.testing import FakeGateway

pytestmark = pytest.mark.anyio
load = RunResult.from_phaseo_agent

STAMP = "2026-03-01T10:00:05+00:00"


def message(role, content="", **fields):
    blank = {"tool_calls": None, "tool_call_id": None, "name": None, "is_error": None}
    return {"role": role, "content": content, **blank, **fields}


def call(id, cents=5, name="pay"):
    return {"id": id, "name": name, "input": {"cents": cents}}


def asks(*calls):
    return message("assistant", tool_calls=list(calls))


def result(id, content="paid", **fields):
    return message("tool", content, tool_call_id=id, name="pay", **fields)


def pending(call, kind="approval", started=None):
    return {"call": call, "kind": kind, "reason": "Needs a person", "execution_started_at": started}


def saved(status, *history, waits=None, steps=None, output=None, **run):
    messages = [message("system", "Be kind."), message("user", "Refund me"), *history]
    usage = {"input_tokens": 30, "output_tokens": 9, "cached_tokens": 0, "total_tokens": 39}
    step = {"status": "checkpointed", "model": "old", "usage": {"prompt_tokens": 10}}
    pause = {"reason": "Check", "payload": {"a": 1}, "requested_at": STAMP, "kind": "manual"}
    responses = [m for m in messages if m["role"] == "assistant"]
    return {
        "run": {
            "id": "old-run",
            "agent_id": "shop",
            "status": status,
            "input": "Refund me",
            "context": {"token": "hunter2"},
            "messages": messages,
            "result": output,
            "error": None,
            "pause": None if waits is None else {**pause, "pending_tool_calls": waits},
            "stop_reason": None,
            "step_count": len(responses),
            "created_at": "2026-03-01T10:00:00Z",
            "updated_at": STAMP,
            "next_turn_params": None,
            **run,
        },
        "steps": [step] * len(responses) if steps is None else steps,
        "output": output,
        "messages": messages,
        "usage": {**usage, "cost": 0.25},
    }


def paused(*waits, history=(), results=(), status="waiting_for_human", **run):
    calls = [call(done["tool_call_id"]) for done in results] + [w["call"] for w in waits]
    return saved(status, *history, asks(*calls), *results, waits=list(waits), **run)


class Shop:
    """Its tool is idempotent, which must not be enough to run a started call again."""

    def __init__(self, *, gated=True, **options):
        self.paid = []

        @tool(require_approval=gated, idempotent=True)
        async def pay(cents: int):
            self.paid.append(cents)
            return "paid"

        self.model = FakeGateway("Done", repeat=True)  # It refuses an invalid history.
        tools = [pay, Tool("ask", "", {"type": "object"})]
        self.agent = Agent(
            "shop", client=self.model, instructions="Be kind.", tools=tools, **options
        )

    async def continue_(self, data, **answers):
        done = await self.agent.continue_run(run=load(data), **answers)
        assert done.status == "completed"
        return self.model.requests[-1]


async def test_a_completed_run_keeps_its_facts_and_takes_the_next_message():
    failure = result("b", '{"error":"No funds"}', is_error=True)
    history = asks(call("a"), call("b")), result("a"), failure, message("assistant", '{"ok":1}')
    data = saved("completed", *history, output={"ok": 1})
    run = load(data, owner="ada")

    assert (run.run_id, run.owner, run.output, run.text) == (
        "old-run",
        "ada",
        {"ok": 1},
        '{"ok":1}',
    )
    assert run.usage == Usage(input_tokens=30, output_tokens=9, total_tokens=39, cost=0.25)
    assert [(step.model, step.usage.input_tokens) for step in run.steps] == [("old", 10)] * 2
    assert [done.error for done in run.steps[0].tool_results] == [None, "No funds"]
    assert [m.text for m in run.messages] == [m["content"] for m in data["messages"]]
    assert run.created_at == datetime(2026, 3, 1, 10, tzinfo=UTC)
    assert RunResult.from_json(run.to_json()) == run
    assert "hunter2" not in run.to_json()

    shop = Shop(gated=False)
    request = await shop.continue_(data, human_input="Thanks")
    assert (request.instructions, request.user_text, shop.paid) == ("Be kind.", "Thanks", [])


async def test_each_kind_of_pending_call_is_answered_and_finished_ones_stay():
    waits = pending(call("b", 7)), pending(call("c")), pending(call("d", name="ask"), "manual")
    data, shop = paused(*waits, results=[result("a", "earlier")]), Shop()
    with pytest.raises(AgentStateError, match="Missing approval decision"):
        await shop.continue_(data, human_input="Never mind")
    request = await shop.continue_(data, approvals=["b"], rejections=["c"], tool_outputs={"d": "x"})
    rejected = '{"error":"Tool call rejected by human"}'
    assert request.tool_results == {"a": "earlier", "b": "paid", "c": rejected, "d": "x"}
    assert shop.paid == [7]


def test_the_old_name_of_a_manual_pause_is_translated():
    assert load(paused(pending(call("a", name="ask"), "manual"))).pause.kind == "manual_tool"


@pytest.mark.parametrize("gated", [True, False])
async def test_a_call_stamped_as_started_never_runs(gated):
    data = paused(pending(call("a", 1), started=STAMP), pending(call("b", 2)))
    shop = Shop(gated=gated)
    assert [waiting.call.id for waiting in load(data).pause.pending_tool_calls] == ["b"]
    with pytest.raises(AgentStateError, match="a is not pending"):
        await shop.continue_(data, approvals=["a", "b"])
    request = await shop.continue_(data, approvals=["b"])
    assert "outcome unknown" in request.tool_results["a"]
    assert shop.paid == [2]


async def test_a_pause_whose_calls_had_all_started_goes_on_with_no_answer():
    data, shop = paused(pending(call("a"), started=STAMP)), Shop(gated=False)
    assert load(data).status == "suspended"
    assert "outcome unknown" in (await shop.continue_(data)).tool_results["a"]
    assert shop.paid == []


@pytest.mark.parametrize("status", ["running", "waiting_for_tools", "failed", "cancelled"])
async def test_an_interrupted_run_repeats_nothing(status):
    shop = Shop(gated=False)
    for data in (saved(status, asks(call("b"))), paused(pending(call("b")), status=status)):
        assert "outcome unknown" in (await shop.continue_(data)).tool_results["b"]
    serial = paused(pending(call("a"), started=STAMP), pending(call("b")), status=status)
    assert "was not run" in (await shop.continue_(serial)).tool_results["b"]
    assert shop.paid == []


async def test_feedback_on_a_review_does_not_run_the_calls_under_review():
    data, shop = saved("waiting_for_human", asks(call("a")), waits=[]), Shop(gated=False)
    assert (load(data).pause.kind, load(data).pause.payload) == ("human_review", {"a": 1})
    request = await shop.continue_(data, human_input="Do not pay")
    assert "was not run" in request.tool_results["a"]
    assert (request.messages[-1].text, shop.paid) == ("Do not pay", [])


async def test_a_reviewed_answer_can_be_accepted():
    shop = Shop(human_review=lambda info: "Check")
    run = load(saved("waiting_for_human", message("assistant", "Draft"), waits=[]))
    assert (await shop.agent.continue_run(run=run, accept=True)).output == "Draft"


async def test_a_failed_request_is_made_again_and_an_old_answer_does_not_pass_for_its_own():
    steps = [{"status": "checkpointed"}, {"status": "failed", "error": "503"}]
    history = message("assistant", "Hello"), message("user", "Well?")
    data = saved("failed", *history, steps=steps, error="503")
    assert load(data).error == "503"
    assert (await Shop().continue_(data)).user_text == "Well?"
    assert (await Shop().continue_(saved("failed"))).user_text == "Refund me"


@pytest.mark.parametrize("steps", [None, []])
async def test_calls_that_an_earlier_message_discarded_get_a_result(steps):
    history = asks(call("a")), message("user", "Never mind"), message("assistant", "Fine")
    shop = Shop(gated=False)
    request = await shop.continue_(saved("completed", *history, steps=steps), human_input="Hi")
    assert "outcome unknown" in request.tool_results["a"]
    assert shop.paid == []


async def test_a_late_click_on_a_reused_id_approves_nothing():
    data, shop = paused(pending(call("a", 9)), history=[asks(call("a")), result("a")]), Shop()
    with pytest.raises(AgentStateError):
        await shop.continue_(data, approvals=["a"])
    await shop.continue_(data, approvals=[load(data).pause.pending_tool_calls[0].call.id])
    assert shop.paid == [9]


async def test_held_messages_and_next_turn_params_carry_over():
    params = {"model": "careful", "tools": [{"id": "ask", "execute": print}]}
    data = paused(pending(call("b")), results=[result("a")], next_turn_params=params)
    data["run"]["pause"]["continuation_messages"] = [message("user", "And hurry")]
    request = await Shop().continue_(data, approvals=["b"])
    assert (request.model, request.tools) == ("careful", ["ask"])
    assert request.messages[-1].text == "And hurry"


async def test_with_a_store_copies_loaded_apart_pay_once(tmp_path):
    store, conflicts = SQLiteStore(tmp_path / "runs.db"), []
    shop = Shop(state=store)

    async def approve():
        try:
            await shop.continue_(paused(pending(call("a"))), approvals=["a"])
        except AgentConflictError as error:
            conflicts.append(error)

    async with anyio.create_task_group() as tasks:
        for _ in range(10):
            tasks.start_soon(approve)
    await approve()
    assert (shop.paid, len(conflicts)) == ([5], 10)
    assert (await store.load("old-run")).status == "completed"
    await store.aclose()


def test_every_form_of_the_same_data_gives_the_same_run():
    data = paused(pending(call("a")), input="\ud800")
    text = json.dumps(data, indent=2).replace("\n", "\r\n")
    live = {**data, "run": {**data["run"], "context": object(), "created_at": 1772359200000}}
    forms = (data, text, f"\ufeff{text}\n", text.encode("utf-8-sig"), live)
    assert len({load(form).to_json() for form in forms}) == 1


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        ("{", "Expecting"),
        ([], "dataclasses.asdict"),
        (saved("asleep"), "run.status"),
        (saved("completed"), "no response"),
        (saved("waiting_for_human", asks(call("a"))), "no pause"),
        (saved("waiting_for_human", asks(call("a")), waits=[pending(call("z"))]), "call z"),
    ],
)
def test_other_data_is_refused_with_the_reason(data, reason):
    with pytest.raises(AgentStoreError, match=reason):
        load(data)


IDS = st.sampled_from("ab")
MESSAGES = st.one_of(
    st.just(message("user", "More")),
    st.just(message("assistant", "Text")),
    st.lists(IDS.map(call), min_size=1, max_size=3).map(lambda calls: asks(*calls)),
    IDS.map(result),
)


@given(
    status=st.sampled_from(["waiting_for_human", "running", "failed", "completed", "stopped"]),
    history=st.lists(MESSAGES, max_size=6),
    waits=st.lists(st.builds(pending, IDS.map(call), started=st.sampled_from([None, STAMP]))),
    steps=st.sampled_from([None, []]),
)
def test_whatever_loads_continues_and_runs_only_what_is_approved(status, history, waits, steps):
    data, shop = saved(status, *history, waits=waits, steps=steps), Shop(gated=False)
    try:
        pause = load(data).pause
    except AgentStoreError as error:
        assert "Not a result saved by" in str(error)  # noqa: PT017
        return
    ids = [waiting.call.id for waiting in pause.pending_tool_calls] if pause else []
    anyio.run(lambda: shop.continue_(data, approvals=ids, human_input="Go on"))
    assert len(shop.paid) == len(ids) <= sum(not w["execution_started_at"] for w in waits)
