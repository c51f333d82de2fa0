"""What differs between makers outside the bodies of their calls: paths, keys, models and errors."""

import json

from ..apis import messages
from ..state import ApiError

PATHS = {"chat": "/chat/completions", "responses": "/responses", "messages": "/messages"}


class Profile:
    apis = {}
    """The class that serves each API. The maker's usual API is first."""
    models = ()
    """The first is the default."""
    prefix = "/v1"
    counts_tokens = False
    faults = {}
    """The maker's error for each kind of fault. A kind that it does not have is sent as "server"."""
    bad_key = ApiError("Unauthorized", 401)

    def prefixes(self, api):
        """The first is the one that the maker's docs give."""
        return [self.prefix]

    def query(self, api):
        return {}

    def headers(self, api, key):
        version = {"anthropic-version": "2023-06-01"} if api == "messages" else {}
        return {"Authorization": f"Bearer {key}", **version}

    def route(self, path):
        paths = {prefix + PATHS[api]: api for api in PATHS for prefix in self.prefixes(api)}
        if self.counts_tokens:
            paths[self.prefixes("messages")[0] + "/messages/count_tokens"] = "count_tokens"
        return paths.get(path)

    def authenticate(self, request, key):
        if request.headers.get("Authorization") != f"Bearer {key}":
            raise self.bad_key

    def unknown_model(self, name):
        return ApiError(f"The model `{name}` does not exist.", 404, "model_not_found")

    def check_model(self, request):
        if request.body.get("model") not in self.models:
            raise self.unknown_model(request.body.get("model"))

    def fault(self, kind):
        if isinstance(kind, ApiError):
            return kind
        if kind not in ("rate_limit", "overloaded", "context", "server", "credit"):
            raise ValueError(f"{kind!r} is not a kind of fault")
        return self.faults.get(kind, self.faults["server"])

    def error_body(self, error, api):
        return messages.error_body(error) if isinstance(api, messages.Messages) else self.own_error_body(error)

    def own_error_body(self, error):
        kind = error.type or ("invalid_request_error" if error.status < 500 else "server_error")
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}

    def not_found(self, request):
        """The status and the body for a path that is not served."""
        return 404, json.dumps(self.own_error_body(ApiError("Not Found", 404)))
