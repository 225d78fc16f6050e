"""The floor: httpx and msgspec, with no checks, no events, no journal and no error handling."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import cycle
from typing import Any

import httpx
import msgspec

from ..workloads import INSTRUCTIONS, MODEL
from . import TIMEOUT, Run, Setup

_HEADERS = {"authorization": "Bearer unused", "content-type": "application/json"}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "key": {"type": "string", "description": "The name of the record."},
        "size": {"type": "integer", "description": "How many characters of it to return."},
    },
    "required": ["key", "size"],
}


class Response(msgspec.Struct):
    output: list[dict[str, Any]]


class Frame(msgspec.Struct):
    type: str
    delta: str = ""
    response: Response | None = None


decode_frame = msgspec.json.Decoder(Frame).decode


def encoded(value: Any) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


async def ask(
    client: httpx.AsyncClient, url: httpx.URL, body: bytes, deltas: list[str]
) -> Response:
    finished, rest = Response([]), b""
    async with client.stream("POST", url, content=body) as response:
        async for chunk in response.aiter_raw():
            *blocks, rest = (rest + chunk).split(b"\n\n")
            for block in blocks:
                frame = decode_frame(block.partition(b"\ndata: ")[2])
                if frame.type == "response.output_text.delta":
                    deltas.append(frame.delta)
                elif frame.response is not None:
                    finished = frame.response
    return finished


@asynccontextmanager
async def session(setup: Setup) -> AsyncIterator[Run]:
    url = httpx.URL(f"{setup.url}/responses")
    tools = {function.__name__: function for function in setup.tools}
    schema = {"type": "function", "description": "Look a record up.", "parameters": _PARAMETERS}
    schemas = encoded([schema | {"name": name} for name in tools])
    fields = {"model": MODEL, "stream": True, "instructions": INSTRUCTIONS, "tools": schemas}

    async def run(prompt: str) -> list[str]:
        client, history = next(clients), [encoded({"role": "user", "content": prompt})]
        deltas: list[str] = []
        while True:
            body = msgspec.json.encode(fields | {"input": history})
            output = (await ask(client, url, body, deltas)).output
            calls = [item for item in output if item["type"] == "function_call"]
            if not calls:
                return deltas
            work = [tools[call["name"]](**msgspec.json.decode(call["arguments"])) for call in calls]
            results = await asyncio.gather(*work) if len(work) > 1 else [await work[0]]
            history += map(encoded, output)
            for call, result in zip(calls, results, strict=True):
                item = {"type": "function_call_output", "call_id": call["call_id"]}
                history.append(encoded(item | {"output": result}))

    # One pool scans all of its connections for each request, so a crowd gets many small ones.
    pool_size = int(setup.variant or 4)
    limits = httpx.Limits(max_connections=pool_size, keepalive_expiry=30)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Plain HTTP needs no certificates loaded.
    async with AsyncExitStack() as stack:
        pools = [
            httpx.AsyncClient(
                headers=_HEADERS, limits=limits, timeout=TIMEOUT, verify=tls, trust_env=False
            )
            for _ in range(0, setup.at_once, pool_size)
        ]
        clients = cycle([await stack.enter_async_context(pool) for pool in pools])
        yield run
