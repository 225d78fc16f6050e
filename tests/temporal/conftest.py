import uuid
from contextlib import asynccontextmanager

import anyio
import pytest
from temporalio.client import Client

from phaseo_async.stores import PostgresStore
from phaseo_async.temporal import AgentWorker, RemoteAgent
from tests.stores.postgres import postgres, postgres_dsn  # noqa: F401
from tests.temporal.server import Temporal
from tests.temporal.support import LEASE, PATIENCE


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def temporal_server():
    with Temporal() as server:
        yield server


@pytest.fixture
async def client(temporal_server):
    """The server is started again if an earlier test left it stopped."""
    temporal_server.start()
    return await Client.connect(temporal_server.address, identity="test")


@pytest.fixture
async def store(postgres_dsn):  # noqa: F811
    async with PostgresStore(postgres_dsn, lease=LEASE) as store:
        yield store


@pytest.fixture
async def fleet(client, store, postgres_dsn):  # noqa: F811
    # With a store of its own, a worker in this process is as far away as one in another.
    async with PostgresStore(postgres_dsn, lease=LEASE) as workers_store:
        yield Fleet(client, store, workers_store)


class Fleet:
    """A test's own task queues, with workers in the test's process."""

    def __init__(self, client, store, workers_store):
        self.name = uuid.uuid4().hex
        self.client = client
        self.store = store
        self.workers_store = workers_store

    def remote(self, agent, **options):
        options = {"fleet": self.name, "state": self.store, "timeout": PATIENCE, **options}
        return RemoteAgent(self.client, agent, **options)

    @asynccontextmanager
    async def worker(self, agents, **options):
        options = {"fleet": self.name, "state": self.workers_store, **options}
        worker = AgentWorker(self.client, agents, **options)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(worker.run)
            yield worker
            worker.drain()

    @asynccontextmanager
    async def serving(self, agent, **options):
        async with self.worker(agent, **options):
            yield self.remote(agent)

    def workflow(self, run):
        return self.client.get_workflow_handle(f"{self.name}/{run.agent_id}/{run.run_id}")
