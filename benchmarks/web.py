"""Many clients on one AgentService worker: exact text, memory, and the delay of a delta.

    python -m benchmarks.web [--clients 1000] [--waves 5]

Three processes on loopback: a scripted model server, one uvicorn worker with SQLite, and the
clients. In each wave every client starts a run and all of them stream at once; every third client
drops its connection in mid-answer and resumes from its last event id.

A delta's delay runs from the moment the agent made the event to the moment a client parsed it.
The last row is the same load on a bare `StreamingResponse`, with no reconnects, so the difference
is what the service adds. Memory is the worker's resident set, model connections included.
"""

import argparse
import asyncio
import multiprocessing
import random
import resource
import signal
import socket
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import psutil
import uvicorn
import uvloop
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Mount, Route

from phaseo_async import Agent, encode_event
from phaseo_async.models import GatewayClient
from phaseo_async.stores import SQLiteStore
from phaseo_async.testing import FakeGateway, RecordedRequest, Say, Wait
from phaseo_async.web import AgentService, owner_only

DELTAS, PACE = 20, 1.0
"""Each answer, and the seconds between its deltas."""
RAMP = 5.0
"""Seconds over which a wave's clients arrive."""


def answer_to(question: str) -> list[str]:
    return [f"{question}.{number} " for number in range(DELTAS)]


def run_model(port: int) -> None:
    """A question is `wave/clients/number`. No answer begins before its whole wave has asked."""
    asked: defaultdict[str, set[str]] = defaultdict(set)
    all_asked: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    def answer(request: RecordedRequest) -> list[Say | Wait]:
        wave, clients, number = request.user_text.split("/")
        if number in asked[wave]:
            return [Say("A second request, which makes the text wrong")]
        asked[wave].add(number)
        if len(asked[wave]) == int(clients):
            all_asked[wave].set()
        stagger = Wait(PACE * int(number) / int(clients))
        return [Wait(all_asked[wave]), stagger, Say(answer_to(request.user_text), pace=PACE)]

    with FakeGateway(answer, repeat=True).serve(port):
        time.sleep(24 * 3600)


def run_worker(port: int, model_port: int, database: Path) -> None:
    client = GatewayClient(base_url=f"http://127.0.0.1:{model_port}/v1")
    agent = Agent("bench", client=client, state=SQLiteStore(database))
    service = AgentService(agent, authenticate=lambda request: "anyone", authorize=owner_only)

    async def bare(request: Request) -> Response:
        stream = agent.stream((await request.json())["input"])
        frames = (f"data: {encode_event(event)}\n\n" async for event in stream)
        return StreamingResponse(frames, media_type="text/event-stream")

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with service:
            yield

    routes = [Route("/bare", bare, methods=["POST"]), Mount("/", service)]
    uvicorn.run(Starlette(routes=routes, lifespan=lifespan), port=port, log_level="warning")


class Seen(msgspec.Struct):
    type: str
    run_id: str
    timestamp: datetime
    delta: str = ""


@dataclass
class Wave:
    exact: int = 0
    reconnects: int = 0
    streaming: int = 0
    most_streaming: int = 0
    most_memory: int = 0
    memory_after: int = 0
    cpu_seconds: float = 0
    delays: list[float] = field(default_factory=list)


@dataclass
class Client:
    session: aiohttp.ClientSession
    wave: Wave
    pieces: list[str] = field(default_factory=list)
    run_id: str = ""
    last_id: str = ""

    async def chat(self, path: str, question: str, cut_after: int | None) -> None:
        async with self.session.post(path, json={"input": question}) as response:
            self.wave.streaming += 1
            self.wave.most_streaming = max(self.wave.most_streaming, self.wave.streaming)
            last = await self._read(response, cut_after)
        if cut_after is not None:
            self.wave.reconnects += 1
            await asyncio.sleep(2 * PACE)
            url, headers = f"/runs/{self.run_id}/events", {"Last-Event-ID": self.last_id}
            async with self.session.get(url, headers=headers) as response:
                last = await self._read(response, None)
        self.wave.streaming -= 1
        is_exact = "".join(self.pieces) == "".join(answer_to(question))
        self.wave.exact += is_exact and last == "run.completed"

    async def _read(self, response: aiohttp.ClientResponse, cut_after: int | None) -> str:
        response.raise_for_status()
        previous = ""
        async for line in response.content:
            if line.startswith(b"id: "):
                self.last_id = line[4:].decode().strip()
            elif line.startswith(b"data: "):
                event = msgspec.json.decode(line[6:], type=Seen)
                self._apply(event, is_catching_up=previous == "response.reset")
                previous = event.type
                if len(self.pieces) == cut_after:
                    response.close()
                    break
        return previous

    def _apply(self, event: Seen, *, is_catching_up: bool) -> None:
        self.run_id = event.run_id
        if event.type == "response.reset":
            self.pieces.clear()
        elif event.type == "response.output_text.delta":
            self.pieces.append(event.delta)
            if not is_catching_up:
                self.wave.delays.append(time.time() - event.timestamp.timestamp())


