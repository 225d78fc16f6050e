import os
import shutil
import sqlite3
import stat

import anyio
import pytest

from phaseo_async import AgentConfigError, AgentConflictError, AgentStoreError
from phaseo_async.stores import SQLiteStore
from tests.stores.support import PATIENCE, append, connect, execute, locked

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


def contents(folder):
    """Every file's bytes, except the index that any reader of a write-ahead log rebuilds."""
    return {f.name: f.read_bytes() for f in folder.iterdir() if not f.name.endswith("-shm")}


async def assert_refused_untouched(path, code, message):
    before = contents(path.parent)
    async with SQLiteStore(path) as store:
        for attempt in (store.list, lambda: append(store), lambda: store.publish("news", b"")):
            with pytest.raises(AgentStoreError, match=message) as caught:
                await attempt()
            assert (caught.value.code, caught.value.retryable) == (code, False)
            assert str(path) in str(caught.value)
    assert contents(path.parent) == before


@pytest.mark.parametrize("data", [b"\n", b"hello", b"name,cents\n" * 1000], ids=len)
async def test_a_file_that_is_not_sqlite_is_left_alone(path, data):
    path.write_bytes(data)
    await assert_refused_untouched(path, "store_corrupt", "not a SQLite file")


@pytest.mark.parametrize("mode", ["delete", "wal"])
async def test_another_applications_database_is_left_alone(path, mode):
    execute(str(path), f"PRAGMA journal_mode = {mode}")
    execute(str(path), "CREATE TABLE runs (miles REAL)")
    await assert_refused_untouched(path, "store_corrupt", "belongs to another application")


async def test_the_log_that_another_application_left_is_not_folded_in(tmp_path):
    theirs, crashed = tmp_path / "theirs", tmp_path / "crashed"
    theirs.mkdir()
    with connect(str(theirs / "app.db")) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE notes (text)")
        shutil.copytree(theirs, crashed)
    await assert_refused_untouched(crashed / "app.db", "store_corrupt", "another application")


async def test_a_newer_format_is_left_alone(path):
    async with SQLiteStore(path) as store:
        await append(store)
    execute(str(path), "PRAGMA user_version = 2")
    await assert_refused_untouched(path, "newer_format", "format 2.*Upgrade phaseo-async")


async def test_damaged_pages_are_reported_and_left_alone(path):
    async with SQLiteStore(path) as store:
        await append(store)
    data = path.read_bytes()
    path.write_bytes(damaged := data[:4096] + b"\xff" * (len(data) - 4096))
    async with SQLiteStore(path) as store:
        for attempt in (store.list, lambda: append(store, "another")):
            with pytest.raises(AgentStoreError, match="is damaged") as caught:
                await attempt()
            assert caught.value.code == "store_corrupt"
    assert path.read_bytes() == damaged


async def test_a_folder_is_not_a_database(tmp_path):
    with pytest.raises(AgentStoreError, match="it is a folder"):
        await SQLiteStore(tmp_path).list()


async def test_an_empty_file_is_taken_and_its_permissions_are_kept(path):
    path.touch(0o600)
    async with SQLiteStore(path) as store:
        await append(store)
        await store.publish("news", b"private")
        modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()}
    assert "runs.db-live" in modes
    assert set(modes.values()) == {0o600}


@pytest.mark.parametrize("name", ["a b/c?mode=memory#d%20é.db", "runs.db\n"])
async def test_a_path_is_taken_as_typed_and_fixed_at_once(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    store = SQLiteStore(name)
    monkeypatch.chdir(tmp_path.parent)
    async with store:
        await append(store)
    assert (tmp_path / name.strip()).is_file()


@pytest.mark.parametrize("bad", ["", ":memory:", None, "a\0b", "postgresql://me:hunter2@db/runs"])
def test_what_is_not_a_path_is_refused(bad):
    with pytest.raises(AgentConfigError, match="SQLiteStore needs") as caught:
        SQLiteStore(bad)
    assert "hunter2" not in str(caught.value)


@pytest.fixture
def statements(monkeypatch):
    """The SQL that any new connection runs."""
    seen, real_connect = [], sqlite3.connect

    def traced(*arguments, **options):
        connection = real_connect(*arguments, **options)
        connection.set_trace_callback(seen.append)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    return seen


async def test_waiting_appends_share_a_synced_commit_and_a_refusal_spoils_none(path, statements):
    refused = []

    async def start(run_id):
        try:
            await append(store, run_id)
        except AgentConflictError:
            refused.append(run_id)

    async with SQLiteStore(path, timeout=PATIENCE) as store:
        await append(store, "50")
        assert "PRAGMA synchronous = FULL" in statements
        assert execute(str(path), "PRAGMA journal_mode") == [("wal",)]
        statements.clear()
        async with anyio.create_task_group() as tasks:
            with locked(str(path)):
                for number in range(100):
                    tasks.start_soon(start, str(number))
                await anyio.wait_all_tasks_blocked()
        assert 1 <= statements.count("COMMIT") <= 2
        assert refused == ["50"]
        assert len(await store.list(limit=1000)) == 100


async def test_a_deleted_runs_text_leaves_the_file(path):
    async with SQLiteStore(path) as store:
        await append(store, entries=[b'"4111 1111 1111 1111"' * 1000], release=True)
        await store.delete("run")
    assert os.listdir(path.parent) == ["runs.db"]
    assert b"4111 1111" not in path.read_bytes()
