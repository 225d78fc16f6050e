"""A real Postgres server of the tests' own, on loopback.

Import both fixtures into a conftest or a test module, and ask for `postgres_dsn`:

    from tests.stores.postgres import postgres, postgres_dsn  # noqa: F401
"""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.services import free_port, missing_service

PASSWORD = "test-Passw0rd"
SHUTDOWN_SIGNALS = {"fast": signal.SIGINT, "immediate": signal.SIGQUIT}


def find_binaries() -> Path | None:
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    installed = Path("/usr/lib/postgresql").glob("*/bin")
    return max(installed, key=lambda path: float(path.parent.name), default=None)


class Postgres:
    """A throwaway cluster: `with Postgres() as server: dsn = server.new_database()`.

    Only a power cut needs `fsync`, and with it a recovery takes many seconds on a busy disk.
    """

    def __init__(self, *, fsync: bool = False) -> None:
        self._fsync = "on" if fsync else "off"
        try:
            import psycopg
        except ImportError:
            missing_service("psycopg is not installed")
        self._psycopg = psycopg
        self._binaries = find_binaries() or missing_service("postgresql is not installed")
        # Postgres refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        self._numbers = itertools.count()
        self._process = None
        self.port = free_port()

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="phaseo-postgres-"))
        try:
            self._initialise()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.stop("immediate")
        shutil.rmtree(self._folder)

    def dsn(self, database: str = "postgres") -> str:
        return f"postgresql://phaseo:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self) -> str:
        name = f"test_{next(self._numbers)}"
        with self._psycopg.connect(self.dsn(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.dsn(name)

    def drop_database(self, dsn):
        with self._psycopg.connect(self.dsn(), autocommit=True) as connection:
            connection.execute(f"DROP DATABASE {dsn.rpartition('/')[2]} WITH (FORCE)")

    def start(self):
        """Start, unless running, and return once the server accepts connections."""
        if self._process:
            return
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "max_connections=300"]
        settings.append(f"fsync={self._fsync}")
        options = [part for setting in settings for part in ("-c", setting)]
        self._process = self._spawn("postgres", "-D", "data", "-p", str(self.port), *options)
        while self._process.poll() is None:
            try:
                self._psycopg.connect(self.dsn(), connect_timeout=10).close()
                return
            except self._psycopg.OperationalError:
                time.sleep(0.02)
        raise RuntimeError((self._folder / "log").read_text())

    def stop(self, mode="fast"):
        """`immediate` is a crash: the next start recovers from the write-ahead log."""
        if self._process:
            self._process.send_signal(SHUTDOWN_SIGNALS[mode])
            self._process.wait()
            self._process = None

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    @contextmanager
    def unable_to_write(self):
        """As on a full disk, the kernel refuses the server's writes. It is restarted afterwards."""
        with self._psycopg.connect(self.dsn()) as connection:
            pids = [pid for (pid,) in connection.execute("SELECT pid FROM pg_stat_activity")]
        # Run as the server's own user, who may lower its limits.
        for pid in [self._process.pid, *pids]:
            limit = ["prlimit", "--fsize=0", "--core=0", f"--pid={pid}"]
            subprocess.run(limit, user=self._user, capture_output=True)
        try:
            yield
        finally:
            self.restart("immediate")

    def _initialise(self):
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            for path in (self._folder, self._folder / "password"):
                shutil.chown(path, self._user)
        options = ["--username=phaseo", "--pwfile=password", "--auth=scram-sha-256", "--no-sync"]
        if self._spawn("initdb", "-D", "data", "--encoding=UTF8", "--locale=C", *options).wait():
            raise RuntimeError((self._folder / "log").read_text())

    def _spawn(self, program, *arguments):
        with (self._folder / "log").open("ab") as log:
            return subprocess.Popen(
                [self._binaries / program, *arguments],
                cwd=self._folder,
                user=self._user,
                stdout=log,
                stderr=log,
            )


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_dsn(postgres):
    """An empty database. The server is started again if the test leaves it stopped."""
    yield (dsn := postgres.new_database())
    postgres.start()
    postgres.drop_database(dsn)  # Far cheaper now than once its files have reached the disk.
