"""An agent whose every effect lands in a ledger file, so that any process can count them.

Its model reads the history and so needs no memory: it asks for three tools and a refund at once,
then for a receipt, and then answers. A call's id is its tool's name. The model refuses, as
providers do, any history in which a call does not have exactly one result.
"""

import json
from collections import Counter
from functools import partial

import anyio

from phaseo_async import Agent, ToolContext, tool
from phaseo_async.testing import Call, FakeGateway
from tests.stores.support import PATIENCE, open_store, until

TOOLS = ("look_up", "email", "restock", "refund", "receipt")
ONCE_EACH = Counter(TOOLS)
SHORT_LEASE = 0.3


def model(*plan):
    def answer(request):
        if not (done := request.tool_results):
            return [Call(name, arguments, id=name) for name, arguments in plan[0].items()]
        for step in plan[1:]:
            if not step.keys() <= done.keys():
                return [Call(name, arguments, id=name) for name, arguments in step.items()]
        return "All done"

    return FakeGateway(answer, repeat=True)


class Shop:
    """Sent to a worker, it arrives with a store of its own on the same database."""

    def __init__(self, location, ledger, nested=False, options=None):
        self.location, self.ledger, self.nested = location, ledger, nested
        self.options = {"timeout": PATIENCE, **(options or {})}
        self.store = open_store(location, **self.options)
        self.inside = {}
        """Async functions, by tool name, that run once the tool has had its effect."""

    def __reduce__(self):
        return Shop, (self.location, self.ledger, self.nested, self.options)

    def with_store(self, **options):
        return Shop(self.location, self.ledger, self.nested, options)

    @property
    def refund_id(self):
        return "billing/refund" if self.nested else "refund"

    def agent(self, **options):
        tools = [
            self._tool("look_up", idempotent=True),
            self._tool("email", seconds=0.03),
            self._tool("restock", seconds=0.06),
            self._tool("refund", require_approval=True),
            self._tool("receipt"),
        ]
        client = model({name: {} for name in TOOLS[:4]}, {"receipt": {}})
        parts = {"tools": tools, "client": client, "tool_concurrency": 2}
        if self.nested:
            billing = Agent("billing", **parts).as_tool(name="billing", description="Refunds.")
            parts = {"tools": [billing], "client": model({"billing": {"input": "Refund it"}})}
        return Agent("support", **{"state": self.store, **parts, **options})

    def _tool(self, name, seconds=0, **options):
        async def act(ctx: ToolContext[str]):
            self.note(ctx.context, "effect", name, ctx.idempotency_key)
            await anyio.sleep(seconds)
            if name in self.inside:
                await self.inside[name]()
            return f"{name} is done"

        return tool(name=name, description=name, **options)(act)

    def note(self, *fields):
        with self.ledger.open("a") as ledger:
            ledger.write(json.dumps(fields) + "\n")

    def notes(self, run_id, kind):
        lines = self.ledger.read_text().splitlines() if self.ledger.exists() else []
        return [note[2:] for note in map(json.loads, lines) if note[:2] == [run_id, kind]]

    def effects(self, run_id="run"):
        return Counter(name for name, _ in self.notes(run_id, "effect"))

    async def start(self, run_id="run", **options):
        return await self.agent().run("It broke", run_id=run_id, context=run_id, **options)

    async def resume(self, run_id="run", **options):
        return await self.agent().continue_run(run_id=run_id, context=run_id, **options)

    async def approve(self, run_id="run", **options):
        return await self.resume(run_id, approvals=[self.refund_id], **options)

    async def finish(self, run_id="run", **options):
        """Take the run to its end from wherever it is, approving the refund if that is asked."""
        result = await self.store.load(run_id)
        if result is None:
            result = await self.start(run_id, **options)
        elif result.status != "waiting_for_human":
            result = await self.resume(run_id, **options)
        if result.status == "waiting_for_human":
            result = await self.approve(run_id, **options)
        return result

    async def lapse(self, run_id="run"):
        async def is_free():
            summary = await self.store.summary(run_id)
            return summary is None or not summary.live

        await until(is_free)

    async def journal(self, run_id="run"):
        return [innermost(entry) for entry in await self.store.read(run_id)]

    async def started(self, run_id="run"):
        entries = await self.journal(run_id)
        return {entry["call_id"] for entry in entries if entry["type"] == "call_started"}

    async def outcomes(self, run_id="run"):
        entries = await self.journal(run_id)
        finished = [(e["call_id"], e["outcome"]) for e in entries if e["type"] == "call_finished"]
        assert len(finished) == len(dict(finished)), f"A call has two results: {finished}"
        return {name: outcome for name, outcome in finished if name in TOOLS}

    def intercept(self, around):
        """Put `await around(append, entries)` in place of each of the store's appends."""
        append = self.store.append

        async def intercepted(run_id, entries, **options):
            described = [describe(innermost(entry)) for entry in entries]
            return await around(partial(append, run_id, entries, **options), described)

        self.store.append = intercepted


def innermost(encoded):
    entry = json.loads(encoded)
    while entry["type"] == "child_entry":
        entry = entry["entry"]
    return entry


def describe(entry):
    """Such as `step_started` or `call_finished refund`."""
    return f"{entry['type']} {entry.get('call_id', '')}".strip()
