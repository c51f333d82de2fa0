"""OpenAI's Responses API."""

import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Any

from ....schemas.encoding import dig
from ....schemas.messages import ToolCall, Usage, image_part, text_part
from ...failures import Failure
from .answer import Answer, StreamedCall, failure_in, openai_usage
from .base import NO_USAGE, EndpointApi, Writer, in_original_order
from .chat import write_openai_error
from .neutral import (
    ROLES,
    Ending,
    Json,
    PromptMessage,
    Request,
    Tool,
    Untranslatable,
    arguments_object,
    as_text,
    given,
)

_ENDINGS: dict[str, Ending] = {"completed": "stop", "max_output_tokens": "length", "content_filter": "refusal"}
_INCOMPLETE = {"length": "max_output_tokens", "refusal": "content_filter"}
_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_TEXT_DELTAS = ("response.output_text.delta", "response.refusal.delta")
_REASONING_DELTAS = ("response.reasoning_text.delta", "response.reasoning_summary_text.delta")
# These keys differ between an item as the model sent it and the same item as an agent sends it back.
_BOOKKEEPING = ("type", "id", "call_id", "status")
_AGENTS_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")
_OPTIONS = ("model", "instructions", "input", "tools", "tool_choice", "parallel_tool_calls", "stream", "store", "text")
_SAMPLING = ("temperature", "top_p", "max_output_tokens", "reasoning")
_UNTRANSLATABLE = ("conversation", "prompt", "top_logprobs")
_MIN_OUTPUT_TOKENS = 16
_BETWEEN_MESSAGES = "\n\n"
"""An answer may have several messages, such as a comment and then the reply. The other APIs have one text."""


def _add_content(message: PromptMessage, content: Any) -> PromptMessage:
    if not isinstance(content, list):
        message.add_text(content or "")
        return message
    for part in content:
        if part["type"] == "input_image" and part.get("image_url"):
            message.parts.append(image_part(as_text(part["image_url"])))
            message.hints += ["detail"] if part.get("detail") not in (None, "auto") else []
        elif "text" in part or "refusal" in part:
            message.add_text(part.get("text", part.get("refusal")))
        else:
            message.add_untranslatable(part["type"], part)
    return message


def _kind(item: Json) -> str:
    return item.get("type") or "message"


def _is_from_model(item: Json) -> bool:
    return item.get("role") == "assistant" or _kind(item).endswith(("reasoning", "_call"))


def _without_bookkeeping(item: Json) -> Json:
    return {key: value for key, value in item.items() if key not in _BOOKKEEPING and value is not None}


def _call_name(item: Json) -> str:
    return ".".join(filter(None, (item.get("namespace"), item.get("name")))) or _kind(item).removesuffix("_call")


def _from_model(items: list[Json]) -> PromptMessage:
    """Merge the items of one answer into one message, as traces store it."""
    message = PromptMessage("assistant")
    for item in items:
        if _kind(item) == "reasoning":
            message.reasoning += "".join(part["text"] for part in item.get("content") or item.get("summary") or [])
        elif _kind(item).endswith("_call"):
            arguments = as_text(item.get("arguments", item.get("input", _without_bookkeeping(item))))
            message.calls.append(ToolCall(id=item.get("call_id") or "", name=_call_name(item), arguments=arguments))
            message.untranslatable += [] if _kind(item) in _AGENTS_CALLS else [_kind(item)]
        else:
            said = _add_content(PromptMessage("assistant"), item.get("content"))
            message.parts += [text_part(_BETWEEN_MESSAGES), *said.parts] if message.text and said.text else said.parts
            message.untranslatable += said.untranslatable
    return message


def _to_model(item: Json) -> PromptMessage:
    if _kind(item) == "message":
        return _add_content(PromptMessage(ROLES.get(item["role"]) or item["role"]), item["content"])
    if _kind(item).endswith("_output"):
        output = item.get("output", _without_bookkeeping(item))
        typed = isinstance(output, list) and all("type" in part for part in output)
        return _add_content(
            PromptMessage("tool", call_id=item.get("call_id") or ""), output if typed else as_text(output)
        )
    message = PromptMessage("user")
    message.add_untranslatable(_kind(item), item)
    return message


