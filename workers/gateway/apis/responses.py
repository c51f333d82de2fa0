"""OpenAI's Responses API."""

import itertools
import secrets
from collections.abc import Iterator
from typing import Any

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

_ENDINGS: dict[str, FinishReason | None] = {"completed": "stop", "max_output_tokens": "length", "content_filter": None}
_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
# These keys differ between an item as the model sent it and the same item as an agent sends it back.
_BOOKKEEPING = ("type", "id", "call_id", "status")


def _part(part: Json) -> Json:
    if part["type"] == "input_image" and part.get("image_url"):
        return image_part(part["image_url"])
    return text_part(as_text(part.get("text", part.get("refusal", part))))


def _content(content: Any) -> str | list[Json]:
    return joined([_part(part) for part in content]) if isinstance(content, list) else as_text(content or "")


def _kind(item: Json) -> str:
    return item.get("type") or "message"


def _is_from_model(item: Json) -> bool:
    return item.get("role") == "assistant" or _kind(item).endswith(("reasoning", "_call"))


def _without_bookkeeping(item: Json) -> Json:
    return {key: value for key, value in item.items() if key not in _BOOKKEEPING and value is not None}


def _tool_call(item: Json) -> ToolCall:
    arguments = item.get("arguments", item.get("input", _without_bookkeeping(item)))
    name = ".".join(filter(None, (item.get("namespace"), item.get("name")))) or _kind(item).removesuffix("_call")
    return ToolCall(id=item.get("call_id") or "", name=name, arguments=as_text(arguments))


def _from_model(items: list[Json]) -> Message:
    """Merge the items of one answer into one message, as traces store it."""
    text, reasoning, calls = [], [], []
    for item in items:
        if _kind(item) == "reasoning":
            reasoning += [part["text"] for part in item.get("content") or item.get("summary") or []]
        elif _kind(item).endswith("_call"):
            calls.append(_tool_call(item))
        else:
            text.append(as_text(_content(item.get("content"))))
    return assistant(text, reasoning, calls)


def _to_model(item: Json) -> Message:
    if _kind(item) == "message":
        role = ROLES.get(item["role"], item["role"])
        return Message(role=role, content=_content(item["content"]))  # pyright: ignore[reportArgumentType]
    if _kind(item).endswith("_output"):
        output = item.get("output", _without_bookkeeping(item))
        typed = isinstance(output, list) and all("type" in part for part in output)
        return Message(
            role="tool", tool_call_id=item.get("call_id") or "", content=_content(output) if typed else as_text(output)
        )
    return Message(role="user", content=as_text(item))


class Response(Answer):
    what = "a response of the Responses API"
    endings = _ENDINGS

    def __init__(self, request: Json) -> None:
        super().__init__(request)
        self._finished_items: list[Json] = []
        self._unfinished_text: list[str] = []
        self._said = assistant([], [], [])

    def _add_event(self, event: Json) -> None:
        kind = event.get("type") or ""
        if kind == "error" or event.get("error"):
            raise failure_in(event.get("error") or event)
        self.has_content |= kind.endswith(".delta") or kind == "response.output_item.done"
        if kind == "response.output_text.delta":
            self._unfinished_text.append(as_text(event["delta"]))
        elif kind == "response.output_item.done":
            self._finished_items.append(event["item"])
            self._said, self._unfinished_text = _from_model(self._finished_items), []
        elif kind in _FINAL_EVENTS:
            self._add_body({"output": [], "status": kind.removeprefix("response."), **event["response"]})
            self.is_over = True

    def _add_body(self, body: Json) -> None:
        if body.get("usage"):
            self.usage = openai_usage(body["usage"], "input_tokens", "output_tokens")
        status = body.get("status") or "completed"
        if body.get("error") or status not in ("completed", "incomplete"):
            raise failure_in(body.get("error") or f"the response has the status {status!r}")
        # Prefer the streamed items, because those are what the agent sends back. In the final body, some servers omit
        # the items or give them other ids.
        if len(body["output"]) > len(self._finished_items):
            self._said, self._unfinished_text = _from_model(body["output"]), []
        self.id = as_text(body.get("id"))
        self.raw_finish_reason = as_text((body.get("incomplete_details") or {}).get("reason") or status)

    def finish_reason(self) -> FinishReason | None:
        reason = super().finish_reason()
        return "tool_calls" if reason == "stop" and self._said.tool_calls else reason

    def message(self) -> Message:
        said = self._said
        text = [str(said.content or ""), *self._unfinished_text]
        return assistant(text, [said.reasoning_content or ""], said.tool_calls or [])


class ResponsesApi(Api):
    name = "OpenAI Responses"
    path = "/responses"
    answer_type = Response

    def split_prompt(self, request: Json) -> list[list[Json]]:
        if request.get("background"):
            raise ValueError("a background response cannot be recorded")
        given = request["input"]
        system = [[{"role": "system", "content": request["instructions"]}]] if request.get("instructions") else []
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return system + [list(run) for _, run in itertools.groupby(items, _is_from_model)]

    def read_piece(self, piece: list[Json]) -> list[Message]:
        return [_from_model(piece)] if _is_from_model(piece[0]) else list(map(_to_model, piece))

    def read_tools(self, request: Json) -> list[Json]:
        tools = []
        for tool in request.get("tools") or []:
            members = tool["tools"] if tool["type"] == "namespace" else []
            tools += [member | {"name": f"{tool['name']}.{member['name']}"} for member in members] or [tool]
        return [tool_record(tool) for tool in tools]

    def with_sampling(self, request: Json, sampling: Json) -> Json:
        body = request | sampling
        for name in ("max_tokens", "max_completion_tokens"):
            if name in sampling:
                body["max_output_tokens"] = body.pop(name)
        if "reasoning_effort" in sampling:
            body["reasoning"] = (body.get("reasoning") or {}) | {"effort": body.pop("reasoning_effort")}
        return body

    def _write(self, model: str, said: Message, usage: Usage) -> tuple[Json, Iterator[Json]]:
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
                {"type": "function_call", "id": f"fc_{call.id}", "call_id": call.id, "arguments": call.arguments}
                | named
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
                yield {
                    "type": "response.output_item.added",
                    **place,
                    "item": item | ({"content": []} if is_text else {}),
                }
                if is_text:
                    within = place | {"item_id": item["id"], "content_index": 0}
                    yield {"type": "response.content_part.added", **within, "part": item["content"][0] | {"text": ""}}
                    yield {"type": "response.output_text.delta", **within, "delta": said.content, "logprobs": []}
                yield {"type": "response.output_item.done", **place, "item": item}
            yield {"type": "response.completed", "response": whole}

        return whole, ({**event, "sequence_number": number} for number, event in enumerate(events()))
