"""A Temporal development server of one's own, on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.services import free_port, missing_service


class Temporal:
    """`with Temporal() as server: await Client.connect(server.address)`.

    Its database is a file, so workflows outlive `stop()` and `start()`.
    """

    def __init__(self):
        self._program = shutil.which("temporal") or missing_service("temporal is not on PATH")
        self._port = free_port()
        self._process = None
        self.address = f"127.0.0.1:{self._port}"

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="phaseo-temporal-"))
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        """Start, unless running, and return once the server answers."""
        if self._process:
            return
        options = ["--headless", "--ip=127.0.0.1", f"--port={self._port}", "--db-filename=db"]
        options += ["--dynamic-config-value=frontend.enableServerVersionCheck=false"]
        options += ["--sqlite-pragma=journal_mode=WAL", "--sqlite-pragma=synchronous=NORMAL"]
        with (self._folder / "log").open("ab") as log:
            self._process = self._spawn("server", "start-dev", *options, output=log)
        probe = ["workflow", "count", f"--address={self.address}"]
        while self._spawn(*probe, output=subprocess.DEVNULL).wait():
            if self._process.poll() is not None:
                raise RuntimeError((self._folder / "log").read_text())
            time.sleep(0.1)

    def stop(self):
        """As in a crash."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def _spawn(self, *arguments, output):
        return subprocess.Popen(
            [self._program, *arguments],
            cwd=self._folder,
            env=self.environment() | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"},
            stdout=output,
            stderr=output,
        )

    def environment(self):
        """Ours, without the settings that would lead a program to a developer's own cluster."""
        kept = {k: v for k, v in os.environ.items() if not k.startswith("TEMPORAL_")}
        return kept | {"TEMPORAL_ADDRESS": self.address, "TEMPORAL_CONFIG_FILE": os.devnull}


@contextmanager
def closed_port():
    """An address that is ours, and where nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"
