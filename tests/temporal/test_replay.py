"""A release must be able to go on with the workflows that earlier ones left open."""

import json

import pytest
from temporalio.client import WorkflowHistory
from temporalio.converter import DataConverter
from temporalio.worker import Replayer
from temporalio.workflow import NondeterminismError

from phaseo_async.temporal import _workflow
from phaseo_async.temporal._queue import temporal_name
from tests.temporal.record import HISTORIES

pytestmark = pytest.mark.anyio

RECORDINGS = sorted(HISTORIES.glob("*.json"))


async def replay(path):
    history = WorkflowHistory.from_json("recorded", path.read_text())
    await Replayer(workflows=[_workflow.RunWorkflow]).replay_workflow(history)
    return history


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
async def test_a_recorded_history_replays_and_its_activities_can_be_read(path):
    events = (await replay(path)).events
    inputs = [p for e in events for p in e.activity_task_scheduled_event_attributes.input.payloads]
    assert inputs
    for payload in inputs:
        [work] = await DataConverter.default.decode([payload], [_workflow.Assignment])
        assert json.loads(payload.data).items() <= vars(work).items()


async def test_a_changed_workflow_would_be_caught(monkeypatch):
    monkeypatch.setattr(_workflow, "HISTORY_LIMIT", 50)
    with pytest.raises(NondeterminismError):
        await replay(next(path for path in RECORDINGS if "continued_as_new" in path.name))


def test_queues_and_workflows_keep_their_names():
    assert temporal_name("phaseo", "a/b", "é") == "phaseo/a%2Fb/%C3%A9"
    assert temporal_name("x" * 201) == "x" * 167 + "#84a0678c90937f5dcf9994d5866668da"
