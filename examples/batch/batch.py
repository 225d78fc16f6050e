"""Label 500 tickets within a budget. Kill it at any moment, and run it again to go on.

    python batch.py --budget 0.25    # Stops about halfway.
    python batch.py --budget 1       # Does the rest, and pays for nothing twice.

The model is a fake, which charges $0.001 for each ticket.
"""

import argparse
from typing import Literal

import anyio
from pydantic import BaseModel

from phaseo_async import Agent, AgentConflictError, AgentError, RunResult
from phaseo_async.stores import SQLiteStore, Store
from phaseo_async.testing import FakeGateway, Finish, Wait

WORKERS = 20


class Label(BaseModel):
    topic: Literal["billing", "delivery", "other"]


model = FakeGateway([Wait(0.1), '{"topic": "billing"}', Finish(cost=0.001)], repeat=True)
agent = Agent("labeller", client=model, output_type=Label)


async def finish(store: Store, run_id: str, ticket: str) -> RunResult[Label]:
    """Start the run or take it up. A completed one comes back with no request."""
    while True:
        try:
            if await store.summary(run_id) is None:
                return await agent.run(ticket, run_id=run_id, state=store)
            return await agent.continue_run(run_id=run_id, state=store)
        except AgentConflictError:  # A killed process holds its runs until their leases lapse.
            await anyio.sleep(1)


async def label_all(store: Store, tickets: dict[str, str], budget: float) -> dict[str, Label]:
    earlier = await store.list(agent_id=agent.id, limit=len(tickets))
    completed = {run.run_id for run in earlier if run.status == "completed"}
    costs = {run.run_id: run.usage.cost for run in earlier}
    spent = sum(costs.values())
    labels: dict[str, Label] = {}
    waiting = iter(tickets.items())

    async def work() -> None:
        nonlocal spent
        for run_id, ticket in waiting:
            if spent >= budget and run_id not in completed:
                continue
            result: RunResult[Label] | None
            try:
                result = await finish(store, run_id, ticket)
                labels[run_id] = result.require_output()
            except AgentError as error:  # The next start of the batch tries it again.
                print(f"{run_id}: {error}")
                result = error.result
            if result:
                spent += result.usage.cost - costs.get(run_id, 0)

    async with anyio.create_task_group() as tasks:
        for _ in range(WORKERS):
            tasks.start_soon(work)
    print(f"Labelled {len(labels)} of {len(tickets)} for ${spent:.3f}")
    return labels


async def main() -> None:
    parser = argparse.ArgumentParser(description="Label tickets within a budget.")
    parser.add_argument("--budget", type=float, default=1, help="US dollars for the whole batch")
    budget = parser.parse_args().budget
    tickets = {f"ticket-{number}": f"Invoice {number} is wrong." for number in range(500)}
    async with SQLiteStore("batch.db", lease=10) as store:
        await label_all(store, tickets, budget)
    print(f"Requests this time: {len(model.requests)}")


if __name__ == "__main__":
    anyio.run(main)
