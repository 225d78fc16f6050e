"""One connection of httpcore, which is httpx's own engine, with no pool around it.

A pool of one has nothing to decide, yet its bookkeeping is a tenth of the cost of a short request.
"""

import ssl
from collections.abc import AsyncIterator
from typing import Any

import httpcore
import httpx

_FAILURES = (httpcore.TimeoutException, httpcore.NetworkError, httpcore.ProtocolError)


class DirectLane(httpx.AsyncBaseTransport):
    """For one origin, with no proxy, and one request at a time."""

    def __init__(self, tls: ssl.SSLContext, keep_alive: float) -> None:
        self._tls = tls
        self._keep_alive = keep_alive
        self._connection: httpcore.AsyncHTTPConnection | None = None

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        target = httpcore.URL(
            scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
        )
        connection = self._connection
        if connection is None or not connection.is_available() or connection.has_expired():
            await self.aclose()
            connection = self._connection = httpcore.AsyncHTTPConnection(
                target.origin, ssl_context=self._tls, keepalive_expiry=self._keep_alive
            )
        outgoing = httpcore.Request(
            request.method,
            target,
            headers=request.headers.raw,
            content=request.stream,
            extensions=request.extensions,
        )
        try:
            response = await connection.handle_async_request(outgoing)
        except _FAILURES as error:
            raise _as_httpx(error) from error
        return httpx.Response(response.status, headers=response.headers, stream=_Body(response))

    async def aclose(self) -> None:
        if self._connection is not None:
            await self._connection.aclose()


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: httpcore.Response) -> None:
        self._stream: Any = response.stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._stream:
                yield chunk
        except _FAILURES as error:
            raise _as_httpx(error) from error

    async def aclose(self) -> None:
        await self._stream.aclose()


def _as_httpx(error: Exception) -> httpx.TransportError:
    """The two libraries give their errors the same names."""
    kind: type[httpx.TransportError] = getattr(httpx, type(error).__name__)
    return kind(str(error))
