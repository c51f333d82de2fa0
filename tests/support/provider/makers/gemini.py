"""Gemini's OpenAI-compatible endpoint: ai.google.dev/gemini-api/docs, pages "openai" and "thought-signatures"."""

import re
from dataclasses import replace

from ..apis.base import broken_calls, parts_of
from ..apis.chat import Chat
from ..state import ApiError
from .profile import Profile

FIELDS = """
    audio extra_body frequency_penalty max_completion_tokens max_tokens messages modalities model n parallel_tool_calls
    presence_penalty reasoning_effort response_format seed service_tier stop stream stream_options temperature
    tool_choice tools top_p user web_search_options
"""
# The docs offer these for calls that another model made.
STAND_IN_SIGNATURES = ("skip_thought_signature_validator", "context_engineering_is_the_way_to_go")
# From google-genai, FunctionDeclaration in types.py.
NAME_PATTERN = "[a-zA-Z_][a-zA-Z0-9_.:-]{0,127}"
STATUSES = {400: "INVALID_ARGUMENT", 404: "NOT_FOUND", 429: "RESOURCE_EXHAUSTED", 500: "INTERNAL", 503: "UNAVAILABLE"}
# Users have seen streamed calls with no index, and with 0 for all. Each model here has one form, so a test can choose.
CALL_INDEX = {"gemini-3.1-pro-preview": {}, "gemini-3.5-flash": {"index": 0}}


def _error_body(error):
    body = {"code": error.status, "message": error.message, "status": STATUSES[error.status]}
    if error.status == 429:
        # There is no Retry-After header.
        body["details"] = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "1s"}]
    return {"error": body}


class GeminiChat(Chat):
    id_prefix = ""
    call_prefix = "function-call-"
    endings = {"length": "length", "refusal": "content_filter: PROHIBITED_CONTENT"}

    def check(self):
        body = self.body
        for name in body:
            if name not in FIELDS.split():
                raise ApiError(f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.')
        if body.get("max_tokens") and body.get("max_completion_tokens"):
            raise ApiError("max_tokens and max_completion_tokens cannot both be set")
        if body.get("reasoning_effort") not in (None, "minimal", "low", "medium", "high"):
            raise ApiError(f"Invalid reasoning_effort for this model: {body['reasoning_effort']}")
        for index, tool in enumerate(body.get("tools") or []):
            if tool["type"] != "function":
                raise ApiError(f"Invalid tool type: {tool['type']}")
            if not re.fullmatch(NAME_PATTERN, tool["function"]["name"]):
                raise ApiError(f"* GenerateContentRequest.tools[0].function_declarations[{index}].name: Invalid name.")
        for message in body["messages"]:
            for part in parts_of(message.get("content")):
                if part["type"] != "text" and message["role"] == "tool":
                    raise ApiError(f"Invalid content part type: {part['type']}")
        self._check_signatures()

    def _check_signatures(self):
        """Within the current turn, the first call of each step needs its signature."""
        messages = self.body["messages"]
        start = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
        for index, message in enumerate(messages):
            for place, call in enumerate(message.get("tool_calls") or []):
                signature = ((call.get("extra_content") or {}).get("google") or {}).get("thought_signature")
                origin = self.memory.answers.get(call["id"])
                if not signature and index > start and place == 0:
                    raise ApiError(
                        "Function call is missing a thought_signature in functionCall parts. This is required for "
                        "tools to work correctly, and missing thought_signature may lead to degraded model "
                        f"performance. Additional data, function call `default_api:{call['function']['name']}` , "
                        f"position {index + 1}."
                    )
                if signature in STAND_IN_SIGNATURES:
                    if origin and index > start and place == 0:
                        self.lose("a stand-in was sent for a thought signature of this turn")
                elif signature and signature not in self.memory.signatures:
                    raise ApiError("Corrupted thought signature.")

    def check_conversation(self, conversation):
        if not conversation.messages:
            raise ApiError("* GenerateContentRequest.contents: contents is not specified")
        if broken_calls(conversation):
            raise ApiError("Request contains an invalid argument.")
        waiting = []
        for message in conversation.messages:
            if message.role == "tool" and message.call_id not in waiting:
                raise ApiError("* GenerateContentRequest.contents: function_response.name: Name cannot be empty.")
            if message.role == "tool":
                waiting.remove(message.call_id)
            elif waiting:
                break
            else:
                waiting = [call.id for call in message.calls]
        if waiting:
            raise ApiError(
                "Please ensure that the number of function response parts is equal to the number of function call "
                "parts of the function call turn."
            )

    def finish_reason(self, answer):
        # Only a stream says "stop" after tool calls, as reported in googleapis/python-genai's tracker.
        return "stop" if self.streams and not answer.ending else super().finish_reason(answer)

    def usage(self, usage):
        """Reasoning is in the total alone."""
        counts = {"completion_tokens": usage.output - usage.reasoning, "prompt_tokens": usage.input}
        counts["total_tokens"] = usage.input + usage.output
        return counts | ({"prompt_tokens_details": {"cached_tokens": usage.cached}} if usage.cached else {})

    def call(self, answer, call):
        signed = {"extra_content": {"google": {"thought_signature": self.memory.sign(answer.id)}}}
        return super().call(answer, call) | (signed if call is answer.calls[0] else {})

    def message(self, answer):
        return {name: value for name, value in super().message(answer).items() if value}

    def choice(self, answer, finish_reason, **content):
        if answer.ending == "refusal" and content.get("message") == {"role": "assistant"}:
            # An answer that the filter blocked whole has no message at all.
            content = {}
        return {**content, "index": 0} | ({"finish_reason": finish_reason} if finish_reason else {})

    def chunk(self, answer, delta, finish_reason=None):
        """Each chunk has the role, and the usage so far."""
        usage = answer.usage if finish_reason else replace(answer.usage, output=0, reasoning=0)
        more = {"usage": self.usage(usage)} if self.wants_usage else {}
        return super().chunk(answer, delta | {"role": "assistant"}, finish_reason, **more)

    def opening(self, answer):
        return []

    def call_deltas(self, answer):
        return [{"tool_calls": [self.call(answer, call) | CALL_INDEX[self.model]]} for call in answer.calls]

    def closing(self, answer):
        return [self.chunk(answer, {}, self.finish_reason(answer))]

    def failure(self, answer, error):
        return [_error_body(error)]


class Gemini(Profile):
    apis = {"chat": GeminiChat}
    models = tuple(CALL_INDEX)
    prefix = "/v1beta/openai"
    bad_key = ApiError("API key not valid. Please pass a valid API key.")
    faults = {
        # The first sentence is the one that OpenAI uses for an account with no credit.
        "rate_limit": ApiError(
            "You exceeded your current quota, please check your plan and billing details.\n* Quota exceeded for "
            "metric: generativelanguage.googleapis.com/generate_content_free_tier_requests, limit: 15\n"
            "Please retry in 1.0s.",
            429,
        ),
        "overloaded": ApiError("The model is overloaded. Please try again later.", 503),
        "context": ApiError("The input token count (1100000) exceeds the maximum number of tokens allowed (1048576)."),
        "server": ApiError("An internal error has occurred.", 500),
    }

    def unknown_model(self, name):
        return ApiError(f"models/{name} is not found for API version v1main, or is not supported.", 404)

    def own_error_body(self, error):
        return [_error_body(error)]

    def not_found(self, request):
        return 404, ""
