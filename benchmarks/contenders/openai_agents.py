"""The OpenAI Agents SDK."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from ..workloads import INSTRUCTIONS, MODEL
from . import MAX_STEPS, TIMEOUT, Run, Setup


@asynccontextmanager
async def session(setup: Setup) -> AsyncIterator[Run]:
    set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=setup.url, api_key="unused", timeout=TIMEOUT)
    agent = Agent(
        name="benchmark",
        instructions=INSTRUCTIONS,
        model=OpenAIResponsesModel(MODEL, client),
        tools=[function_tool(function) for function in setup.tools],
    )

    async def run(prompt: str) -> list[str]:
        deltas = []
        async for event in Runner.run_streamed(agent, prompt, max_turns=MAX_STEPS).stream_events():
            is_raw = event.type == "raw_response_event"
            if is_raw and event.data.type == "response.output_text.delta":
                deltas.append(event.data.delta)
        return deltas

    async with client:
        yield run
