"""The code in docs/web.md runs as it stands."""

import ast
import inspect

import pytest

from phaseo_async.testing import FakeGateway
from tests.docs.pages import python_blocks, read
from tests.web.support import error_of, parse, serving, text_of


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_each_block_runs_and_each_app_answers(tmp_path, monkeypatch, capsys):
    names, apps = {}, []
    monkeypatch.chdir(tmp_path)
    with FakeGateway("Hi there", repeat=True) as fake, fake.serve() as url:
        monkeypatch.setenv("PHASEO_BASE_URL", url)
        monkeypatch.setenv("PHASEO_API_KEY", "key")
        for block in python_blocks(read("web.md")):
            code = compile(block, "web.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.isawaitable(running := eval(code, names)):
                await running
            apps.append(names["app"])
        for app, path, body in [
            (apps[0], "/chat", {"message": "Hello"}),
            (apps[1], "/agent/runs", {"input": "Hello"}),
            (apps[2], "/orders/7/problem", None),
        ]:
            async with serving(app) as client:
                headers = {"authorization": "Bearer secret"}
                response = await client.post(path, json=body, headers=headers)
                stranger = await client.post(path, json=body)
            assert text_of(parse(response.content)) == "Hi there"
            if path != "/chat":
                assert error_of(stranger) == (401, "unauthenticated")
        await names["agent"].aclose()
        await names["agent"].state.aclose()
    assert capsys.readouterr().out.endswith(" run.completed\n")
