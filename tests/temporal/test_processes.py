"""Real `phaseo-async worker` processes, and real signals."""

import asyncio
import json
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import anyio
import pytest

from phaseo_async import AgentError, TextDelta, ToolCompleted
from phaseo_async.testing import FakeGateway
from tests.temporal.server import closed_port
from tests.temporal.shop import ANSWER, Ledger, Script, define
from tests.temporal.support import eventually, last_text, pending_ids, reaches

pytestmark = pytest.mark.anyio

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "phaseo_async", "worker"]


class Workers:
    def __init__(self, fleet, server, folder, script, **settings):
        self.script = script
        self.ledger = Ledger(folder / "ledger")
        self.settings = {"ledger": str(self.ledger.path), "pause_ttl": None, **settings}
        self.remote = fleet.remote(define())
        self.processes = {}
        self._log = folder / "log"
        self._fleet = fleet.name
        self._environment = server.environment()

    def start(self, *options, context="--run-context"):
        options = [*options, f"--fleet={self._fleet}", f"{context}=tests.temporal.shop:ledger"]
        with self._log.open("ab") as log:
            process = subprocess.Popen(
                [*COMMAND, "tests.temporal.shop:served", *options],
                cwd=ROOT,
                env=self._environment | {"SHOP": json.dumps(self.settings)},
                stderr=log,
            )
        self.processes[process.pid] = process
        return process

    def kill(self, pid):
        """Returns whether it was still there to kill."""
        if process := self.processes.pop(pid, None):
            process.kill()
            process.wait()
        return bool(process)

    def kill_all(self):
        for pid in list(self.processes):
            self.kill(pid)

    def log(self):
        return self._log.read_text()


@pytest.fixture
def workers(fleet, temporal_server, postgres_dsn, tmp_path):
    with FakeGateway(script := Script(), repeat=True).serve() as url:
        workers = Workers(fleet, temporal_server, tmp_path, script, model=url, dsn=postgres_dsn)
        yield workers
        workers.kill_all()
    print(workers.log())


def results_of(run):
    return {result.tool_name: result for step in run.steps for result in step.tool_results}


@pytest.mark.timeout(280)
async def test_200_runs_survive_kill_9_inside_tools_and_model_streams(workers):
    places = {20: "reserve", 55: "model", 90: "refund", 125: "find", 160: "model"}
    run_ids = [f"stuck-in-{places[n]}-{n}" if n in places else f"plain-{n}" for n in range(200)]
    seen = {run_id: [] for run_id in run_ids}
    room, killed_in = asyncio.Semaphore(30), Counter()

    async def watch(stream):
        async for event in stream:
            seen[stream.run_id].append(event)
        return await stream.result()

    async def customer(run_id):
        async with room:
            run = await watch(workers.remote.stream(run_id, run_id=run_id))
            return await watch(workers.remote.continue_stream(run, approvals=pending_ids(run)))

    def stuck_worker(run_id, place):
        if place != "model":
            return next((line["pid"] for line in workers.ledger.read(run_id, place)), None)
        is_streaming = any(isinstance(event, TextDelta) for event in seen[run_id])
        return is_streaming and workers.script.stalled.get(run_id)

    async def killer():
        for number, place in places.items():
            pid = await eventually(lambda: stuck_worker(run_ids[number], place))  # noqa: B023
            if workers.kill(pid):
                killed_in["model" if place == "model" else "tool"] += 1
                workers.start()

    for _ in range(3):
        workers.start()
    *runs, _ = await asyncio.gather(*map(customer, run_ids), killer())

    assert killed_in.keys() == {"tool", "model"}
    effects = Counter((line["run"], line["tool"]) for line in workers.ledger.read())
    keys = {(line["run"], line["tool"], line["key"]) for line in workers.ledger.read()}
    assert len(keys) == len(effects), "A repeated call keeps its idempotency key"
    for run in runs:
        results, events = results_of(run), seen[run.run_id]
        assert (run.status, run.output, last_text(events)) == ("completed", ANSWER, ANSWER)
        assert results["find"].outcome == "completed"
        for name in ("reserve", "refund"):
            possible = {"completed": [1], "unknown": [0, 1]}[results[name].outcome]
            assert effects[run.run_id, name] in possible
        finished = [(e.tool_name, e.output) for e in events if isinstance(e, ToolCompleted)]
        kept = [(name, r.result) for name, r in results.items() if r.outcome == "completed"]
        assert sorted(finished) == sorted(kept)
        assert all((run.run_id, name, key) in keys for name, key in kept)
    assert results_of(runs[20])["reserve"].outcome == "unknown"
    assert results_of(runs[90])["refund"].outcome == "unknown"
    assert effects[run_ids[125], "find"] >= 2
    for number in (55, 160):
        assert "response.reset" in [event.type for event in seen[run_ids[number]]]


