"""One streamed chat completion from an OpenAI-compatible endpoint."""

import json
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .client import Client
    from .web import Response
else:
    from web import Response


class ModelError(Exception):
    """The model gave no answer."""


def complete(
    client: "Client", messages: list[dict[str, Any]], tools: list[dict[str, Any]], say: Callable[[str, str], None]
) -> tuple[dict[str, Any], str]:
    """Call the model, and return its message and finish reason.

    `say` is called with "content" or "reasoning", and the text, for each piece of text as it arrives.
    """
    request = {"model": os.environ.get("OPENAI_MODEL"), "messages": messages, "stream": True}
    request |= {"tools": tools} if tools else {}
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
    if not os.environ.get("OPENAI_BASE_URL"):
        raise ModelError("set OPENAI_BASE_URL to the model's endpoint")
    url = f"{os.environ['OPENAI_BASE_URL'].rstrip('/')}/chat/completions"
    headers = {"Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', '').strip()}"}
    for data in Response(client, url, headers, body).events():
        try:
            event = json.loads(data)
        except ValueError:
            raise ModelError(f"the model's answer is not JSON: {data[:500]!r}") from None
        if event.get("error"):
            raise ModelError(f"the model failed: {event['error']}")
        yield from (event.get("choices") or [])[:1]
