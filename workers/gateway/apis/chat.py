"""OpenAI's chat completions."""

from collections.abc import Iterable, Iterator
from typing import Any

from ....schemas.encoding import dig, encode
from ....schemas.messages import Message, ToolCall, Usage, image_part, text_part
from .base import (
    ROLES,
    Answer,
    Api,
    FinishReason,
    Json,
    as_text,
    assistant,
    failure_in,
    joined,
    openai_usage,
    tool_record,
)

# Besides OpenAI's words, these include the ones that compatible servers and routers pass on from their models.
_ENDINGS: dict[str, FinishReason | None] = {
    **dict.fromkeys(("stop", "end", "eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("tool_calls", "tool_call", "tool_use", "function_call"), "tool_calls"),
    **dict.fromkeys(("length", "max_tokens", "model_length", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("content_filter", "refusal", "safety", "sensitive", "repetition"), None),
}


def _part(part: Json) -> Json:
    if part["type"] == "image_url":
        image = part["image_url"]
        return image_part(image if isinstance(image, str) else image["url"])
    return text_part(as_text(part["text"] if part["type"] == "text" else part))


def _tool_call(call: Json) -> ToolCall:
    function = call.get("function") or call.get("custom") or {}
    arguments = as_text(function.get("arguments", function.get("input")) or "")
    return ToolCall(id=str(call.get("id") or ""), name=function.get("name") or "", arguments=arguments)


def _read_message(raw: Json) -> Message:
    role, content = ROLES.get(raw["role"], raw["role"]), raw.get("content") or raw.get("refusal")
    if isinstance(content, list):
        parts = [_part(part) for part in content]
        content = joined([part for part in parts if role != "assistant" or part["type"] == "text"])
    calls = [_tool_call(call) for call in raw.get("tool_calls") or []]
    reasoning = raw.get("reasoning_content") or raw.get("reasoning")
    return Message(
        role=role,  # pyright: ignore[reportArgumentType]  # validated here
        content=content or (None if calls else ""),
        reasoning_content=reasoning if isinstance(reasoning, str) else None,
        tool_calls=calls or None,
        tool_call_id=str(raw.get("tool_call_id") or "") if role == "tool" else None,
    )


def _adds_something(choice: Json) -> bool:
    delta = choice.get("delta") or choice.get("message") or {}
    return bool(choice.get("finish_reason")) or any(value for key, value in delta.items() if key != "role")


class Completion(Answer):
    """A chat completion. Only its first choice is recorded."""

    what = "a chat completion"
    endings = _ENDINGS

    def __init__(self, request: Json) -> None:
        super().__init__(request)
        self._wants_usage = bool((request.get("stream_options") or {}).get("include_usage"))
        self._has_choice = False
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[tuple[ToolCall, list[str]]] = []
        self._latest_calls: dict[Any, tuple[ToolCall, list[str]]] = {}
        """The latest tool call at each index, with the pieces of its arguments."""

    def add_event(self, data: bytes) -> bool:
        self.is_over |= data == b"[DONE]" and self._has_choice
        return super().add_event(data)

    def _add_event(self, event: Json) -> bool:
        if error := event.get("error") or (event.get("object") == "error" and event):
            raise failure_in(error)
        if event.get("usage"):
            self.usage = openai_usage(event["usage"], "prompt_tokens", "completion_tokens")
        choices = event.get("choices") or []
        self.last_event_was_empty = not any(map(_adds_something, choices))
        for choice in choices:
            if not choice.get("index"):
                self._add_choice(choice)
        # The gateway always asks for usage. Drop the usage-only event unless the agent asked for it too, because an
        # agent may crash on an event with no choices.
        return self._wants_usage or not event.get("usage") or bool(choices)

    def _add_body(self, body: Json) -> None:
        self._add_event(body)
        if not self._has_choice:
            raise ValueError("no choice")

    def _add_choice(self, choice: Json) -> None:
        self._has_choice = True
        if reason := choice.get("finish_reason"):
            self.raw_finish_reason = as_text(reason)
        delta = choice.get("delta") or choice.get("message") or {}
        piece = _read_message({**delta, "role": "assistant"})
        self.has_content |= bool(piece.content or piece.reasoning_content or piece.tool_calls)
        self._text.append(str(piece.content or ""))
        self._reasoning.append(piece.reasoning_content or "")
        for position, part in enumerate(piece.tool_calls or []):
            index = delta["tool_calls"][position].get("index")
            self._add_tool_call(position if index is None else index, part)

    def _add_tool_call(self, index: Any, part: ToolCall) -> None:
        latest = self._latest_calls.get(index)
        # Gemini gives parallel calls no index, or the same one, so a name with a new id also starts a call.
        if not latest or (part.name and part.id and latest[0].id not in ("", part.id)):
            latest = self._latest_calls[index] = part, []
            self._calls.append(latest)
        call, arguments = latest
        call.id, call.name = call.id or part.id, call.name or part.name
        arguments.append(part.arguments)

    def message(self) -> Message:
        calls = [call.model_copy(update={"arguments": "".join(parts)}) for call, parts in self._calls]
        return assistant(self._text, self._reasoning, calls)


class ChatApi(Api):
    name = "OpenAI chat completions"
    path = "/chat/completions"
    answer_type = Completion

    def split_prompt(self, request: Json) -> list[Json]:
        return list(request["messages"])

    def read_piece(self, piece: Json) -> list[Message]:
        return [_read_message(piece)]

    def read_tools(self, request: Json) -> list[Json]:
        return [tool_record(tool.get("function") or tool.get("custom") or tool) for tool in request.get("tools") or []]

    def with_sampling(self, request: Json, sampling: Json) -> Json:
        body = request | sampling
        # `max_tokens` and `max_completion_tokens` are the same limit, and providers refuse a request with both.
        if "max_completion_tokens" in sampling:
            body.pop("max_tokens", None)
        elif "max_tokens" in sampling and "max_completion_tokens" in request:
            body["max_completion_tokens"] = body.pop("max_tokens")
        if body.get("stream"):
            body["stream_options"] = (request.get("stream_options") or {}) | {"include_usage": True}
        return body

    def _write(self, model: str, said: Message, usage: Usage) -> tuple[Json, Iterator[Json]]:
        calls = [
            {
                "index": index,
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for index, call in enumerate(said.tool_calls or [])
        ]
        message = {"role": "assistant", "content": said.content or ""} | ({"tool_calls": calls} if calls else {})
        counts = {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.input_tokens + usage.completion_tokens,
        }
        common = {"id": "scripted", "created": 0, "model": model, "usage": counts}
        choice = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
        chunk = common | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
        return common | {"object": "chat.completion", "choices": [choice | {"message": message}]}, iter([chunk])

    def _write_stream(self, events: Iterable[Json]) -> bytes:
        return b"".join(b"data: " + data + b"\n\n" for data in (*map(encode, events), b"[DONE]"))

    def write_completion(self, request: Json, completion: Json) -> tuple[str, bytes]:
        """Return the content type and body for a provider's whole completion, streamed if the request asks."""
        if not request.get("stream"):
            return "application/json", encode(completion)
        chunk = {key: value for key, value in completion.items() if key != "usage"}
        chunk["object"], events = "chat.completion.chunk", []
        for choice in completion["choices"]:
            delta = {key: value for key, value in choice["message"].items() if value not in (None, [])}
            if "tool_calls" in delta:
                delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
            start = {key: value for key, value in choice.items() if key != "message"}
            end = {"index": choice.get("index", 0), "delta": {}, "finish_reason": choice.get("finish_reason")}
            events += [chunk | {"choices": [it]} for it in (start | {"delta": delta, "finish_reason": None}, end)]
        if completion.get("usage") and dig(request, "stream_options", "include_usage"):
            events.append(chunk | {"choices": [], "usage": completion["usage"]})
        return "text/event-stream", self._write_stream(events)
