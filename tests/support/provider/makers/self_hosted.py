"""What vLLM and SGLang share. Both are taken to be started with a key, parsers for tools and reasoning, and a report
of cached tokens, and to serve a Qwen 3.5 model, whose chat template has rules of its own.
"""

import http

from ..apis.chat import DONE, Chat
from ..state import ApiError
from .profile import Profile


def error_fields(error):
    """The code is the status, as a number."""
    kind = http.HTTPStatus(error.status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    return {"message": error.message, "type": kind, "param": error.param, "code": error.status}


class SelfHostedChat(Chat):
    endings = {"length": "length", "refusal": "stop"}

    @property
    def thinks(self):
        is_disabled = (self.body.get("chat_template_kwargs") or {}).get("enable_thinking") is False
        return not is_disabled and self.body.get("reasoning_effort") != "none"

    def check(self):
        roles = [message["role"] for message in self.body["messages"]]
        if "system" in roles[1:]:
            raise ApiError("System message must be at the beginning.")
        if "developer" in roles:
            raise ApiError("Unexpected message role.")
        if roles and "user" not in roles:
            raise ApiError("No user query found in messages.")
        if any(tool["type"] != "function" for tool in self.body.get("tools") or []):
            raise ApiError("tools: Input should be 'function'", param="tools")

    def failure(self, answer, error):
        return [{"error": error_fields(error)}, DONE]


class SelfHosted(Profile):
    models = ("Qwen/Qwen3.5-27B",)
    counts_tokens = True

    def error_body(self, error, api):
        # The key is checked before any API's code runs, and only as a bearer token.
        return {"error": "Unauthorized"} if error.status == 401 else super().error_body(error, api)

    def not_found(self, request):
        return 404, '{"detail":"Not Found"}'
