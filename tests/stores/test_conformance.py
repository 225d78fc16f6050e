import pytest

from phaseo_async.stores import MemoryStore, Store
from phaseo_async.testing import STORE_CHECKS, check_store
from tests.conftest import BACKENDS
from tests.stores.support import open_store

pytestmark = pytest.mark.anyio

every_store = pytest.mark.parametrize("location", ["memory", "sqlite", "postgres"], indirect=True)


@every_store
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("check", STORE_CHECKS, ids=lambda check: check.__name__)
async def test_every_store_passes(location, check):
    async with open_store(location, lease=0.3) as store:
        assert isinstance(store, Store)
        await check(store)


@every_store
@pytest.mark.parametrize(
    "anyio_backend", [BACKENDS["trio"], BACKENDS["uvloop"]], ids=["trio", "uvloop"]
)
async def test_every_store_passes_on_other_event_loops(location):
    async with open_store(location, lease=0.3) as store:
        await check_store(store)


class IgnoresPositions(MemoryStore):
    async def append(self, run_id, entries, *, expected, **rest):
        return await super().append(run_id, entries, expected=len(await self.read(run_id)), **rest)


class IgnoresHolders(MemoryStore):
    async def append(self, run_id, entries, *, holder, **rest):
        return await super().append(run_id, entries, holder="first", **rest)


class NeverRenews(MemoryStore):
    async def renew(self, run_id, holder):
        return False


class ListsEveryOwner(MemoryStore):
    async def list(self, *, owner=None, **rest):
        return await super().list(**rest)


class CutsMessages(MemoryStore):
    async def publish(self, channel, message):
        await super().publish(channel, message[:8000])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    "flawed", [IgnoresPositions, IgnoresHolders, NeverRenews, ListsEveryOwner, CutsMessages]
)
async def test_the_checks_catch_a_flawed_store(flawed):
    with pytest.raises(AssertionError, match="in the store check"):
        await check_store(flawed(lease=0.2))
