import uuid

import pytest
from temporalio.client import Client

from phaseo_async.stores import PostgresStore
from tests.stores.postgres import postgres  # noqa: F401
from tests.temporal.server import Temporal
from tests.temporal.support import LEASE, Fleet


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
def postgres_dsn(postgres):  # noqa: F811
    """An empty schema, which is far quicker to make and to remove than a database."""
    import psycopg

    postgres.start()
    schema = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(postgres.dsn(), autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
    return f"{postgres.dsn()}?options=-csearch_path%3D{schema}"


@pytest.fixture
async def store(postgres_dsn):
    async with PostgresStore(postgres_dsn, lease=LEASE) as store:
        yield store


@pytest.fixture
async def fleet(client, store, postgres_dsn):
    # With a store of its own, a worker in this process is as far away as one in another.
    async with PostgresStore(postgres_dsn, lease=LEASE) as workers_store:
        yield Fleet(client, store, workers_store)
