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

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """The seconds after which the gateway asks for the call to be made again, if it does."""


def complete(
    client: "Client", messages: list[dict[str, Any]], tools: list[dict[str, Any]], say: Callable[[str, str], None]
) -> tuple[dict[str, Any], str]:
    """Call the model, and return its message and finish reason.

    `say` is called with "content" or "reasoning", and the text, for each piece of text as it arrives. The message has
    no reasoning and no signatures, because the gateway puts those back in the form that each provider wants.
    """
    request = {"model": os.environ.get("OPENAI_MODEL"), "messages": messages, "stream": True}
    request |= {"tools": tools} if tools else {}
    text, finish_reason = [], None
    calls: list[dict[str, Any]] = []
    latest_calls: dict[Any, dict[str, Any]] = {}
    for choice in _choices(client, json.dumps(request).encode()):
        delta = choice.get("delta") or choice.get("message") or {}
        finish_reason = choice.get("finish_reason") or ("stop" if "message" in choice else finish_reason)
        for field, piece in _texts(delta):
            text += [piece] if field == "content" else []
            say(field, piece)
        for position, part in enumerate(delta.get("tool_calls") or []):
            index = position if part.get("index") is None else part["index"]
            if index not in latest_calls or _starts_another_call(part, latest_calls[index]):
                latest_calls[index] = {"id": "", "type": "function", "function": {"name": "", "arguments": ""}}
                calls.append(latest_calls[index])
            _add_to_call(part, latest_calls[index])
    if not finish_reason and not text and not calls:
        raise ModelError("the model's answer is empty")
    for number, call in enumerate(calls):
        call["id"] = call["id"] or f"call_{len(messages)}_{number}"
    message = {"role": "assistant", "content": "".join(text)} | ({"tool_calls": calls} if calls else {})
    # Gemini adds a detail, as in "content_filter: RECITATION".
    return message, (finish_reason or "stop").partition(":")[0].lower()


def _texts(delta: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each piece of text in a delta, with "content" or "reasoning". Mistral sends its content as parts."""
    if isinstance(thought := delta.get("reasoning_content") or delta.get("reasoning") or None, str):
        yield "reasoning", thought
    content = delta.get("content") or delta.get("refusal")
    for part in content if isinstance(content, list) else [{"text": content}]:
        thinking = part.get("thinking")
        for inner in thinking if isinstance(thinking, list) else [{"text": thinking}]:
            yield from [("reasoning", inner["text"])] if inner.get("text") else []
        yield from [("content", part["text"])] if part.get("text") else []


def _starts_another_call(part: dict[str, Any], call: dict[str, Any]) -> bool:
    """Gemini gives parallel calls no index, or the same one.

    So a name starts a call if it comes with a new id, or with more arguments after whole ones.
    """
    function = part.get("function") or {}
    if not function.get("name"):
        return False
    if part.get("id") and call["id"] not in ("", part["id"]):
        return True
    try:
        return bool(function.get("arguments") and json.loads(call["function"]["arguments"]))
    except ValueError:
        return False


def _add_to_call(part: dict[str, Any], call: dict[str, Any]) -> None:
    function = part.get("function") or {}
    call["id"] = call["id"] or part.get("id") or ""
    call["function"]["name"] = function.get("name") or call["function"]["name"]
    arguments = function.get("arguments") or ""
    call["function"]["arguments"] += arguments if isinstance(arguments, str) else json.dumps(arguments)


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
        if error := event.get("error"):
            raise ModelError(
                f"the model failed: {error}", error.get("retry_after") if isinstance(error, dict) else None
            )
        yield from (event.get("choices") or [])[:1]
