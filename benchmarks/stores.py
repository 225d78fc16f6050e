"""What the stores cost: bytes and time as a run grows, and steps a second.

    python -m benchmarks.stores [--folder DIR]

A step is one model response and one tool call that returns 5 KB of random text. The model answers
at once and in process, so the figures are those of the loop and the store. Postgres is a throwaway
server on loopback with its default durability, and is left out if it is not installed.
"""

import argparse
import secrets
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio

from phaseo_async import Agent, Message, ModelRequest, ModelResponse, ToolCall, tool
from phaseo_async.stores import MemoryStore, PostgresStore, SQLiteStore, Store
from tests.stores.postgres import Postgres, find_binaries

RESULT_BYTES = 5000
STEPS = 200
RUNS_AT_ONCE, STEPS_EACH = 100, 20
SUBSCRIPTIONS = 1000


@tool
async def fetch() -> str:
    """Return text that does not compress."""
    return secrets.token_urlsafe(RESULT_BYTES)[:RESULT_BYTES]


@dataclass
class Model:
    """Asks for `fetch` a number of times, and then answers."""

    calls: int

    async def stream(self, request: ModelRequest) -> AsyncIterator[ModelResponse]:
        made = len(request.messages) // 2
        calls = (ToolCall(f"call_{made}", "fetch"),) if made < self.calls else ()
        yield ModelResponse(Message("assistant", "" if calls else "Done", calls))


@dataclass
class Subject:
    """An empty store, and a way to weigh it once it is closed."""

    store: Store
    size: Callable[[], int] | None = None


def in_sqlite(folder: Path) -> Subject:
    home = Path(tempfile.mkdtemp(dir=folder))
    store = SQLiteStore(home / "runs.db", timeout=60)
    return Subject(store, lambda: sum(file.stat().st_size for file in home.iterdir()))


def in_postgres(server: Postgres) -> Subject:
    import psycopg

    dsn = server.new_database()

    def size() -> int:
        query = "SELECT pg_total_relation_size('phaseo_runs') + pg_total_relation_size(%s)"
        with psycopg.connect(dsn) as connection:
            [(total,)] = connection.execute(query, ["phaseo_entries"])
        return int(total)

    return Subject(PostgresStore(dsn, timeout=60), size)


async def run(store: Store, steps: int) -> None:
    agent = Agent("bench", tools=[fetch], client=Model(steps), state=store, max_steps=steps + 1)
    result = await agent.run("Go")
    assert (result.status, len(result.steps)) == ("completed", steps + 1)


def time_appends(store: Any) -> list[float]:
    seconds: list[float] = []
    append = store.append

    async def timed(*arguments: Any, **options: Any) -> Any:
        began = time.perf_counter()
        try:
            return await append(*arguments, **options)
        finally:
            seconds.append(time.perf_counter() - began)

    store.append = timed
    return seconds


async def growth(subject: Subject, steps: int) -> list[str]:
    store = subject.store
    await run(store, 1)  # Connecting and making tables are not a step's cost.
    appends, began = time_appends(store), time.perf_counter()
    await run(store, steps)
    elapsed = time.perf_counter() - began
    await store.aclose()
    size = subject.size() if subject.size else None
    return [
        f"{steps:,}",
        f"{size / 1e6:.2f}" if size else "",
        f"{size / (steps * RESULT_BYTES):.2f}" if size else "",
        f"{len(appends) / steps:.1f}",
        f"{sum(appends):.3f}",
        f"{steps / elapsed:,.0f}",
    ]


async def crowd(subject: Subject) -> list[str]:
    store = subject.store
    await run(store, 1)
    began = time.perf_counter()
    async with anyio.create_task_group() as tasks:
        for _ in range(RUNS_AT_ONCE):
            tasks.start_soon(run, store, STEPS_EACH)
    rate = RUNS_AT_ONCE * STEPS_EACH / (time.perf_counter() - began)

    async with AsyncExitStack() as held:
        began = time.perf_counter()
        for number in range(SUBSCRIPTIONS):
            await held.enter_async_context(store.subscribe(f"cancel:{number}"))
        each = (time.perf_counter() - began) / SUBSCRIPTIONS
        began = time.process_time()
        await anyio.sleep(2)
        idle = (time.process_time() - began) / 2
    await store.aclose()
    return [f"{rate:,.0f}", f"{each * 1e6:,.0f}", f"{idle:.1%}"]


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, ["-" * width for width in widths], *rows):
        cells = (cell.rjust(width) for cell, width in zip(row, widths, strict=True))
        yield f"| {' | '.join(cells)} |"


async def measure(makers: dict[str, Callable[[], Subject]]) -> None:
    rows = [
        [name, *await growth(make(), steps)]
        for name, make in makers.items()
        for steps in (STEPS, 10 * STEPS)
    ]
    header = ["One run", "Steps", "MB", "x payload", "Appends/step", "In appends, s", "Steps/s"]
    print(*table(header, rows), sep="\n", end="\n\n")

    rows = [[name, *await crowd(make())] for name, make in makers.items()]
    header = [
        "Many runs",
        f"Steps/s, {RUNS_AT_ONCE} at once",
        "Subscribing, µs",
        f"CPU, {SUBSCRIPTIONS:,} idle subscriptions",
    ]
    print(*table(header, rows), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the stores.")
    parser.add_argument("--folder", help="where SQLite's files go; its disk sets the pace")
    with ExitStack() as stack:
        temporary = tempfile.TemporaryDirectory(dir=parser.parse_args().folder)
        folder = Path(stack.enter_context(temporary))
        makers = {"Memory": lambda: Subject(MemoryStore()), "SQLite": lambda: in_sqlite(folder)}
        if find_binaries():
            server = stack.enter_context(Postgres(fsync=True))
            makers["Postgres"] = lambda: in_postgres(server)
        anyio.run(measure, makers)


if __name__ == "__main__":
    main()
