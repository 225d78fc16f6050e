"""One contender in a process of its own: `python -m benchmarks.worker MODULE URL`.

Each line of input asks for a round, and is answered by a line of figures.
"""

import asyncio
import gc
import importlib
import json
import os
import resource
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext
from typing import Any, Self

from .contenders import Run, Setup
from .workloads import WARM_UP, WORKLOADS, Script, Toolbox

# The peers read these when they are imported.
_NO_TELEMETRY = {
    "AGNO_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


class StallWatch:
    """How late, at worst, the event loop wakes a task that sleeps for a millisecond at a time."""

    longest = 0.0

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._watch())
        await asyncio.sleep(0)
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.sleep(0.002)
        self._task.cancel()

    async def _watch(self) -> None:
        while True:
            due = time.perf_counter() + 0.001
            await asyncio.sleep(0.001)
            self.longest = max(self.longest, time.perf_counter() - due)


async def play(run: Run, toolbox: Toolbox, script: Script, at_once: int, repeats: int) -> None:
    """Make the runs, and check that every delta arrived and every tool ran."""
    prompt, answer, toolbox.calls = script.prompt, script.answer, 0

    async def one_after_another() -> None:
        for _ in range(repeats):
            if (deltas := await run(prompt)) != answer:
                raise RuntimeError(f"The answer is wrong: {len(deltas)} deltas of {len(answer)}")

    await asyncio.gather(*(one_after_another() for _ in range(at_once)))
    if toolbox.calls != (expected := at_once * repeats * script.steps * script.calls):
        raise RuntimeError(f"{toolbox.calls} tool calls ran, of {expected}")


async def take_round(
    contender: Any, url: str, workload: str, variant: str, durable: bool, watched: bool
) -> dict[str, float]:
    load = WORKLOADS[workload]
    toolbox, watch = Toolbox(load.tools), StallWatch()
    runs = load.at_once * load.repeats
    with ExitStack() as stack:
        database = stack.enter_context(tempfile.TemporaryDirectory()) + "/db" if durable else None
        setup = Setup(url, toolbox.functions, load.at_once, variant, database)
        async with contender.session(setup) as run:
            await play(run, toolbox, WARM_UP, 1, 1)
            first_run = time.process_time()
            gc.collect()
            peak, cpu, wall = _peak_bytes(), time.process_time(), time.perf_counter()
            async with watch if watched else nullcontext():
                await play(run, toolbox, load.script, load.at_once, load.repeats)
            return {
                "cpu": (time.process_time() - cpu) / runs,
                "wall": (time.perf_counter() - wall) / load.repeats,
                "stall": watch.longest,
                # These two mean something only in a process's first round.
                "memory": (_peak_bytes() - peak) / load.at_once,
                "start": first_run,
            }


def _peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def main(module: str, url: str) -> None:
    os.environ.update(_NO_TELEMETRY, OPENAI_BASE_URL=url, LANGSMITH_ENDPOINT=url)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    figures, sys.stdout = sys.stdout, sys.stderr  # Some frameworks log to standard output.
    contender = importlib.import_module(f"benchmarks.contenders.{module}")
    with asyncio.Runner() as runner:
        for line in sys.stdin:
            measured = runner.run(take_round(contender, url, **json.loads(line)))
            print(json.dumps(measured), file=figures, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
