"""Every kind of pause, and the answers that are refused."""

import anyio
import pytest

from phaseo_async import (
    Agent,
    AgentConfigError,
    AgentConflictError,
    AgentSchemaValidationError,
    AgentStateError,
    Approval,
    Rejection,
    RunResult,
    Tool,
    tool,
)
from phaseo_async.stores import MemoryStore, cancel_run
from phaseo_async.testing import Call, FakeGateway, Say, Stall
from tests.run.support import Saves, collect, counting, error_of, of_type, pending_ids, types

pytestmark = pytest.mark.anyio


class Desk:
    """A step with an automatic call, one that needs approval and one that needs an output."""

    def __init__(self, **options):
        self.look, self.lookups = counting("look", "found")
        self.pay, self.payments = counting("pay", "paid", require_approval=True)
        self.ask = Tool("ask", "Ask.", {}, output_type=int)
        self.fake = FakeGateway([Call(n, id=n) for n in ("pay", "look", "ask")], "Done")
        self.store = MemoryStore()
        self.agent = self.deploy([self.look, self.pay, self.ask], **options)

    def deploy(self, tools, **options):
        return Agent("a", client=self.fake, tools=tools, state=self.store, **options)

    async def pause(self):
        self.paused = await self.agent.run("hi", run_id="r")
        return self

    async def refused(self, agent=None, **answers):
        events, error = await collect((agent or self.agent).continue_stream(run_id="r", **answers))
        assert (events, self.payments) == ([], [])
        assert await self.store.load("r") == self.paused == error.result
        return error


async def test_a_mixed_step_runs_what_it_can_and_pauses_for_the_rest():
    desk = Desk()
    events, _ = await collect(desk.agent.stream("hi", run_id="r"))
    ending = ["tool.completed", "step.completed", "checkpoint.saved", "run.waiting_for_human"]
    assert types(events)[-4:] == ending
    pause = (await desk.store.load("r")).pause
    assert (pause.kind, pause.reason) == ("tool_approval", "Pending tool calls require input")
    assert [(p.call.id, p.kind, p.reason) for p in pause.pending_tool_calls] == [
        ("pay", "approval", "Tool requires approval"),
        ("ask", "manual", "Tool requires manual execution"),
    ]
    assert (desk.lookups, desk.payments) == ([0], [])

    stream = desk.agent.continue_stream(
        run_id="r", approvals=["pay"], tool_outputs={"ask": 5}, human_input="Go", decided_by="staff"
    )
    events, _ = await collect(stream)
    assert (events[0].type, events[0].previous_status) == ("run.resumed", "waiting_for_human")
    assert {event.step_index for event in of_type(events, "tool.completed")} == {0}
    assert [m.text for m in desk.fake.requests[1].messages[2:]] == ["paid", "found", "5", "Go"]
    results = (await stream.result()).steps[0].tool_results
    assert [result.decided_by for result in results] == ["staff", None, "staff"]
    assert (desk.lookups, desk.payments) == ([0], [0])


ASK = {"tool_outputs": {"ask": 5}}


@pytest.mark.parametrize(
    ("answers", "kind", "message"),
    [
        ({}, AgentStateError, "Missing approval decision for tool call pay"),
        ({"human_input": "yes"}, AgentStateError, "Missing approval decision for tool call pay"),
        ({"approvals": ["pay"]}, AgentStateError, "Missing output for tool call ask"),
        ({"approvals": ["pay", "ask"]}, AgentStateError, "Missing output for tool call ask"),
        ({"tool_outputs": {"pay": 1, "ask": 5}}, AgentStateError, "Missing approval decision"),
        ({"approvals": ["pay", "x"], **ASK}, AgentStateError, "Tool call x is not pending"),
        ({"approvals": ["pay", "look"], **ASK}, AgentStateError, "Tool call look is not pending"),
        ({"approvals": ["pay"], "rejections": ["pay"]}, AgentStateError, "Tool call pay has more"),
        ({"approvals": ["pay"], "accept": True, **ASK}, AgentStateError, "Run r is not waiting"),
        ({"approvals": "pay"}, AgentConfigError, "approvals must be a list"),
        (
            {"approvals": [Approval("pay", {"n": "x"})], **ASK},
            AgentSchemaValidationError,
            "Invalid tool input: n",
        ),
        (
            {"approvals": ["pay"], "tool_outputs": {"ask": "x"}},
            AgentSchemaValidationError,
            "Invalid tool output",
        ),
    ],
)
async def test_a_refused_answer_leaves_the_pause_as_it_was(answers, kind, message):
    desk = await Desk().pause()
    error = await desk.refused(**answers)
    assert type(error) is kind
    assert str(error).startswith(message)


