"""Messages. The shapes are those of anthropic-sdk-python, src/anthropic/types."""

from ..script import Call, Conversation, Message, Tool, parse_arguments
from ..state import ApiError
from .base import Api, parts_of, pieces, up_to_last_delta

ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    529: "overloaded_error",
}


def error_body(error):
    return {"type": "error", "error": {"type": ERROR_TYPES.get(error.status, "api_error"), "message": error.message}}


class Messages(Api):
    id_prefix = "msg_"
    reports_reasoning = False
    default_thinking = "enabled"

    @property
    def thinking_type(self):
        return self.body["thinking"]["type"] if self.body.get("thinking") else self.default_thinking

    @property
    def thinks(self):
        return self.thinking_type != "disabled"

    def read(self):
        body = self.body
        if "max_tokens" not in body and self.request.api != "count_tokens":
            raise ApiError("max_tokens: Field required")
        if not body["messages"]:
            raise ApiError("messages: at least one message is required")
        conversation, system = Conversation(max_tokens=body.get("max_tokens")), list(parts_of(body.get("system")))
        for index, message in enumerate(body["messages"]):
            blocks = parts_of(message["content"])
            if message["role"] == "system":
                system += blocks
            elif message["role"] == "user":
                conversation.messages += _read_user(blocks)
            elif message["role"] == "assistant":
                _add_assistant(conversation.messages, blocks)
            else:
                raise ApiError(f"messages.{index}.role: Input should be 'user' or 'assistant'")
        conversation.system = "\n\n".join(block["text"] for block in system if block["type"] == "text")
        for tool in body.get("tools") or []:
            description, strict = tool.get("description") or "", tool.get("strict")
            conversation.tools.append(Tool(tool["name"], tool.get("input_schema"), None, False, description, strict))
        if choice := body.get("tool_choice"):
            plain = {"auto": "auto", "none": "none", "any": "required"}
            conversation.tool_choice = choice["name"] if choice["type"] == "tool" else plain[choice["type"]]
        if format := (body.get("output_config") or {}).get("format") or body.get("output_format"):
            conversation.schema = format["schema"]
        return conversation

    def thinking_blocks(self, answer):
        block = {"type": "thinking", "thinking": answer.reasoning, "signature": self.memory.sign(answer.reasoning)}
        return [block] if answer.reasoning else []

    def blocks(self, answer):
        blocks = self.thinking_blocks(answer) + ([{"type": "text", "text": answer.text}] if answer.text else [])
        for call in answer.calls:
            # A whole message has no place for broken JSON. Only a stream shows it.
            arguments = parse_arguments(call.text)
            arguments = arguments if isinstance(arguments, dict) else {}
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments})
        return blocks

    def stop(self, answer):
        ending = {"length": "max_tokens"}.get(answer.ending, answer.ending)
        return {"stop_reason": ending or ("tool_use" if answer.calls else "end_turn"), "stop_sequence": None}

    def usage(self, usage):
        counts = {"input_tokens": usage.input - usage.cached - usage.written, "output_tokens": usage.output}
        if self.reports_cached:
            counts |= {"cache_read_input_tokens": usage.cached, "cache_creation_input_tokens": usage.written}
        if self.reports_reasoning:
            counts["output_tokens_details"] = {"thinking_tokens": usage.reasoning}
        return counts

    def whole(self, answer):
        head = {"id": answer.id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": self.blocks(answer), **self.stop(answer), "usage": self.usage(answer.usage)}

    def opening(self, answer):
        # The counts of message_delta are totals, so a client that adds them to these gets too much.
        usage = self.usage(answer.usage) | {"output_tokens": min(1, answer.usage.output)}
        usage.pop("output_tokens_details", None)
        message = self.whole(answer) | dict.fromkeys(self.stop(answer)) | {"content": [], "usage": usage}
        return [{"type": "message_start", "message": message}]

    def content(self, answer):
        events, calls = [], iter(answer.calls)
        for index, block in enumerate(self.blocks(answer)):
            empty, deltas = _split(block, next(calls) if block["type"] == "tool_use" else None)
            events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        return events

    def stream(self, answer):
        last = {"type": "message_delta", "delta": self.stop(answer), "usage": self.usage(answer.usage)}
        return [*self.opening(answer), *self.content(answer), last, {"type": "message_stop"}]

    def failed_stream(self, answer, error):
        return [*self.opening(answer), *up_to_last_delta(self.content(answer)), error_body(error)]


def _split(block, call):
    """The fields that are empty when the block starts, and the deltas that fill them."""
    if call:
        # The first delta is empty, and a call with no arguments has no other.
        texts = ["", *pieces("" if call.arguments == {} else call.text)]
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": text} for text in texts]
    kind = block["type"]
    if kind == "redacted_thinking":
        return {}, []
    empty, deltas = {kind: ""}, [{"type": f"{kind}_delta", kind: piece} for piece in pieces(block[kind])]
    if "signature" in block:
        return empty | {"signature": ""}, [*deltas, {"type": "signature_delta", "signature": block["signature"]}]
    return empty, deltas


def _content(blocks):
    sources = [block["source"] for block in blocks if block["type"] == "image"]
    images = [
        f"data:{it['media_type']};base64,{it['data']}" if it["type"] == "base64" else it.get("url") or it["file_id"]
        for it in sources
    ]
    return "".join(block["text"] for block in blocks if block["type"] == "text"), images


def _read_user(blocks):
    results = [block for block in blocks if block["type"] == "tool_result"]
    for it in results:
        text, images = _content(parts_of(it.get("content")))
        yield Message("tool", text, images, call_id=it["tool_use_id"], is_error=bool(it.get("is_error")))
    if len(results) < len(blocks):
        yield Message("user", *_content(blocks))


def _add_assistant(messages, blocks):
    if not messages or messages[-1].role != "assistant":
        messages.append(Message("assistant"))
    messages[-1].text += _content(blocks)[0]
    messages[-1].reasoning += "".join(block["thinking"] for block in blocks if block["type"] == "thinking")
    messages[-1].calls += [Call(it["name"], it["input"], id=it["id"]) for it in blocks if it["type"] == "tool_use"]
