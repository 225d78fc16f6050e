"""Pydantic AI."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from openai import AsyncOpenAI
from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta, UsageLimits
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from ..workloads import INSTRUCTIONS, MODEL
from . import MAX_STEPS, TIMEOUT, Run, Setup


@asynccontextmanager
async def session(setup: Setup) -> AsyncIterator[Run]:
    client = AsyncOpenAI(base_url=setup.url, api_key="unused", timeout=TIMEOUT)
    model = OpenAIResponsesModel(MODEL, provider=OpenAIProvider(openai_client=client))
    agent = Agent(model, instructions=INSTRUCTIONS, tools=setup.tools)
    limits = UsageLimits(request_limit=MAX_STEPS)

    async def run(prompt: str) -> list[str]:
        deltas = []
        async with agent.run_stream_events(prompt, usage_limits=limits) as events:
            async for event in events:
                if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                    deltas.append(event.delta.content_delta)
                elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                    deltas.append(event.part.content)
        return list(filter(None, deltas))

    async with client:
        yield run
