import pytest

from tests.stores.postgres import postgres, postgres_dsn  # noqa: F401


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """An empty database of each kind, as `open_store` takes it."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_dsn")
    return "memory" if request.param == "memory" else str(tmp_path / "runs.db")
