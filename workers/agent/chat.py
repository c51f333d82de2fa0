"""One streamed chat completion from an OpenAI-compatible endpoint."""

import json
import os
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
    # Imported on first use: the agent is up and answering before it pays for them.
    import http.client
    import io
    import socket
    import urllib.parse

    class Interruptible(socket.SocketIO):
        def readinto(self, b: Any) -> int | None:
            if not getattr(sock, "pending", int)():
                client.wait_for(self.fileno())
            return super().readinto(b)

    url = urllib.parse.urlsplit(os.environ.get("OPENAI_BASE_URL", ""))
    if not url.netloc:
        raise ModelError("set OPENAI_BASE_URL to the model's endpoint")
    connection = (http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection)(url.netloc)
    headers = {"Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', '')}", "Content-Type": "application/json"}
    try:
        connection.request("POST", f"{url.path.rstrip('/')}/chat/completions", body, headers)
        sock = connection.sock
        response = http.client.HTTPResponse(sock)
        response.fp.close()
        response.fp = io.BufferedReader(Interruptible(sock, "rb"))
        response.begin()
        if response.status != 200:
            raise ModelError(f"the model answered {response.status}: {response.read(2000).decode(errors='replace')}")
        if "event-stream" not in response.getheader("Content-Type", ""):
            yield response.read()
            return
        for line in response:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                yield data
    except http.client.HTTPException as error:
        raise ModelError(f"the model's answer broke off: {error!r}") from None
    finally:
        connection.close()
