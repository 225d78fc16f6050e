"""Real worker processes. They are forked from one that has done the importing, so are cheap."""

import multiprocessing
import os
import signal

import anyio
import psutil

from phaseo_async import AgentError
from tests.stores.support import PATIENCE, locked, until

KILLED = "killed"

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "psycopg", "tests.durability.warm_up"])
_line = None


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def tell(news):
    _line.send(news)


def stand_still(moment):
    """Tell the test that this moment has come, and block the whole event loop until it says go."""
    tell(moment)
    _line.recv()


def _main(line, function, arguments):
    global _line
    _line = line
    try:
        tell(anyio.run(function, *arguments))
    except AgentError as error:
        tell(error)


class Worker:
    def __init__(self, function, arguments):
        self._line, theirs = _context.Pipe()
        self._process = _context.Process(target=_main, args=(theirs, function, arguments))
        self._process.start()
        self.pid = self._process.pid
        theirs.close()

    async def hear(self):
        """What it tells next: at the last, its function's result or `AgentError`, or `KILLED`."""
        with anyio.fail_after(PATIENCE):
            await anyio.wait_readable(self._line.fileno())
        try:
            return self._line.recv()
        except EOFError:
            self._process.join()
            assert self._process.exitcode == -signal.SIGKILL
            return KILLED

    def go(self):
        self._line.send(None)

    def kill(self):
        self._process.kill()
        self._process.join()

    async def freeze(self, location):
        with locked(location):  # Frozen inside a commit, it would hold SQLite's lock for good.
            os.kill(self.pid, signal.SIGSTOP)
            await until(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)

    def close(self):
        self.kill()
        self._process.close()
        self._line.close()


class Workers:
    def __enter__(self):
        self._started = []
        return self

    def __exit__(self, *exc_info):
        for worker in self._started:
            worker.close()

    def start(self, function, *arguments):
        self._started.append(Worker(function, arguments))
        return self._started[-1]
