"""OpenRouter: openrouter.ai/docs, "Errors and Debugging", and OpenRouterTeam/python-sdk, chatstreamchunk.py.

It passes a request on, so what is refused depends on the model's own maker.
"""

from ..apis.base import pieces
from ..apis.chat import DONE, Chat
from ..apis.messages import Messages
from ..apis.responses import Responses
from ..state import ApiError
from . import rules
from .profile import Profile

GEMINI, CLAUDE = "google/gemini-3.1-pro-preview", "anthropic/claude-sonnet-4.6"
NATIVE_ENDINGS = {
    GEMINI: {"stop": "STOP", "tool_calls": "STOP", "length": "MAX_TOKENS", "content_filter": "PROHIBITED_CONTENT"},
    CLAUDE: {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "content_filter": "refusal"},
}
UPSTREAM = "Provider returned error"


def _error(error):
    """An upstream maker's own words are in the metadata, under a message that says little."""
    if error.type == "upstream":
        return {
            "code": error.status,
            "message": UPSTREAM,
            "metadata": {"raw": error.message, "provider_name": "Google"},
        }
    return {"code": error.status, "message": error.message}


class OpenRouterChat(Chat):
    id_prefix = "gen-"
    call_prefix = "tool_"
    reasoning_field = "reasoning"
    padding = b"\n         \n"

    @property
    def envelope(self):
        return {"provider": "Google" if self.model == GEMINI else "Anthropic"}

    @property
    def thinks(self):
        asked = self.body.get("reasoning") or {}
        effort = asked.get("effort") or self.body.get("reasoning_effort")
        return self.model == GEMINI or bool((asked or effort) and effort != "none" and asked.get("enabled", True))

    def check(self):
        messages = self.body["messages"]
        try:
            rules.check_calls_answered(messages)
        except ApiError as error:
            raise ApiError(error.message, type="upstream") from error
        start = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
        for message in messages[start:]:
            origin = self.memory.answers.get(message["tool_calls"][0]["id"]) if message.get("tool_calls") else None
            if origin:
                self._check_details(message.get("reasoning_details") or [], origin)

    def _check_details(self, details, origin):
        if self.model == GEMINI:
            if self.memory.sign(origin.id) not in [detail.get("data") for detail in details]:
                message = "Gemini models require OpenRouter reasoning details to be preserved in each request."
                raise ApiError(f"{message} Function call is missing a thought_signature.", type="upstream")
        elif origin.reasoning and not details:
            self.lose("the reasoning_details of this turn were not sent back")
        elif origin.reasoning:
            # A signature covers the whole text, so the streamed pieces have to be joined into one detail.
            signed = [(it.get("text"), it["signature"]) for it in details if it.get("signature")]
            if signed != [(origin.reasoning, self.memory.sign(origin.id))]:
                raise ApiError("Invalid `signature` in `thinking` block", type="upstream")

    def _detail(self, kind, **fields):
        format = "google-gemini-v1" if self.model == GEMINI else "anthropic-claude-v1"
        return {"type": f"reasoning.{kind}", **fields, "format": format, "index": 0}

    def _seals(self, answer):
        """The details that follow the readable reasoning."""
        seal = self.memory.sign(answer.id)
        if self.model == GEMINI:
            return [self._detail("encrypted", id=call.id, data=seal) for call in answer.calls[:1]]
        return [self._detail("text", signature=seal)] if answer.reasoning else []

    def message(self, answer):
        text, seals = [self._detail("text", text=answer.reasoning)] if answer.reasoning else [], self._seals(answer)
        details = [text[0] | seals[0]] if self.model == CLAUDE and text else text + seals
        message = {"refusal": None, "reasoning": None} | super().message(answer) | {"content": answer.text}
        return message | ({"reasoning_details": details} if details else {})

    def reasoning_deltas(self, answer):
        for piece in pieces(answer.reasoning):
            yield {"reasoning": piece, "reasoning_details": [self._detail("text", text=piece)]}
        for seal in self._seals(answer):
            yield {"reasoning": None, "reasoning_details": [seal]}

    def usage(self, usage):
        return super().usage(usage) | {"cost": (usage.input + 5 * usage.output) / 1e6, "is_byok": False}

    def choice(self, answer, finish_reason, **content):
        native = NATIVE_ENDINGS[self.model].get(finish_reason, finish_reason)
        return super().choice(answer, finish_reason, **content) | {"native_finish_reason": native}

    def chunk(self, answer, delta, finish_reason=None, **more):
        return super().chunk(answer, {"role": "assistant", "content": ""} | delta, finish_reason, **more)

    def opening(self, answer):
        return [": OPENROUTER PROCESSING"] * 2

    def closing(self, answer):
        """The usage always comes, in a last chunk that has a choice but no finish reason."""
        usage = self.chunk(answer, {}, usage=self.usage(answer.usage))
        return [self.chunk(answer, {}, self.finish_reason(answer)), ": OPENROUTER PROCESSING", usage]

    def failure(self, answer, error):
        return [self.chunk(answer, {}, "error", error=_error(error)), DONE]

    def failed_body(self, answer, error):
        if not (answer.text or answer.calls or answer.reasoning):
            return {"error": _error(error)}
        return self.wrap(answer, [self.choice(answer, "error", message=self.message(answer), error=_error(error))])


class OpenRouter(Profile):
    apis = {"chat": OpenRouterChat, "responses": Responses, "messages": Messages}
    models = (GEMINI, CLAUDE)
    prefix = "/api/v1"
    bad_key = ApiError("No auth credentials found", 401)
    faults = {
        "rate_limit": ApiError("The model is temporarily rate-limited upstream.", 429, type="upstream"),
        "overloaded": ApiError("The model is overloaded. Please try again later.", 503, type="upstream"),
        "context": ApiError(
            "This endpoint's maximum context length is 1048576 tokens. However, you requested about 1100000 tokens "
            "(1100000 of text input). Please reduce the length of either one."
        ),
        "server": ApiError("Provider disconnected unexpectedly", 502),
        "credit": ApiError("Insufficient credits. Add more to go on.", 402),
    }

    def authenticate(self, request, key):
        if request.api != "messages" or request.headers.get("x-api-key") != key:
            super().authenticate(request, key)

    def unknown_model(self, name):
        return ApiError(f"{name} is not a valid model ID")

    def own_error_body(self, error):
        return {"error": _error(error)}
