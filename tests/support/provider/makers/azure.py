"""Azure OpenAI: OpenAI's rules, behind other paths and a content filter. Paths are from openai-python, lib/azure.py."""

import json

from ..state import ApiError
from .openai import OpenAI
from .openai_chat import OpenAIChat
from .openai_responses import OpenAIResponses

DEPLOYMENT = "gpt-5.4"
NOT_FOUND = ApiError("Resource not found", 404, "404")


def _filter_results(filtered=False):
    results = {name: {"filtered": False, "severity": "safe"} for name in ("hate", "self_harm", "sexual", "violence")}
    return results | ({"violence": {"filtered": True, "severity": "medium"}} if filtered else {})


PROMPT_RESULTS = {"prompt_filter_results": [{"prompt_index": 0, "content_filter_results": _filter_results()}]}


class AzureChat(OpenAIChat):
    model = DEPLOYMENT
    envelope = {"system_fingerprint": None}
    endings = {"length": "length", "refusal": "content_filter"}

    def refusal(self, answer):
        return None

    def choice(self, answer, finish_reason, **content):
        results = _filter_results(finish_reason == "content_filter")
        return super().choice(answer, finish_reason, **content) | {"content_filter_results": results}

    def whole(self, answer):
        return super().whole(answer) | PROMPT_RESULTS

    def opening(self, answer):
        # The filter's verdict on the prompt comes first, in a chunk that has no choices and an empty id.
        verdict = {"id": "", "object": "", "created": 0, "model": "", "choices": [], **PROMPT_RESULTS}
        return [verdict, *super().opening(answer)]


class Azure(OpenAI):
    apis = {"chat": AzureChat, "responses": OpenAIResponses}
    models = (DEPLOYMENT,)
    bad_key = ApiError("Access denied due to invalid subscription key or wrong API endpoint.", 401, "401")
    faults = {
        "rate_limit": ApiError(
            "Your requests have exceeded the token rate limit of your current pricing tier. "
            "Please retry after 1 second.",
            429,
            "RateLimitReached",
        ),
        "overloaded": ApiError("The service is temporarily unable to process your request.", 503, "ServiceUnavailable"),
        "context": ApiError(
            "Input tokens exceed the configured limit of 272000 tokens. Your messages resulted in 300000 tokens. "
            "Please reduce the length of the messages.",
            code="context_length_exceeded",
            param="messages",
        ),
        "server": OpenAI.faults["server"],
    }

    def prefixes(self, api):
        """Responses is not served under a deployment's path."""
        return [f"/openai/deployments/{DEPLOYMENT}", "/openai/v1"] if api == "chat" else ["/openai/v1", "/openai"]

    def query(self, api):
        return {"api-version": "2025-04-01-preview"} if api == "chat" else {}

    def headers(self, api, key):
        return {"api-key": key}

    def authenticate(self, request, key):
        """Only the paths under /openai/v1 need no version, and take the key as a bearer token too."""
        is_v1 = request.path.startswith("/openai/v1/")
        if not is_v1 and not request.query.get("api-version"):
            raise NOT_FOUND
        is_bearer = is_v1 and request.headers.get("Authorization") == f"Bearer {key}"
        if request.headers.get("api-key") != key and not is_bearer:
            raise self.bad_key

    def check_model(self, request):
        if "/deployments/" not in request.path:
            super().check_model(request)

    def unknown_model(self, name):
        return ApiError("The API deployment for this resource does not exist.", 404, "DeploymentNotFound")

    def own_error_body(self, error):
        """Errors from Azure's own front end have no type."""
        if error.status in (401, 404, 429, 503) and error.code:
            return {"error": {"code": error.code, "message": error.message}}
        return super().own_error_body(error)

    def not_found(self, request):
        is_other = "/deployments/" in request.path and f"/deployments/{DEPLOYMENT}/" not in request.path
        return 404, json.dumps(self.own_error_body(self.unknown_model(None) if is_other else NOT_FOUND))
