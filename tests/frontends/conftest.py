import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.services import missing_service

from .support import Node, Shop, serving

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def node():
    program = shutil.which("node")
    version = program and subprocess.check_output([program, "--version"], text=True)
    if not version or int(version[1:].partition(".")[0]) < 22:
        missing_service("Node 22 or later is not on PATH")
    if not (HERE / "node_modules").is_dir():
        missing_service("Run: npm install --no-package-lock --prefix tests/frontends")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program, HERE / "driver.mjs"], encoding="utf-8", **pipes) as process:
        yield Node(process)
        process.kill()


@pytest.fixture(scope="module")
def browser():
    """Not for the session: Playwright keeps an event loop running in this thread."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing_service("Chromium is not on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=program, args=[*offline, "--disable-quic", "--disable-gpu"]
        )
        yield chromium
        chromium.close()


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def serve(shop):
    """Starts an app under uvicorn for the rest of the test, and returns its URL."""
    with ExitStack() as servers:
        yield lambda app: servers.enter_context(serving(app))
        shop.gate.set()
