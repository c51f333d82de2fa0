"""OpenAI. Its models here: gpt-5.6 reasons unless told not to, gpt-5.4 only when told to, and gpt-4.1 never."""

import json

from ..state import ApiError
from .openai_chat import OpenAIChat
from .openai_responses import OpenAIResponses
from .profile import Profile


class OpenAI(Profile):
    apis = {"chat": OpenAIChat, "responses": OpenAIResponses}
    models = ("gpt-5.6", "gpt-5.4", "gpt-4.1")
    bad_key = ApiError("Incorrect API key provided.", 401, "invalid_api_key")
    faults = {
        "rate_limit": ApiError(
            "Rate limit reached for gpt-5.6 in organization org-test on tokens per min (TPM): Limit 30000, "
            "Used 29900, Requested 120. Please try again in 40ms.",
            429,
            "rate_limit_exceeded",
            type="tokens",
        ),
        "overloaded": ApiError(
            "Our servers are currently overloaded. Please try again later.",
            503,
            "server_is_overloaded",
            type="service_unavailable_error",
        ),
        "context": ApiError(
            "Your input exceeds the context window of this model. Please adjust your input and try again.",
            code="context_length_exceeded",
            param="input",
            type="invalid_request_error",
        ),
        "server": ApiError("The server had an error while processing your request.", 500, type="server_error"),
        # It has the status of a rate limit, but waiting does not help.
        "credit": ApiError(
            "You exceeded your current quota, please check your plan and billing details.",
            429,
            "insufficient_quota",
            type="insufficient_quota",
        ),
    }

    def unknown_model(self, name):
        return ApiError(f"The model `{name}` does not exist or you do not have access to it.", 404, "model_not_found")

    def not_found(self, request):
        return 404, json.dumps(self.own_error_body(ApiError(f"Invalid URL (POST {request.path})", 404)))
