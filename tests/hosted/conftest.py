import pytest

from phaseo_async.hosted import HostedClient
from phaseo_async.testing import FakeHostedService

from .support import KEY, QUICK


@pytest.fixture
def fake():
    return FakeHostedService()


@pytest.fixture
def url(fake):
    with fake.serve() as base_url:
        yield base_url


@pytest.fixture
async def client(url):
    async with HostedClient(KEY, url, retry=QUICK) as client:
        yield client


@pytest.fixture
async def session(client):
    return await client.create_session(model="m")
