"""What Temporal adds to a turn, and what a turn asks of Postgres and of Temporal.

    python -m benchmarks.temporal [--runs N] [--workers N]

A run is one turn of two steps: a tool call, and an answer. The model answers at once, so the
figures are overhead alone. Both sides use one throwaway Postgres with its default durability.
Temporal is `temporal server start-dev` on SQLite, and everything shares this machine's cores.
"""

import argparse
import statistics
import subprocess
import sys
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import anyio
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

from phaseo_async import Agent, Message, ModelDelta, ModelRequest, ModelResponse, ToolCall, tool
from phaseo_async.stores import PostgresStore
from phaseo_async.temporal import AgentWorker, RemoteAgent
from tests.stores.postgres import Postgres
from tests.temporal.server import Temporal

AT_ONCE = 50
ONE_BY_ONE = 50
STREAM_SECONDS, TOKENS_A_SECOND = 10, 50


@tool
async def look_up() -> str:
    """Return at once."""
    return "Order 7 has shipped."


@dataclass
class Model:
    """Asks for `look_up` a number of times, and then answers."""

    calls: int = 1
    tokens: int = 0

    async def stream(self, request: ModelRequest) -> AsyncIterator[ModelDelta | ModelResponse]:
        if (made := len(request.messages) // 2) < self.calls:
            yield ModelResponse(Message("assistant", "", (ToolCall(f"call_{made}", "look_up"),)))
            return
        for _ in range(self.tokens):
            await anyio.sleep(1 / TOKENS_A_SECOND)
            yield ModelDelta("text", "word ")
        yield ModelResponse(Message("assistant", "word " * self.tokens or "Done"))


agent: Agent[None, str] = Agent("benchmark", client=Model(), tools=[look_up])


@activity.defn
async def nothing() -> None:
    pass


@workflow.defn(sandboxed=False)
class Empty:
    """The least that Temporal can do, to tell the server's limits from ours."""

    @workflow.run
    async def run(self) -> None:
        await workflow.execute_activity(nothing, start_to_close_timeout=timedelta(minutes=1))


class CountingStore(PostgresStore):
    def __init__(self, dsn: str, counts: Counter[str]) -> None:
        super().__init__(dsn)
        self._counts = counts

    async def append(self, *arguments: Any, **keywords: Any) -> bool:
        self._counts["appends"] += 1
        return await super().append(*arguments, **keywords)

    async def renew(self, run_id: str, holder: str) -> bool:
        self._counts["renewals"] += 1
        return await super().renew(run_id, holder)

    async def publish(self, channel: str, message: bytes) -> None:
        self._counts["notifications"] += 1
        await super().publish(channel, message)


@contextmanager
def worker_processes(count: int, temporal: Temporal, dsn: str) -> Iterator[None]:
    command = [sys.executable, "-m", "phaseo_async", "worker", "benchmarks.temporal:agent"]
    workers = [
        subprocess.Popen([*command, f"--db={dsn}"], env=temporal.environment())
        for _ in range(count)
    ]
    try:
        yield
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


async def latencies_ms(run: Callable[[], Awaitable[object]]) -> tuple[float, float]:
    times = []
    for _ in range(ONE_BY_ONE):
        began = time.perf_counter()
        await run()
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times), statistics.quantiles(times, n=20)[-1]


async def per_second(run: Callable[[], Awaitable[object]], total: int) -> float:
    tickets = iter(range(total))

    async def customer() -> None:
        for _ in tickets:
            await run()

    began = time.perf_counter()
    async with anyio.create_task_group() as tasks:
        for _ in range(AT_ONCE):
            tasks.start_soon(customer)
    return total / (time.perf_counter() - began)


async def compare_speed(client: Client, store: PostgresStore, runs: int) -> None:
    remote = RemoteAgent(client, agent, state=store, timeout=60)
    ways: dict[str, Callable[[], Awaitable[object]]] = {
        "In one process": lambda: agent.run("Go", state=store),
        "On the fleet": lambda: remote.run("Go"),
        "An empty Temporal workflow": lambda: client.execute_workflow(
            Empty.run, id=str(uuid.uuid4()), task_queue="empty"
        ),
    }
    print(f"| | Turn, median (ms) | 95th percentile | Runs a second, {AT_ONCE} at once |")
    print("|---|---|---|---|")
    medians = []
    for name, run in ways.items():
        await per_second(run, AT_ONCE)  # Connections open, and workers appear.
        median, tail = await latencies_ms(run)
        print(f"| {name} | {median:.1f} | {tail:.1f} | {await per_second(run, runs):.0f} |")
        medians.append(median)
    print(f"| Added by the fleet | {medians[1] - medians[0]:.1f} | | |\n")


async def count_writes(client: Client, dsn: str, model: Model, *, followed: bool) -> Counter[str]:
    counts: Counter[str] = Counter()
    counted: Agent[None, str] = Agent("counted", client=model, tools=[look_up])
    async with CountingStore(dsn, counts) as here, CountingStore(dsn, counts) as there:
        worker = AgentWorker(client, counted, state=there)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(worker.run)
            stream = RemoteAgent(client, counted, state=here).stream("Go")
            if followed:
                async for _ in stream:
                    pass
            await stream.result()
            workflow = client.get_workflow_handle(f"phaseo/counted/{stream.run_id}")
            await workflow.result()
            worker.drain()
    info = (await workflow.describe()).raw_description.workflow_execution_info
    counts["history events"] = info.history_length
    counts["history bytes"] = info.history_size_bytes
    counts["state transitions"] = info.state_transition_count
    return counts


async def report_writes(client: Client, dsn: str) -> None:
    long_answer = Model(calls=0, tokens=STREAM_SECONDS * TOKENS_A_SECOND)
    turns = [
        ("An answer", Model(calls=0), True),
        ("1 tool step, and an answer", Model(calls=1), True),
        ("10 tool steps, and an answer", Model(calls=10), True),
        (f"A {STREAM_SECONDS} s answer, followed", long_answer, True),
        (f"A {STREAM_SECONDS} s answer, not followed", long_answer, False),
    ]
    columns = ["appends", "renewals", "notifications"]
    columns += ["history events", "history bytes", "state transitions"]
    print(f"| One turn | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, model, followed in turns:
        counts = await count_writes(client, dsn, model, followed=followed)
        print(f"| {name} | {' | '.join(str(counts[column]) for column in columns)} |")


async def main(runs: int, workers: int) -> None:
    with Postgres() as postgres, Temporal() as temporal:
        dsn, client = postgres.new_database(), await Client.connect(temporal.address)
        empty = Worker(client, task_queue="empty", workflows=[Empty], activities=[nothing])
        async with PostgresStore(dsn, timeout=60) as store, empty:
            with worker_processes(workers, temporal, dsn):
                await compare_speed(client, store, runs)
        await report_writes(client, dsn)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300, help="for the rate (default: 300)")
    parser.add_argument("--workers", type=int, default=2, help="processes (default: 2)")
    options = parser.parse_args()
    anyio.run(main, options.runs, options.workers)
