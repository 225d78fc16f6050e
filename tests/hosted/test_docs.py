import ast
import inspect

import pytest

from phaseo_async.testing import Call
from tests.docs.pages import python_blocks, read

pytestmark = pytest.mark.anyio


async def test_the_pages_code_runs(fake, url, tmp_path, monkeypatch):
    fake.add([Call("refund", {"order_id": "7", "cents": 5}), "Paid"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", url)
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    names = {}
    for block in python_blocks(read("hosted.md")):
        code = compile(block, "hosted.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.isawaitable(running := eval(code, names)):
            await running
    assert names["result"].output == "Paid"
