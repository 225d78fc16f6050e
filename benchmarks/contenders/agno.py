"""Agno."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agno.agent import Agent, RunContentEvent
from agno.models.openai import OpenAIResponses

from ..workloads import INSTRUCTIONS, MODEL
from . import TIMEOUT, Run, Setup


@asynccontextmanager
async def session(setup: Setup) -> AsyncIterator[Run]:
    model = OpenAIResponses(id=MODEL, base_url=setup.url, api_key="unused", timeout=TIMEOUT)
    agent = Agent(model=model, instructions=INSTRUCTIONS, tools=setup.tools, telemetry=False)

    async def run(prompt: str) -> list[str]:
        deltas = []
        async for event in agent.arun(prompt, stream=True):
            if isinstance(event, RunContentEvent) and event.content:
                deltas.append(event.content)
        return deltas

    async with model.get_async_client():
        yield run
