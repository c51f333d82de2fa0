"""Checks a task's stdio MCP servers, and describes them for the agent, which starts them itself.

An agent silently continues without a server that fails to start. So each server is first started once here, to check
it.
"""

import asyncio
import contextlib
from typing import Any

from ...configs.taskset import McpServerConfig
from ...schemas.encoding import encode
from ..failures import ToolServerDenied
from ..host.process import Tail, describe_exit
from ..runtimes.base import Runtime

_HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "rollstream", "version": "1"}}


async def describe_stdio_server(box: Runtime, name: str, server: McpServerConfig) -> dict[str, Any]:
    """Check that the server starts, and return its entry for ACP's `session/new`. Raises ToolServerDenied."""
    assert server.command
    wanted, *args = box.command(server.command)
    # ACP asks for an absolute path.
    program = (await box.run(["sh", "-c", 'command -v "$0"', wanted])).stdout.strip()
    if not program:
        raise ToolServerDenied(f"the MCP server {name!r} needs {wanted!r}, which the box lacks; install or mount it")
    await _check_server_starts(box, name, [program, *args], server.env)
    env = [{"name": variable, "value": value} for variable, value in server.env.items()]
    return {"name": name, "command": program, "args": args, "env": env}


async def _check_server_starts(box: Runtime, name: str, argv: list[str], env: dict[str, str]) -> None:
    """Start the server, wait for its answer to `initialize`, and stop it. Raises ToolServerDenied if it exits first."""
    answered, stderr = asyncio.get_running_loop().create_future(), Tail(2000)

    def on_stdout(data: bytes) -> None:
        if b"jsonrpc" in data:
            with contextlib.suppress(asyncio.InvalidStateError):
                answered.set_result(None)

    process = await box.open_process(argv, env, on_stdout, stderr)
    process.write(encode({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": _HELLO}) + b"\n")
    await asyncio.wait([answered, process.exited], return_when=asyncio.FIRST_COMPLETED)
    if not answered.done():
        exited = describe_exit(process.exited.result())
        raise ToolServerDenied(f"the MCP server {name!r} {exited} before it answered:\n{str(stderr).strip()}")
    await process.stop(patience=1)
