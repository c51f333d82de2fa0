"""A task's stdio MCP servers. The agent starts them, and carries on in silence without one that does not start."""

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
    assert server.command
    wanted, *args = box.command(server.command)
    # ACP asks for an absolute path.
    program = (await box.run(["sh", "-c", 'command -v "$0"', wanted])).stdout.strip()
    if not program:
        raise ToolServerDenied(f"the MCP server {name!r} needs {wanted!r}, which the box lacks; install or mount it")
    await _prove(box, name, [program, *args], server.env)
    env = [{"name": variable, "value": value} for variable, value in server.env.items()]
    return {"name": name, "command": program, "args": args, "env": env}


async def _prove(box: Runtime, name: str, argv: list[str], env: dict[str, str]) -> None:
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
