"""A tool route forwards one seat's requests to the task's HTTP MCP servers.

The gateway adds the servers' keys, so the agent never sees them. A box with no network can also reach them this way.
"""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import aiohttp
from aiohttp import web

from ...configs.taskset import McpServerConfig
from ...schemas.encoding import dig, encode, parse_object
from ..failures import Failure, ToolServerDenied, ToolServerUnavailable
from ..redaction import Redactor, head, read_key
from .proxy import proxy_for
from .relay import refusal
from .route import new_secret

PREFIX = "/mcp/"
CONNECT_SECONDS = 30
MAX_ERROR_BYTES = 64 * 2**10
METHOD_NOT_FOUND = -32601
_FORWARDED_HEADERS = ("accept", "content-type", "last-event-id", "mcp-")


def _forwarded_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in headers.items()
        if name.lower().startswith(_FORWARDED_HEADERS) and name.lower() != "accept-encoding"
    }


class _Message(NamedTuple):
    """What the agent sent to a server."""

    server: str
    method: Any
    id: Any
    in_session: bool
    counts: bool
    """Whether its outcome says if the server works. Servers need not support GET, DELETE or subscriptions."""

    @property
    def is_opening(self) -> bool:
        """Whether the agent has none of the server's tools if this gets no result."""
        return self.counts and self.method in ("initialize", "tools/list")


class ToolRoute:
    def __init__(self, http: aiohttp.ClientSession, servers: Mapping[str, McpServerConfig]) -> None:
        self.secret = new_secret()
        self.keys = {name: read_key(server.api_key_var) for name, server in servers.items() if server.url}
        self._http = http
        self._urls = {name: server.url for name, server in servers.items() if server.url}
        self._failures: dict[str, Failure] = {}
        self._refusals: dict[str, Failure] = {}
        """The servers that work, but refused `initialize` or `tools/list`, so that the agent lacks their tools."""
        self._listed: set[str] = set()
        self._handlers: set[asyncio.Task[object]] = set()
        self._awaited: dict[object, tuple[str, float]] = {}
        """For each handler whose POST has no answer yet: the server's name, and when the wait began."""

    @property
    def failure(self) -> Failure | None:
        """The failure of a server whose last POST failed or whose tools the agent could not get, or None.

        It fails the rollout. Otherwise the agent would continue without that server's tools, and be scored as if it had
        them.
        """
        return next(iter((self._refusals | self._failures).values()), None)

    def url(self, origin: str, name: str) -> str:
        return f"{origin}{PREFIX}{self.secret}/{name}"

    def time_out(self, budget: float) -> None:
        """At the rollout's timeout, record a failure for each server whose current wait took over half the budget."""
        for name, since in self._awaited.values():
            if (silence := time.monotonic() - since) > budget / 2:
                self._failures[name] = ToolServerUnavailable(f"the MCP server {name!r} was silent for {silence:.1f} s")

    def close(self) -> None:
        for handler in self._handlers:
            handler.cancel()

    async def relay(self, name: str, request: web.Request) -> web.StreamResponse:
        if name not in self._urls or request.method not in ("GET", "POST", "DELETE"):
            return refusal(404, "the task has no such MCP server")
        handler = asyncio.current_task()
        assert handler
        self._handlers.add(handler)
        body = await request.read()
        sent = parse_object(body) or {}
        counts = request.method == "POST" and sent.get("method") != "subscriptions/listen"
        message = _Message(name, sent.get("method"), sent.get("id"), "Mcp-Session-Id" in request.headers, counts)
        if counts:
            self._awaited[handler] = name, time.monotonic()
        try:
            return await self._relay(message, request, body)
        except asyncio.CancelledError:
            if message.is_opening and handler in self._awaited:
                self._failures[name] = ToolServerUnavailable(f"the MCP server {name!r} did not answer in time")
            raise
        except (aiohttp.ClientError, TimeoutError) as error:
            problem = f"the connection to the MCP server {name!r} at {self._urls[name]} failed ({type(error).__name__})"
            if counts:
                self._failures[name] = ToolServerUnavailable(problem)
            return refusal(502, problem)
        finally:
            self._handlers.discard(handler)
            self._awaited.pop(handler, None)

    async def _relay(self, message: _Message, request: web.Request, body: bytes) -> web.StreamResponse:
        url, key = self._urls[message.server], self.keys[message.server]
        async with self._http.request(
            request.method,
            url,
            data=body or None,
            headers=_forwarded_headers(request.headers) | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            proxy=proxy_for(url),
            allow_redirects=False,
        ) as upstream:
            held = await _read_start(upstream) if upstream.content_type == "application/json" else b""
            if message.counts:
                self._record_answer(message, upstream, parse_object(held) or {})
            response = web.StreamResponse(status=upstream.status, headers=_forwarded_headers(upstream.headers))
            redactor = Redactor([key])
            with contextlib.suppress(ConnectionResetError):
                await response.prepare(request)
                while chunk := await upstream.content.readany():
                    if b"jsonrpc" in held + chunk:
                        self._awaited.pop(asyncio.current_task(), None)
                    ready, held = redactor.redact_stream(held + chunk)
                    await response.write(ready)
                self._awaited.pop(asyncio.current_task(), None)
                await response.write(b"".join(redactor.redact_stream(held)))
            return response

    def _record_answer(self, message: _Message, answer: aiohttp.ClientResponse, body: dict[str, Any]) -> None:
        name, status, code = message.server, answer.status, dig(body, "error", "code")
        is_rpc_error = "jsonrpc" in body and isinstance(code, int)
        if is_rpc_error and _is_about_the_request(message, status, code, body.get("id")):
            self._failures.pop(name, None)
            # A server that offers no tools need not know `tools/list`.
            has_no_tools = (message.method, code) == ("tools/list", METHOD_NOT_FOUND)
            if message.is_opening and not has_no_tools and name not in self._listed:
                error = head(encode(body["error"]).decode(), 500)
                self._refusals[name] = ToolServerDenied(
                    f"the MCP server {name!r} refused {message.method} with {error}; "
                    "check that the agent speaks the server's revision of MCP",
                    status,
                )
        elif failure := _failure_of(message, answer):
            self._failures[name] = failure
        elif status < 300:
            self._failures.pop(name, None)
            if message.method in ("initialize", "tools/list", "tools/call"):
                self._refusals.pop(name, None)
            if message.method == "tools/list":
                self._listed.add(name)


