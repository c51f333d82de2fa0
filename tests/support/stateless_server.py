"""The official SDK's MCP server, held to revision 2026-07-28 alone. Pass a port to serve HTTP instead of stdio.

The SDK has no setting for that, so every request is sent to its code for that revision.
"""

import sys
from typing import Annotated

import uvicorn
from mcp.server import runner, streamable_http_manager
from mcp.server.mcpserver import MCPServer
from pydantic import Field

server = MCPServer("stateless", log_level="WARNING")


@server.tool()
def greet(name: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Name"})]) -> str:
    return f"Hello, {name}"


def serve_http(port):
    streamable_http_manager.HANDSHAKE_PROTOCOL_VERSIONS = ()
    app = server.streamable_http_app()

    async def with_version(scope, receive, send):
        if scope["type"] == "http" and b"mcp-protocol-version" not in dict(scope["headers"]):
            scope["headers"].append((b"mcp-protocol-version", b"2025-06-18"))
        await app(scope, receive, send)

    uvicorn.run(with_version, port=port, log_level="warning")


def serve_stdio(*streams, session_id, init_options, **options):
    return runner._serve_modern_stream(*streams, **options)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        serve_http(int(sys.argv[1]))
    else:
        runner._serve_legacy_stream = serve_stdio
        server.run()
