"""An MCP server with one tool, built on the official SDK. Pass a port number to serve HTTP instead of stdio."""

import sys

from mcp.server.mcpserver import MCPServer

STOCK = {"bolts": 412, "nuts": 97, "washers": 1530}

server = MCPServer("stock", log_level="WARNING")


@server.tool()
def count_stock(item: str) -> int:
    """How many of an item the warehouse has."""
    return STOCK.get(item, 0)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        server.run("streamable-http", port=int(sys.argv[1]))
    else:
        server.run()