async def _read_start(answer: aiohttp.ClientResponse) -> bytes:
    """Read enough of a body to hold a whole JSON-RPC error."""
    try:
        return await answer.content.readexactly(MAX_ERROR_BYTES)
    except asyncio.IncompleteReadError as short:
        return short.partial


def _is_about_the_request(message: _Message, status: int, code: Any, answered_id: Any) -> bool:
    """Return whether a JSON-RPC error is a working server's answer to this request.

    Servers also put a JSON-RPC error in the body for a wrong key, a lost session, overload or a crash.
    """
    if status in (401, 403, 429) or status > 500:
        return False
    if status == 500:
        return answered_id is not None and answered_id == message.id and not message.is_opening
    return not (status == 404 and message.in_session) or code == METHOD_NOT_FOUND


def _failure_of(message: _Message, answer: aiohttp.ClientResponse) -> Failure | None:
    status = answer.status
    problem = f"the MCP server {message.server!r} answered {status} ({answer.content_type})"
    if status >= 500 or status == 429 or (status == 404 and message.in_session):
        return ToolServerUnavailable(problem, status)
    is_mcp = status == 200 and answer.content_type in ("application/json", "text/event-stream")
    if status in (401, 403, 404, 405) or 300 <= status < 400 or (message.is_opening and not is_mcp):
        return ToolServerDenied(f"{problem}; check its url and api_key_var", status)
    return None