def _read_tool(tool: Json, namespace: str | None = None) -> list[Tool]:
    if tool["type"] == "namespace":
        members = [it for member in tool["tools"] for it in _read_tool(member, tool["name"])]
        return [it._replace(namespace_description=tool.get("description")) for it in members[:1]] + members[1:]
    is_providers_search = tool["type"] == "tool_search" and tool.get("execution") != "client"
    return [Tool("hosted tool_search" if is_providers_search else tool["type"], tool, namespace)]


def _write_content(message: PromptMessage) -> str | list[Json]:
    if not message.pictures:
        return message.text
    return [
        {"type": "input_text", "text": part["text"]}
        if part["type"] == "text"
        else {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}
        for part in message.parts
    ]


def _output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


def _write_items(request: Request) -> Iterator[Json]:
    for message in request.messages[request.system_count :]:
        if message.role == "tool":
            yield {"type": "function_call_output", "call_id": message.call_id, "output": _write_content(message)}
        elif message.role != "assistant":
            yield {"type": "message", "role": message.role, "content": _write_content(message)}
        else:
            request.left_out += ["reasoning"] if message.reasoning else []
            # An item with the id that the provider gave it must have its content as parts.
            content = [_output_text(message.text)] if message.opaque else message.text
            items = [{"type": "message", "role": "assistant", "content": content}] if message.text else []
            for call in message.calls:
                items.append(
                    {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}
                )
            yield from in_original_order(items, message.opaque, _kind) if message.opaque else items


def _rest(whole: str, deltas: list[str]) -> str:
    return whole[len(streamed) :] if whole.startswith(streamed := "".join(deltas)) else ""


class Response(Answer):
    what = "a response of the Responses API"
    endings = _ENDINGS

    def __init__(self) -> None:
        super().__init__()
        self._items: list[Json] = []
        """The items that are finished."""
        self._open_item_starts = 0, 0
        """The lengths of `text` and `reasoning` before the first delta of the item that is not finished."""

    def _add_event(self, event: Json) -> None:
        kind = event.get("type") or ""
        if kind == "error" or event.get("error"):
            raise failure_in(event.get("error") or event)
        if kind in _TEXT_DELTAS:
            self._add_message_text(event["delta"])
        elif kind in _REASONING_DELTAS:
            self._add_text(self.reasoning, event["delta"])
        elif kind == "response.output_item.done":
            self._add_item(event["item"])
        elif kind in _FINAL_EVENTS:
            self._add_body({"output": [], "status": kind.removeprefix("response."), **event["response"]})
            self.is_over = True
        elif kind == "response.output_item.added" or event.get("delta"):
            self.last_event_was_empty = False
            self.has_started_a_call |= kind.endswith(("arguments.delta", "input.delta"))

    def _add_message_text(self, text: Any) -> None:
        text_start, reasoning_start = self._open_item_starts
        if text and self.text and len(self.text) == text_start:
            self.text.append(_BETWEEN_MESSAGES)
            self._open_item_starts = text_start + 1, reasoning_start
        self._add_text(self.text, text)

    def _add_item(self, item: Json) -> None:
        """Add a finished item: its tool call, or the part of its text that did not come in deltas."""
        read, (text_start, reasoning_start) = _from_model([item]), self._open_item_starts
        if _kind(item) == "reasoning":
            self._add_text(self.reasoning, _rest(read.reasoning, self.reasoning[reasoning_start:]))
            self._open_item_starts = text_start, len(self.reasoning)
        elif _kind(item) == "message":
            self._add_message_text(_rest(read.text, self.text[text_start:]))
            self.is_refusal |= any(dig(part, "type") == "refusal" for part in item.get("content") or [])
            self._open_item_starts = len(self.text), reasoning_start
        self.calls += [StreamedCall(call.id, call.name, call.arguments) for call in read.calls]
        self.has_started_a_call &= not read.calls
        self.last_event_was_empty = False
        self._items.append(item)

    def _add_body(self, body: Json) -> None:
        if body.get("usage"):
            self._set_usage(openai_usage(body["usage"], "input_tokens", "output_tokens"), body["usage"])
        status = body.get("status") or "completed"
        self.raw_finish_reason = as_text(dig(body, "incomplete_details", "reason") or status)
        if body.get("error") or status not in ("completed", "incomplete"):
            raise failure_in(body.get("error") or f"the response has the status {status!r}")
        # Prefer the streamed items, because those are what the agent sends back. In the final body, some servers omit
        # the items or give them other ids.
        finished = list(map(_kind, self._items))
        for item in body["output"]:
            if _kind(item) in finished:
                finished.remove(_kind(item))
            else:
                self._add_item(item)
        self.id = as_text(body.get("id"))

    def opaque(self) -> list[Json] | None:
        """Return the reasoning items, and the fields by which the provider knows the items between them."""
        reasoning = [item for item in self._items if _kind(item) == "reasoning"]
        # A reasoning item with only a summary is a reference to what the provider stored, if it stored anything.
        if reasoning and all(item.get("encrypted_content") or item.get("content") for item in reasoning):
            own_keys = ("type", "id", "status", "phase")
        elif any(item.get("phase") for item in self._items):
            own_keys, reasoning = ("type", "phase"), []
        else:
            return None
        # The agent sends all the answer's text back as one message, which takes the place of the last.
        messages = [item for item in self._items if _kind(item) == "message"]
        return [
            given(**item) if _kind(item) == "reasoning" else given(**{key: item.get(key) for key in own_keys})
            for item in self._items
            if (reasoning or _kind(item) != "reasoning") and not any(item is it for it in messages[:-1])
        ]


