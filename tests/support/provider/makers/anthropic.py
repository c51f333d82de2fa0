"""Anthropic. The rules are from anthropic-sdk-python's types and the "Thinking" pages of platform.claude.com/docs."""

import json

from ..apis import messages
from ..apis.base import parts_of
from ..state import ApiError, new_id
from . import anthropic_shape
from .profile import Profile

OLD, MIDDLE, NEW = "claude-haiku-4-5", "claude-sonnet-4-6", "claude-opus-5-5"
THINKING_TYPES = {OLD: ("enabled", "disabled"), MIDDLE: ("enabled", "adaptive", "disabled"), NEW: ("adaptive",)}
MAX_TOKENS = {OLD: 64_000, MIDDLE: 128_000, NEW: 128_000}
MIN_BUDGET_TOKENS = 1024
THINKING_BLOCKS = ("thinking", "redacted_thinking")


class AnthropicMessages(messages.Messages):
    call_prefix = "toolu_"
    reports_written = reports_reasoning = True

    @property
    def default_thinking(self):
        return "adaptive" if self.model == NEW else "disabled"

    @property
    def caches(self):
        return bool(anthropic_shape.cache_marks(self.body))

    def check(self):
        anthropic_shape.check(self.request, takes_system_role=self.model == NEW)
        if self.body.get("max_tokens", 0) > (limit := MAX_TOKENS[self.model]):
            raise ApiError(
                f"max_tokens: {self.body['max_tokens']} > {limit}, "
                f"which is the maximum allowed number of output tokens for {self.model}"
            )
        self._check_thinking()
        self._check_sampling()
        self._check_signatures()
        if self.model != OLD and [message["role"] for message in self.body["messages"][-1:]] == ["assistant"]:
            raise ApiError(
                "This model does not support assistant message prefill. The conversation must end with a user message."
            )

    def _check_thinking(self):
        body, kind = self.body, self.thinking_type
        if kind not in THINKING_TYPES[self.model]:
            raise ApiError(f'"thinking.type.{kind}" is not supported for this model.')
        if self.model == OLD and (body.get("output_config") or {}).get("effort"):
            raise ApiError("This model does not support the effort parameter.")
        budget = (body.get("thinking") or {}).get("budget_tokens")
        if kind != "enabled" and budget is not None:
            raise ApiError(f"thinking.{kind}.budget_tokens: Extra inputs are not permitted")
        if kind == "enabled":
            if budget is None:
                raise ApiError("thinking.enabled.budget_tokens: Field required")
            if budget < MIN_BUDGET_TOKENS:
                raise ApiError("thinking.enabled.budget_tokens: Input should be greater than or equal to 1024")
            is_interleaved = "interleaved-thinking" in self.request.headers.get("anthropic-beta", "")
            if budget >= body.get("max_tokens", budget + 1) and not is_interleaved:
                raise ApiError("`max_tokens` must be greater than `thinking.budget_tokens`.")
        if (body.get("tool_choice") or {}).get("type") in ("any", "tool"):
            if self.model == NEW:
                raise ApiError('tool_choice: type "tool" and "any" are not supported for this model.')
            if kind == "enabled":
                raise ApiError("Thinking may not be enabled when tool_choice forces tool use.")

    def _check_sampling(self):
        temperature, top_p, top_k = (self.body.get(name) for name in ("temperature", "top_p", "top_k"))
        if temperature is not None and not 0 <= temperature <= 1:
            raise ApiError("temperature: range: 0..1")
        changed = {"temperature": temperature not in (None, 1), "top_p": (top_p or 1) < 0.99, "top_k": top_k}
        for name, is_changed in changed.items():
            if is_changed and self.model == NEW:
                raise ApiError(f"`{name}` is deprecated for this model.")
        if temperature is not None and top_p is not None:
            raise ApiError("`temperature` and `top_p` cannot both be specified for this model. Please use only one.")
        if self.thinks and changed["temperature"]:
            raise ApiError("`temperature` may only be set to 1 when thinking is enabled or in adaptive mode.")
        if self.thinks and top_k is not None:
            raise ApiError("`top_k` must be unset when thinking is enabled or in adaptive mode.")
        if self.thinks and top_p is not None and top_p < 0.95:
            raise ApiError("`top_p` must be greater than or equal to 0.95 or unset when thinking is enabled.")

    def _check_signatures(self):
        for index, message in enumerate(self.body["messages"]):
            for place, block in enumerate(parts_of(message["content"])):
                where = f"messages.{index}.content.{place}"
                if block["type"] == "redacted_thinking" and block["data"] != self.memory.sign("redacted"):
                    raise ApiError(f"{where}: Invalid `data` in `redacted_thinking` block")
                if block["type"] != "thinking":
                    continue
                invalid = f"{where}: Invalid `signature` in `thinking` block"
                if not block["signature"].startswith(self._sign_text(block["thinking"])):
                    raise ApiError(invalid)
                if block["signature"] != self._sign(block["thinking"], self.body["messages"][:index]):
                    raise ApiError(invalid + ". The block is bound to a different conversation." * (self.model == NEW))

    def _sign_text(self, text):
        return self.memory.sign(text).rstrip("=")[:44]

    def _sign(self, text, earlier):
        """The newest models bind a block to the system prompt, tools and messages before it: "Preserved thinking"."""
        prefix = anthropic_shape.prefix_of(self.body, earlier) if self.model == NEW else None
        return self._sign_text(text) + self.memory.sign(prefix)

    def check_conversation(self, conversation):
        """The thinking that came with the latest tool calls has to come back with their results."""
        history = self.body["messages"]
        places = [index for index, message in enumerate(history) if message["role"] == "assistant"]
        latest = next((it for it in reversed(conversation.messages) if it.role == "assistant"), None)
        origin = self.memory.origin_of(latest) if latest and latest.calls else None
        if not origin or not self.thinks:
            return
        start = places[-1]
        while start - 1 in places:
            start -= 1
        kinds = [block["type"] for it in history[start : places[-1] + 1] for block in parts_of(it["content"])]
        given = ["thinking"] * bool(origin.reasoning) + ["redacted_thinking"] * origin.redacted
        if kinds[: len(given)] == given:
            return
        if any(kind in THINKING_BLOCKS for kind in kinds):
            raise ApiError(
                f"messages.{start}.content: `thinking` or `redacted_thinking` blocks in the latest assistant message "
                "cannot be modified. These blocks must remain as they were in the original response."
            )
        if self.thinking_type == "enabled":
            raise ApiError(
                f"messages.{start}.content.0.type: Expected `thinking` or `redacted_thinking`, but found `{kinds[0]}`. "
                "When `thinking` is enabled, a final `assistant` message must start with a thinking block."
            )
        self.lose("the thinking block of this turn was not sent back")

    def thinking_blocks(self, answer):
        blocks = []
        if answer.reasoning:
            # An omitted block has no text, and must still be sent back for its signature.
            default = "omitted" if self.model == NEW else "summarized"
            display = (self.body.get("thinking") or {}).get("display") or default
            text = "" if display == "omitted" else answer.reasoning
            blocks.append({"type": "thinking", "thinking": text, "signature": self._sign(text, self.body["messages"])})
        return blocks + [{"type": "redacted_thinking", "data": self.memory.sign("redacted")}] * answer.redacted

    def stop(self, answer):
        details = {"type": "refusal", "category": None, "explanation": None} if answer.ending == "refusal" else None
        return super().stop(answer) | {"stop_details": details}

    def opening(self, answer):
        return [*super().opening(answer), {"type": "ping"}]


