"""Ollama: ollama/ollama, openai/openai.go, openai/responses.go, middleware/openai.go and anthropic/anthropic.go."""

import re

from ..apis.base import broken_calls, parts_of, up_to_last_delta
from ..apis.chat import Chat
from ..apis.messages import Messages
from ..apis.responses import Responses
from ..apis.responses_input import items_of
from ..state import ApiError, new_id
from .profile import Profile

ITEM_TYPES = ("message", "function_call", "function_call_output", "reasoning", "web_search_call")


def _check(api, conversation):
    """What holds on all three APIs."""
    api.ignore("tool_choice")
    conversation.tool_choice = None
    for url in (url for message in conversation.messages for url in message.images):
        if url.startswith(("http://", "https://")):
            raise ApiError("image URLs are not currently supported, please use base64 encoded data instead")
        if not re.match("data:(image/(jpeg|jpg|png|webp))?;base64,", url):
            raise ApiError("invalid image input")
    if broken_calls(conversation):
        raise ApiError("invalid tool call arguments")


def _has_content(answer):
    return bool(answer.text or answer.calls or answer.reasoning)


def _ended_early(events, answer):
    """A stream has no event for an error. Before the first content, the error has a status of its own."""
    return up_to_last_delta(events) if _has_content(answer) else None


class OllamaChat(Chat):
    reasoning_field = "reasoning"
    reports_cached = reports_reasoning = False
    cap_fields = ("max_tokens",)
    endings = {"length": "length", "refusal": "stop"}
    whole_calls = True
    envelope = {"system_fingerprint": "fp_ollama"}

    @property
    def thinks(self):
        return ((self.body.get("reasoning") or {}).get("effort") or self.body.get("reasoning_effort")) != "none"

    def check(self):
        self.ignore("max_completion_tokens")
        for message in self.body["messages"]:
            if message.get("content") is None and message.get("tool_calls") is None:
                raise ApiError("invalid message content type: <nil>")
            if any(
                part["type"] not in ("text", "image_url", "input_audio") for part in parts_of(message.get("content"))
            ):
                raise ApiError("invalid message format")
            if message.get("reasoning_content") and not message.get("reasoning"):
                self.lose("reasoning_content is ignored")

    def check_conversation(self, conversation):
        _check(self, conversation)

    def message(self, answer):
        return super().message(answer) | {"content": answer.text}

    def choice(self, answer, finish_reason, **content):
        return {"index": 0, **content, "finish_reason": finish_reason}

    def opening(self, answer):
        return [] if _has_content(answer) else super().opening(answer)

    def content(self, answer):
        """The role is on the first chunk of content, and all the calls share one chunk."""
        calls = [call for delta in self.call_deltas(answer) for call in delta["tool_calls"]]
        deltas = [
            *self.reasoning_deltas(answer),
            *self.text_deltas(answer),
            *([{"tool_calls": calls}] if calls else []),
        ]
        first = {"role": "assistant"}
        return [self.chunk(answer, ({} if index else first) | {"content": ""} | it) for index, it in enumerate(deltas)]

    def failed_stream(self, answer, error):
        """After the first content, an error is read as an empty piece of the answer, and the stream just ends."""
        return [*self.content(answer), self.chunk(answer, {"content": ""})] if _has_content(answer) else None


class OllamaResponses(Responses):
    reports_cached = reports_reasoning = False

    def check(self):
        self.ignore("previous_response_id")
        for index, item in enumerate(items_of(self.body)):
            if item["type"] not in ITEM_TYPES:
                raise ApiError(f'input[{index}]: unknown input item type: "{item["type"]}"')

    def earlier_items(self):
        return []

    def check_conversation(self, conversation):
        _check(self, conversation)

    def failed_stream(self, answer, error):
        return _ended_early(super().failed_stream(answer, error), answer)

    def reasoning_item(self, answer):
        # Its "encrypted" content is the plain text.
        summary = [{"type": "summary_text", "text": answer.reasoning}]
        return {"id": new_id("rs_"), "type": "reasoning", "summary": summary, "encrypted_content": answer.reasoning}


class OllamaMessages(Messages):
    reports_cached = False

    def check_conversation(self, conversation):
        _check(self, conversation)
        if conversation.schema:
            self.lose("output_config.format is ignored")
            conversation.schema = None

    def failed_stream(self, answer, error):
        return _ended_early(super().failed_stream(answer, error), answer)

    def thinking_blocks(self, answer):
        """They have no signature."""
        return [{"type": "thinking", "thinking": answer.reasoning}] if answer.reasoning else []


class Ollama(Profile):
    apis = {"chat": OllamaChat, "responses": OllamaResponses, "messages": OllamaMessages}
    models = ("qwen3:8b",)
    # From server/sched.go and llm/llama_server.go. A full queue is its only limit.
    _busy = ApiError("server busy, please try again.  maximum pending requests exceeded", 503)
    faults = {
        "rate_limit": _busy,
        "overloaded": _busy,
        "context": ApiError(
            "the prompt is longer than the context length currently available to the model; shorten the prompt, "
            "adjust the context length in settings, or use a model with a longer context length"
        ),
        "server": ApiError("model runner has unexpectedly stopped", 500),
    }

    def authenticate(self, request, key):
        """A local server takes any key, or none."""

    def unknown_model(self, name):
        return ApiError(f"model '{name}' not found", 404)

    def own_error_body(self, error):
        kind = {400: "invalid_request_error", 404: "not_found_error"}.get(error.status, "api_error")
        return {"error": {"message": error.message, "type": kind, "param": None, "code": None}}

    def not_found(self, request):
        return 404, "404 page not found"
