"""Writes a finished message as each API would send it, whole or as a stream."""

import json
import secrets
from collections.abc import Callable, Iterator

from ...schemas.messages import Message, Usage
from .apis.base import Json

Rendered = tuple[Json, Iterator[Json]]
"""The whole body, and the stream's events."""


def _chat(model: str, said: Message, usage: Usage) -> Rendered:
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


def _responses(model: str, said: Message, usage: Usage) -> Rendered:
    tag = secrets.token_hex(8)
    items: list[Json] = []
    if said.reasoning_content:
        summary = [{"type": "summary_text", "text": said.reasoning_content}]
        items.append({"type": "reasoning", "id": f"rs_{tag}", "summary": summary})
    if said.content:
        content = [{"type": "output_text", "text": said.content, "annotations": []}]
        items.append({"type": "message", "id": f"msg_{tag}", "role": "assistant", "content": content})
    for call in said.tool_calls or []:
        namespace, _, name = call.name.rpartition(".")
        named = {"name": name} | ({"namespace": namespace} if namespace else {})
        items.append(
            {"type": "function_call", "id": f"fc_{call.id}", "call_id": call.id, "arguments": call.arguments} | named
        )
    counts = {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_input_tokens or 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        "total_tokens": usage.input_tokens + usage.completion_tokens,
    }
    begun = {
        "id": f"resp_{tag}",
        "object": "response",
        "created_at": 0,
        "model": model,
        "status": "in_progress",
        "output": [],
    }
    whole = begun | {"status": "completed", "output": items, "usage": counts}

    def events() -> Iterator[Json]:
        yield {"type": "response.created", "response": begun}
        for index, item in enumerate(items):
            is_text, place = item["type"] == "message", {"output_index": index}
            yield {"type": "response.output_item.added", **place, "item": item | ({"content": []} if is_text else {})}
            if is_text:
                within = place | {"item_id": item["id"], "content_index": 0}
                yield {"type": "response.content_part.added", **within, "part": item["content"][0] | {"text": ""}}
                yield {"type": "response.output_text.delta", **within, "delta": said.content, "logprobs": []}
            yield {"type": "response.output_item.done", **place, "item": item}
        yield {"type": "response.completed", "response": whole}

    return whole, ({**event, "sequence_number": number} for number, event in enumerate(events()))


def _messages(model: str, said: Message, usage: Usage) -> Rendered:
    # Each block as it is in the end, as it starts, and its one delta.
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
    begun = {"id": f"msg_{secrets.token_hex(8)}", "type": "message", "role": "assistant", "model": model, "content": []}

    def events() -> Iterator[Json]:
        yield {"type": "message_start", "message": begun | {"stop_reason": None, "usage": read | {"output_tokens": 1}}}
        for index, (_, start, delta) in enumerate(blocks):
            yield {"type": "content_block_start", "index": index, "content_block": start}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": ending, "usage": written}
        yield {"type": "message_stop"}

    return begun | ending | {"content": [block for block, _, _ in blocks], "usage": read | written}, events()


_BY_PATH: dict[str, Callable[[str, Message, Usage], Rendered]] = {
    "/chat/completions": _chat,
    "/responses": _responses,
    "/messages": _messages,
}


def render(path: str, request: Json, said: Message, usage: Usage) -> tuple[str, str]:
    """The response's content type and body."""
    whole, events = _BY_PATH[path](request["model"], said, usage)
    if not request.get("stream"):
        return "application/json", json.dumps(whole)
    if "choices" in whole:
        return "text/event-stream", f"data: {json.dumps(next(events))}\n\ndata: [DONE]\n\n"
    return "text/event-stream", "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
