"""One streamed chat completion from an OpenAI-compatible endpoint."""

import json
import os
import re
import socket
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .client import Client


class ModelError(Exception):
    """The model gave no answer."""


def complete(
    client: "Client", messages: list[dict[str, Any]], tools: list[dict[str, Any]], say: Callable[[str, str], None]
) -> tuple[dict[str, Any], str]:
    """The assistant's message and its finish reason. `say` gets each piece of text, after its field's name."""
    request = {"model": os.environ.get("OPENAI_MODEL"), "messages": messages, "tools": tools, "stream": True}
    text, finish_reason = [], None
    calls: dict[Any, dict[str, Any]] = {}
    for choice in _choices(client, json.dumps(request).encode()):
        delta = choice.get("delta") or choice.get("message") or {}
        finish_reason = choice.get("finish_reason") or ("stop" if "message" in choice else finish_reason)
        if thought := delta.get("reasoning_content") or delta.get("reasoning"):
            say("reasoning", thought)
        if piece := delta.get("content") or delta.get("refusal"):
            text.append(piece)
            say("content", piece)
        for position, part in enumerate(delta.get("tool_calls") or []):
            blank = {"id": f"call_{len(messages)}_{len(calls)}", "type": "function"}
            call = calls.setdefault(part.get("index", position), blank | {"function": {"name": "", "arguments": ""}})
            function = part.get("function") or {}
            call["id"] = part.get("id") or call["id"]
            call["function"]["name"] = function.get("name") or call["function"]["name"]
            call["function"]["arguments"] += function.get("arguments") or ""
    if not finish_reason and not text and not calls:
        raise ModelError("the model's answer is empty")
    message = {"role": "assistant", "content": "".join(text)}
    return (message | {"tool_calls": list(calls.values())} if calls else message), finish_reason or "stop"


def _choices(client: "Client", body: bytes) -> Iterator[dict[str, Any]]:
    for data in _events(client, body):
        try:
            event = json.loads(data)
        except ValueError:
            raise ModelError(f"the model's answer is not JSON: {data[:500]!r}") from None
        if event.get("error"):
            raise ModelError(f"the model failed: {event['error']}")
        yield from (event.get("choices") or [])[:1]


def _events(client: "Client", body: bytes) -> Iterator[bytes]:
    """The data of each server-sent event, or the whole body from a server that does not stream."""
    lines = _post(client, body)
    status = b"".join(next(lines, b"").split()[1:2]).decode(errors="replace")
    headers = b"\n".join(iter(lambda: next(lines, b"").strip(), b"")).lower()
    if status != "200":
        raise ModelError(
            f"the model answered {status or 'nothing'}: {b' '.join(lines)[:2000].decode(errors='replace')}"
        )
    if b"text/event-stream" not in headers:
        yield b"\n".join(lines)
    for line in lines:
        if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
            yield data


def _post(client: "Client", body: bytes) -> Iterator[bytes]:
    """The response's lines.

    Importing `http.client` would double the CPU cost of a rollout, and it cannot be interrupted by a cancel. HTTP/1.0
    needs no client: the answer is not chunked, and ends with the connection.
    """
    url = re.fullmatch(r"(https?)://((?:\[(.+)\]|([^:/]+))(?::(\d+))?)(/.*?)?/?", os.environ.get("OPENAI_BASE_URL", ""))
    if not url:
        raise ModelError("set OPENAI_BASE_URL to the model's endpoint")
    secure, host = url[1] == "https", url[3] or url[4]
    head = (
        f"POST {(url[6] or '').rstrip('/')}/chat/completions HTTP/1.0\r\nHost: {url[2]}\r\n"
        f"Authorization: Bearer {os.environ.get('OPENAI_API_KEY', '').strip()}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    connection = socket.create_connection((host, int(url[5] or (443 if secure else 80))))
    if secure:
        import ssl

        connection = ssl.create_default_context().wrap_socket(connection, server_hostname=host)
    with connection:
        connection.sendall(head.encode() + body)
        partial = b""
        while client.wait_for(connection.fileno()) and (data := connection.recv(2**16)):
            *lines, partial = (partial + data).split(b"\n")
            yield from lines
        yield partial
