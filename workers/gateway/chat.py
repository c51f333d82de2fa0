"""Reads OpenAI's chat completions into our records."""

from typing import Any, Literal

from ...schemas.encoding import decode, encode
from ...schemas.messages import Message, ToolCall, Usage
from ..failures import ProviderUnavailable
from .provider import classify

_ROLES = {"developer": "system", "function": "tool"}
MALFORMED = (ValueError, LookupError, TypeError, AttributeError)
"""What reading JSON of the wrong shape raises."""


def _part(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] == "text":
        return {"type": "text", "text": part["text"]}
    if part["type"] == "image_url":
        image = part["image_url"]
        return {"type": "image_url", "image_url": {"url": image if isinstance(image, str) else image["url"]}}
    return {"type": "text", "text": encode(part).decode()}


def _tool_call(call: dict[str, Any]) -> ToolCall:
    function = call.get("function") or call.get("custom") or {}
    arguments = function.get("arguments", function.get("input")) or ""
    text = arguments if isinstance(arguments, str) else encode(arguments).decode()
    return ToolCall(id=str(call.get("id") or ""), name=function.get("name") or "", arguments=text)


def read_message(raw: dict[str, Any]) -> Message:
    role, content = _ROLES.get(raw["role"], raw["role"]), raw.get("content") or raw.get("refusal")
    if isinstance(content, list):
        content = [_part(part) for part in content]
        # Clients send the same text now as a string and now as parts, and it must stay one node.
        if role == "assistant" or all(part["type"] == "text" for part in content):
            content = "".join(part.get("text", "") for part in content)
    calls = [_tool_call(call) for call in raw.get("tool_calls") or []]
    reasoning = raw.get("reasoning_content") or raw.get("reasoning")
    return Message(
        role=role,  # pyright: ignore[reportArgumentType]  # validated here
        content=content or (None if calls else ""),
        reasoning_content=reasoning if isinstance(reasoning, str) else None,
        tool_calls=calls or None,
        tool_call_id=str(raw.get("tool_call_id") or "") if role == "tool" else None,
    )


def read_tools(request: dict[str, Any]) -> list[dict[str, Any]]:
    tools = [
        tool.get("function") or tool.get("custom") or {"name": tool["type"]} for tool in request.get("tools") or []
    ]
    return [{"type": "function", **{key: value for key, value in tool.items() if value is not None}} for tool in tools]


def _usage(raw: dict[str, Any]) -> Usage:
    cached = (raw.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Usage(
        prompt_tokens=(raw.get("prompt_tokens") or 0) - cached,
        completion_tokens=raw.get("completion_tokens") or 0,
        cached_input_tokens=cached or None,
        reasoning_tokens=(raw.get("completion_tokens_details") or {}).get("reasoning_tokens") or None,
    )


class Completion:
    """The first choice of a response, from its whole body or from its stream's events."""

    def __init__(self) -> None:
        self.usage: Usage | None = None
        self.raw_finish_reason: str | None = None
        self.has_choice = self.has_content = False
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: dict[Any, tuple[ToolCall, list[str]]] = {}

    def add(self, data: bytes) -> bool:
        """Returns whether the event had only usage in it. Raises a Failure for an error, and for nonsense."""
        try:
            event = decode(data)
            if error := event.get("error") or (event.get("object") == "error" and event):
                code = error.get("code") if isinstance(error, dict) else None
                raise classify(code if isinstance(code, int) and 400 <= code < 600 else 502, encode(event).decode())
            if event.get("usage"):
                self.usage = _usage(event["usage"])
            for choice in event.get("choices") or []:
                if not choice.get("index"):
                    self._add_choice(choice)
            return bool(event.get("usage")) and not event.get("choices")
        except MALFORMED:
            raise not_a_completion(data) from None

    def _add_choice(self, choice: dict[str, Any]) -> None:
        self.has_choice = True
        self.raw_finish_reason = choice.get("finish_reason") or self.raw_finish_reason
        if self.raw_finish_reason in ("error", "abort"):
            raise ProviderUnavailable(f"the provider broke off its answer (finish_reason {self.raw_finish_reason!r})")
        delta = choice.get("delta") or choice.get("message") or {}
        piece = read_message({**delta, "role": "assistant"})
        self.has_content |= bool(piece.content or piece.reasoning_content or piece.tool_calls)
        self._text.append(str(piece.content or ""))
        self._reasoning.append(piece.reasoning_content or "")
        for position, part in enumerate(piece.tool_calls or []):
            call, arguments = self._calls.setdefault(delta["tool_calls"][position].get("index", position), (part, []))
            call.id, call.name = call.id or part.id, call.name or part.name
            arguments.append(part.arguments)

    @property
    def finish_reason(self) -> Literal["stop", "length", "tool_calls"] | None:
        reason = self.raw_finish_reason
        return reason if reason in ("stop", "length", "tool_calls") else None

    def message(self) -> Message:
        calls = [call.model_copy(update={"arguments": "".join(parts)}) for call, parts in self._calls.values()]
        return Message(
            role="assistant",
            content="".join(self._text) or (None if calls else ""),
            reasoning_content="".join(self._reasoning) or None,
            tool_calls=calls or None,
        )


def not_a_completion(data: bytes) -> ProviderUnavailable:
    return ProviderUnavailable(f"the provider's answer is not a chat completion: {data[:500].decode(errors='replace')}")


def read_completion(body: bytes) -> Completion:
    completion = Completion()
    completion.add(body)
    if not completion.has_choice:
        raise not_a_completion(body)
    return completion
