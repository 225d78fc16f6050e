from datetime import UTC, datetime

import anyio

from phaseo_async.stores import MemoryStore, PostgresStore, RunSummary, SQLiteStore

PATIENCE = 60


def open_store(location, **options):
    if location == "memory":
        return MemoryStore(**options)
    kind = PostgresStore if location.startswith("postgres") else SQLiteStore
    return kind(location, **options)


async def append(store, run_id="run", entries=(b"{}",), *, expected=0, holder="me", release=False):
    now = datetime.now(UTC)
    summary = RunSummary(
        run_id=run_id,
        agent_id="agent",
        status="running",
        position=expected + len(entries),
        created_at=now,
        updated_at=now,
    )
    return await store.append(
        run_id, entries, expected=expected, holder=holder, summary=summary, release=release
    )


async def receive(messages):
    with anyio.fail_after(PATIENCE):
        return await anext(messages)


async def until(condition):
    """Wait for a function, sync or async, to return something true."""
    with anyio.fail_after(PATIENCE):
        while True:
            outcome = condition()
            if await outcome if hasattr(outcome, "__await__") else outcome:
                return
            await anyio.sleep(0.01)
