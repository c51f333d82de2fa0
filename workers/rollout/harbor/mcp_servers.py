"""Describes a Harbor task's MCP servers for the agent. They run in its box or beside it, so it calls them directly."""

import sys
from collections.abc import Container
from typing import Any
from urllib.parse import urlsplit

from ....configs.taskset import McpServerConfig
from ....schemas.harbor import McpServer
from ...failures import ToolServerUnavailable
from ...redaction import tail
from ..stdio_servers import describe_stdio_server
from .task_box import TaskBox
from .variables import fill

START_SECONDS = 30
_WAIT_FOR_PORT = """
import socket, sys, time
end = time.monotonic() + float(sys.argv[3])
while True:
    try:
        socket.create_connection((sys.argv[1], int(sys.argv[2])), 5)
        break
    except OSError as error:
        if time.monotonic() > end:
            sys.exit(str(error))
        time.sleep(0.1)
"""


async def describe_server(box: TaskBox, server: McpServer, allowed: Container[str]) -> dict[str, Any]:
    """Check that the server is there, since an agent goes on without one that is not. Return its entry for ACP."""
    if server.transport == "stdio":
        return await describe_stdio_server(box.box, server.name, McpServerConfig(command=server.command, env=box.env))
    url = fill(server.url, allowed)
    parts = urlsplit(url)
    # Under an allowlist, only the proxy can reach a host that is not the task's own.
    if not box.env or parts.hostname in box.env["no_proxy"].split(","):
        place = [parts.hostname or "", str(parts.port or (443 if parts.scheme == "https" else 80))]
        python = box.box.host_program(sys.executable)
        probe = await box.box.run([python, "-S", "-E", "-c", _WAIT_FOR_PORT, *place, str(START_SECONDS)])
        if probe.exit_code:
            raise ToolServerUnavailable(
                f"the box cannot reach the task's MCP server {server.name!r} at {':'.join(place)}: "
                f"{tail(probe.stderr, 500).strip()}"
            )
    headers = [{"name": name, "value": fill(value, allowed)} for name, value in server.headers.items()]
    return {"type": "sse" if server.transport == "sse" else "http", "name": server.name, "url": url, "headers": headers}
