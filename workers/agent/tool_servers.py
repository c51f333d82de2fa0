"""A small MCP client for tools, over stdio and streamable HTTP. The official SDK would take a second to import."""

import json
import os
import re
import subprocess
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .client import Client
    from .shell import child_environment
    from .web import Response
else:
    from shell import child_environment
    from web import Response

PROTOCOL_VERSION = "2025-06-18"
KEPT_CHARACTERS = 100_000

Json = dict[str, Any]


class Server:
    """A connection to one MCP server. Its methods may raise OSError or Cancelled."""

    def __init__(self, client: "Client", spec: Json, timeout: float) -> None:
        self._client, self._spec, self._timeout = client, spec, timeout
        self._next_id = 0
        self._headers = {item["name"]: item["value"] for item in spec.get("headers", [])}
        self._headers["Accept"] = "application/json, text/event-stream"
        self._process = None if "url" in spec else self._start()
        about = {"name": "rollstream-bash", "version": "1"}
        hello = self._request("initialize", protocolVersion=PROTOCOL_VERSION, capabilities={}, clientInfo=about)
        self._headers["MCP-Protocol-Version"] = hello.get("protocolVersion", PROTOCOL_VERSION)
        self._send(method="notifications/initialized")

    def tools(self) -> Iterator[tuple[str, Json]]:
        """Yield each tool's name on the server, and the definition to offer to the model."""
        page: Json = {"nextCursor": None}
        while "nextCursor" in page:
            page = self._request("tools/list", **({"cursor": page["nextCursor"]} if page["nextCursor"] else {}))
            page = {key: value for key, value in page.items() if value}
            for tool in page.get("tools", []):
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
            result = self._request("tools/call", name=name, arguments=arguments)
        except OSError as error:
            return f"[{error}]", False
        parts = [part.get("text", f"[{part.get('type')} left out]") for part in result.get("content") or []]
        text = "\n".join(parts) if parts else json.dumps(result.get("structuredContent", ""))
        cut = f"\n[{len(text) - KEPT_CHARACTERS} characters left out]" if len(text) > KEPT_CHARACTERS else ""
        return text[:KEPT_CHARACTERS] + cut, not result.get("isError")

    def _start(self) -> "subprocess.Popen[bytes]":
        env = child_environment() | {item["name"]: item["value"] for item in self._spec.get("env", [])}
        argv = [self._spec["command"], *self._spec.get("args", [])]
        return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)

    def _request(self, method: str, /, **params: Any) -> Json:
        self._next_id += 1
        for data in self._send(id=self._next_id, method=method, params=params):
            message = _parsed(data)
            if "method" in message and "id" in message:
                refusal = {"error": {"code": -32601, "message": "Method not found"}}
                self._send(id=message["id"], **({"result": {}} if message["method"] == "ping" else refusal))
            elif message.get("id") == self._next_id and "result" in message:
                return message["result"]
            elif message.get("id") == self._next_id:
                raise OSError(f"the MCP server {self._spec['name']!r} refused {method}: {message.get('error')}")
        raise OSError(f"the MCP server {self._spec['name']!r} gave no answer to {method}")

    def _send(self, **message: Any) -> Iterator[bytes]:
        """Send a message, and return an iterator over the messages that the server sends after it."""
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        if not self._process:
            response = Response(self._client, self._spec["url"], self._headers, body, self._timeout)
            if session := response.headers.get("mcp-session-id"):
                self._headers["Mcp-Session-Id"] = session
            return response.events()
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
