"""A tool route forwards one seat's requests to the task's HTTP MCP servers.

The gateway adds the servers' keys, so the agent never sees them. A box with no network can also reach them this way.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import Mapping

import aiohttp
from aiohttp import web

from ...configs.taskset import McpServerConfig
from ..failures import Failure, ToolServerDenied, ToolServerUnavailable
from ..redaction import Redactor, read_key
from .proxy import proxy_for
from .relay import refusal
from .route import new_secret

PREFIX = "/mcp/"
CONNECT_SECONDS = 30
_OPENING = re.compile(rb'"method"\s*:\s*"(initialize|tools/list)"')
_FORWARDED_HEADERS = ("accept", "content-type", "last-event-id", "mcp-")


def _forwarded_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in headers.items()
        if name.lower().startswith(_FORWARDED_HEADERS) and name.lower() != "accept-encoding"
    }


class ToolRoute:
    def __init__(self, http: aiohttp.ClientSession, servers: Mapping[str, McpServerConfig]) -> None:
        self.secret = new_secret()
        self.keys = {name: read_key(server.api_key_var) for name, server in servers.items() if server.url}
        self._http = http
        self._urls = {name: server.url for name, server in servers.items() if server.url}
        self._failures: dict[str, Failure] = {}
        self._handlers: set[asyncio.Task[object]] = set()
        self._awaited: dict[object, tuple[str, float]] = {}
        """For each handler whose POST has no answer yet: the server's name, and when the wait began."""

    @property
    def failure(self) -> Failure | None:
        """The failure of a server whose last POST failed, or None.

        It fails the rollout. Otherwise the agent would continue without that server's tools, and be scored as if it had
        them.
        """
        return next(iter(self._failures.values()), None)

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
        # If `initialize` or `tools/list` gets no answer, the agent has none of the server's tools.
        is_opening = bool(_OPENING.search(body[:4096]))
        if request.method == "POST":
            self._awaited[handler] = name, time.monotonic()
        try:
            return await self._relay(name, request, body, is_opening)
        except asyncio.CancelledError:
            if is_opening and handler in self._awaited:
                self._record_outcome(
                    name, request, ToolServerUnavailable(f"the MCP server {name!r} did not answer in time")
                )
            raise
        except (aiohttp.ClientError, TimeoutError) as error:
            problem = f"the connection to the MCP server {name!r} at {self._urls[name]} failed ({type(error).__name__})"
            self._record_outcome(name, request, ToolServerUnavailable(problem))
            return refusal(502, problem)
        finally:
            self._handlers.discard(handler)
            self._awaited.pop(handler, None)

    async def _relay(self, name: str, request: web.Request, body: bytes, is_opening: bool) -> web.StreamResponse:
        url, key = self._urls[name], self.keys[name]
        async with self._http.request(
            request.method,
            url,
            data=body or None,
            headers=_forwarded_headers(request.headers) | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            proxy=proxy_for(url),
            allow_redirects=False,
        ) as upstream:
            self._record_outcome(
                name, request, _failure_of(name, upstream, "Mcp-Session-Id" in request.headers, is_opening)
            )
            response = web.StreamResponse(status=upstream.status, headers=_forwarded_headers(upstream.headers))
            redactor, held = Redactor([key]), b""
            with contextlib.suppress(ConnectionResetError):
                await response.prepare(request)
                async for chunk in upstream.content.iter_any():
                    if b"jsonrpc" in chunk:
                        self._awaited.pop(asyncio.current_task(), None)
                    ready, held = redactor.redact_stream(held + chunk)
                    await response.write(ready)
                await response.write(held)
            return response

    def _record_outcome(self, name: str, request: web.Request, failure: Failure | None) -> None:
        # Only a POST sets or clears a failure. Servers need not support GET or DELETE, and tool calls use neither.
        if request.method == "POST" and failure:
            self._failures[name] = failure
        elif request.method == "POST":
            self._failures.pop(name, None)


def _failure_of(name: str, answer: aiohttp.ClientResponse, in_session: bool, is_opening: bool) -> Failure | None:
    status = answer.status
    problem = f"the MCP server {name!r} answered {status} ({answer.content_type})"
    if status >= 500 or status == 429 or (status == 404 and in_session):
        return ToolServerUnavailable(problem, status)
    is_mcp = status == 200 and answer.content_type in ("application/json", "text/event-stream")
    if status in (401, 403, 404, 405) or 300 <= status < 400 or (is_opening and not is_mcp):
        return ToolServerDenied(f"{problem}; check its url and api_key_var", status)
    return None
