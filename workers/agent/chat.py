"""One streamed chat completion from the gateway."""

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
    text, calls, finish_reason = [], [], None
    for choice in _choices(client, json.dumps(request).encode()):
        delta, finish_reason = choice["delta"], choice["finish_reason"]
        if "reasoning_content" in delta:
            say("reasoning", delta["reasoning_content"])
        if "content" in delta:
            text.append(delta["content"])
            say("content", delta["content"])
        calls += [{key: call[key] for key in ("id", "type", "function")} for call in delta.get("tool_calls", [])]
    if not finish_reason:
        raise ModelError("the model's answer is unfinished")
    return {"role": "assistant", "content": "".join(text)} | ({"tool_calls": calls} if calls else {}), finish_reason


def _choices(client: "Client", body: bytes) -> Iterator[dict[str, Any]]:
    if not os.environ.get("OPENAI_BASE_URL"):
        raise ModelError("set OPENAI_BASE_URL to the gateway's address")
    url = f"{os.environ['OPENAI_BASE_URL'].rstrip('/')}/chat/completions"
    headers = {"Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', '').strip()}"}
    # With this header, the gateway writes every provider's answer alike: text as strings, and each tool call whole.
    headers["X-Rollstream-Rewrite"] = "1"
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
