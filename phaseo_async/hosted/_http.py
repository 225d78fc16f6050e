"""Requests to the hosted service."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import httpx
import msgspec

from .. import AgentConfigError, AgentGatewayError, AgentStreamError, ModelRetry, __version__
from ..models import Endpoint, Limits
from ..models.exchange import Exchange
from ..models.pool import Pool
from ._errors import AgentHostedError, from_request, hosted_error, was_refused
from ._retries import Retries
from ._wire import Json, Page, read_as

Value = TypeVar("Value")

_PAGE_SIZE = 100
_QUOTED_CHARS = 2000
_SHORTEST_SECRET = 6


@dataclass(frozen=True, slots=True)
class Reply:
    body: bytes
    request_id: str | None


class OutcomeUnknown(Exception):
    """A request that must not be repeated blindly may or may not have taken effect."""

    def __init__(self, error: AgentHostedError) -> None:
        self.error = error


class Http:
    def __init__(
        self,
        endpoint: Endpoint,
        *,
        retry: ModelRetry,
        request_timeout: float,
        idle_timeout: float,
        limits: Limits,
        headers: Mapping[str, str],
    ) -> None:
        self.base_url = endpoint.base_url
        self.retry = retry
        self.limits = limits
        self._request_timeout = request_timeout
        self.idle_timeout = idle_timeout
        self._pool = Pool(httpx.URL(endpoint.base_url), "httpx")
        self._secrets = [endpoint.key] if endpoint.key else []
        self._headers = httpx.Headers(
            {"openai-beta": "agents=v1", "user-agent": f"phaseo-async/{__version__}"}
        )
        if endpoint.key:
            self._headers["authorization"] = f"Bearer {endpoint.key}"
        self._headers.update(headers)

    async def send(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        *,
        query: Json | None = None,
        key: str | None = None,
        once: bool = False,
    ) -> Reply:
        """One attempt. With `once`, a failure that may have had an effect is `OutcomeUnknown`."""
        headers = self._headers_with(accept="application/json", idempotency_key=key)
        content = None
        if body is not None:
            headers["content-type"], content = "application/json", encode(body)
        url = httpx.URL(self.base_url + path, params=query)
        exchange = Exchange(self._pool, self._request_timeout, self._secrets)
        try:
            response = await exchange.send(method, url, headers, content, once=once)
            await self._check(exchange, response)
            data = await exchange.read_up_to(self.limits.response_bytes)
        except AgentGatewayError as cause:
            error = from_request(cause)
            if once and exchange.sent and not was_refused(error):
                raise OutcomeUnknown(error) from None
            raise error from None
        finally:
            await exchange.aclose()
        self.check_size(len(data))
        return Reply(data, response.headers.get("x-request-id"))

    def new_stream(self) -> Exchange:
        return Exchange(self._pool, self.idle_timeout, self._secrets)

    async def subscribe(self, exchange: Exchange, path: str) -> str | None:
        """Open an event stream, and return the id of that request."""
        url = httpx.URL(self.base_url + path, params={"include_obfuscation": "false"})
        response = await exchange.send("GET", url, self._headers_with(accept="text/event-stream"))
        await self._check(exchange, response)
        request_id: str | None = response.headers.get("x-request-id")
        return request_id

    async def retrying(self, attempt: Callable[[], Awaitable[Value]]) -> Value:
        retries = Retries(self.retry)
        while True:
            try:
                return await attempt()
            except AgentHostedError as error:
                if not await retries.wait(error):
                    raise

    async def read_list(
        self, path: str, query: Json, until: Callable[[Json], bool] | None = None
    ) -> list[Json]:
        """The rows of every page, up to and including the first that `until` accepts."""
        rows: list[Json] = []
        query, cursors = {**query, "limit": query.get("limit", _PAGE_SIZE)}, set[str]()
        while True:
            reply = await self.retrying(partial(self.send, "GET", path, query=query))
            page = read_as(Page, reply.body)
            for row in page.data:
                rows.append(row)
                if until is not None and until(row):
                    return rows
            if page.has_more is False or not page.data:
                return rows
            after = page.last_id or page.data[-1].get("id")
            if not isinstance(after, str) or after in cursors:
                message = "The service has more rows, but gave no new cursor to read them with."
                raise hosted_error("request", "invalid_response", message)
            cursors.add(after)
            query |= {"after": after, "limit": _PAGE_SIZE}

    def check_size(self, size: int) -> None:
        if size > (limit := self.limits.response_bytes):
            message = f"The response is larger than {limit} bytes, the limit Limits.response_bytes."
            raise from_request(AgentStreamError(message, code="response_too_large"))

    def quote(self, text: str | None) -> str:
        """The service's words, made safe for an error, a log line or a terminal."""
        text = text or ""
        for secret in self._secrets:
            text = text.replace(secret, "[redacted]") if len(secret) >= _SHORTEST_SECRET else text
        line = " ".join(text[:_QUOTED_CHARS].split())
        return "".join(char if char.isprintable() else "\ufffd" for char in line)

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _check(self, exchange: Exchange, response: httpx.Response) -> None:
        if not response.is_success:
            raise await exchange.refusal(response, self.limits.error_body_bytes)

    def _headers_with(self, *, accept: str, idempotency_key: str | None = None) -> httpx.Headers:
        headers = self._headers.copy()
        headers["accept"] = accept
        if idempotency_key is not None:
            headers["idempotency-key"] = idempotency_key
        return headers


def encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except (TypeError, UnicodeEncodeError, RecursionError) as error:
        raise AgentConfigError(f"The request does not encode as JSON: {error}") from None
