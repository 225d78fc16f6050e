"""What a plain HTTP client sees, in process and on a socket."""

import asyncio
import json
import socket
import subprocess
import sys
import threading

import anyio
import httpx
import pytest

from phaseo_async.testing import Call, Cut, Drop, FakeGateway, HttpError, Raw, Say, Stall, Wait

pytestmark = pytest.mark.anyio

ASK = {"model": "m", "input": "Hi", "stream": True}


def events(body):
    return [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: ")]


def deltas(body):
    return [event["delta"] for event in events(body) if "delta" in event]


async def test_steps_answer_requests_in_order(connect):
    async with FakeGateway("One two ", Say(["a", "", "b"])) as fake, connect(fake) as http:
        first, second = [await http.post("/responses", json=ASK) for _ in range(2)]
    assert first.headers["content-type"] == "text/event-stream"
    assert deltas(first.content) == ["One", " two", " "]
    assert deltas(second.content) == ["a", "", "b"]
    assert (fake.hangups, fake.open_connections) == (0, 0)


async def test_a_clean_cut_can_fall_inside_a_calls_arguments(connect):
    async with FakeGateway([Call("refund", '{"cents": 1'), Cut()]) as fake, connect(fake) as http:
        last = events((await http.post("/responses", json=ASK)).content)[-1]
    assert (last["type"], last["delta"]) == (
        "response.function_call_arguments.delta",
        '{"cents": 1',
    )
    assert fake.hangups == 0


async def test_a_cut_after_a_whole_call_leaves_out_only_the_final_event(connect):
    async with FakeGateway([Call("refund", {"cents": 1}), Cut()]) as fake, connect(fake) as http:
        last = events((await http.post("/responses", json=ASK)).content)[-1]
    assert (last["type"], last["item"]["call_id"]) == ("response.output_item.done", "call_1")


async def test_a_reset_comes_after_what_was_sent(connect):
    received = bytearray()

    async def read(http):
        async with http.stream("POST", "/responses", json=ASK) as response:
            async for chunk in response.aiter_raw():
                received.extend(chunk)

    async with FakeGateway(["Half", Cut(reset=True)]) as fake, connect(fake) as http:
        with pytest.raises(httpx.ReadError):
            await read(http)
    assert deltas(received) == ["Half"]
    assert fake.hangups == 0


async def test_a_drop_sends_no_status_line(connect):
    async with FakeGateway(Drop()) as fake, connect(fake) as http:
        with pytest.raises(httpx.RemoteProtocolError, match="without sending a response"):
            await http.post("/responses", json=ASK)
    assert (fake.hangups, fake.open_connections) == (0, 0)


@pytest.mark.parametrize("step", [["Hm", Stall()], [Wait(60), HttpError(500)]])
async def test_silence_runs_into_the_read_timeout_and_counts_as_a_hangup(connect, step):
    async with FakeGateway(step) as fake, connect(fake, httpx.Timeout(30, read=0.05)) as http:
        with pytest.raises(httpx.ReadTimeout):
            await http.post("/responses", json=ASK)
        await fake.wait_for_hangups()
        await fake.wait_for_disconnect()
    assert fake.requests[0].hung_up


@pytest.mark.parametrize("make_event", [anyio.Event, threading.Event])
async def test_wait_holds_the_rest_back_until_the_event_is_set(connect, make_event):
    go, received = make_event(), b""
    async with (
        FakeGateway(["Before", Wait(go), " after"]) as fake,
        connect(fake) as http,
        http.stream("POST", "/responses", json=ASK) as response,
    ):
        async for chunk in response.aiter_raw():
            received += chunk
            if b"Before" in received and not go.is_set():
                await anyio.sleep(0.02)
                assert b"after" not in received
                go.set()
    assert deltas(received) == ["Before", " after"]


async def test_raw_bytes_alone_are_the_whole_body_and_otherwise_an_insert(connect):
    fake = FakeGateway([Raw(b"\xff\r"), Wait(0), Raw(b"\n")], [Raw(b": ping\n\n"), "Hi"])
    async with fake, connect(fake) as http:
        bare, mixed = [(await http.post("/responses", json=ASK)).content for _ in range(2)]
    assert bare == b"\xff\r\n"
    assert b"\n\n: ping\n\n" in mixed
    assert events(mixed)[-1]["type"] == "response.completed"


async def test_an_http_error_has_an_envelope_or_exactly_its_body(connect):
    fake = FakeGateway(
        HttpError(429, code="slow_down", retry_after=2.0, headers={"X-Request-Id": "r1"}),
        HttpError(502, body="<html>", headers={"Content-Type": "text/html"}),
        HttpError(500, body=b""),
    )
    async with fake, connect(fake) as http:
        limited, page, empty = [await http.post("/responses", json=ASK) for _ in range(3)]
    assert (limited.status_code, limited.json()["error"]["code"]) == (429, "slow_down")
    assert (limited.headers["retry-after"], limited.headers["x-request-id"]) == ("2", "r1")
    assert (page.text, page.headers["content-type"]) == ("<html>", "text/html")
    assert (empty.status_code, empty.content) == (500, b"")


async def test_models_are_listed_in_pages(connect):
    async with FakeGateway() as fake, connect(fake) as http:
        fake.models = ["a", "b", "c"]
        page = (await http.get("/models", params={"offset": 1, "limit": 1})).json()
    assert ([model["id"] for model in page["models"]], page["total"]) == (["b"], 3)


async def test_an_unknown_path_is_404_and_fails_verification(connect):
    fake = FakeGateway()
    async with connect(fake) as http:
        assert (await http.post("/embeddings", json={})).status_code == 404
    with pytest.raises(AssertionError, match="POST /v1/embeddings is not a route"):
        fake.verify()


def test_a_socket_is_kept_alive():
    with FakeGateway("Hi", repeat=True) as fake, fake.serve() as url, httpx.Client() as http:
        for _ in range(3):
            http.post(f"{url}/responses", json=ASK)
        assert [request.connection for request in fake.requests] == [1, 1, 1]
        assert fake.open_connections == 1


def test_another_process_can_ask():
    program = f"import httpx, sys; print(httpx.post(sys.argv[1], json={ASK}).text)"
    with FakeGateway("Hello") as fake, fake.serve() as url:
        output = subprocess.check_output([sys.executable, "-c", program, f"{url}/responses"])
    assert deltas(output) == ["Hello"]


def raw_request(url):
    body = json.dumps(ASK)
    head = f"host: x\r\nconnection: close\r\ncontent-length: {len(body)}"
    return httpx.URL(url).port, f"POST /v1/responses HTTP/1.1\r\n{head}\r\n\r\n{body}".encode()


def test_leaving_serve_closes_stalled_connections_and_the_port():
    fake = FakeGateway(Stall())
    with socket.socket() as client:
        with fake.serve() as url:
            port, request = raw_request(url)
            client.connect(("127.0.0.1", port))
            client.sendall(request)
            assert client.recv(12) == b"HTTP/1.1 200"
        assert (fake.open_connections, fake.hangups) == (0, 0)
    assert "FakeGateway" not in [thread.name for thread in threading.enumerate()]
    with fake.serve(port) as again:
        assert again == url


def test_bytes_that_are_not_http_get_400():
    with FakeGateway() as fake, fake.serve() as url, socket.socket() as client:
        client.connect(("127.0.0.1", httpx.URL(url).port))
        client.sendall(b"\x16\x03\x01 hello\r\n\r\n")
        assert client.recv(12) == b"HTTP/1.1 400"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_hundreds_of_connections_are_open_at_once(anyio_backend):
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    go = asyncio.Event()

    async def ask(port, request):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(request)
        try:
            return await reader.read()
        finally:
            writer.close()
            await writer.wait_closed()

    with FakeGateway([Wait(go), "Hi"], repeat=True) as fake, fake.serve() as url:
        replies = asyncio.gather(*(ask(*raw_request(url)) for _ in range(600)))
        await fake.wait_for_requests(600)
        assert fake.open_connections == 600
        go.set()
        assert all(b"response.completed" in reply for reply in await replies)
