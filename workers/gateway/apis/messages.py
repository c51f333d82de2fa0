"""Anthropic's Messages API."""

import json
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from ....schemas.messages import Message, ToolCall, Usage, image_part, text_part
from ...failures import ProviderUnavailable
from .base import Answer, Api, FinishReason, Json, as_text, assistant, failure_in, joined, tool_record

_ENDINGS: dict[str, FinishReason | None] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": None,
    "refusal": None,
}
# For each kind of delta: the field that holds its text, and that the text is appended to in the block.
_DELTAS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _without_cache_control(block: Json) -> Json:
    """Drop `cache_control`. Agents move it between calls, which would make a repeated block look new."""
    return {key: value for key, value in block.items() if key != "cache_control"}


def _part(block: Json) -> Json:
    source = block["source"] if block["type"] == "image" else {}
    if source.get("type") == "base64":
        return image_part(f"data:{source['media_type']};base64,{source['data']}")
    if source.get("type") == "url":
        return image_part(source["url"])
    return text_part(as_text(block["text"] if block["type"] == "text" else _without_cache_control(block)))


def _content(content: Any) -> str | list[Json]:
    return joined([_part(block) for block in _blocks(content)])


def _from_model(blocks: list[Json]) -> Message:
    calls = [
        ToolCall(id=block["id"], name=block["name"], arguments=block.get("partial_json") or as_text(block["input"]))
        for block in blocks
        if block["type"].endswith("tool_use")
    ]
    text, reasoning = ([block[kind] for block in blocks if block["type"] == kind] for kind in ("text", "thinking"))
    return assistant(text, reasoning, calls)


def _to_model(role: Any, blocks: list[Json]) -> list[Message]:
    """Convert a user or system message. Each tool result in it becomes a separate message, as traces store them."""
    results = [
        Message(role="tool", tool_call_id=block["tool_use_id"], content=_content(block.get("content")))
        for block in blocks
        if block["type"] == "tool_result"
    ]
    rest = [block for block in blocks if block["type"] != "tool_result"]
    return [*results, Message(role=role, content=_content(rest))] if rest or not results else results


def _usage(raw: Json) -> Usage:
    return Usage(
        prompt_tokens=raw.get("input_tokens", 0) + raw.get("cache_creation_input_tokens", 0),
        completion_tokens=raw.get("output_tokens", 0),
        cached_input_tokens=raw.get("cache_read_input_tokens") or None,
        reasoning_tokens=raw.get("output_tokens_details", {}).get("thinking_tokens") or None,
    )


class AssistantMessage(Answer):
    what = "a message of the Messages API"
    endings = _ENDINGS

    def __init__(self, request: Json) -> None:
        super().__init__(request)
        self._counts: Json = {}
        self._blocks: dict[int, tuple[Json, dict[str, list[str]]]] = {}

    def _add_event(self, event: Json) -> None:
        kind = event.get("type")
        if event.get("error"):
            raise failure_in(event["error"])
        if kind == "message_start":
            self._add_body({"content": [], **event["message"]})
        elif kind == "content_block_start":
            self._open_block(event["index"], event["content_block"])
        elif kind == "content_block_delta" and (field := _DELTAS.get(event["delta"]["type"])):
            self._blocks[event["index"]][1].setdefault(field, []).append(as_text(event["delta"][field]))
            self.has_content = True
        elif kind == "message_delta":
            self._add_ending(event["delta"].get("stop_reason"), event.get("usage"))
        elif kind == "message_stop":
            if not self.raw_finish_reason:
                raise ProviderUnavailable("the provider broke off its answer (it has no stop_reason)")
            self.is_over = True

    def _add_body(self, body: Json) -> None:
        if body.get("error"):
            raise failure_in(body["error"])
        for index, block in enumerate(body["content"]):
            self._open_block(index, block)
        self._add_ending(body.get("stop_reason"), body.get("usage"))

    def _open_block(self, index: int, block: Json) -> None:
        block = {"text": "", "thinking": "", "input": {}, **block}
        _from_model([block])  # Validate now, so that a malformed block is reported as the provider's failure.
        self._blocks[index] = block, {}

    def _add_ending(self, stop_reason: Any, usage: Json | None) -> None:
        self.raw_finish_reason = as_text(stop_reason) if stop_reason else self.raw_finish_reason
        if usage:
            # Each count is a running total, and a later event repeats only some of the counts.
            self._counts |= {key: value for key, value in usage.items() if value is not None}
            self.usage = _usage(self._counts)

    def message(self) -> Message:
        return _from_model(
            [
                block | {field: as_text(block.get(field, "")) + "".join(pieces) for field, pieces in added.items()}
                for block, added in self._blocks.values()
            ]
        )


