"""The HTTP headers in which a request of MCP 2026-07-28 repeats parts of its body. A server refuses it without them."""

import base64
import json
import re
from collections.abc import Iterator
from typing import Any

ANNOTATION = "x-mcp-header"
_TOKEN = r"[!#$%&'*+.^_`|~0-9A-Za-z-]+"

Json = dict[str, Any]
Mirrored = dict[str, tuple[str, ...]]
"""For each header of a tool, the path of its value in the tool's arguments."""


def mirrored_arguments(schema: Json) -> Mirrored | None:
    """Return the arguments that a tool's input schema wants in headers, or None if it marks them wrongly."""
    mirrored: Mirrored = {}
    for path, marked in _marked(schema, ()):
        name = marked[ANNOTATION]
        if not (path and isinstance(name, str) and re.fullmatch(_TOKEN, name)) or name.lower() in mirrored:
            return None
        if marked.get("type") not in ("string", "integer", "boolean"):
            return None
        mirrored[name.lower()] = path
    return mirrored


def request_headers(method: str, params: Json, mirrored: Mirrored) -> dict[str, str]:
    headers = {"Mcp-Method": method}
    if method == "tools/call":
        headers["Mcp-Name"] = _encoded(params["name"])
        for name, path in mirrored.items():
            value = params["arguments"]
            for key in path:
                value = value.get(key) if isinstance(value, dict) else None
            if isinstance(value, (str, int, float)):
                headers[f"Mcp-Param-{name}"] = _encoded(value if isinstance(value, str) else json.dumps(value))
    return headers


def _marked(schema: Any, path: tuple[str, ...] | None) -> Iterator[tuple[tuple[str, ...] | None, Json]]:
    """Yield each schema that has the annotation, with its path. The path is None if it is not all `properties`."""
    if isinstance(schema, list):
        for item in schema:
            yield from _marked(item, None)
    elif isinstance(schema, dict):
        if ANNOTATION in schema:
            yield path, schema
        for keyword, value in schema.items():
            if keyword == "properties" and isinstance(value, dict):
                for name, inner in value.items():
                    yield from _marked(inner, None if path is None else (*path, name))
            elif keyword not in ("const", "default", "enum", "examples"):
                yield from _marked(value, None)


def _encoded(text: str) -> str:
    if re.fullmatch(r"[ -~]*", text) and text == text.strip() and not re.fullmatch(r"=\?base64\?.*\?=", text):
        return text
    return f"=?base64?{base64.b64encode(text.encode(errors='replace')).decode()}?="
