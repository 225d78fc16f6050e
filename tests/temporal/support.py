import inspect
import uuid
from contextlib import asynccontextmanager

import anyio

from phaseo_async import ResponseReset, StepStarted, TextDelta
from phaseo_async.temporal import AgentWorker, RemoteAgent

LEASE = 3
PATIENCE = 90


class Fleet:
    """A test's own task queues, with workers in the test's process."""

    def __init__(self, client, store, workers_store):
        self.name = uuid.uuid4().hex
        self.client = client
        self.store = store
        self.workers_store = workers_store

    def remote(self, agent, **options):
        options = {"fleet": self.name, "state": self.store, "timeout": PATIENCE, **options}
        return RemoteAgent(self.client, agent, **options)

    @asynccontextmanager
    async def worker(self, agents, **options):
        options = {"fleet": self.name, "state": self.workers_store, **options}
        worker = AgentWorker(self.client, agents, **options)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(worker.run)
            yield worker
            worker.drain()

    @asynccontextmanager
    async def serving(self, agent, **options):
        async with self.worker(agent, **options):
            yield self.remote(agent)

    def workflow(self, run):
        return self.client.get_workflow_handle(f"{self.name}/{run.agent_id}/{run.run_id}")


async def eventually(condition):
    """The first true value of a function, sync or async, of what other processes do."""
    with anyio.fail_after(PATIENCE):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await anyio.sleep(0.05)


async def reaches(store, run_id, status):
    """Wait as a bystander: unlike a `RemoteStream`, this never reminds Temporal of the run."""

    async def has_status():
        summary = await store.summary(run_id)
        return summary and summary.status == status

    await eventually(has_status)
    return await store.load(run_id)


async def has_timer(workflow):
    events = (await workflow.fetch_history()).events
    return events[-1].HasField("timer_started_event_attributes")


def pending_ids(run):
    return [pending.call.id for pending in run.pause.pending_tool_calls]


def last_text(events):
    """What a reader that applies deltas and resets shows for the last step."""
    text = ""
    for event in events:
        if isinstance(event, ResponseReset | StepStarted):
            text = ""
        elif isinstance(event, TextDelta):
            text += event.delta
    return text