async def run_wave(port: int, worker: psutil.Process, path: str, name: str, clients: int) -> Wave:
    wave, dice, cpu_before = Wave(), random.Random(name), sum(worker.cpu_times()[:2])

    async def arrive(number: int) -> None:
        drops = path == "/runs" and number % 3 == 0
        cut_after = dice.randrange(1, DELTAS - 5) if drops else None
        await asyncio.sleep(RAMP * number / clients)
        await Client(session, wave).chat(path, f"{name}/{clients}/{number}", cut_after)

    url, timeout = f"http://127.0.0.1:{port}", aiohttp.ClientTimeout(total=900)
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        everyone = asyncio.gather(*map(arrive, range(clients)))
        while not everyone.done():
            wave.most_memory = max(wave.most_memory, worker.memory_info().rss)
            await asyncio.wait([everyone], timeout=0.25)
        await everyone
    wave.memory_after = worker.memory_info().rss
    wave.cpu_seconds = sum(worker.cpu_times()[:2]) - cpu_before
    return wave


def report(name: str, wave: Wave, clients: int, idle_memory: int) -> None:
    percentiles = statistics.quantiles(wave.delays, n=100)
    print(
        f"{name:<8}{wave.exact:>6}/{clients:<6}{wave.most_streaming:>8}{wave.reconnects:>12}"
        f"{(wave.most_memory - idle_memory) / clients / 1000:>12.0f}"
        f"{wave.memory_after / 1e6:>11.1f}{percentiles[49] * 1000:>9.2f}"
        f"{percentiles[98] * 1000:>9.2f}{wave.cpu_seconds / clients * 1000:>13.1f}",
        flush=True,
    )


async def measure(port: int, worker: psutil.Process, clients: int, waves: int) -> bool:
    await run_wave(port, worker, "/runs", "warm-up", 3)
    idle_memory, all_exact = worker.memory_info().rss, True
    print(f"{DELTAS} deltas a run, {PACE:g} s apart. Idle worker: {idle_memory / 1e6:.1f} MB\n")
    print(
        "wave     exact        at once  reconnects  KB per run   MB after   p50 ms   p99 ms"
        "   CPU ms/run"
    )
    for name, path in [*((str(n), "/runs") for n in range(1, waves + 1)), ("bare", "/bare")]:
        wave = await run_wave(port, worker, path, name, clients)
        report(name, wave, clients, idle_memory)
        all_exact &= wave.exact == clients
    return all_exact


@contextmanager
def server(target: Callable[..., None], *arguments: Any) -> Iterator[tuple[int, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = multiprocessing.get_context("spawn").Process(target=target, args=(port, *arguments))
    process.start()
    try:
        while not is_listening(port):
            if not process.is_alive():
                raise SystemExit(f"{target.__name__} did not start")
            time.sleep(0.1)
        yield port, psutil.Process(process.pid)
    finally:
        process.kill()
        process.join()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=1000)
    parser.add_argument("--waves", type=int, default=5)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers stop too.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
    with (
        tempfile.TemporaryDirectory() as folder,
        server(run_model) as (model_port, _),
        server(run_worker, model_port, Path(folder, "runs.db")) as (port, worker),
    ):
        if not uvloop.run(measure(port, worker, options.clients, options.waves)):
            raise SystemExit("Some texts were not exact")


if __name__ == "__main__":
    main()
