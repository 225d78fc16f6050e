"""Record the histories that test_replay.py replays: `python -m tests.temporal.record`.

Run it for a release that changes the workflow. Earlier recordings stay as they are.
"""

import json
from contextlib import suppress
from pathlib import Path

import anyio
from temporalio.client import Client, WorkflowFailureError

from phaseo_async import Agent, __version__, tool
from phaseo_async.stores import PostgresStore
from phaseo_async.testing import Call, FakeGateway, Stall
from tests.stores.postgres import Postgres
from tests.temporal.server import Temporal
from tests.temporal.support import LEASE, Fleet, eventually, has_timer, pending_ids, reaches

HISTORIES = Path(__file__).with_name("histories")


@tool(require_approval=True)
async def pay() -> str:
    return "paid"


async def drained_answered_expired(fleet, workflow):
    model = FakeGateway(Stall(), Call("pay"), Call("pay"), "Done")
    agent = Agent("a", client=model, tools=[pay], pause_ttl=5)
    async with fleet.serving(agent) as remote:
        stream = await remote.stream("Go", run_id="r").start()
        await model.wait_for_requests()
    async with fleet.worker(agent):
        run = await stream.result()
        await eventually(lambda: has_timer(workflow))
        await remote.continue_run(run, approvals=pending_ids(run))
        await reaches(fleet.store, "r", "completed")
        await workflow.result()


async def continued_as_new(fleet, workflow):
    agent = Agent("a", client=FakeGateway(Call("pay"), repeat=True), tools=[pay], pause_ttl=3600)
    async with fleet.serving(agent) as remote:
        run = await remote.run("Go", run_id="r")
        first = (await workflow.describe()).run_id
        while (await workflow.describe()).run_id == first:
            run = await remote.continue_run(run, approvals=pending_ids(run))
            await eventually(lambda: has_timer(workflow))
    return first


async def cancelled(fleet, workflow):
    async with fleet.serving(Agent("a", client=(model := FakeGateway(Stall())))) as remote:
        await remote.stream("Go", run_id="r").start()
        await model.wait_for_requests()
        await workflow.cancel()
        with suppress(WorkflowFailureError):
            await workflow.result()


def write(path, history):
    def without_paths(fields):
        return {name: value for name, value in fields.items() if name != "stackTrace"}

    events = json.loads(history.to_json(), object_hook=without_paths)["events"]
    path.write_text('{"events": [\n' + ",\n".join(map(json.dumps, events)) + "\n]}\n")


async def main():
    HISTORIES.mkdir(exist_ok=True)
    with Postgres() as postgres, Temporal() as temporal:
        client = await Client.connect(temporal.address, identity="recorder")
        for story in (drained_answered_expired, continued_as_new, cancelled):
            async with PostgresStore(postgres.new_database(), lease=LEASE) as store:
                fleet = Fleet(client, store, store)
                workflow = client.get_workflow_handle(f"{fleet.name}/a/r")
                execution = client.get_workflow_handle(
                    workflow.id, run_id=await story(fleet, workflow)
                )
                path = HISTORIES / f"{__version__}-{story.__name__}.json"
                write(path, await execution.fetch_history())


if __name__ == "__main__":
    anyio.run(main)
