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
    calls: list[dict[str, Any]] = []
    latest_calls: dict[Any, dict[str, Any]] = {}
    reasoning: dict[str, list[str]] = {}
    for choice in _choices(client, json.dumps(request).encode()):
        delta = choice.get("delta") or choice.get("message") or {}
        finish_reason = choice.get("finish_reason") or ("stop" if "message" in choice else finish_reason)
        name = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        if thought := delta.get(name):
            reasoning.setdefault(name, []).append(thought)
            say("reasoning", thought)
        if piece := delta.get("content") or delta.get("refusal"):
            text.append(piece)
            say("content", piece)
        for position, part in enumerate(delta.get("tool_calls") or []):
            index = position if part.get("index") is None else part["index"]
            if index not in latest_calls or _starts_another_call(part, latest_calls[index]):
                latest_calls[index] = {"id": "", "type": "function", "function": {"name": "", "arguments": ""}}
                calls.append(latest_calls[index])
            _add_to_call(part, latest_calls[index])
    if not finish_reason and not text and not calls:
        raise ModelError("the model's answer is empty")
    message = {"role": "assistant", "content": "".join(text)}
    if calls:
        for number, call in enumerate(calls):
            call["id"] = call["id"] or f"call_{len(messages)}_{number}"
        # DeepSeek refuses a tool's result unless the reasoning that led to the call comes back with it.
        message |= {name: "".join(pieces) for name, pieces in reasoning.items()} | {"tool_calls": calls}
    return message, finish_reason or "stop"


def _starts_another_call(part: dict[str, Any], call: dict[str, Any]) -> bool:
    """Gemini gives parallel calls no index, or the same one, so a name with a new id starts a call."""
    return bool((part.get("function") or {}).get("name") and part.get("id") and call["id"] not in ("", part["id"]))


def _add_to_call(part: dict[str, Any], call: dict[str, Any]) -> None:
    function = part.get("function") or {}
    call["id"] = call["id"] or part.get("id") or ""
    call["function"]["name"] = function.get("name") or call["function"]["name"]
    call["function"]["arguments"] += function.get("arguments") or ""
    # Keep the provider's own fields, such as Gemini's thought signature, because it requires them back.
    call |= {key: value for key, value in part.items() if value and key not in ("index", "id", "type", "function")}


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
