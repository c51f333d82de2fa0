"""Answers an agent's requests for permission by the config's policy, and records each decision."""

from typing import Any

from ...configs.harness import PermissionsConfig
from ...schemas.encoding import dig
from ..redaction import head
from .transcript import Transcript

# Options are chosen by kind, because their ids differ between agents. The "once" kinds come first, because an agent may
# save an "always" answer in its settings.
ALLOWING = ("allow_once", "allow_always")
REFUSING = ("reject_once", "reject_always")


class Permissions:
    def __init__(self, policy: PermissionsConfig | None, transcript: Transcript) -> None:
        # Check the type, because a plugin's config may define a `permissions` key with another meaning.
        self._allows = policy.allows if isinstance(policy, PermissionsConfig) else lambda _: True
        self._transcript = transcript
        self._unasked: dict[str, dict[str, str]] = {}
        """The kind and title of each running tool call not yet asked about. A request may omit those fields."""

    def saw_update(self, update: dict[str, Any]) -> None:
        """Track tool calls. Record as "not_asked" any that the policy denies but that ended without a request."""
        call_id = str(update.get("toolCallId"))
        if update["sessionUpdate"] == "tool_call":
            self._unasked[call_id] = {}
        elif update["sessionUpdate"] != "tool_call_update" or call_id not in self._unasked:
            return
        self._unasked[call_id] |= _described(update)
        if update.get("status") in ("completed", "failed"):
            call = self._unasked.pop(call_id)
            if not self._allows(call.get("kind", "other")):
                self._record(call_id, call, "not_asked")

    def decide(self, request: dict[str, Any], cancelled: bool) -> dict[str, Any]:
        """Record the decision on a request for permission, and return the `outcome` to respond with."""
        call_id = str(dig(request, "toolCall", "toolCallId"))
        call = self._unasked.pop(call_id, {}) | _described(request.get("toolCall"))
        options = request["options"] if isinstance(request.get("options"), list) and not cancelled else []
        for kind in ALLOWING + REFUSING if self._allows(call.get("kind", "other")) else REFUSING:
            for option in options:
                if dig(option, "kind") == kind:
                    self._record(call_id, call, "allow" if kind in ALLOWING else "deny")
                    return {"outcome": "selected", "optionId": option.get("optionId")}
        self._record(call_id, call, "cancelled" if cancelled else "deny")
        return {"outcome": "cancelled"}

    def _record(self, call_id: str, call: dict[str, str], decision: str) -> None:
        self._transcript.add_permission({"tool_call_id": call_id, "kind": "other", **call, "decision": decision})


def _described(call: Any) -> dict[str, str]:
    return {key: head(value, 500) for key in ("kind", "title") if isinstance(value := dig(call, key), str)}
