"""Start a whole fleet on this machine: Postgres, Temporal, workers and the demo agent's chat page.

It needs `initdb` and `temporal` installed. Everything listens on loopback, and is deleted at exit.
"""

import argparse
import secrets
import shlex
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import anyio
import pytest
import uvicorn
from temporalio.client import Client

from phaseo_async.cli._demo_agent import OPENING, demo_agent
from phaseo_async.stores import PostgresStore
from phaseo_async.temporal import RemoteAgent
from phaseo_async.web import page_app

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.stores.postgres import Postgres
from tests.temporal.server import Temporal

# Short, so that a killed worker's runs move on while one is watching.
LEASE = 5


@contextmanager
def worker(command: list[str], environment: dict[str, str]) -> Iterator[int]:
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            yield process.pid
        finally:
            process.kill()


async def serve_page(listener: socket.socket, token: str, address: str, dsn: str) -> None:
    async with PostgresStore(dsn, lease=LEASE) as store:
        agent = demo_agent(state=store)
        remote = RemoteAgent(await Client.connect(address), agent, timeout=60)
        app = page_app(agent, token=token, runner=remote.runner, suggestion=OPENING)
        await uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none")).serve([listener])


def main(port: int, workers: int) -> None:
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", port)))
        temporal = stack.enter_context(Temporal())
        dsn = stack.enter_context(Postgres()).new_database()
        command = [sys.executable, "-m", "phaseo_async", "worker", "demo", f"--db={dsn}"]
        command += [f"--lease={LEASE}", f"--address={temporal.address}"]
        environment = temporal.environment()
        pids = [stack.enter_context(worker(command, environment)) for _ in range(workers)]
        token = secrets.token_urlsafe(24)
        print(f"Chat at http://127.0.0.1:{listener.getsockname()[1]}/#token={token}")
        print(f"Workers: {' '.join(map(str, pids))}. Try kill or kill -9 during an answer.")
        print(f"Another worker: {shlex.join(command)}")
        print(f"Workflows: temporal workflow list --address {temporal.address}")
        print("Ctrl-C stops everything.", flush=True)
        anyio.run(serve_page, listener, token, temporal.address, dsn)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8765, help="0 picks a free one (default: 8765)")
    parser.add_argument("--workers", type=int, default=3, help="default: 3")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The workers have sessions of their own, so they would outlive a terminal that is closed.
    signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        with suppress(KeyboardInterrupt):
            main(options.port, options.workers)
    except (OSError, pytest.skip.Exception) as error:  # The latter is for a missing program.
        sys.exit(f"error: {error}")
