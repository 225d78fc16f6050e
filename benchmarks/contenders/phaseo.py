"""phaseo_async with its default options. The variant is the transport."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from phaseo_async import Agent, GatewayClient, TextDelta, tool
from phaseo_async.stores import SQLiteStore

from ..workloads import INSTRUCTIONS, MODEL
from . import MAX_STEPS, Run, Setup


@asynccontextmanager
async def session(setup: Setup) -> AsyncIterator[Run]:
    client = GatewayClient(
        "unused", setup.url, transport="aiohttp" if setup.variant == "aiohttp" else "httpx"
    )
    store = SQLiteStore(setup.database) if setup.database else None
    agent: Agent = Agent(
        "benchmark",
        model=MODEL,
        instructions=INSTRUCTIONS,
        tools=[tool(function) for function in setup.tools],
        client=client,
        state=store,
        max_steps=MAX_STEPS,
    )

    async def run(prompt: str) -> list[str]:
        deltas = []
        async for event in agent.stream(prompt):
            if isinstance(event, TextDelta):
                deltas.append(event.delta)
        return deltas

    async with client:
        yield run
    if store:
        await store.aclose()