class ResponseWriter(Writer):
    def __init__(self, request: Json, model: str) -> None:
        super().__init__(request, model)
        self.id = f"resp_{secrets.token_hex(12)}"
        self._response = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "parallel_tool_calls": request.get("parallel_tool_calls") is not False,
            "tool_choice": request.get("tool_choice") or "auto",
            "tools": [],
        }
        self._numbers = itertools.count()
        self._items: list[Json] = []
        self._open_kind: str | None = None
        self._open_text: list[str] = []

    def _emit(self, kind: str, **fields: Any) -> None:
        name = kind if kind == "error" else f"response.{kind}"
        self._send({"type": name, "sequence_number": next(self._numbers), **fields}, name)

    def keep_alive(self) -> bytes:
        # Codex gives up on a stream that has only comments. Clients refuse an event before the response's start.
        if not self._items or self._events:
            return super().keep_alive()
        self._emit("in_progress", response=self._response)
        return self.take_events()

    def _emit_in_item(self, kind: str, **fields: Any) -> None:
        self._emit(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _start_item(self, prefix: str, item: Json) -> None:
        self._end_text()
        self._items.append({"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress", **item})
        self._emit("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _end_item(self, **fields: Any) -> None:
        self._items[-1] |= {"status": "completed", **fields}
        self._emit("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _end_text(self) -> None:
        """End the open message or reasoning item. Before the first item, start the response."""
        text = "".join(self._open_text)
        if not self._items:
            self._emit("created", response=self._response)
            self._emit("in_progress", response=self._response)
        elif self._open_kind == "message":
            self._emit_in_item("output_text.done", content_index=0, text=text, logprobs=[])
            self._emit_in_item("content_part.done", content_index=0, part=_output_text(text))
            self._end_item(content=[_output_text(text)])
        elif self._open_kind == "reasoning":
            self._emit_in_item("reasoning_summary_text.done", summary_index=0, text=text)
            self._emit_in_item(
                "reasoning_summary_part.done", summary_index=0, part={"type": "summary_text", "text": text}
            )
            self._end_item(summary=[{"type": "summary_text", "text": text}])
        self._open_kind, self._open_text = None, []

    def add_reasoning(self, text: str) -> None:
        if self._open_kind != "reasoning":
            self._start_item("rs", {"type": "reasoning", "summary": []})
            self._emit_in_item(
                "reasoning_summary_part.added", summary_index=0, part={"type": "summary_text", "text": ""}
            )
        self._open_kind = "reasoning"
        self._open_text.append(text)
        self._emit_in_item("reasoning_summary_text.delta", summary_index=0, delta=text)

    def add_text(self, text: str) -> None:
        if self._open_kind != "message":
            self._start_item("msg", {"type": "message", "role": "assistant", "content": []})
            self._emit_in_item("content_part.added", content_index=0, part=_output_text(""))
        self._open_kind = "message"
        self._open_text.append(text)
        self._emit_in_item("output_text.delta", content_index=0, delta=text, logprobs=[])

    def add_call(self, call: ToolCall, tool: Tool | None) -> None:
        if tool and tool.kind == "tool_search":
            search = {"execution": "client", "arguments": arguments_object(call.arguments)}
            self._start_item("tsc", {"type": "tool_search_call", "call_id": call.id, **search})
            return self._end_item()
        is_custom = tool and tool.kind == "custom"
        prefix, kind, field = (
            ("ctc", "custom_tool_call", "input") if is_custom else ("fc", "function_call", "arguments")
        )
        names = given(name=tool.own_name, namespace=tool.namespace) if tool else {"name": call.name}
        self._start_item(prefix, {"type": kind, "call_id": call.id, **names, field: ""})
        self._emit_in_item(f"{kind}_{field}.delta", delta=call.arguments)
        self._emit_in_item(f"{kind}_{field}.done", **{field: call.arguments}, name=names["name"])
        self._end_item(**{field: call.arguments})

    def finish(self, ending: Ending, usage: Usage | None) -> Json:
        usage, reason = usage or NO_USAGE, _INCOMPLETE.get(ending)
        counts = {
            "input_tokens": usage.input_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_input_tokens or 0, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
            "total_tokens": usage.input_tokens + usage.completion_tokens,
        }
        self._end_text()
        status = "incomplete" if reason else "completed"
        ended = {"status": status, "incomplete_details": reason and {"reason": reason}}
        response = self._response | ended | {"output": self._items, "usage": counts}
        self._emit(status, response=response)
        return response

    def fail(self, error: Json) -> None:
        # OpenAI sends both events. Its SDKs raise on the first, and Codex reads only the second.
        inner = error["error"] | {"code": error["error"]["code"] or "invalid_prompt"}
        self._emit("error", error=inner, code=inner["code"], message=inner["message"], param=None)
        self._emit("failed", response=self._response | {"status": "failed", "error": inner})


class ResponsesApi(EndpointApi):
    name = "OpenAI Responses"
    setting = "responses"
    path = "/responses"
    answer_type = Response
    writer_type = ResponseWriter
    streams_context_errors = True
    sampling_keys = ("temperature", "top_p", "max_tokens", "reasoning_effort")
    optional_fields = (
        *("temperature", "top_p", "max_output_tokens", "parallel_tool_calls", "include", "store"),
        *("reasoning.effort", "reasoning.summary"),
    )
    count_path = "/responses/input_tokens"
    count_fields = ("model", "instructions", "input", "tools", "tool_choice")

    def split_prompt(self, request: Json) -> list[list[Json]]:
        if request.get("background"):
            raise ValueError("a background response cannot be recorded")
        given = request["input"]
        system = [[{"role": "system", "content": request["instructions"]}]] if request.get("instructions") else []
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return system + [list(run) for _, run in itertools.groupby(items, _is_from_model)]

    def with_prompt(self, request: Json, pieces: list[list[Json]]) -> Json:
        return request | {"input": [item for piece in pieces[bool(request.get("instructions")) :] for item in piece]}

    def read_piece(self, piece: list[Json]) -> list[PromptMessage]:
        if _is_from_model(piece[0]):
            return [_from_model(piece)]
        return [_to_model(item) for item in piece if _kind(item) != "additional_tools"]

    def with_opaque(self, piece: list[Json], opaque: Any) -> list[Json]:
        # An agent may leave reasoning out. The provider needs it only if the agent sends the ids of the other items.
        if not opaque or "reasoning" in map(_kind, piece) or not any(item.get("id") for item in piece):
            return piece
        return in_original_order(piece, opaque, _kind)

    def read_tools(self, request: Json) -> list[Tool]:
        """Besides `tools`, a request offers the tools in its input, such as those that a tool search found."""
        items = request["input"] if isinstance(request.get("input"), list) else []
        lists = [request.get("tools") or [], *(it["tools"] for it in items if it.get("type") in _ITEMS_WITH_TOOLS)]
        return list({it.name: it for tools in lists for tool in tools for it in _read_tool(tool)}.values())

    def read_options(self, request: Json) -> Request:
        if name := next(filter(request.get, _UNTRANSLATABLE), None):
            raise Untranslatable(name)
        read = Request(stream=bool(request.get("stream")))
        read.leave_out(request, (*_OPTIONS, *_SAMPLING, "previous_response_id"))
        read.leave_out(request.get("reasoning") or {}, ("effort",), "reasoning.")
        read.leave_out(request.get("text") or {}, ("format",), "text.")
        read.sampling = given(
            temperature=request.get("temperature"),
            top_p=request.get("top_p"),
            max_tokens=request.get("max_output_tokens"),
            reasoning_effort=dig(request, "reasoning", "effort"),
        )
        read.parallel_tool_calls = request.get("parallel_tool_calls") is not False
        if not isinstance(choice := request.get("tool_choice"), dict):
            read.tool_choice = choice
        else:
            read.tool_choice = choice.get("mode", "required")
            read.allowed_tools = [_call_name(tool) for tool in choice.get("tools", [choice])]
        if dig(request, "text", "format", "type") in ("json_schema", "json_object"):
            read.output_format = {key: value for key, value in request["text"]["format"].items() if key != "type"}
        return read

    def write_request(self, request: Request) -> Json:
        # The provider stores nothing. It sends its reasoning encrypted instead, and gets it back in the next request.
        body: Json = {"input": list(_write_items(request)), "store": False, "include": ["reasoning.encrypted_content"]}
        body |= given(instructions=request.system_prompt or None, stream=request.stream or None)
        if request.tools:
            # Unlike the other APIs, this one takes a tool's schema as strict unless told otherwise.
            body["tools"] = [{"type": "function", "strict": False} | tool.fields for tool in request.tools]
            forced = request.forced_tool and {"type": "function", "name": request.forced_tool}
            body |= given(tool_choice=forced or request.tool_choice)
            body |= {} if request.parallel_tool_calls else {"parallel_tool_calls": False}
        if (schema := request.output_format) is not None:
            kind = {"type": "json_schema", "strict": False} if schema else {"type": "json_object"}
            body["text"] = {"format": kind | schema}
        sampling = dict(request.sampling)
        if "max_tokens" in sampling:
            sampling["max_tokens"] = max(sampling["max_tokens"], _MIN_OUTPUT_TOKENS)
        if sampling.get("reasoning_effort") not in (None, "none"):
            body["reasoning"] = {"summary": "auto"}
        return self.with_sampling(body, sampling)

    def with_sampling(self, request: Json, sampling: Json) -> Json:
        body = request | sampling
        for name in ("max_tokens", "max_completion_tokens"):
            if name in sampling:
                body["max_output_tokens"] = body.pop(name)
        if "reasoning_effort" in sampling:
            body["reasoning"] = (body.get("reasoning") or {}) | {"effort": body.pop("reasoning_effort")}
        return body

    def write_error(self, failure: Failure, status: int) -> Json:
        return write_openai_error(failure, status)

    def write_token_count(self, tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokens}
