"""Many runs that end in every way: memory, tasks and sockets should stay flat.

python -m benchmarks.soak [--runs N] [--transport aiohttp]

The cyclic garbage collector runs as it does by default, and is not called before a sample.
"""

import argparse
import asyncio
from collections import Counter
from contextlib import suppress
from itertools import cycle, islice
from typing import Literal

import psutil

from phaseo_async import Agent, AgentError, GatewayClient, TextDelta, tool, wait_for_runs

from .harness import print_table, serving
from .worker import StallWatch
from .workloads import MODEL, Script, Toolbox

AT_ONCE, SAMPLES = 100, 10
ENDINGS = (*["completed"] * 5, "break", "cancel()", "timeout", "cut", "refused")


@tool
async def look_up_1(key: str, size: int) -> None:
    """Never answer."""
    await asyncio.Event().wait()


async def make_run(agent: Agent, ending: str) -> None:
    """Raises if the run does not end in the way that is asked."""
    script = {
        "break": Script(steps=1, gap_ms=5),
        "cancel()": Script(steps=1, gap_ms=5),
        "timeout": Script(steps=1, calls=2),
        "cut": Script(steps=1, ending="cut"),
        "refused": Script(steps=1, ending="refuse"),
    }.get(ending, Script(steps=1))
    stream = agent.stream(script.prompt)
    with suppress(AgentError, TimeoutError):
        async with asyncio.timeout(None) as limit:
            async for event in stream:
                if ending == "timeout" and event.type == "tool.started":
                    limit.reschedule(asyncio.get_running_loop().time() + 0.005)
                elif ending == "cancel()" and isinstance(event, TextDelta):
                    stream.cancel()
                elif ending == "break" and isinstance(event, TextDelta):
                    return  # Nothing waits for this run, or refers to it.
    try:
        status: str = (await stream.result()).status
    except AgentError:
        status = "failed"
    expected = {"completed": "completed", "cut": "failed", "refused": "failed"}
    if status != expected.get(ending, "cancelled"):
        raise RuntimeError(f"A run that should end with {ending} is {status}")


async def make_runs(agent: Agent, count: int) -> None:
    endings = islice(cycle(ENDINGS), count)

    async def one_after_another() -> None:
        for ending in endings:
            await make_run(agent, ending)

    await asyncio.gather(*(one_after_another() for _ in range(AT_ONCE)))
    await wait_for_runs()


async def soak(url: str, runs: int, transport: Literal["httpx", "aiohttp"]) -> None:
    process, rows = psutil.Process(), []
    tools = [*map(tool, Toolbox(1).functions), look_up_1]
    async with GatewayClient("unused", url, transport=transport) as client:
        agent: Agent = Agent("soak", model=MODEL, tools=tools, client=client)
        for sample in range(1, SAMPLES + 1):
            async with StallWatch() as watch:
                await make_runs(agent, runs // SAMPLES)
            await asyncio.sleep(0.05)
            rows.append(
                [
                    f"{sample * (runs // SAMPLES):,}",
                    f"{process.memory_info().rss / 1e6:.1f}",
                    str(len(asyncio.all_tasks()) - 1),
                    str(len(process.net_connections("tcp"))),
                    f"{watch.longest * 1000:.0f}",
                ]
            )
    shares = ", ".join(f"{n / len(ENDINGS):.0%} {name}" for name, n in Counter(ENDINGS).items())
    print(f"{AT_ONCE} at once on {transport}: {shares}\n")
    print_table(["Runs", "Memory, MB", "Tasks left", "Sockets", "Longest stall, ms"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Watch for leaks over many runs.")
    parser.add_argument("--runs", type=int, default=50_000)
    parser.add_argument("--transport", choices=("httpx", "aiohttp"), default="httpx")
    options = parser.parse_args()
    with serving() as url:
        asyncio.run(soak(url, options.runs, options.transport))


if __name__ == "__main__":
    main()
