"""The example MCP server, as a config names it."""

from .world import STOCK_SERVER

STDIO = {"command": ["{python}", STOCK_SERVER]}