class MessagesApi(Api):
    name = "Anthropic Messages"
    path = "/messages"
    answer_type = AssistantMessage

    def split_prompt(self, request: Json) -> list[Json]:
        system = [{"role": "system", "content": request["system"]}] if request.get("system") else []
        return [*system, *request["messages"]]

    def read_piece(self, piece: Json) -> list[Message]:
        blocks = _blocks(piece["content"])
        return [_from_model(blocks)] if piece["role"] == "assistant" else _to_model(piece["role"], blocks)

    def read_tools(self, request: Json) -> list[Json]:
        return [
            tool_record(
                {
                    ("parameters" if key == "input_schema" else key): item
                    for key, item in _without_cache_control(tool).items()
                }
            )
            for tool in request.get("tools") or []
        ]

    def with_sampling(self, request: Json, sampling: Json) -> Json:
        body = request | sampling
        if "max_completion_tokens" in sampling:
            body["max_tokens"] = body.pop("max_completion_tokens")
        if "stop" in sampling:
            stop = body.pop("stop")
            body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
        if "reasoning_effort" in sampling:
            body["output_config"] = (body.get("output_config") or {}) | {"effort": body.pop("reasoning_effort")}
        return body

    def upstream_headers(self, given: Mapping[str, str], key: str | None) -> dict[str, str]:
        headers = {"anthropic-version": given.get("anthropic-version", "2023-06-01")}
        headers |= {"anthropic-beta": given["anthropic-beta"]} if "anthropic-beta" in given else {}
        # Anthropic reads the key from x-api-key. vLLM reads the Authorization header, which Provider adds.
        return headers | ({"x-api-key": key} if key else {})

    def _write(self, model: str, said: Message, usage: Usage) -> tuple[Json, Iterator[Json]]:
        # For each block: its final form, its form in `content_block_start`, and its single delta.
        blocks: list[tuple[Json, Json, Json]] = []
        for kind, text in (("thinking", said.reasoning_content), ("text", said.content)):
            block = {"type": kind, kind: text} | ({"signature": "scripted"} if kind == "thinking" else {})
            blocks += [(block, block | {kind: ""}, {"type": f"{kind}_delta", kind: text})] if text else []
        for call in said.tool_calls or []:
            block = {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments)}
            blocks.append((block, block | {"input": {}}, {"type": "input_json_delta", "partial_json": call.arguments}))
        read = {"input_tokens": usage.prompt_tokens, "cache_read_input_tokens": usage.cached_input_tokens or 0}
        written = {"output_tokens": usage.completion_tokens}
        ending = {"stop_reason": "tool_use" if said.tool_calls else "end_turn", "stop_sequence": None}
        begun = {
            "id": f"msg_{secrets.token_hex(8)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
        }

        def events() -> Iterator[Json]:
            yield {
                "type": "message_start",
                "message": begun | {"stop_reason": None, "usage": read | {"output_tokens": 1}},
            }
            for index, (_, start, delta) in enumerate(blocks):
                yield {"type": "content_block_start", "index": index, "content_block": start}
                yield {"type": "content_block_delta", "index": index, "delta": delta}
                yield {"type": "content_block_stop", "index": index}
            yield {"type": "message_delta", "delta": ending, "usage": written}
            yield {"type": "message_stop"}

        return begun | ending | {"content": [block for block, _, _ in blocks], "usage": read | written}, events()
