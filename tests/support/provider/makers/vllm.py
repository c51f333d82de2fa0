"""vLLM: vllm-project/vllm, vllm/entrypoints: openai/chat_completion/protocol.py and serve/engine/protocol.py."""

import json

from ..apis.base import broken_calls
from ..apis.messages import Messages
from ..apis.responses import Responses
from ..state import ApiError
from .self_hosted import SelfHosted, SelfHostedChat, error_fields


class VLLMChat(SelfHostedChat):
    call_prefix = "chatcmpl-tool-"
    reasoning_field = "reasoning"

    def check(self):
        super().check()
        body = self.body
        if body.get("stream_options") and not self.streams:
            raise ApiError("Stream options can only be defined when `stream=True`.", param="stream_options")
        if body.get("tools") == []:
            raise ApiError("`tools` must not be an empty array.", param="tools")
        if body.get("tool_choice") not in (None, "none") and not body.get("tools"):
            raise ApiError("When using `tool_choice`, `tools` must be set.", param="tool_choice")

    def check_conversation(self, conversation):
        if conversation.tool_choice not in (None, "auto", "none", "required", *(it.name for it in conversation.tools)):
            raise ApiError("The tool specified in `tool_choice` does not match any of the specified `tools`")
        # Up to version 0.25, the message is that of Python's JSON parser. Empty arguments pass.
        for call in broken_calls(conversation):
            try:
                json.loads(call.text or "{}")
            except ValueError as error:
                raise ApiError(str(error)) from error

    def finish_reason(self, answer):
        """A call to the tool that the request named ends with "stop"."""
        is_named = isinstance(self.body.get("tool_choice"), dict)
        return "stop" if is_named and not answer.ending else super().finish_reason(answer)

    def usage(self, usage):
        return super().usage(usage) | ({} if usage.cached else {"prompt_tokens_details": None})

    def message(self, answer):
        return {"refusal": None, "reasoning": None} | super().message(answer)

    def choice(self, answer, finish_reason, **content):
        return super().choice(answer, finish_reason, **content) | {"stop_reason": None, "token_ids": None}


class VLLM(SelfHosted):
    apis = {"chat": VLLMChat, "responses": Responses, "messages": Messages}
    _busy = ApiError("The server is overloaded. Please try again later.", 503)
    faults = {
        "rate_limit": _busy,
        "overloaded": _busy,
        "context": ApiError(
            "This model's maximum context length is 32768 tokens. However, your request has 40000 input tokens. "
            "Please reduce the length of the input messages.",
            param="input_tokens",
        ),
        "server": ApiError("EngineCore encountered an issue. See stack trace (above) for the root cause.", 500),
    }

    def own_error_body(self, error):
        return {"error": error_fields(error)}
