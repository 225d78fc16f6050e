"""A step costs the same however long the run is. Its time is measured in benchmarks/stores.py."""

import random

import pytest

from phaseo_async import Agent, Message, ModelResponse, ToolCall, tool
from tests.stores.support import execute, is_postgres

pytestmark = pytest.mark.anyio

RESULT_BYTES = 5000
noise = random.Random(0)


@tool
async def fetch():
    """Return text that compresses badly."""
    return noise.randbytes(RESULT_BYTES // 2).hex()


class Fetches:
    def __init__(self, times):
        self.times = times

    async def stream(self, request):
        made = len(request.messages) // 2
        calls = (ToolCall(f"call_{made}", "fetch"),) if made < self.times else ()
        yield ModelResponse(Message("assistant", "" if calls else "Done", calls))


async def run(shop, steps, **options):
    agent = Agent("a", tools=[fetch], client=Fetches(steps), state=shop.store, max_steps=steps + 1)
    return await shop.store.read((await agent.run("Go", **options)).run_id)


async def test_a_long_run_takes_little_more_room_than_its_results(shop, tmp_path):
    long = await run(shop, 200)
    await shop.store.aclose()
    if is_postgres(shop.location):
        tables = "pg_total_relation_size('phaseo_runs') + pg_total_relation_size('phaseo_entries')"
        [(size,)] = execute(shop.location, f"SELECT {tables}")
    else:
        size = sum(file.stat().st_size for file in tmp_path.iterdir())
    assert 1 < size / (200 * RESULT_BYTES) < 3
    assert 9.5 < sum(map(len, long)) / sum(map(len, await run(shop, 20))) < 10.5


@pytest.mark.parametrize("location", ["memory"], indirect=True)
async def test_a_step_that_nobody_watches_takes_two_appends(shop):
    appends = []

    async def note(append, entries):
        appends.append(entries)
        return await append()

    shop.intercept(note)
    await run(shop, 2)
    assert appends[-3:] == [
        ["model_responded", "call_started call_1"],
        ["call_finished call_1", "step_ended", "step_started"],
        ["model_responded", "turn_ended"],
    ]


@pytest.mark.parametrize("hook", ["stop_when", "instructions", "human_review", "take_messages"])
@pytest.mark.parametrize("location", ["memory"], indirect=True)
async def test_a_result_is_saved_before_any_hook_runs(shop, hook):
    stored = []

    async def look(*_):
        stored.append(len([e for e in await shop.journal() if e["type"] == "call_finished"]))

    agent = Agent("a", tools=[fetch], client=Fetches(2), state=shop.store, **{hook: look})
    await agent.run("Go", run_id="run")
    assert sorted(set(stored) - {0}) == [1, 2]