async def test_rejections_reach_the_model_with_their_reasons():
    desk = await Desk().pause()
    stream = desk.agent.continue_stream(
        desk.paused, rejections=[Rejection("pay", "Too much"), "ask"]
    )
    events, _ = await collect(stream)
    assert types(events)[:3] == ["run.resumed", "tool.rejected", "tool.rejected"]
    assert error_of(desk.fake.requests[1], "pay") == events[1].reason == "Too much"
    assert error_of(desk.fake.requests[1], "ask") == "Tool call rejected by human"
    assert desk.payments == []


async def test_edited_arguments_run_and_the_model_is_shown_them():
    desk = await Desk().pause()
    await desk.agent.continue_run(desk.paused, approvals=[Approval("pay", {"n": 9})], **ASK)
    assert desk.payments == [9]
    assert desk.fake.requests[1].messages[1].tool_calls[0].input == {"n": 9}


@pytest.mark.parametrize("by", ["id", "result"])
async def test_a_second_click_is_a_conflict(by):
    desk = await Desk().pause()
    run = {"run_id": "r"} if by == "id" else {"run": desk.paused}
    await desk.agent.continue_run(**run, approvals=["pay"], **ASK)
    with pytest.raises(AgentConflictError):
        await desk.agent.continue_run(**run, approvals=["pay"], **ASK)
    assert desk.payments == [0]


async def test_an_expired_pause_can_only_be_rejected():
    desk = await Desk(pause_ttl=0.01).pause()
    await anyio.sleep(0.02)
    assert (await desk.refused(approvals=["pay"], **ASK)).code == "pause_expired"
    result = await desk.agent.continue_run(run_id="r", rejections=["pay", "ask"])
    assert result.status == "completed"


@pytest.mark.parametrize("change", ["removed", "changed"])
async def test_a_call_whose_tool_a_deploy_broke_can_only_be_rejected(change):
    @tool(require_approval=True)
    async def pay(cents: int): ...

    desk = await Desk().pause()
    later = desk.deploy([desk.ask] if change == "removed" else [desk.ask, pay])
    assert (await desk.refused(later, approvals=["pay"], **ASK)).code == "tool_changed"
    assert (await later.continue_run(run_id="r", rejections=["pay"], **ASK)).output == "Done"


async def test_a_cancelled_pause_cannot_be_approved():
    desk = await Desk().pause()
    desk.paused = await cancel_run(desk.store, "r")
    assert "not pending" in str(await desk.refused(approvals=["pay"], **ASK))
    await desk.agent.continue_run(run_id="r", human_input="Never mind")
    assert "not run" in error_of(desk.fake.requests[1], "pay")


@pytest.mark.parametrize(
    ("own", "agents", "waits"),
    [
        (True, lambda call, ctx: False, True),
        (False, lambda call, ctx: call.name == "pay", True),
        (lambda arguments, ctx: arguments["n"] > 5, None, True),
        (lambda arguments, ctx: arguments["n"] > 9, False, False),
    ],
)
async def test_either_gate_can_demand_approval(own, agents, waits):
    pay, payments = counting("pay", require_approval=own)
    fake = FakeGateway(Call("pay", {"n": 7}), "ok")
    result = await Agent("a", client=fake, tools=[pay], require_approval=agents).run("hi")
    assert (result.status, payments) == (("waiting_for_human", []) if waits else ("completed", [7]))


async def test_on_tool_called_answers_or_waits_and_on_response_received_sees_the_output():
    ask, executions = counting(
        "ask",
        on_tool_called=lambda arguments, ctx: "known" if arguments["n"] else None,
        on_response_received=lambda output, ctx: output.upper(),
    )
    fake = FakeGateway([Call("ask", {"n": 1}), Call("ask")], "ok")
    agent = Agent("a", client=fake, tools=[ask])
    paused = await agent.run("hi")
    assert (paused.pause.kind, pending_ids(paused)) == ("hitl", ["call_2"])
    await agent.continue_run(RunResult.from_json(paused.to_json()), tool_outputs={"call_2": "yes"})
    assert fake.requests[1].tool_results == {"call_1": "known", "call_2": "YES"}
    assert executions == []


