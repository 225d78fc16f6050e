"""The code and the command in docs/temporal.md run as they stand, but for Temporal's address."""

import re
import runpy
import shlex
import subprocess
import sys

import anyio
import pytest

from phaseo_async.testing import Call, FakeGateway
from tests.docs.pages import python_blocks, read
from tests.web.support import parse, serving, text_of

pytestmark = pytest.mark.anyio


def refund_and_report(request):
    if request.tool_results:
        return " ".join(request.tool_results.values())
    return ["One moment. ", Call("refund", {"order_id": "7"})]


async def test_the_worker_serves_the_client_and_the_web_service(
    client, temporal_server, postgres_dsn, tmp_path, monkeypatch
):
    page = read("temporal.md").replace("localhost:7233", temporal_server.address)
    for name, block in zip(("shop", "call", "site_"), python_blocks(page), strict=True):
        (tmp_path / f"{name}.py").write_text(block)
    arguments = shlex.split(re.search(r"^phaseo-async (worker .*)", page, re.MULTILINE)[1])
    monkeypatch.setenv("DATABASE_URL", postgres_dsn)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "shop", raising=False)  # examples/shop has the same name.
    environment = temporal_server.environment()

    with FakeGateway(refund_and_report, repeat=True).serve() as url:
        worker = await anyio.open_process(
            [sys.executable, "-m", "phaseo_async", *arguments],
            env=environment | {"PHASEO_BASE_URL": url, "PHASEO_API_KEY": "key"},
            stderr=subprocess.PIPE,
        )
        try:
            assert b"Serving support" in await worker.stderr.receive()
            called = await anyio.run_process([sys.executable, "call.py"], env=environment)
            site = runpy.run_path("site_.py")
            service = site["make_service"](client, lambda request: "ada")
            async with site["agent"].state, serving(service) as http:
                response = await http.post("/runs", json={"input": "Order 7 came broken"})
        finally:
            sys.modules.pop("shop", None)
            worker.terminate()
            await worker.wait()
            await worker.aclose()
    assert (called.stdout, called.stderr) == (b"One moment. Refunded order 7 to customer-42\n", b"")
    assert text_of(parse(response.content)) == "One moment. "
    assert worker.returncode == 0
