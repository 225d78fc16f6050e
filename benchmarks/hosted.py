"""What a hosted session costs the client: recovering many items, and following a long stream.

    python -m benchmarks.hosted

The fake service runs in another process, so CPU time and memory are the client's alone. Recovery
is `attach()` from a new handle to a finished turn. The long stream is a command's output, which
the result does not keep; memory is the peak that `tracemalloc` sees during the call.
"""

import multiprocessing
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import anyio

from benchmarks.harness import print_table
from phaseo_async.hosted import HostedClient
from phaseo_async.testing import FakeHostedService, HostedEvent, HostedItem

ITEMS = (1_000, 10_000, 40_000)
EVENTS = (5_000, 50_000, 200_000)
REPEATS = 3

Script = Callable[[int], list[Any]]


def commands(count: int) -> list[Any]:
    item = {"type": "command_execution", "command": "ls", "exit_code": 0, "output": "x" * 200}
    return [*[HostedItem(item)] * count, "Done"]


def output(count: int) -> list[Any]:
    kind = "agent.output.command_execution_output.delta"
    return [*[HostedEvent({"type": kind, "delta": "x" * 200, "session": None})] * count, "Done"]


def serve(script: Script, count: int, parent: Connection) -> None:
    with FakeHostedService("Warm", script(count)).serve() as url:
        parent.send(url)
        parent.recv()


@contextmanager
def service(script: Script, count: int) -> Iterator[str]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(script, count, theirs), daemon=True)
    process.start()
    try:
        yield ours.recv()
    finally:
        ours.send(None)
        process.join()


async def recover(url: str, count: int) -> list[str]:
    async with HostedClient(base_url=url) as client:
        session = await client.create_session(model="m")
        await session.run("Warm up")
        await session.run("Work")
        times = []
        for _ in range(REPEATS):
            began = time.process_time()
            result = await (await client.get_session(session.id)).attach().result()
            times.append(time.process_time() - began)
            assert len(result.steps[0].server_items) == count
    return [f"{count:,}", f"{min(times) * 1e3:.0f}", f"{min(times) / count * 1e6:.1f}"]


async def follow(url: str, count: int) -> list[str]:
    async with HostedClient(base_url=url) as client:
        session = await client.create_session(model="m")
        await session.run("Warm up")
        tracemalloc.start()
        result = await session.run("Work")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert result.output == "Done"
    return [f"{count:,}", f"{peak / 2**20:.2f}"]


def main() -> None:
    for header, measure, script, counts in (
        (["Items recovered", "CPU ms", "µs an item"], recover, commands, ITEMS),
        (["Events streamed", "Peak MiB"], follow, output, EVENTS),
    ):
        rows = []
        for count in counts:
            with service(script, count) as url:
                rows.append(anyio.run(measure, url, count))
        print_table(header, rows)


if __name__ == "__main__":
    main()
