"""A scripted Responses server on loopback, which sends one write for each event.

It prints its URL, and serves until its standard input closes. Events have the fields and the
order of OpenAI's. A request that lacks part of its history is refused.
"""

import asyncio
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from typing import Any, cast

import msgspec

from .workloads import MODEL, Script

Json = dict[str, Any]

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_END = b"0\r\n\r\n"
_TEXT_DELTA = "response.output_text.delta"
_USAGE = {
    "input_tokens": 100,
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens": 20,
    "output_tokens_details": {"reasoning_tokens": 0},
    "total_tokens": 120,
}


def call_events(script: Script, step: int, index: int) -> Iterator[Json]:
    fragments = ['{"key":', f'"record-{step}', f'-{index}",', f'"size":{script.result_bytes}}}']
    arguments, name = "".join(fragments), f"look_up_{index}"
    item_id, call_id = f"fc_{step:024}{index:024}", f"call_{step:012}{index:012}"
    item = {"id": item_id, "type": "function_call", "call_id": call_id, "name": name}
    place = {"item_id": item_id, "output_index": index}
    opened = item | {"status": "in_progress", "arguments": ""}
    yield {"type": "response.output_item.added", "item": opened, "output_index": index}
    for fragment in fragments:
        yield {"type": "response.function_call_arguments.delta", "delta": fragment, **place}
    yield {"type": "response.function_call_arguments.done", "arguments": arguments, **place}
    closed = item | {"status": "completed", "arguments": arguments}
    yield {"type": "response.output_item.done", "item": closed, "output_index": index}


def answer_events(script: Script) -> Iterator[Json]:
    item = {"id": f"msg_{0:048}", "type": "message", "role": "assistant"}
    place = {"content_index": 0, "item_id": item["id"], "output_index": 0}
    text = "".join(script.answer)
    part = {"type": "output_text", "annotations": [], "logprobs": [], "text": text}
    opened = item | {"status": "in_progress", "content": []}
    yield {"type": "response.output_item.added", "item": opened, "output_index": 0}
    yield {"type": "response.content_part.added", **place, "part": part | {"text": ""}}
    for delta in script.answer:
        yield {"type": _TEXT_DELTA, **place, "delta": delta, "logprobs": []}
    yield {"type": "response.output_text.done", **place, "logprobs": [], "text": text}
    yield {"type": "response.content_part.done", **place, "part": part}
    closed = item | {"status": "completed", "content": [part]}
    yield {"type": "response.output_item.done", "item": closed, "output_index": 0}


@lru_cache(maxsize=4096)
def reply(script: Script, step: int) -> list[tuple[float, bytes]]:
    """Each write of a step's response, and the seconds to wait before it."""
    if step < script.steps:
        events = [e for index in range(script.calls) for e in call_events(script, step, index)]
    else:
        events = list(answer_events(script))
    response: Json = {
        "id": f"resp_{step:048}",
        "object": "response",
        "created_at": 1_750_000_000,
        "status": "in_progress",
        "model": MODEL,
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": None,
    }
    output = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    finished = response | {"status": "completed", "output": output, "usage": _USAGE}
    events = [
        {"type": "response.created", "response": response},
        {"type": "response.in_progress", "response": response},
        *events,
        {"type": "response.completed", "response": finished},
    ]
    writes = [(0.0, _HEAD)]
    for event, number in zip(events, count()):
        data = msgspec.json.encode(event | {"sequence_number": number})
        frame = b"event: %b\ndata: %b\n\n" % (event["type"].encode(), data)
        wait = script.gap_ms / 1000 if event["type"] == _TEXT_DELTA else 0
        writes.append((wait, b"%x\r\n%b\r\n" % (len(frame), frame)))
    return [*writes, (0, _END)]


class Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._received = bytearray()

    def data_received(self, data: bytes) -> None:
        self._received += data
        if (head_end := self._received.find(b"\r\n\r\n")) < 0:
            return
        length = _LENGTH.search(self._received, 0, head_end)
        if len(self._received) >= head_end + 4 + (int(length[1]) if length else 0):
            request, self._received = bytes(self._received), bytearray()
            self._answer(request)

    def _answer(self, request: bytes) -> None:
        script, results = Script.found_in(request), request.count(b'"function_call_output"')
        if script is None or results % script.calls or len(request) < results * script.result_bytes:
            self._refuse("The request lacks its prompt or a tool's result.")
            return
        step = results // script.calls
        writes = reply(script, step)
        if step < script.steps or script.ending == "complete":
            self._send(iter(writes))
        elif script.ending == "cut":
            self._send(iter(writes[: len(writes) // 2]), hang_up=True)
        else:
            self._refuse("The script says to refuse.")

    def _send(
        self, writes: Iterator[tuple[float, bytes]], due: bytes = b"", hang_up: bool = False
    ) -> None:
        transport = self._transport
        if not transport.is_closing():
            transport.write(due)
        for wait, data in writes:
            if transport.is_closing():
                return
            if wait:
                asyncio.get_running_loop().call_later(wait, self._send, writes, data, hang_up)
                return
            transport.write(data)
        if hang_up:
            transport.close()

    def _refuse(self, message: str) -> None:
        body = msgspec.json.encode({"error": {"message": message, "type": "invalid_request_error"}})
        head = b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\n"
        self._transport.write(b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body))


async def main() -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(Connection, "127.0.0.1", 0, backlog=16384)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    import uvloop

    uvloop.run(main())
