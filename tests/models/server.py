"""A loopback server that can misbehave at the level of the socket, and a proxy."""

import select
import socket
import socketserver
import struct
import threading
from contextlib import contextmanager, suppress

import anyio

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"


def chunked(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def whole(body, status=200, **headers):
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} X\r\ncontent-length: {len(body)}\r\n{lines}\r\n".encode() + body


def close(connection):
    raise ConnectionError


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()
    raise ConnectionError


def stall(connection):
    """Say nothing until the client hangs up."""
    connection.recv(1)
    raise ConnectionError


def tunnel(port):
    def relay(connection):
        with socket.create_connection(("127.0.0.1", port)) as upstream:
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {connection: upstream, upstream: connection}
            while True:
                for ready in select.select(list(other), [], [])[0]:
                    if not (data := ready.recv(65536)):
                        raise ConnectionError
                    other[ready].sendall(data)

    return relay


class Server(socketserver.ThreadingTCPServer):
    """Each request gets the next reply, a list of bytes and actions. The last reply repeats."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, replies, tls):
        super().__init__(("127.0.0.1", 0), None)
        self.replies, self.tls = list(replies), tls
        self.heads, self.bodies, self.opened, self.closed = [], [], [], []
        self.lock = threading.Lock()
        self.port = self.server_address[1]
        self.origin = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.url = f"{self.origin}/v1"

    def finish_request(self, connection, address):
        self.opened.append(address)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            if self.tls:
                connection = self.tls.wrap_socket(connection, server_side=True)
            with connection:
                while True:
                    self.answer(connection)
        self.closed.append(address)

    def answer(self, connection):
        with connection.makefile("rb") as stream:
            head = ""
            while not head.endswith("\r\n\r\n"):
                head += stream.readline().decode() or close(connection)
            length = head.lower().partition("content-length:")[2].split()[:1] or [0]
            body = stream.read(int(length[0]))
        with self.lock:
            self.heads.append(head)
            self.bodies.append(body)
            reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        for step in reply:
            step(connection) if callable(step) else connection.sendall(step)

    async def all_closed(self):
        await until(lambda: len(self.opened) == len(self.closed))


async def until(condition):
    with anyio.fail_after(30):
        while not condition():  # noqa: ASYNC110 - the server's threads set no event.
            await anyio.sleep(0.005)


@contextmanager
def serving(*replies, tls=None):
    with Server(replies, tls) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.005])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
