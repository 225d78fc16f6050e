"""The agent that worker processes serve. Its tools write to a ledger that outlives them.

A run's id says where it gets stuck the first time, so that a test can kill its worker just there.
"""

import json
import os
import signal
from pathlib import Path

import anyio

from phaseo_async import Agent, ToolContext, tool
from phaseo_async.models import GatewayClient
from phaseo_async.stores import PostgresStore
from phaseo_async.testing import Call, Say, Stall
from tests.temporal.support import LEASE

ANSWER = "Your money is on its way back to you."


class Ledger:
    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def write(self, ctx):
        line = {"run": ctx.run_id, "tool": ctx.call.name, "key": ctx.idempotency_key}
        with self.path.open("a") as file:
            file.write(json.dumps({**line, "pid": os.getpid()}) + "\n")

    def read(self, run_id="", tool=""):
        lines = self.path.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if f'{run_id}", "tool": "{tool}' in line]


async def act(ctx):
    ledger, name = ctx.context, ctx.call.name
    ledger.write(ctx)
    if ctx.run_id.startswith(f"stuck-in-{name}") and len(ledger.read(ctx.run_id, name)) == 1:
        while not ledger.path.with_name("unstuck").exists():  # noqa: ASYNC110 (another process)
            await anyio.sleep(0.05)
    if ctx.run_id == "poison":
        os.kill(os.getpid(), signal.SIGKILL)
    await anyio.sleep(0.05)
    return ctx.idempotency_key


@tool(idempotent=True)
async def find(ctx: ToolContext[Ledger]) -> str:
    return await act(ctx)


@tool
async def reserve(ctx: ToolContext[Ledger]) -> str:
    return await act(ctx)


@tool(require_approval=True)
async def refund(ctx: ToolContext[Ledger]) -> str:
    return await act(ctx)


def define(**options):
    return Agent("shop", tools=[find, reserve, refund], context_type=Ledger, **options)


class Script:
    """The model's part, served by the test. Each run's input is its id."""

    def __init__(self):
        self.stalled = {}

    def __call__(self, request):
        run_id = request.user_text
        match len(request.tool_results):
            case 0:
                return [Call("find"), Call("reserve")]
            case 2:
                return Call("refund")
        if run_id.startswith("stuck-in-model") and run_id not in self.stalled:
            self.stalled[run_id] = int(request.headers["x-worker"])
            return ["Your order is", Stall()]
        return Say(ANSWER, pace=0.01)


async def served():
    settings = json.loads(os.environ["SHOP"])
    headers = {"x-worker": str(os.getpid())}
    async with (
        GatewayClient(base_url=settings["model"], headers=headers) as client,
        PostgresStore(settings["dsn"], lease=LEASE) as store,
    ):
        yield define(client=client, state=store, pause_ttl=settings["pause_ttl"])


def ledger(run=None):
    return Ledger(json.loads(os.environ["SHOP"])["ledger"])
