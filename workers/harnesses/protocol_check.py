"""Checks what an agent sends against the models of the official ACP SDK, for `harness check` and `doctor`.

Ordinary rollouts skip this check: the SDK takes a second to import, and rollouts tolerate most departures from the
protocol.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from pydantic import AnyUrl, BaseModel, RootModel, ValidationError

from ...schemas.encoding import decode, encode
from ..redaction import head

MAX_DEPARTURES = 50

# The SDK's model for the params of each method that an agent may call on rollstream.
REQUESTS = {"session/request_permission": "RequestPermissionRequest"}
NOTIFICATIONS = {
    "session/update": "SessionNotification",
    "auth/status_update": "AuthStatusUpdateNotification",
    "$/cancel_request": "CancelRequestNotification",
}
# The SDK's model for the result of each method that rollstream calls.
RESULTS = {
    "initialize": "InitializeResponse",
    "authenticate": "AuthenticateResponse",
    "session/new": "NewSessionResponse",
    "session/set_mode": "SetSessionModeResponse",
    "session/set_config_option": "SetSessionConfigOptionResponse",
    "session/prompt": "PromptResponse",
    "session/set_title": "SetSessionTitleResponse",
    "session/close": "CloseSessionResponse",
}

current_check: ContextVar["ProtocolCheck | None"] = ContextVar("current_check", default=None)


class ProtocolCheck:
    def __init__(self) -> None:
        import acp

        self.messages = 0
        self.departures: Counter[str] = Counter()
        """How often each departure from the protocol was seen. Those past MAX_DEPARTURES are counted together."""
        self._acp = acp

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Check every ACP connection that is opened within the block, whichever harness opens it."""
        token = current_check.set(self)
        try:
            yield
        finally:
            current_check.reset(token)

    def add_line(self, line: bytes, unanswered: dict[int, str]) -> None:
        """Check one line of the agent's stdout. `unanswered` has the method of each request that awaits a response."""
        self.messages += 1
        for departure in self._departures_in(line, unanswered):
            is_listed = departure in self.departures or len(self.departures) < MAX_DEPARTURES
            self.departures[departure if is_listed else "further departures, which are not listed"] += 1

    def _departures_in(self, line: bytes, unanswered: dict[int, str]) -> Iterator[str]:
        try:
            message = decode(line)
        except ValueError:
            message = None
        if not isinstance(message, dict):
            text = head(line[:8000].decode(errors="replace"), 200)
            yield f"stdout has a line that is not JSON-RPC, and belongs on stderr: {text!r}"
            return
        if message.get("jsonrpc") != "2.0":
            yield 'a message lacks "jsonrpc": "2.0"'
        if isinstance(method := message.get("method"), str):
            yield from self._check_call(head(method, 200), message)
        elif isinstance(message.get("id"), int) and message["id"] in unanswered:
            yield from self._check_response(unanswered[message["id"]], message)
        else:
            yield "a message has no method, and its id is not that of a request that awaits a response"

    def _check_call(self, method: str, message: dict[str, Any]) -> Iterator[str]:
        if model := REQUESTS.get(method) or NOTIFICATIONS.get(method):
            if (message.get("id") is not None) != (method in REQUESTS):
                yield f"{method}: " + ("a request needs an id" if method in REQUESTS else "a notification has no id")
            yield from self._validate(model, message.get("params"), f"{method}: params")
        elif method in self._acp.CLIENT_METHODS.values():
            yield f"{method}: this method needs a client capability, which rollstream does not offer"
        elif not method.startswith("_"):
            yield f"{method}: ACP has no such method; the name of an extension starts with '_'"

    def _check_response(self, method: str, message: dict[str, Any]) -> Iterator[str]:
        if ("result" in message) == ("error" in message):
            yield f"{method}: the response must have either a result or an error"
        elif "error" in message:
            yield from self._validate("Error", message["error"], f"{method}: error")
        elif method in RESULTS:
            yield from self._validate(RESULTS[method], message["result"], f"{method}: result")

    def _validate(self, model: str, sent: Any, path: str) -> Iterator[str]:
        try:
            read = getattr(self._acp.schema, model).model_validate(sent)
        except ValidationError as invalid:
            yield from dict.fromkeys(_describe(path, error) for error in invalid.errors())
        else:
            yield from _silent_changes(sent, read, path)


def _describe(path: str, error: Any) -> str:
    where = head(".".join([path, *(str(part) for part in error["loc"] if not isinstance(part, int))]), 300)
    if error["type"] == "missing":
        return f"{where} is missing"
    if error["type"] == "union_tag_invalid":
        return f"{where} is of the kind {_shown(error['ctx']['tag'])}, which ACP does not have"
    return f"{where}: {head(error['msg'], 300)}"


def _silent_changes(sent: Any, read: Any, path: str) -> Iterator[str]:
    """Yield a departure for each difference between what the agent sent and what the SDK parsed.

    Validation alone misses these, because the SDK drops or converts an invalid optional value without an error.
    """
    if isinstance(read, RootModel):
        yield from _silent_changes(sent, read.root, path)
    elif isinstance(read, BaseModel) and isinstance(sent, dict):
        fields = {field.alias or name: name for name, field in type(read).model_fields.items()}
        for key, value in sent.items():
            if key in fields:
                yield from _silent_changes(value, getattr(read, fields[key]), f"{path}.{key}")
            elif read.model_config.get("extra") != "allow":
                yield f"{path}.{head(key, 200)} is not a field of ACP; a field of the agent's own belongs in _meta"
    elif isinstance(read, list) and isinstance(sent, list):
        if len(read) != len(sent):
            yield f"{path} has an item that is not valid"
        else:
            for item, read_item in zip(sent, read, strict=True):
                yield from _silent_changes(item, read_item, path)
    elif isinstance(read, dict) and isinstance(sent, dict):
        for key in sent.keys() & read.keys():
            yield from _silent_changes(sent[key], read[key], f"{path}.{head(key, 200)}")
    # The SDK may add a slash to a URL.
    elif sent is not None and sent != read and not isinstance(read, AnyUrl):
        yield f"{path} has the value {_shown(sent)}, which is not valid there"


def _shown(value: Any) -> str:
    # Shorten a text before quoting it, so that `head` can drop a secret that the cut would split.
    return repr(head(value, 200)) if isinstance(value, str) else head(encode(value).decode(), 200)
