import pytest

from tests.durability.shop import Shop
from tests.durability.workers import Workers
from tests.stores.conftest import location  # noqa: F401
from tests.stores.postgres import postgres, postgres_dsn  # noqa: F401


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def shop(location, tmp_path):  # noqa: F811
    shop = Shop(location, tmp_path / "ledger")
    async with shop.store:
        yield shop


@pytest.fixture
def workers():
    with Workers() as workers:
        yield workers
