"""DeepSeek: api-docs.deepseek.com, pages create-chat-completion, thinking_mode, anthropic_api and responses_api."""

from ..apis.base import parts_of
from ..apis.chat import DONE, Chat
from ..apis.messages import Messages
from ..apis.responses import Responses
from ..state import ApiError
from . import rules
from .profile import Profile

TEXT_ONLY, WITH_VISION = "deepseek-v4-pro", "deepseek-flash"
MAX_TOKENS = 393_216
MAX_NAME_LENGTH = 128


def _unknown_variant(where, value, expected):
    return ApiError(
        f"Failed to deserialize the JSON body into the target type: {where}: unknown variant `{value}`, "
        f"expected {', '.join(f'`{it}`' for it in expected)}"
    )


def _check_reasoning(api, conversation, field, returned):
    """With tools, the reasoning of every earlier answer has to come back. `returned` says which answers have the field.

    The real model always reasons. An answer that the script gave no reasoning is excused.
    """
    if not (api.thinks and conversation.tools):
        return
    answers = [message for message in conversation.messages if message.role == "assistant"]
    for message, has_field in zip(answers, returned or [bool(it.reasoning) for it in answers], strict=True):
        origin = api.memory.origin_of(message)
        if not has_field and (origin.reasoning if origin else message.calls and returned):
            raise ApiError(f"The `{field}` in the thinking mode must be passed back to the API.")
        if origin and origin.reasoning and origin.reasoning != message.reasoning:
            api.lose(f"{field} came back changed")


class DeepSeekChat(Chat):
    id_prefix = ""
    call_prefix = "call_00_"
    reasoning_field = "reasoning_content"
    cap_fields = ("max_tokens",)
    envelope = {"system_fingerprint": "fp_deepseek"}
    # While a request waits, the service sends empty lines, or comments if it is streamed.
    padding = b"\n\n"

    @property
    def thinks(self):
        is_disabled = (self.body.get("thinking") or {}).get("type") == "disabled"
        return not is_disabled and self.body.get("reasoning_effort") != "none"

    def check(self):
        body = self.body
        self.ignore("max_completion_tokens")
        for index, message in enumerate(body["messages"]):
            self._check_message(message, f"messages[{index}]")
        rules.check_calls_answered(body["messages"])
        for index, tool in enumerate(body.get("tools") or []):
            if tool["type"] != "function":
                raise _unknown_variant(f"tools[{index}].type", tool["type"], ["function"])
            rules.check_name(tool["function"]["name"], MAX_NAME_LENGTH, f"tools[{index}].function.name")
        if (body.get("response_format") or {}).get("type") == "json_schema":
            raise ApiError("This response_format type is unavailable now")
        if body.get("stream_options") and not self.streams:
            raise ApiError("stream_options should be set along with stream = true")
        if body.get("max_tokens") is not None and not 1 <= body["max_tokens"] <= MAX_TOKENS:
            raise ApiError(f"Invalid max_tokens value, the valid range of max_tokens is [1, {MAX_TOKENS}]")
        if self.thinks and body.get("tool_choice") not in (None, "auto", "none"):
            raise ApiError("Thinking mode does not support this tool_choice")

    def _check_message(self, message, where):
        roles = ("system", "user", "assistant", "tool")
        if message["role"] not in roles:
            raise _unknown_variant(f"{where}.role", message["role"], roles)
        kinds = ("text", "image_url") if self.model == WITH_VISION else ("text",)
        for part in parts_of(message.get("content")):
            if part["type"] not in kinds:
                raise _unknown_variant(where, part["type"], kinds)
        if message["role"] == "assistant" and message.get("content") is None and not message.get("tool_calls"):
            raise ApiError("Invalid assistant message: content or tool_calls must be set")

    def check_conversation(self, conversation):
        if len({tool.name for tool in conversation.tools}) < len(conversation.tools):
            raise ApiError("Tool names must be unique.")
        if conversation.schema:
            rules.check_json_is_mentioned(conversation, "response_format")
        answers = [message for message in self.body["messages"] if message["role"] == "assistant"]
        returned = [isinstance(message.get("reasoning_content"), str) for message in answers]
        _check_reasoning(self, conversation, "reasoning_content", returned)

    def usage(self, usage):
        cache = {"prompt_cache_hit_tokens": usage.cached, "prompt_cache_miss_tokens": usage.input - usage.cached}
        return super().usage(usage) | cache

    def message(self, answer):
        return super().message(answer) | {"content": answer.text}

    def opening(self, answer):
        first = {"content": None, "reasoning_content": ""} if self.thinks else {"content": ""}
        return [": keep-alive", self.chunk(answer, {"role": "assistant", **first})]

    def reasoning_deltas(self, answer):
        return [{"content": None, **delta} for delta in super().reasoning_deltas(answer)]

    def text_deltas(self, answer):
        return [delta | ({"reasoning_content": None} if self.thinks else {}) for delta in super().text_deltas(answer)]

    def closing(self, answer):
        """The usage is on the chunk that has the finish reason, whether or not it was asked for."""
        return [self.chunk(answer, {"content": ""}, self.finish_reason(answer), usage=self.usage(answer.usage))]

    def failure(self, answer, error):
        """A failure after the status is only a finish reason."""
        answer.ending = "insufficient_system_resource" if error.status == 503 else "aborted"
        return [*self.closing(answer), DONE]

    def failed_body(self, answer, error):
        self.failure(answer, error)
        return self.whole(answer)


class DeepSeekResponses(Responses):
    def check_conversation(self, conversation):
        _check_reasoning(self, conversation, "reasoning_text", None)


class DeepSeekMessages(Messages):
    call_prefix = "call_00_"

    def check_conversation(self, conversation):
        if conversation.schema:
            self.lose("output_config.format is ignored")
            conversation.schema = None
        _check_reasoning(self, conversation, "content[].thinking", None)


class DeepSeek(Profile):
    apis = {"chat": DeepSeekChat, "responses": DeepSeekResponses, "messages": DeepSeekMessages}
    models = (TEXT_ONLY, WITH_VISION)
    bad_key = ApiError("Authentication Fails, Your api key is invalid", 401, type="authentication_error")
    faults = {
        "rate_limit": ApiError("Rate Limit Reached", 429, type="rate_limit_error"),
        "overloaded": ApiError("Service is too busy.", 503, type="service_unavailable_error"),
        "context": ApiError(
            "This model's maximum context length is 1048576 tokens. However, you requested 1100000 tokens "
            "(1092000 in the messages, 8000 in the completion). Please reduce the length of the messages or completion."
        ),
        "server": ApiError("Internal Server Error", 500, type="internal_error"),
        "credit": ApiError("Insufficient Balance", 402, type="unknown_error"),
    }

    def prefixes(self, api):
        return ["/anthropic/v1"] if api == "messages" else ["/v1", ""]

    def authenticate(self, request, key):
        if request.api != "messages" or request.headers.get("x-api-key") != key:
            super().authenticate(request, key)

    def check_model(self, request):
        # On Messages, Claude's names stand for DeepSeek's own models.
        if request.api != "messages" or not str(request.body.get("model")).startswith("claude"):
            super().check_model(request)

    def unknown_model(self, name):
        return ApiError("Model Not Exist")

    def own_error_body(self, error):
        return {"error": super().own_error_body(error)["error"] | {"param": None, "code": "invalid_request_error"}}

    def not_found(self, request):
        return 404, ""