async def test_a_pause_and_its_timer_outlive_every_worker_and_temporal(
    workers, store, temporal_server
):
    workers.settings["pause_ttl"] = 3600
    workers.start(context="--context")
    answered = await workers.remote.run("answered", run_id="answered")
    workers.kill_all()
    workers.settings["pause_ttl"] = 4
    workers.start()
    await workers.remote.run("ignored", run_id="ignored")
    workers.kill_all()
    temporal_server.stop()
    await anyio.to_thread.run_sync(temporal_server.start)
    workers.start()

    run = await workers.remote.continue_run(answered, approvals=pending_ids(answered))
    assert results_of(run)["refund"].outcome == "completed"
    run = await reaches(store, "ignored", "completed")
    assert results_of(run)["refund"].decided_by == "pause_ttl"
    assert [line["run"] for line in workers.ledger.read(tool="refund")] == ["answered"]


async def test_sigterm_lets_a_tool_finish_and_another_worker_goes_on(workers):
    first = workers.start()
    stream = await workers.remote.stream("Go", run_id="stuck-in-reserve").start()
    await eventually(lambda: workers.ledger.read(tool="reserve"))
    first.send_signal(signal.SIGTERM)
    await eventually(lambda: "Draining" in workers.log())
    second = workers.start()
    workers.ledger.path.with_name("unstuck").touch()
    assert await anyio.to_thread.run_sync(first.wait) == 0

    run = await stream.result()
    run = await workers.remote.continue_run(run, approvals=pending_ids(run))
    assert {result.outcome for result in results_of(run).values()} == {"completed"}
    ran_on = {line["tool"]: line["pid"] for line in workers.ledger.read()}
    assert ran_on == {"find": first.pid, "reserve": first.pid, "refund": second.pid}
    assert "Traceback" not in workers.log()


async def test_a_second_ctrl_c_stops_at_once_and_cancels_no_run(workers, store):
    worker = workers.start()
    await workers.remote.stream("Go", run_id="stuck-in-reserve").start()
    await eventually(lambda: workers.ledger.read(tool="reserve"))
    worker.send_signal(signal.SIGINT)
    await eventually(lambda: "Draining" in workers.log())
    worker.send_signal(signal.SIGINT)
    assert await anyio.to_thread.run_sync(worker.wait) == -signal.SIGINT
    assert (await store.summary("stuck-in-reserve")).status == "waiting_for_tools"


async def test_a_run_that_kills_its_workers_is_failed(workers):
    for _ in range(3):
        workers.start("--max-attempts=2")
    with pytest.raises(AgentError, match="2 workers in a row") as raised:
        await workers.remote.run("Go", run_id="poison")
    assert (raised.value.code, raised.value.result.status) == ("too_many_attempts", "failed")
    assert [process.poll() for process in workers.processes.values()].count(None) == 1


def test_the_command_explains_what_is_wrong(temporal_server):
    def complaint(*arguments):
        ran = subprocess.run(
            [*COMMAND, *arguments], env=temporal_server.environment(), capture_output=True
        )
        [line] = ran.stderr.decode().splitlines()
        return ran.returncode, line

    temporal_server.start()
    code, line = complaint("demo")
    assert (code, "state=PostgresStore(dsn)" in line) == (2, True)
    with closed_port() as address:
        code, line = complaint("demo", "--address", address)
    assert (code, f"Cannot reach Temporal at {address}" in line) == (1, True)
