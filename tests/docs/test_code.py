"""The manual's code runs, page by page, against a model that obliges every request."""

import ast
import inspect
import json
import subprocess
import sys
import types

import pytest

from phaseo_async import Agent
from phaseo_async.testing import Call, FakeGateway
from tests.docs.pages import PAGES, ROOT, python_blocks

RUN_HERE = ["README", "tutorial", "agents", "tools", "streaming", "events", "pauses", "errors"]
SAMPLES = {"string": "7", "integer": 2, "number": 2, "boolean": True, "array": []}


def sample(schema):
    return {
        name: SAMPLES[schema["properties"][name]["type"]] for name in schema.get("required", ())
    }


def oblige(request):
    if request.tools and request.messages[-1].role == "user":
        return [Call(tool["name"], sample(tool["parameters"])) for tool in request.json["tools"]]
    if "text" in request.json:
        return json.dumps(sample(request.json["text"]["format"]["schema"]))
    return "Here you are."


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("page", [p for p in PAGES if p.stem in RUN_HERE], ids=lambda p: p.name)
async def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    module, agents, define = types.ModuleType("page"), [], Agent.__init__
    monkeypatch.setitem(sys.modules, "page", module)
    monkeypatch.setattr(Agent, "__init__", lambda *a, **k: agents.append(a[0]) or define(*a, **k))
    monkeypatch.chdir(tmp_path)
    with FakeGateway(oblige, repeat=True) as fake, fake.serve() as url:
        monkeypatch.setenv("PHASEO_BASE_URL", url)
        monkeypatch.setenv("PHASEO_API_KEY", "key")
        for block in python_blocks(page.read_text()):
            code = compile(block, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.isawaitable(running := eval(code, vars(module))):
                await running
        for agent in agents:
            await agent.aclose()
            if hasattr(agent.state, "aclose"):
                await agent.state.aclose()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_parses_and_imports_names_that_exist(page):
    for block in python_blocks(page.read_text()):
        for node in ast.walk(ast.parse(block)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("phaseo_async"):
                wanted = [alias.name for alias in node.names]
                module = __import__(node.module, fromlist=wanted)
                for name in set(wanted) - set(module.__all__):
                    assert inspect.ismodule(getattr(module, name)), name


def test_the_recovery_example():
    output = subprocess.check_output([sys.executable, ROOT / "examples/recover.py"], text=True)
    assert "stream_truncated" in output
    assert output.endswith("It is paid.\nPayments made: 1\n")
