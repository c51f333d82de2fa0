"""Responses. The shapes are those of openai-python, src/openai/types/responses."""

import functools

from ..state import ApiError, new_id
from . import responses_input
from .base import CREATED, Api, pieces, up_to_last_delta

ECHOED = ("instructions", "max_output_tokens", "previous_response_id", "temperature", "top_p")
INCOMPLETE = {"length": "max_output_tokens", "refusal": "content_filter"}


class Responses(Api):
    id_prefix = "resp_"
    stores = False
    """The maker keeps responses, unless the request has `store: false`."""

    @property
    def thinks(self):
        return (self.body.get("reasoning") or {}).get("effort") != "none"

    @property
    def is_stored(self):
        return self.stores and self.body.get("store") is not False

    def earlier_items(self):
        previous = self.body.get("previous_response_id")
        if previous and previous not in self.memory.responses:
            message = f"Previous response with id '{previous}' not found."
            raise ApiError(message, code="previous_response_not_found", param="previous_response_id")
        return self.memory.responses.get(previous, [])

    def resolve(self, item):
        """The item that a reference stands for."""
        if item["type"] == "item_reference":
            raise ApiError(f"Item with id '{item['id']}' not found.", 404, param="input")
        return item

    @functools.cached_property
    def items(self):
        return [*self.earlier_items(), *map(self.resolve, responses_input.items_of(self.body))]

    def read(self):
        if not self.items:
            raise ApiError("Missing required parameter: 'input'.", code="missing_required_parameter", param="input")
        return responses_input.read(self.body, self.items)

    def reasoning_item(self, answer):
        """Servers of open models show the reasoning itself, and no summary."""
        content = [{"type": "reasoning_text", "text": answer.reasoning}]
        return {"id": new_id("rs_", 48), "type": "reasoning", "summary": [], "content": content}

    def text_part(self, answer):
        return {"type": "output_text", "text": answer.text, "annotations": [], "logprobs": []}

    def incomplete_reason(self, answer):
        return INCOMPLETE.get(answer.ending, answer.ending)

    def echo_tool(self, tool):
        return tool

    def output(self, answer):
        items = [self.reasoning_item(answer)] if answer.reasoning else []
        if answer.text or not (answer.calls or self.incomplete_reason(answer)):
            message = {"id": new_id("msg_", 48), "type": "message", "role": "assistant", "status": "completed"}
            items.append(message | {"content": [self.text_part(answer)]})
        for call in answer.calls:
            if call.custom:
                item = {"id": new_id("ctc_", 48), "type": "custom_tool_call", "input": call.text}
            else:
                item = {"id": new_id("fc_", 48), "type": "function_call", "arguments": call.text}
            item |= {"call_id": call.id, "name": call.name, "status": "completed"}
            items.append(item | ({"namespace": call.namespace} if call.namespace else {}))
        if items and self.incomplete_reason(answer):
            items[-1]["status"] = "incomplete"
        return items

    def response(self, answer, status, **more):
        return {
            "id": answer.id,
            "object": "response",
            "created_at": CREATED,
            "status": status,
            "model": self.model,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": self.is_stored,
            "parallel_tool_calls": self.body.get("parallel_tool_calls") is not False,
            "tool_choice": self.body.get("tool_choice") or "auto",
            "tools": [self.echo_tool(tool) for tool in self.body.get("tools") or []],
            **{name: self.body.get(name) for name in ECHOED},
            **more,
        }

    def whole(self, answer):
        usage, output, reason = answer.usage, self.output(answer), self.incomplete_reason(answer)
        if self.is_stored:
            self.memory.responses[answer.id] = [*self.items, *output]
        counts = {
            "input_tokens": usage.input,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": usage.written},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.input + usage.output,
        }
        status, details = ("incomplete", {"reason": reason}) if reason else ("completed", None)
        return self.response(answer, status, output=output, usage=counts, incomplete_details=details)

    def opening(self, answer):
        response = self.response(answer, "in_progress")
        return [_event("created", response=response), _event("in_progress", response=response)]

    def failure(self, answer, error):
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        code = code if error.status >= 429 else error.code or "invalid_prompt"
        response = self.response(answer, "failed", error={"code": code, "message": error.message})
        return [_event("failed", response=response)]

    def stream(self, answer):
        response = self.whole(answer)
        content = _output_events(response["output"])
        return _numbered([*self.opening(answer), *content, _event(response["status"], response=response)])

    def failed_stream(self, answer, error):
        content = up_to_last_delta(list(_output_events(self.output(answer))))
        return _numbered([*self.opening(answer), *content, *self.failure(answer, error)])


def _event(kind, **fields):
    return {"type": f"response.{kind}", **fields}


def _numbered(events):
    return [event | {"sequence_number": number} for number, event in enumerate(events)]


def _output_events(output):
    for index, item in enumerate(output):
        # The encrypted content is whole only in the item's last event: response_reasoning_item.py.
        empty = {name: type(item[name])() for name in ("content", "summary", "arguments", "input") if name in item}
        start = {name: value for name, value in item.items() if name != "encrypted_content"} | empty
        start |= {"status": "in_progress"} if "status" in item else {}
        yield _event("output_item.added", output_index=index, item=start)
        yield from (event | {"item_id": item["id"], "output_index": index} for event in _item_events(item))
        yield _event("output_item.done", output_index=index, item=item)


def _item_events(item):
    for part in item.get("summary", []):
        yield _event("reasoning_summary_part.added", summary_index=0, part=part | {"text": ""})
        yield from _deltas("reasoning_summary_text", "text", part["text"], summary_index=0)
        yield _event("reasoning_summary_part.done", summary_index=0, part=part)
    for part in item.get("content", []):
        field = "refusal" if part["type"] == "refusal" else "text"
        more = {"logprobs": []} if part["type"] == "output_text" else {}
        yield _event("content_part.added", content_index=0, part=part | {field: ""})
        yield from _deltas(part["type"], field, part[field], content_index=0, **more)
        yield _event("content_part.done", content_index=0, part=part)
    if "arguments" in item:
        yield from _deltas("function_call_arguments", "arguments", item["arguments"])
    if "input" in item:
        yield from _deltas("custom_tool_call_input", "input", item["input"])


def _deltas(kind, field, text, **fields):
    yield from (_event(f"{kind}.delta", delta=piece, **fields) for piece in pieces(text))
    yield _event(f"{kind}.done", **{field: text}, **fields)
