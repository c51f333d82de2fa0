"""The mock model's answers in the Responses and Messages APIs.

They follow the types of OpenAI's and Anthropic's SDKs, to which `test_model_mock.py` holds them. They use no code of
the gateway, so a mistake in its readers cannot be mirrored here.
"""

import itertools
import json

_numbers = itertools.count(1)


def _halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def _output_items(said, number):
    if said.reasoning_content:
        summary = [{"type": "summary_text", "text": said.reasoning_content}]
        yield {"id": f"rs_{number}", "type": "reasoning", "summary": summary}
    if said.content:
        part = {"type": "output_text", "text": said.content, "annotations": []}
        yield {"id": f"msg_{number}", "type": "message", "role": "assistant", "status": "completed", "content": [part]}
    for call in said.tool_calls or []:
        item = {"id": f"fc_{number}_{call.id}", "type": "function_call", "status": "completed", "call_id": call.id}
        names = dict(zip(("name", "namespace"), reversed(call.name.rsplit(".", 1)), strict=False))
        yield item | names | {"arguments": call.arguments}


def _item_events(item):
    """Each event's type and its own fields, between the item's `added` and `done`."""
    if item["type"] == "reasoning":
        [part], where = item["summary"], {"summary_index": 0}
        yield "reasoning_summary_part.added", where | {"part": part | {"text": ""}}
        yield "reasoning_summary_text.delta", where | {"delta": part["text"]}
        yield "reasoning_summary_text.done", where | {"text": part["text"]}
        yield "reasoning_summary_part.done", where | {"part": part}
    elif item["type"] == "message":
        [part], where = item["content"], {"content_index": 0}
        yield "content_part.added", where | {"part": part | {"text": ""}}
        yield "output_text.delta", where | {"delta": part["text"], "logprobs": []}
        yield "output_text.done", where | {"text": part["text"], "logprobs": []}
        yield "content_part.done", where | {"part": part}
    else:
        yield from (("function_call_arguments.delta", {"delta": half}) for half in _halves(item["arguments"]))
        yield "function_call_arguments.done", {"name": item["name"], "arguments": item["arguments"]}


def _response(request, said, usage):
    number = next(_numbers)
    pending = {"id": f"resp_{number}", "object": "response", "created_at": 1, "model": request["model"]}
    pending |= {"status": "in_progress", "output": [], "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    counts = {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_input_tokens or 0, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        "total_tokens": usage.input_tokens + usage.completion_tokens,
    }
    response = pending | {"status": "completed", "output": list(_output_items(said, number)), "usage": counts}
    events = [("created", {"response": pending}), ("in_progress", {"response": pending})]
    for index, item in enumerate(response["output"]):
        empty = {"summary": [], "content": [], "arguments": "", "status": "in_progress"}
        begun, where = {key: empty.get(key, value) for key, value in item.items()}, {"output_index": index}
        events.append(("output_item.added", where | {"item": begun}))
        events += [(kind, where | {"item_id": item["id"]} | fields) for kind, fields in _item_events(item)]
        events.append(("output_item.done", where | {"item": item}))
    events.append(("completed", {"response": response}))
    return response, [
        {"type": f"response.{kind}", "sequence_number": position, **fields}
        for position, (kind, fields) in enumerate(events)
    ]


def _blocks(said):
    """Each content block, what is empty in it at its start, and the deltas that fill it."""
    if thinking := said.reasoning_content:
        deltas = [{"type": "thinking_delta", "thinking": thinking}, {"type": "signature_delta", "signature": "c2ln"}]
        yield {"type": "thinking", "thinking": thinking, "signature": "c2ln"}, {"thinking": "", "signature": ""}, deltas
    if said.content:
        yield {"type": "text", "text": said.content}, {"text": ""}, [{"type": "text_delta", "text": said.content}]
    for call in said.tool_calls or []:
        block = {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments)}
        pieces = ["", *_halves(call.arguments)]
        yield block, {"input": {}}, [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]


def _message(request, said, usage):
    counts = {"input_tokens": usage.prompt_tokens, "output_tokens": 1, "cache_creation_input_tokens": 0}
    counts["cache_read_input_tokens"] = usage.cached_input_tokens or 0
    message = {"id": f"msg_{next(_numbers)}", "type": "message", "role": "assistant", "model": request["model"]}
    message |= {"content": [], "stop_reason": None, "stop_sequence": None, "usage": counts}
    events, content = [{"type": "message_start", "message": message}], []
    for index, (block, empty, deltas) in enumerate(_blocks(said)):
        content.append(block)
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events += [{"type": "ping"}] if index == 0 else []
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    ending = {"stop_reason": "tool_use" if said.tool_calls else "end_turn", "stop_sequence": None}
    output = {"output_tokens": usage.completion_tokens}
    events += [{"type": "message_delta", "delta": ending, "usage": output}, {"type": "message_stop"}]
    return message | ending | {"content": content, "usage": counts | output}, events


def write_answer(path, request, said, usage):
    """The body, for the path /responses or /messages."""
    whole, events = {"/responses": _response, "/messages": _message}[path](request, said, usage)
    if not request.get("stream"):
        return json.dumps(whole)
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
