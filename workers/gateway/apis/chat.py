"""OpenAI's chat completions."""

import secrets
import time
from collections.abc import Iterator
from typing import Any

from ....schemas.encoding import dig, encode, parse_object
from ....schemas.messages import ToolCall, Usage, image_part, text_part
from ...failures import ContextExceeded, Failure
from .answer import Answer, StreamedCall, failure_in, openai_usage
from .base import NO_USAGE, EndpointApi, Writer
from .neutral import (
    ROLES,
    Ending,
    Json,
    PromptMessage,
    Request,
    Tool,
    Untranslatable,
    as_text,
    given,
    valid_arguments,
)

# Besides OpenAI's words, these include the ones that compatible servers and routers pass on from their models.
_ENDINGS: dict[str, Ending] = {
    **dict.fromkeys(("stop", "end", "eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("tool_calls", "tool_call", "tool_use", "function_call"), "tool_calls"),
    **dict.fromkeys(("length", "max_tokens", "model_length", "model_context_window_exceeded", "repetition"), "length"),
    **dict.fromkeys(("content_filter", "refusal", "sensitive"), "refusal"),
    **dict.fromkeys(("safety", "recitation", "prohibited_content", "blocklist", "spii"), "refusal"),
}
_SAMPLING = ("temperature", "top_p", "max_tokens", "stop", "seed", "frequency_penalty", "presence_penalty")
_OPTIONS = ("model", "messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "stream", "n")
_UNTRANSLATABLE = ("logprobs", "audio", "functions", "web_search_options")
_REASONING_KEYS = ("reasoning_content", "reasoning")
_DONE = b"data: [DONE]\n\n"


def _thinking(part: Json) -> str:
    """Return the text of a `thinking` part, in which Mistral sends reasoning."""
    inner = part["thinking"]
    return "".join(it["text"] for it in inner) if isinstance(inner, list) else as_text(inner)


def _add_content(message: PromptMessage, content: Any) -> None:
    for part in content if isinstance(content, list) else [text_part(content)] if content else []:
        if part["type"] in ("text", "refusal"):
            message.add_text(part[part["type"]])
        elif part["type"] == "thinking":
            message.reasoning += _thinking(part)
        elif part["type"] == "image_url":
            image = part["image_url"]
            message.parts.append(image_part(as_text(image if isinstance(image, str) else image["url"])))
            message.hints += ["detail"] if dig(image, "detail") not in (None, "auto") else []
        else:
            message.add_untranslatable(part["type"], part)


def _read_call(call: Json) -> tuple[str, str, str]:
    """Return a tool call's id, name and arguments. In a stream, any of them may be empty."""
    function = call.get("function") or call.get("custom") or {}
    arguments = function.get("arguments", function.get("input"))
    return (
        str(call.get("id") or ""),
        as_text(function.get("name") or ""),
        as_text("" if arguments is None else arguments),
    )


def _read_message(raw: Json) -> PromptMessage:
    message = PromptMessage(ROLES.get(raw["role"]) or raw["role"])
    _add_content(message, raw.get("content") or raw.get("refusal"))
    if isinstance(reasoning := raw.get("reasoning_content") or raw.get("reasoning"), str):
        message.reasoning += reasoning
    for call_id, name, arguments in map(_read_call, raw.get("tool_calls") or []):
        message.calls.append(ToolCall(id=call_id, name=name, arguments=arguments))
    if message.role == "tool":
        message.call_id = str(raw.get("tool_call_id") or "")
    elif raw.get("name"):
        message.hints.append("name")
    return message


def _tool_name(tool: Json) -> str:
    return tool[tool["type"]]["name"]


def _write_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _write_messages(request: Request) -> Iterator[Json]:
    if request.system_prompt:
        yield {"role": "system", "content": request.system_prompt}
    rest, pictures = request.messages[request.system_count :], []
    for message, following in zip(rest, [*rest[1:], None], strict=False):
        if message.role == "assistant":
            written: Json = {"role": "assistant", "content": message.text}
            if message.reasoning:
                written["reasoning_content"] = message.reasoning
            if message.calls:
                written["tool_calls"] = list(map(_write_call, message.calls))
            yield _with_opaque(written, message.opaque) if message.opaque else written
        elif message.role == "tool":
            # A tool's result can hold only text, so its pictures follow the results, in a message from the user.
            if message.pictures:
                pictures += [text_part(f"Pictures in the result of {message.call_id}:"), *message.pictures]
            text = message.text or ("The result is a picture, which follows." if message.pictures else "")
            yield {"role": "tool", "tool_call_id": message.call_id, "content": text}
            if pictures and not (following and following.role == "tool"):
                yield {"role": "user", "content": pictures}
                pictures = []
        else:
            # Many chat templates refuse a system message after the first.
            request.left_out += ["role of a later system message"] if message.role == "system" else []
            yield {"role": "user", "content": message.parts if message.pictures else message.text}


def _with_opaque(message: Json, opaque: tuple[Json, list[Json]] | None) -> Json:
    fields, call_fields = opaque or ({}, [])
    restored = message | {key: value for key, value in fields.items() if not message.get(key)}
    calls = list(message.get("tool_calls") or [])
    for index, call in enumerate(calls):
        if isinstance(arguments := dig(call, "function", "arguments"), str):
            call = call | {"function": call["function"] | {"arguments": valid_arguments(arguments)}}
        calls[index] = (call_fields[index] if index < len(call_fields) else {}) | call
    restored |= {"tool_calls": calls} if calls else {}
    return message if restored == message else restored


def write_openai_error(failure: Failure, status: int) -> Json:
    """Return an error as both of OpenAI's APIs write it."""
    message, kind, code = str(failure), "invalid_request_error", None
    if isinstance(failure, ContextExceeded):
        message = f"Your input exceeds the context window of this model, its maximum context length: {failure}"
        code = "context_length_exceeded"
    elif status == 429:
        kind, code = "rate_limit_error", "rate_limit_exceeded"
    elif status >= 500:
        message, kind, code = f"server error: {failure}", "server_error", "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def _starts_another_call(latest: StreamedCall, call_id: str, name: str, arguments: str) -> bool:
    """Return whether a piece with the latest call's index starts a call. Gemini gives parallel calls the same index."""
    if call_id and latest.id:
        return call_id != latest.id and (bool(name) or latest.is_whole)
    return bool(name and arguments) and parse_object("".join(latest.pieces)) is not None


class Completion(Answer):
    """A chat completion. Only its first choice is recorded."""

    what = "a chat completion"
    endings = _ENDINGS

    def __init__(self) -> None:
        super().__init__()
        self._has_choice = False
        self._latest_calls: dict[Any, int] = {}
        """The position in `calls` of the latest tool call with each index."""
        self._call_fields: list[Json] = []
        self._reasoning_keys: set[str] = set()
        self._details: list[Json] = []
        self._extra_content: Any = None

    def add_event(self, data: bytes, is_error: bool = False) -> bool:
        self.is_over |= data == b"[DONE]" and self._has_choice
        return super().add_event(data, is_error)

    def _add_event(self, event: Json) -> bool:
        choices = event.get("choices") or []
        if event.get("usage"):
            self._set_usage(openai_usage(event["usage"], "prompt_tokens", "completion_tokens"), event["usage"])
        error = event.get("error") or (event.get("object") == "error" and event)
        if error := error or (choices and choices[0].get("error")):
            raise failure_in(error)
        for choice in choices:
            # Some servers repeat the whole message in the last event of a stream.
            delta = choice.get("delta") or (not self.has_content and choice.get("message")) or {}
            if choice.get("index"):
                self.last_event_was_empty &= not any(delta.values())
            else:
                self._add_choice(delta, choice.get("finish_reason"))
        return not event.get("usage") or bool(choices)

    def _add_body(self, body: Json) -> None:
        self._add_event(body)
        if not self._has_choice:
            raise ValueError("no choice")

    def _add_choice(self, delta: Json, finish_reason: Any) -> None:
        self._has_choice = True
        if finish_reason:
            self.raw_finish_reason, self.last_event_was_empty = as_text(finish_reason), False
        # DeepSeek wants the key back even if its text is empty.
        if keys := [key for key in _REASONING_KEYS if isinstance(delta.get(key), str)]:
            self._reasoning_keys.update(keys)
            self._add_text(self.reasoning, delta[keys[0]] or delta[keys[-1]])
        content = delta.get("content") or delta.get("refusal")
        self.has_pictures |= bool(delta.get("images"))
        self.is_refusal |= bool(delta.get("refusal"))
        if isinstance(content, list):
            _add_content(parts := PromptMessage("assistant"), content)
            self._add_text(self.reasoning, parts.reasoning)
            content, self.has_pictures = parts.text, self.has_pictures or bool(parts.pictures)
        self._add_text(self.text, content)
        for position, part in enumerate(delta.get("tool_calls") or []):
            self._add_tool_call(position if part.get("index") is None else part["index"], part)
        details = delta.get("reasoning_details")
        for detail in details if isinstance(details, list) else ():
            self._add_detail(detail)
        self._extra_content = delta.get("extra_content") or self._extra_content

    def _add_tool_call(self, index: Any, part: Json) -> None:
        call_id, name, arguments = _read_call(part)
        latest = self.calls[self._latest_calls[index]] if index in self._latest_calls else None
        if not latest or _starts_another_call(latest, call_id, name, arguments):
            self._latest_calls[index] = len(self.calls)
            self.calls.append(latest := StreamedCall())
            self._call_fields.append({})
        latest.id = latest.id or call_id
        # A name may come in pieces, or be repeated in each event.
        if name and not latest.name.endswith(name):
            latest.name = name if name.startswith(latest.name) else latest.name + name
        # Some servers send "{}" ahead of the real arguments, and some repeat the whole call at the end.
        if arguments.startswith("{") and latest.pieces == ["{}"]:
            latest.pieces.clear()
        if not (arguments.startswith("{") and name and latest.is_whole):
            self._add_text(latest.pieces, arguments)
        own = {key: part[key] for key in part.keys() - {"index", "id", "type", "function", "custom"} if part[key]}
        self._call_fields[self._latest_calls[index]] |= own

    def _add_detail(self, detail: Json) -> None:
        """Add a piece of OpenRouter's `reasoning_details`. It wants the pieces of one block back as one entry."""
        if not isinstance(detail, dict):
            return
        self.last_event_was_empty &= not any(map(detail.get, ("text", "summary", "data", "signature")))
        last = self._details[-1] if self._details else {}
        key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(str(detail.get("type")))
        if key and all(last.get(name) == detail.get(name) for name in ("type", "index")) and not last.get("signature"):
            text = (last.get(key) or "") + (detail.get(key) or "")
            last |= {name: value for name, value in detail.items() if value} | {key: text}
        else:
            self._details.append(dict(detail))

    def opaque(self) -> tuple[Json, list[Json]] | None:
        """Return the message's own fields, and those of each tool call. Broken arguments also need mending later."""
        fields = dict.fromkeys(self._reasoning_keys, "".join(self.reasoning))
        fields |= given(reasoning_details=self._details or None, extra_content=self._extra_content)
        is_broken = any(parse_object("".join(call.pieces)) is None for call in self.calls)
        return (fields, self._call_fields) if fields or is_broken or any(self._call_fields) else None


class CompletionWriter(Writer):
    def __init__(self, request: Json, model: str) -> None:
        super().__init__(request, model)
        self._common = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[Json] = []
        self._role = {"role": "assistant"}

    def _send_chunk(self, choices: list[Json], **more: Any) -> None:
        self._send(self._common | {"object": "chat.completion.chunk", "choices": choices, **more})

    def _send_delta(self, delta: Json, finish_reason: str | None = None) -> None:
        self._send_chunk([{"index": 0, "delta": self._role | delta, "finish_reason": finish_reason}])
        self._role = {}

    def add_reasoning(self, text: str) -> None:
        self._reasoning.append(text)
        self._send_delta({"reasoning_content": text})

    def add_text(self, text: str) -> None:
        self._text.append(text)
        self._send_delta({"content": text})

    def add_call(self, call: ToolCall, tool: Tool | None) -> None:
        custom = {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": call.arguments}}
        self._calls.append(custom if tool and tool.kind == "custom" else _write_call(call))
        self._send_delta({"tool_calls": [{"index": len(self._calls) - 1, **self._calls[-1]}]})

    def finish(self, ending: Ending, usage: Usage | None) -> Json:
        reason, usage = {"refusal": "content_filter", "pause": "stop"}.get(ending, ending), usage or NO_USAGE
        counts = {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.input_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_input_tokens or 0},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        }
        self._send_delta({}, reason)
        if dig(self._request, "stream_options", "include_usage"):
            self._send_chunk([], usage=counts)
        self._events.append(_DONE)
        message = {"role": "assistant", "content": "".join(self._text) or (None if self._calls else "")}
        message |= given(reasoning_content="".join(self._reasoning) or None, tool_calls=self._calls or None)
        choices = [{"index": 0, "message": message, "finish_reason": reason}]
        return self._common | {"object": "chat.completion", "choices": choices, "usage": counts}

    def fail(self, error: Json) -> None:
        self._send(error)


class ChatApi(EndpointApi):
    name = "OpenAI chat completions"
    setting = "chat"
    path = "/chat/completions"
    answer_type = Completion
    writer_type = CompletionWriter
    sampling_keys = (*_SAMPLING, "reasoning_effort")
    optional_fields = (*sampling_keys, "max_completion_tokens", "parallel_tool_calls", "stream_options")

    def split_prompt(self, request: Json) -> list[Json]:
        return list(request["messages"])

    def with_prompt(self, request: Json, pieces: list[Json]) -> Json:
        return request | {"messages": pieces}

    def read_piece(self, piece: Json) -> list[PromptMessage]:
        return [_read_message(piece)]

    def with_opaque(self, piece: Json, opaque: Any) -> Json:
        return _with_opaque(piece, opaque)

    def read_tools(self, request: Json) -> list[Tool]:
        return [
            Tool(tool.get("type") or "function", tool.get("function") or tool.get("custom") or tool)
            for tool in request.get("tools") or []
        ]

    def read_options(self, request: Json) -> Request:
        if name := next(filter(request.get, _UNTRANSLATABLE), "n" if (request.get("n") or 1) > 1 else None):
            raise Untranslatable(name)
        keys = (*self.sampling_keys, "top_k")
        read = Request(sampling=given(**{key: request.get(key) for key in keys}), stream=bool(request.get("stream")))
        read.sampling |= given(max_tokens=request.get("max_completion_tokens"))
        read.leave_out(request, (*_OPTIONS, *keys, "max_completion_tokens", "stream_options"))
        read.parallel_tool_calls = request.get("parallel_tool_calls") is not False
        if not isinstance(choice := request.get("tool_choice"), dict):
            read.tool_choice = choice
        elif allowed := choice.get("allowed_tools"):
            read.tool_choice, read.allowed_tools = allowed["mode"], list(map(_tool_name, allowed["tools"]))
        else:
            read.tool_choice, read.allowed_tools = "required", [_tool_name(choice)]
        if (kind := dig(request, "response_format", "type")) in ("json_schema", "json_object"):
            read.output_format = request["response_format"].get("json_schema") or {}
        elif kind not in (None, "text"):
            raise Untranslatable(f"the response_format {kind!r}")
        return read

    def write_request(self, request: Request) -> Json:
        body: Json = {"messages": list(_write_messages(request))} | ({"stream": True} if request.stream else {})
        if request.tools:
            body["tools"] = [{"type": "function", "function": tool.fields} for tool in request.tools]
            forced = request.forced_tool and {"type": "function", "function": {"name": request.forced_tool}}
            body |= given(tool_choice=forced or request.tool_choice)
            body |= {} if request.parallel_tool_calls else {"parallel_tool_calls": False}
        if (schema := request.output_format) is not None:
            body["response_format"] = (
                {"type": "json_schema", "json_schema": schema} if schema else {"type": "json_object"}
            )
        return self.with_sampling(body, request.sampling)

    def with_sampling(self, request: Json, sampling: Json) -> Json:
        # `max_tokens` and `max_completion_tokens` are the same limit, and providers refuse a request with both.
        limits = {"max_tokens", "max_completion_tokens"}
        replaced = limits if limits & sampling.keys() else ()
        body = {key: value for key, value in request.items() if key not in replaced} | sampling
        if body.get("stream"):
            body["stream_options"] = (request.get("stream_options") or {}) | {"include_usage": True}
        return body

    def write_error(self, failure: Failure, status: int) -> Json:
        return write_openai_error(failure, status)

    def write_completion(self, request: Json, completion: Json) -> bytes:
        """Return a provider's whole completion as the events of a stream, with all its choices and fields."""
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
        return b"".join(b"data: %s\n\n" % encode(event) for event in events) + _DONE
