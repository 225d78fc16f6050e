"""LangGraph, through LangChain's `create_agent`. The variant is the checkpoints' `durability`."""

import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from langchain.agents import create_agent
from langchain.messages import AIMessageChunk
from langchain_openai import ChatOpenAI
from openai import DefaultAsyncHttpxClient

from ..workloads import INSTRUCTIONS, MODEL
from . import MAX_STEPS, TIMEOUT, Run, Setup


@asynccontextmanager
async def session(setup: Setup) -> AsyncIterator[Run]:
    async def run(prompt: str) -> list[str]:
        deltas = []
        async for message, _ in agent.astream(
            {"messages": [{"role": "user", "content": prompt}]},
            {"recursion_limit": 2 * MAX_STEPS, "configurable": {"thread_id": uuid.uuid4().hex}},
            stream_mode="messages",
            durability=setup.variant or None,
        ):
            if isinstance(message, AIMessageChunk) and (text := message.text):
                deltas.append(text)
        return deltas

    async with AsyncExitStack() as stack:
        saver = None
        if setup.database:
            from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

            saver = await stack.enter_async_context(
                AsyncSqliteSaver.from_conn_string(setup.database)
            )
        model = ChatOpenAI(
            model=MODEL,
            base_url=setup.url,
            api_key="unused",
            timeout=TIMEOUT,
            use_responses_api=True,
            # Its default client is cached for the process, and each round starts with a new one.
            http_async_client=await stack.enter_async_context(DefaultAsyncHttpxClient()),
        )
        agent = create_agent(model, setup.tools, system_prompt=INSTRUCTIONS, checkpointer=saver)
        yield run
