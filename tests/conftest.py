import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

BACKENDS = {
    "asyncio": "asyncio",
    "uvloop": ("asyncio", {"use_uvloop": True}),
    "trio": "trio",
}


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    """Override with `params=BACKENDS` for uvloop too, or return "asyncio" for that alone."""
    return BACKENDS[request.param]


@pytest.fixture(autouse=True)
def _no_ambient_settings(monkeypatch):
    """A developer's own key, server or proxy must never be reached from a test."""
    ours = ("PHASEO_API_KEY", "PHASEO_BASE_URL", "PHASEO_DEVTOOLS", "PHASEO_DEVTOOLS_DIR")
    for name in list(os.environ):
        if name in ours or name.startswith(("OPENAI_", "ANTHROPIC_")):
            monkeypatch.delenv(name)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1,localhost")
