import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.stores.postgres import postgres, postgres_dsn  # noqa: F401

ROOT = Path(__file__).parents[2]


class Terminal:
    """Runs the command as a user would, in a folder that holds their `shop.py`."""

    def __init__(self, folder):
        self.folder = folder
        self.db = "runs.db"
        self.env = {"PYTHONPATH": str(ROOT), "TZ": "UTC", "TERM": "xterm", "NO_COLOR": ""}
        self.processes = []
        shutil.copy(Path(__file__).with_name("shop.py"), folder)

    def start(self, *args, **streams):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            # As with the console script, the working directory is not on the path.
            [sys.executable, "-P", "-m", "phaseo_async", *args],
            cwd=self.folder,
            env={**os.environ, "PHASEO_ASYNC_DB": "", **self.env},
            encoding="utf-8",
            **pipes | streams,
        )
        self.processes.append(process)
        return process

    def __call__(self, *args, typed="", code=0):
        process = self.start(*args)
        out, err = process.communicate(typed, timeout=120)
        assert process.returncode == code, out + err
        return subprocess.CompletedProcess(args, code, out, err)

    def runs(self, action, *args, code=0):
        return self("runs", action, *args, "--db", self.db, code=code)

    def json(self, action, *args, code=0):
        return json.loads(self.runs(action, *args, "--json", code=code).stdout)

    def begin(self, message, *, code=3):
        """Start a run, and return its id."""
        out = self("chat", "shop:agent", "--db", self.db, typed=message, code=code).stdout
        return out.split()[-1]

    @property
    def payments(self):
        ledger = self.folder / "ledger"
        return ledger.read_text().split() if ledger.exists() else []


def read_until(process, text):
    seen = ""
    while text not in seen:
        seen += (char := process.stdout.read(1))
        assert char, seen + process.stderr.read()
    return seen


@pytest.fixture
def cli(tmp_path):
    yield (terminal := Terminal(tmp_path))
    for process in terminal.processes:
        with process:
            process.kill()


@pytest.fixture(params=["sqlite", "postgres"])
def each_db(request, cli):
    if request.param == "postgres":
        cli.db = request.getfixturevalue("postgres_dsn")
