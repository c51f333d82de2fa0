"""A small MCP client for tools, over stdio, streamable HTTP and SSE. The official SDK takes a second to import."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .client import Client
    from .request_headers import Mirrored, mirrored_arguments, request_headers
    from .shell import child_environment
    from .web import Response, StatusError
else:
    from request_headers import Mirrored, mirrored_arguments, request_headers
    from shell import child_environment
    from web import Response, StatusError

PROTOCOL_VERSION = "2025-06-18"
# This revision has no `initialize` and no sessions. Instead, each request states the revision and the client.
STATELESS_VERSION = "2026-07-28"
CLIENT_INFO = {"name": "rollstream-bash", "version": "1"}
STATELESS_META = {
    "io.modelcontextprotocol/protocolVersion": STATELESS_VERSION,
    "io.modelcontextprotocol/clientInfo": CLIENT_INFO,
    "io.modelcontextprotocol/clientCapabilities": {},
}
MAX_ROUND_TRIPS = 20
KEPT_CHARACTERS = 100_000

Json = dict[str, Any]


class Refused(OSError):
    """The server is there, but does not accept the request."""


class Server:
    """A connection to one MCP server. Its methods may raise OSError or Cancelled."""

    def __init__(self, client: "Client", spec: Json, timeout: float) -> None:
        self._client, self._spec, self._timeout = client, spec, timeout
        self._next_id = 0
        self._headers = {item["name"]: item["value"] for item in spec.get("headers", [])}
        self._headers["Accept"] = "application/json, text/event-stream"
        self._process = None if "url" in spec else self._start()
        self._url, self._events = self._open_events() if spec.get("type") == "sse" else (spec.get("url", ""), None)
        self._is_stateless = False
        self._mirrored: dict[str, Mirrored] = {}
        # `initialize` goes first, because every server must answer it, and an older one may ignore `server/discover`.
        try:
            hello = self._request(
                "initialize", protocolVersion=PROTOCOL_VERSION, capabilities={}, clientInfo=CLIENT_INFO
            )
        except Refused as refusal:
            self._discover(refusal)
        else:
            self._headers["MCP-Protocol-Version"] = hello.get("protocolVersion", PROTOCOL_VERSION)
            self._send(method="notifications/initialized")

    def tools(self) -> Iterator[tuple[str, Json]]:
        """Yield each tool's name on the server, and the definition to offer to the model."""
        page: Json = {"nextCursor": None}
        while "nextCursor" in page:
            page = self._request("tools/list", **({"cursor": page["nextCursor"]} if page["nextCursor"] else {}))
            page = {key: value for key, value in page.items() if value}
            for tool in page.get("tools", []):
                if self._is_stateless and not self._process:
                    if (mirrored := mirrored_arguments(tool["inputSchema"])) is None:
                        print(f"The MCP tool {tool['name']!r} is left out: invalid x-mcp-header", file=sys.stderr)
                        continue
                    self._mirrored[tool["name"]] = mirrored
                name = re.sub(r"[^A-Za-z0-9_-]", "_", f"{self._spec['name']}_{tool['name']}")[-64:]
                function = {
                    "name": name,
                    "description": tool.get("description") or "",
                    "parameters": tool["inputSchema"],
                }
                yield tool["name"], {"type": "function", "function": function}

    def call(self, name: str, arguments: Json) -> tuple[str, bool]:
        """Call a tool. Return its output, and whether it succeeded."""
        try:
            result = self._call(name, arguments)
        except OSError as error:
            return f"[{error}]", False
        parts = [part.get("text", f"[{part.get('type')} left out]") for part in result.get("content") or []]
        text = "\n".join(parts) if parts else json.dumps(result.get("structuredContent", ""))
        cut = f"\n[{len(text) - KEPT_CHARACTERS} characters left out]" if len(text) > KEPT_CHARACTERS else ""
        return text[:KEPT_CHARACTERS] + cut, not result.get("isError")

    def _discover(self, refusal: Refused) -> None:
        self._is_stateless = True
        self._headers["MCP-Protocol-Version"] = STATELESS_VERSION
        try:
            versions = self._request("server/discover").get("supportedVersions") or []
        except Refused as second_refusal:
            raise OSError(f"{refusal}; {second_refusal}") from None
        if STATELESS_VERSION not in versions:
            raise OSError(
                f"{refusal}; it speaks MCP {versions}, and this agent {PROTOCOL_VERSION} or {STATELESS_VERSION}"
            )

    def _call(self, name: str, arguments: Json) -> Json:
        """Call a tool, and call it again with the server's `requestState` for as long as the server asks for that."""
        state: Json = {}
        for _ in range(MAX_ROUND_TRIPS):
            result = self._request("tools/call", name=name, arguments=arguments, **state)
            if result.get("resultType") != "input_required":
                return result
            if result.get("inputRequests") or "requestState" not in result:
                break
            state = {"requestState": result["requestState"]}
        raise OSError(f"the MCP server {self._spec['name']!r} asks for input that this agent cannot give")

    def _start(self) -> "subprocess.Popen[bytes]":
        env = child_environment() | {item["name"]: item["value"] for item in self._spec.get("env", [])}
        argv = [self._spec["command"], *self._spec.get("args", [])]
        return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)

    def _open_events(self) -> tuple[str, Iterator[bytes]]:
        """Open the stream on which an SSE server sends all its messages. The first says where to send ours."""
        from urllib.parse import urljoin

        events = Response(self._client, self._spec["url"], self._headers, None, self._timeout).events()
        return urljoin(self._spec["url"], next(events, b"").decode(errors="replace")), events

    def _request(self, method: str, /, **params: Any) -> Json:
        self._next_id += 1
        refused = f"the MCP server {self._spec['name']!r} refused {method}"
        params |= {"_meta": STATELESS_META} if self._is_stateless else {}
        try:
            answers = self._send(id=self._next_id, method=method, params=params)
        except StatusError as error:
            raise (Refused if error.status in ("400", "404") else OSError)(f"{refused}: {error}") from None
        for data in answers:
            message = _parsed(data)
            if "method" in message and "id" in message:
                refusal = {"error": {"code": -32601, "message": "Method not found"}}
                self._send(id=message["id"], **({"result": {}} if message["method"] == "ping" else refusal))
            elif message.get("id") == self._next_id and "result" in message:
                return message["result"]
            elif message.get("id") == self._next_id:
                raise Refused(f"{refused}: {message.get('error')}")
        raise OSError(f"the MCP server {self._spec['name']!r} gave no answer to {method}")

    def _send(self, **message: Any) -> Iterator[bytes]:
        """Send a message, and return an iterator over the messages that the server sends after it."""
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        if not self._process:
            headers = dict(self._headers)
            if self._is_stateless and (params := message.get("params")):
                headers |= request_headers(message["method"], params, self._mirrored.get(params.get("name"), {}))
            response = Response(self._client, self._url, headers, body, self._timeout)
            if session := response.headers.get("mcp-session-id"):
                self._headers["Mcp-Session-Id"] = session
            return self._events or response.events()
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(body + b"\n")
        self._process.stdin.flush()
        output = self._process.stdout.fileno()
        return self._client.lines(output, lambda size: os.read(output, size), self._timeout)


def _parsed(data: bytes) -> Json:
    try:
        message = json.loads(data)
    except ValueError:
        return {}
    return message if isinstance(message, dict) else {}