class Anthropic(Profile):
    apis = {"messages": AnthropicMessages}
    models = (MIDDLE, NEW, OLD)
    counts_tokens = True
    faults = {
        "rate_limit": ApiError(
            "This request would exceed the rate limit for your organization of 30,000 input tokens per minute. "
            "Reduce the prompt length or the maximum tokens requested, or try again later.",
            429,
        ),
        "overloaded": ApiError("Overloaded", 529),
        "context": ApiError("prompt is too long: 210000 tokens > 200000 maximum"),
        "server": ApiError("Internal server error", 500),
        "credit": ApiError("Your credit balance is too low to access the Anthropic API."),
    }

    def headers(self, api, key):
        return {"x-api-key": key, "anthropic-version": "2023-06-01"}

    def authenticate(self, request, key):
        # The SDK sends its key as a bearer token: _client.py. Older clients use x-api-key.
        given = request.headers.get("x-api-key") or request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not given:
            raise ApiError("x-api-key header is required", 401)
        if given != key:
            raise ApiError("invalid x-api-key", 401)
        if "anthropic-version" not in request.headers:
            raise ApiError("anthropic-version: header is required")

    def unknown_model(self, name):
        return ApiError(f"model: {name}", 404)

    def error_body(self, error, api):
        return messages.error_body(error) | {"request_id": new_id("req_")}

    def not_found(self, request):
        return 404, json.dumps(self.error_body(ApiError("Not found", 404), None))