async def test_a_manual_tool_that_needs_approval_pauses_for_each():
    agent = Agent(
        "a",
        client=FakeGateway(Call("ask"), "ok"),
        tools=[Tool("ask", "", {}, require_approval=True)],
    )
    approved = await agent.continue_run(await agent.run("hi"), approvals=["call_1"])
    assert approved.pause.kind == "manual_tool"
    with pytest.raises(AgentConflictError):
        await agent.continue_run(approved, approvals=["call_1"])
    assert (await agent.continue_run(approved, tool_outputs={"call_1": None})).output == "ok"


async def test_a_review_takes_feedback_or_acceptance():
    reviewed = []

    async def review(info):
        reviewed.append(info.parsed_output)
        return {"reason": "Check it", "payload": {"draft": info.parsed_output}}

    fake = FakeGateway("1", "2")
    agent = Agent("a", client=fake, output_type=int, human_review=review, state=Saves())
    paused = await agent.run("hi", run_id="r")
    assert (paused.pause.kind, paused.pause.payload) == ("human_review", {"draft": 1})
    with pytest.raises(AgentStateError, match="Run r is waiting for human input"):
        await agent.continue_run(run_id="r", human_input=" ")
    await agent.continue_run(run_id="r", human_input="Higher")
    assert (await agent.continue_run(run_id="r", accept=True)).output == 2
    with pytest.raises(AgentConflictError):
        await agent.continue_run(run_id="r", accept=True)
    assert reviewed == [1, 2]


async def test_cancelling_a_review_does_not_skip_it():
    store = MemoryStore()
    agent = Agent("a", client=FakeGateway("Draft"), human_review=lambda info: "Check", state=store)
    await agent.run("hi", run_id="r")
    await cancel_run(store, "r")
    assert (await agent.continue_run(run_id="r")).status == "waiting_for_human"


async def test_suspending_lets_running_tools_finish_and_keeps_approved_calls():
    pay, payments = counting("pay", require_approval=True)
    fake = FakeGateway([Call("pay", {"n": 1}), Call("pay", {"n": 2})], "ok")
    agent = Agent("a", client=fake, tools=[pay], tool_concurrency=1, state=(store := MemoryStore()))
    paused = await agent.run("hi", run_id="r")
    stream = agent.continue_stream(paused, approvals=pending_ids(paused), human_input="Thanks")
    async for event in stream:
        if event.type == "tool.started":
            stream.suspend()
    assert (event.type, payments) == ("run.suspended", [1])
    assert [run.run_id for run in await store.list(interrupted=True)] == ["r"]

    events, _ = await collect(agent.continue_stream(run_id="r"))
    assert (events[-1].type, payments) == ("run.completed", [1, 2])
    assert not of_type(events, "history.repaired")
    assert fake.requests[1].user_text == "Thanks"


async def test_suspending_mid_answer_asks_again_later():
    fake = FakeGateway([Say(["Half"]), Stall()], "Whole")
    agent = Agent("a", client=fake)
    stream, events = agent.stream("hi"), []
    async for event in stream:
        events.append(event)
        if event.type == "response.output_text.delta":
            stream.suspend()
    assert types(events)[-4:] == [
        "response.reset",
        "model.failed",
        "step.cancelled",
        "run.suspended",
    ]
    assert (await agent.continue_run(await stream.result())).output == "Whole"
    assert len(fake.requests[1].messages) == 1


async def test_a_turn_that_is_suspended_before_it_begins_runs_no_hook():
    fake, asked = FakeGateway(), []
    stream = Agent("a", client=fake, instructions=asked.append).stream("hi")
    stream.suspend()
    assert types((await collect(stream))[0]) == ["run.started", "run.suspended"]
    assert asked == fake.requests == []


async def test_a_message_during_a_live_turn_is_a_conflict():
    agent = Agent("a", client=FakeGateway([Say(["x"]), Stall()]), state=MemoryStore())
    async with agent.stream("hi", run_id="r") as stream:
        async for _ in stream.text_stream():
            with pytest.raises(AgentConflictError) as raised:
                await agent.continue_run(run_id="r", human_input="Hello?")
            break
    assert raised.value.result.status == "running"
