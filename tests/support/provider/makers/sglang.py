"""SGLang: sgl-project/sglang, python/sglang/srt/entrypoints/openai/serving_chat.py and protocol.py."""

from ..apis.base import broken_calls
from ..apis.messages import Messages
from ..apis.responses import Responses
from ..state import ApiError
from .self_hosted import SelfHosted, SelfHostedChat, error_fields

EMPTY_DELTA = {"role": None, "content": None, "reasoning_content": None, "tool_calls": None}


class SGLangChat(SelfHostedChat):
    id_prefix = ""
    reasoning_field = "reasoning_content"

    def check_conversation(self, conversation):
        choice, names = conversation.tool_choice, [tool.name for tool in conversation.tools]
        if choice == "required" and not names:
            raise ApiError("Tools cannot be empty if tool choice is set to required.")
        if choice not in (None, "auto", "none", "required", *names):
            raise ApiError(f"Tool '{choice}' not found in tools list.")
        if "name" not in (self.body.get("response_format") or {}).get("json_schema", {"name": None}):
            raise ApiError("response_format.json_schema.name: Field required")
        if broken_calls(conversation):
            raise ApiError("Assistant tool call function.arguments must be valid JSON.")

    def usage(self, usage):
        """The reasoning tokens are at the top, and within completion_tokens."""
        counts = super().usage(usage) | {"reasoning_tokens": usage.reasoning}
        del counts["completion_tokens_details"]
        return counts | ({} if usage.cached else {"prompt_tokens_details": None})

    def message(self, answer):
        return {"reasoning_content": None, "tool_calls": None} | super().message(answer)

    def choice(self, answer, finish_reason, **content):
        return super().choice(answer, finish_reason, **content) | {"matched_stop": None}

    def chunk(self, answer, delta, finish_reason=None):
        """A field that a chunk does not use is there, as null."""
        if "tool_calls" in delta:
            call = {"id": None, "type": "function"} | delta["tool_calls"][0]
            delta = {"tool_calls": [call | {"function": {"name": None} | call["function"]}]}
        return super().chunk(answer, EMPTY_DELTA | delta, finish_reason, usage=None)


class SGLangResponses(Responses):
    stores = True


class SGLang(SelfHosted):
    apis = {"chat": SGLangChat, "responses": SGLangResponses, "messages": Messages}
    _busy = ApiError("The request queue is full.", 503)
    faults = {
        "rate_limit": _busy,
        "overloaded": _busy,
        "context": ApiError("The input (40000 tokens) is longer than the model's context length (32768 tokens)."),
        "server": ApiError("Internal server error: the scheduler stopped", 500),
    }

    def check_model(self, request):
        """It serves its one model under any name."""

    def own_error_body(self, error):
        """The fields are at the top, with no "error" around them."""
        return {"object": "error", **error_fields(error)}
