"""OpenAI's chat completions."""

from ..apis.base import parts_of, pieces
from ..apis.chat import Chat
from ..state import ApiError
from . import openai_models, rules

# From openai-python, types/chat/completion_create_params.py.
FIELDS = """
    audio frequency_penalty function_call functions logit_bias logprobs max_completion_tokens max_tokens messages
    metadata modalities model moderation n parallel_tool_calls prediction presence_penalty prompt_cache_key
    prompt_cache_options prompt_cache_retention reasoning_effort response_format safety_identifier seed service_tier
    stop store stream stream_options temperature tool_choice tools top_logprobs top_p user verbosity web_search_options
"""
PARTS = {"user": ("text", "image_url", "input_audio", "file"), "assistant": ("text", "refusal")}
MAX_TOOLS = 128
MAX_NAME_LENGTH = 64
MAX_CALL_ID_LENGTH = 40


class OpenAIChat(Chat):
    envelope = {"service_tier": "default", "system_fingerprint": None}
    # A model's refusal is text in a field of its own, with an ordinary ending: chat_completion_message.py.
    endings = {"length": "length", "refusal": "stop"}

    @property
    def thinks(self):
        return openai_models.reasons(self.model, self.body.get("reasoning_effort"))

    def check(self):
        for name in self.body:
            if name not in FIELDS.split():
                raise rules.unknown_parameter(name)
        rules.check_required(self.body, ["messages"])
        self._check_sampling()
        self._check_tools()
        for index, message in enumerate(self.body["messages"]):
            _check_message(message, f"messages[{index}]")
        rules.check_calls_answered(self.body["messages"])
        if self.body.get("stream_options") is not None and not self.streams:
            message = "The 'stream_options' parameter is only allowed when 'stream' is enabled."
            raise ApiError(message, param="stream_options")

    def _check_sampling(self):
        body = self.body
        openai_models.check_effort(self.model, body.get("reasoning_effort"), "reasoning_effort")
        if openai_models.can_reason(self.model):
            if body.get("max_tokens") is not None:
                raise rules.unsupported_parameter("max_tokens", " Use 'max_completion_tokens' instead.")
            if body.get("stop"):
                raise rules.unsupported_parameter("stop")
        if self.thinks and body.get("temperature") not in (None, 1):
            message = (
                f"Unsupported value: 'temperature' does not support {body['temperature']} with this model. "
                "Only the default (1) value is supported."
            )
            raise ApiError(message, code="unsupported_value", param="temperature")
        for name, default in (("top_p", 1), ("logprobs", False)):
            if self.thinks and body.get(name) not in (None, default):
                raise rules.unsupported_parameter(name)

    def _check_tools(self):
        tools = self.body.get("tools") or []
        for name in ("tool_choice", "parallel_tool_calls"):
            if self.body.get(name) is not None and not tools:
                message = f"Invalid value for '{name}': '{name}' is only allowed when 'tools' are specified."
                raise ApiError(message, param=name)
        if len(tools) > MAX_TOOLS:
            message = f"Invalid 'tools': array too long. Expected an array with maximum length {MAX_TOOLS}."
            raise ApiError(message, code="array_above_max_length", param="tools")
        for index, tool in enumerate(tools):
            rules.check_one_of(tool.get("type"), ("function", "custom"), f"tools[{index}].type")
            rules.check_required(tool, [tool["type"]], f"tools[{index}].")
            it, where = tool[tool["type"]], f"tools[{index}].{tool['type']}"
            rules.check_name(it["name"], MAX_NAME_LENGTH, f"{where}.name")
            rules.check_schema(it.get("parameters"), it.get("strict"), f"function '{it['name']}'", where)
        # Reported with requests and answers in the trackers of openai/openai-openapi and BerriAI/litellm.
        if self.thinks and any(tool["type"] == "function" for tool in tools):
            raise ApiError(
                f"Function tools with reasoning_effort are not supported for {self.model} in /v1/chat/completions. "
                "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
                param="reasoning_effort",
            )

    def check_conversation(self, conversation):
        rules.check_choice_is_offered(conversation)
        format = self.body.get("response_format") or {}
        if format.get("type") == "json_object":
            rules.check_json_is_mentioned(conversation, "response_format")
        if it := format.get("json_schema"):
            rules.check_required(it, ["name"], "response_format.json_schema.")
            rules.check_name(it["name"], MAX_NAME_LENGTH, "response_format.json_schema.name")
            rules.check_schema(it.get("schema"), it.get("strict"), f"response_format '{it['name']}'", "response_format")

    def refusal(self, answer):
        return (answer.text or "I can't help with that.") if answer.ending == "refusal" else None

    def message(self, answer):
        refusal = self.refusal(answer)
        return (
            super().message(answer) | {"refusal": refusal, "annotations": []} | ({"content": None} if refusal else {})
        )

    def text_deltas(self, answer):
        refusal = self.refusal(answer)
        return [{"refusal": piece} for piece in pieces(refusal)] if refusal else super().text_deltas(answer)

    def chunk(self, answer, delta, finish_reason=None, **more):
        # With include_usage, every other chunk has a null usage: chat_completion_stream_options_param.py.
        return super().chunk(answer, delta, finish_reason, **({"usage": None} if self.wants_usage else {}), **more)


def _check_message(message, where):
    role, calls = message["role"], message.get("tool_calls")
    if message.get("content") is None and not (role == "assistant" and (calls or message.get("refusal"))):
        raise ApiError("Invalid value for 'content': expected a string, got null.", param=f"{where}.content")
    for name in ("content", "tool_calls"):
        if message.get(name) == []:
            text = f"Invalid '{where}.{name}': empty array. Expected an array with minimum length 1."
            raise ApiError(text, code="empty_array", param=f"{where}.{name}")
    for index, part in enumerate(parts_of(message.get("content"))):
        if part["type"] == "image_url" and role != "user":
            text = f"Invalid '{where}'. Image URLs are only allowed for messages with role 'user'."
            raise ApiError(text, code="invalid_value", param=where)
        rules.check_one_of(part["type"], PARTS.get(role, ("text",)), f"{where}.content[{index}].type")
    for index, call in enumerate(calls or []):
        at = f"{where}.tool_calls[{index}]"
        rules.check_required(call, ["id", "type"], f"{at}.")
        rules.check_length(call["id"], MAX_CALL_ID_LENGTH, f"{at}.id")
        rules.check_name(call[call["type"]]["name"], MAX_NAME_LENGTH, f"{at}.{call['type']}.name")
