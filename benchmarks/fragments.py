"""CPU to read one tool call as its arguments come in more fragments: it should grow in step.

Run with `python -m benchmarks.fragments`. The bytes come from memory, so no socket is timed.
"""

import json
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal

import anyio
import httpx

from phaseo_async import Message, ModelRequest, ModelResponse
from phaseo_async.models import GatewayClient

Api = Literal["responses", "chat", "messages"]

SIZES = (10_000, 100_000)
ROUNDS = 5
CHUNK_BYTES = 4096
USAGE = {"input_tokens": 1, "output_tokens": 1}
CASES: dict[str, Api] = {
    "responses": "responses",
    "chat": "chat",
    "chat, name repeated": "chat",
    "messages": "messages",
}


def frames(case: str, fragments: list[str]) -> Iterator[dict[str, Any]]:
    if case == "responses":
        item = {"type": "function_call", "id": "fc", "call_id": "c", "name": "f"}
        yield {"type": "response.output_item.added", "item": item}
        for text in fragments:
            yield {"type": "response.function_call_arguments.delta", "item_id": "fc", "delta": text}
        yield {"type": "response.completed", "response": {"status": "completed", "usage": USAGE}}
    elif case == "messages":
        block = {"type": "tool_use", "id": "c", "name": "f"}
        yield {"type": "content_block_start", "index": 0, "content_block": block}
        for text in fragments:
            delta = {"type": "input_json_delta", "partial_json": text}
            yield {"type": "content_block_delta", "index": 0, "delta": delta}
        yield {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": USAGE}
    else:
        for place, text in enumerate(fragments):
            name = {"name": "f"} if place == 0 or case != "chat" else {}
            entry = {"index": 0, "function": {**name, "arguments": text}}
            yield {"choices": [{"index": 0, "delta": {"tool_calls": [entry]}}]}
        yield {"choices": [{"delta": {}, "finish_reason": "tool_calls"}], "usage": USAGE}


async def seconds_to_read(case: str, count: int) -> float:
    # Each fragment looks like a whole object, which tempts a reader to parse what it has again.
    fragments = ['{"text":"', *["{ab}"] * (count - 2), '"}']
    body = "".join(f"data: {json.dumps(frame)}\n\n" for frame in frames(case, fragments)).encode()

    async def chunks() -> AsyncIterator[bytes]:
        for start in range(0, len(body), CHUNK_BYTES):
            yield body[start : start + CHUNK_BYTES]

    transport = httpx.MockTransport(lambda _: httpx.Response(200, content=chunks()))
    timings = []
    async with httpx.AsyncClient(transport=transport, trust_env=False) as http:
        client = GatewayClient(base_url="http://127.0.0.1/v1", api=CASES[case], http_client=http)
        for _ in range(ROUNDS):
            deltas, began = 0, time.process_time()
            async for part in client.stream(ModelRequest(messages=[Message("user", "Go")])):
                if isinstance(part, ModelResponse):
                    (call,) = part.message.tool_calls
                else:
                    deltas += 1
            timings.append(time.process_time() - began)
            assert (deltas, call.input) == (count, json.loads("".join(fragments)))
    return min(timings)


async def main() -> None:
    print(f"CPU ms, best of {ROUNDS}\n")
    print(f"| {'Protocol':<20} | {SIZES[0]:>7,} | {SIZES[1]:>7,} | Ratio |")
    print(f"|{'-' * 22}|--------:|--------:|------:|")
    for case in CASES:
        small, large = [1000 * await seconds_to_read(case, size) for size in SIZES]
        print(f"| {case:<20} | {small:>7.1f} | {large:>7.1f} | {large / small:>5.1f} |")


if __name__ == "__main__":
    anyio.run(main)
