"""Anthropic's Messages API."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from ....schemas.encoding import dig
from ....schemas.messages import ToolCall, Usage, image_part
from ...failures import ContextExceeded, Failure, ProviderUnavailable
from .answer import Answer, StreamedCall, count_in, failure_in
from .base import NO_USAGE, EndpointApi, Writer, in_original_order
from .neutral import (
    Ending,
    Json,
    PromptMessage,
    Request,
    Tool,
    Untranslatable,
    arguments_object,
    as_text,
    effort_for,
    given,
)

DEFAULT_MAX_TOKENS = 32_000
"""The API requires `max_tokens`. This is sent if neither the agent nor the seat gives it."""

_ENDINGS: dict[str, Ending] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "pause",
    "refusal": "refusal",
}
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "pause": "pause_turn"}
_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_RANDOMNESS = ("temperature", "top_p", "top_k")
_OPTIONS = ("model", "system", "messages", "tools", "tool_choice", "stream", "max_tokens", "stop_sequences", "thinking")
_CACHED = {"cache_control": {"type": "ephemeral"}}
# Clients require a signature. The provider's own, if it gave one, stays in the gateway.
_SIGNATURE = "rollstream"


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _kind(block: Json) -> str:
    return "reasoning" if block["type"].endswith("thinking") else block["type"]


def _without_cache_control(block: Json) -> Json:
    """Drop `cache_control`. Agents move it between calls, which would make a repeated block look new."""
    return {key: value for key, value in block.items() if key != "cache_control"}


def _read_blocks(role: str, blocks: list[Json]) -> PromptMessage:
    message = PromptMessage(role)
    for block in blocks:
        kind, source = block["type"], dig(block, "source", "type")
        message.hints += ["cache_control"] if block.get("cache_control") else []
        if kind == "text":
            message.add_text(block["text"])
        elif (kind, source) == ("image", "base64"):
            message.parts.append(image_part(f"data:{block['source']['media_type']};base64,{block['source']['data']}"))
        elif (kind, source) == ("image", "url"):
            message.parts.append(image_part(as_text(block["source"]["url"])))
        elif role != "assistant":
            message.add_untranslatable(kind, _without_cache_control(block))
        elif _kind(block) == "reasoning":
            message.reasoning += block.get("thinking", "")
        else:
            message.untranslatable += [] if kind == "tool_use" else [kind]
            if kind.endswith("tool_use"):
                message.calls.append(ToolCall(id=block["id"], name=block["name"], arguments=as_text(block["input"])))
    return message


def _read_result(block: Json) -> PromptMessage:
    result = _read_blocks("tool", _blocks(block.get("content")))
    result.call_id = block["tool_use_id"]
    result.hints += filter(block.get, ("is_error", "cache_control"))
    return result


def _write_part(part: Json) -> Json:
    if part["type"] == "text":
        return part
    url = part["image_url"]["url"]
    inline = re.match(r"data:([^;,]+)[^,]*;base64,", url)
    source = inline and {"type": "base64", "media_type": inline[1], "data": url[inline.end() :]}
    return {"type": "image", "source": source or {"type": "url", "url": url}}


def _write_call(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments_object(call.arguments)}


def _write_blocks(message: PromptMessage) -> list[Json]:
    # The API refuses a text block that is empty or all white space.
    blocks = [_write_part(part) for part in message.parts if part["type"] != "text" or part["text"].strip()]
    if message.role == "tool":
        return [{"type": "tool_result", "tool_use_id": message.call_id} | given(content=blocks or None)]
    blocks += map(_write_call, message.calls)
    return in_original_order(blocks, message.opaque, _kind) if message.opaque else blocks


def _write_messages(request: Request) -> list[Json]:
    written: list[Json] = []
    for message in request.messages[request.system_count :]:
        # Only the newest models take a system message here, and none takes reasoning that it has not signed.
        request.left_out += ["role of a later system message"] if message.role == "system" else []
        request.left_out += ["reasoning"] if message.reasoning else []
        role, blocks = "assistant" if message.role == "assistant" else "user", _write_blocks(message)
        # Leaving out an empty last message would ask the model to go on with its previous answer.
        if not blocks and role == "user" and message is request.messages[-1]:
            blocks = _blocks("(no text)")
        if written and written[-1]["role"] == role:
            written[-1]["content"] += blocks
        elif blocks:
            written.append({"role": role, "content": blocks})
    return written


def _write_tool(tool: Tool) -> Json:
    return {("input_schema" if key == "parameters" else key): value for key, value in tool.fields.items()}


def _closed(schema: Any) -> Any:
    """Return the schema with `additionalProperties: false` on each object, which structured output requires."""
    if isinstance(schema, list):
        return list(map(_closed, schema))
    if not isinstance(schema, dict):
        return schema
    closing = {"additionalProperties": False} if schema.get("type") == "object" else {}
    return closing | {key: _closed(value) for key, value in schema.items()}


def _usage(raw: Json) -> Usage:
    return Usage(
        prompt_tokens=count_in(raw, "input_tokens") + count_in(raw, "cache_creation_input_tokens"),
        completion_tokens=count_in(raw, "output_tokens"),
        cached_input_tokens=count_in(raw, "cache_read_input_tokens") or None,
        reasoning_tokens=count_in(raw, "output_tokens_details", "thinking_tokens") or None,
    )


class AssistantMessage(Answer):
    what = "a message of the Messages API"
    endings = _ENDINGS

    def __init__(self) -> None:
        super().__init__()
        self._counts: Json = {}
        self._blocks: dict[int, Json] = {}
        """Each thinking block in full, and only the type of any other block."""
        self._calls: dict[int, StreamedCall] = {}

    def _add_event(self, event: Json) -> None:
        kind = event.get("type")
        if event.get("error"):
            raise failure_in(event["error"])
        if kind == "message_start":
            self._add_body({"content": [], **event["message"]})
        elif kind == "content_block_start":
            self._open_block(event["index"], event["content_block"])
        elif kind == "content_block_delta":
            self._add_delta(event["index"], event["delta"])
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
        self._blocks[index] = dict(block) if _kind(block) == "reasoning" else {"type": block["type"]}
        self.last_event_was_empty = False
        self._add_text(self.reasoning, block.get("thinking"))
        self._add_text(self.text, block["type"] == "text" and block.get("text"))
        if block["type"].endswith("tool_use"):
            # llama.cpp leaves `input` out of the block's start.
            arguments = as_text(block.get("input") or {})
            self._calls[index] = StreamedCall(as_text(block["id"]), as_text(block["name"]), arguments)
            self.calls.append(self._calls[index])

    def _add_delta(self, index: int, delta: Json) -> None:
        block, kind = self._blocks[index], delta["type"]
        if kind == "text_delta":
            self._add_text(self.text, delta["text"])
        elif kind in ("thinking_delta", "signature_delta"):
            field = kind.removesuffix("_delta")
            block[field] = (block.get(field) or "") + delta[field]
            self._add_text(self.reasoning, delta.get("thinking"))
        elif kind == "input_json_delta" and delta["partial_json"]:
            # The first piece is the block's `input`, which the deltas replace.
            self._calls[index].pieces[0] = ""
            self._add_text(self._calls[index].pieces, delta["partial_json"])

    def _add_ending(self, stop_reason: Any, usage: Json | None) -> None:
        self.raw_finish_reason = as_text(stop_reason) if stop_reason else self.raw_finish_reason
        if usage:
            # Each count is a running total, and a later event repeats only some of the counts.
            self._counts |= {key: value for key, value in usage.items() if value is not None}
            self._set_usage(_usage(self._counts), self._counts)

    def opaque(self) -> list[Json] | None:
        blocks = list(self._blocks.values())
        return blocks if "reasoning" in map(_kind, blocks) else None


class MessageWriter(Writer):
    def __init__(self, request: Json, model: str) -> None:
        super().__init__(request, model)
        self._message = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
        self._blocks: list[Json] = []
        self._is_open = False

    def _emit(self, kind: str, **fields: Any) -> None:
        self._send({"type": kind, **fields}, kind)

    def _emit_delta(self, kind: str, **fields: Any) -> None:
        self._emit("content_block_delta", index=len(self._blocks) - 1, delta={"type": kind, **fields})

    def _end_block(self) -> None:
        """End the open block. Before the first block, start the message."""
        if not self._blocks:
            # Other APIs give the usage only at the end, so the real counts are in `message_delta`.
            empty = {"content": [], "stop_reason": None, "stop_sequence": None}
            self._emit(
                "message_start", message=self._message | empty | {"usage": {"input_tokens": 0, "output_tokens": 0}}
            )
        elif self._is_open:
            if self._blocks[-1]["type"] == "thinking":
                self._blocks[-1]["signature"] = _SIGNATURE
                self._emit_delta("signature_delta", signature=_SIGNATURE)
            self._emit("content_block_stop", index=len(self._blocks) - 1)
        self._is_open = False

    def _start_block(self, block: Json) -> None:
        self._end_block()
        self._emit("content_block_start", index=len(self._blocks), content_block=block)
        self._blocks.append(block)
        self._is_open = True

    def _add_to_block(self, kind: str, text: str, **more: Any) -> None:
        if not self._is_open or self._blocks[-1]["type"] != kind:
            self._start_block({"type": kind, kind: "", **more})
        self._blocks[-1][kind] += text
        self._emit_delta(f"{kind}_delta", **{kind: text})

    def add_reasoning(self, text: str) -> None:
        self._add_to_block("thinking", text, signature="")

    def add_text(self, text: str) -> None:
        self._add_to_block("text", text)

    def add_call(self, call: ToolCall, tool: Tool | None) -> None:
        block = _write_call(call)
        self._start_block(block | {"input": {}})
        self._emit_delta("input_json_delta", partial_json=as_text(block["input"]))
        self._blocks[-1] = block
        self._end_block()

    def finish(self, ending: Ending, usage: Usage | None) -> Json:
        usage = usage or NO_USAGE
        counts = {
            "input_tokens": usage.prompt_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_input_tokens or 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens or 0},
        }
        stop = {"stop_reason": _STOP_REASONS.get(ending, ending), "stop_sequence": None}
        self._end_block()
        self._emit("message_delta", delta=stop, usage=counts)
        self._emit("message_stop")
        return self._message | stop | {"content": self._blocks, "usage": counts}

    def fail(self, error: Json) -> None:
        self._send(error, "error")


class MessagesApi(EndpointApi):
    name = "Anthropic Messages"
    setting = "messages"
    path = "/messages"
    answer_type = AssistantMessage
    writer_type = MessageWriter
    sampling_keys = (*_RANDOMNESS, "max_tokens", "stop", "reasoning_effort")
    optional_fields = (*_RANDOMNESS, "max_tokens", "thinking", "output_config.effort")
    required_fields = ("max_tokens",)
    count_path = "/messages/count_tokens"
    count_fields = ("model", "system", "messages", "tools", "tool_choice")

    def split_prompt(self, request: Json) -> list[Json]:
        system = [{"role": "system", "content": request["system"]}] if request.get("system") else []
        return [*system, *request["messages"]]

    def with_prompt(self, request: Json, pieces: list[Json]) -> Json:
        return request | {"messages": pieces[1:] if request.get("system") else pieces}

    def read_piece(self, piece: Json) -> list[PromptMessage]:
        """Each tool result in a user's message becomes a separate message, as traces store them."""
        blocks = _blocks(piece["content"])
        results = [_read_result(block) for block in blocks if block["type"] == "tool_result"]
        rest = [block for block in blocks if block["type"] != "tool_result"]
        return [*results, _read_blocks(piece["role"], rest)] if rest or not results else results

    def with_opaque(self, piece: Json, opaque: Any) -> Json:
        blocks = _blocks(piece["content"])
        if not opaque or "reasoning" in map(_kind, blocks):
            return piece
        return piece | {"content": in_original_order(blocks, opaque, _kind)}

    def read_tools(self, request: Json) -> list[Tool]:
        return [
            Tool(
                "function" if tool.get("type") in (None, "custom") else tool["type"],
                {
                    ("parameters" if key == "input_schema" else key): it
                    for key, it in _without_cache_control(tool).items()
                },
            )
            for tool in request.get("tools") or []
        ]

    def read_options(self, request: Json) -> Request:
        if name := next(filter(request.get, ("mcp_servers", "container")), None):
            raise Untranslatable(name)
        read = Request(stream=bool(request.get("stream")))
        read.leave_out(request, (*_OPTIONS, *_RANDOMNESS, "output_config"))
        read.leave_out(output := request.get("output_config") or {}, ("effort", "format"), "output_config.")
        budget = 0 if dig(request, "thinking", "type") == "disabled" else dig(request, "thinking", "budget_tokens")
        read.sampling = given(
            **{key: request.get(key) for key in (*_RANDOMNESS, "max_tokens")},
            stop=request.get("stop_sequences") or None,
            reasoning_effort=output.get("effort") if budget is None else effort_for(budget),
        )
        read.left_out += ["thinking"] if request.get("thinking") and "reasoning_effort" not in read.sampling else []
        if choice := request.get("tool_choice"):
            read.tool_choice = _TOOL_CHOICES[choice["type"]]
            read.allowed_tools = [choice["name"]] if choice["type"] == "tool" else []
            read.parallel_tool_calls = not choice.get("disable_parallel_tool_use")
        if output.get("format"):
            read.output_format = {"name": "answer", "schema": output["format"]["schema"]}
        return read

    def write_request(self, request: Request) -> Json:
        messages, sampling = _write_messages(request), dict(request.sampling)
        body: Json = {"max_tokens": DEFAULT_MAX_TOKENS, "messages": messages}
        body |= given(system=_blocks(request.system_prompt.strip() or None) or None, stream=request.stream or None)
        # The other APIs cache a prompt unasked, and this one only up to a mark. Writing to the cache costs extra, so a
        # single question gets no mark.
        if messages and (request.tools or len(messages) > 1):
            for blocks in filter(None, (body.get("system"), messages[-1]["content"])):
                blocks[-1] = blocks[-1] | _CACHED
        if request.tools:
            body["tools"] = list(map(_write_tool, request.tools))
            body |= given(tool_choice=self._tool_choice(request))
        if request.output_format:
            body["output_config"] = {
                "format": {"type": "json_schema", "schema": _closed(request.output_format["schema"])}
            }
        elif request.output_format is not None:
            request.left_out.append("json_object")
        # The API refuses thinking together with a forced tool call, or with a temperature.
        if sampling.get("reasoning_effort") not in (None, "none") and request.tool_choice != "required":
            body["thinking"] = {"type": "adaptive"}
            request.left_out += [key for key in _RANDOMNESS if sampling.pop(key, None) is not None]
        return self.with_sampling(body, sampling)

    def _tool_choice(self, request: Request) -> Json | None:
        if request.tool_choice == "none":
            return {"type": "none"}
        choice: Json = {"type": "any" if request.tool_choice == "required" else "auto"}
        choice |= {"type": "tool", "name": request.forced_tool} if request.forced_tool else {}
        choice |= {} if request.parallel_tool_calls else {"disable_parallel_tool_use": True}
        return None if choice == {"type": "auto"} else choice

    def with_sampling(self, request: Json, sampling: Json) -> Json:
        body = request | sampling
        if "max_completion_tokens" in sampling:
            body["max_tokens"] = body.pop("max_completion_tokens")
        if "stop" in sampling:
            stop = body.pop("stop")
            body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
        if (effort := body.pop("reasoning_effort", None)) == "none":
            body["thinking"] = {"type": "disabled"}
        elif effort:
            effort = "low" if effort == "minimal" else effort
            body["output_config"] = (body.get("output_config") or {}) | {"effort": effort}
        return body

    def upstream_headers(self, given: Mapping[str, str], key: str | None) -> dict[str, str]:
        headers = {"anthropic-version": given.get("anthropic-version", "2023-06-01")}
        headers |= {"anthropic-beta": given["anthropic-beta"]} if "anthropic-beta" in given else {}
        # Anthropic reads the key from x-api-key. vLLM reads the Authorization header, which Provider adds.
        return headers | ({"x-api-key": key} if key else {})

    def write_error(self, failure: Failure, status: int) -> Json:
        # Claude Code compacts its context on these words, and makes a call again after `overloaded_error`.
        message = f"prompt is too long: {failure}" if isinstance(failure, ContextExceeded) else str(failure)
        kind = _ERROR_TYPES.get(status, "overloaded_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}
