"""What a scored rollout's `info` shows that a reader of its score should know."""

from typing import Any

import msgspec

from ...schemas.encoding import dig

NOTICES = {
    "oracle_failed": "the oracle's solve.sh failed",
    "tests_not_started": "the tests may not have started",
    "limit_met": "the box met a limit",
    "hosts_refused": "the allowlist refused a host",
}
"""The words for each kind."""


class _Verify(msgspec.Struct):
    not_started: str = ""


class NoticeFields(msgspec.Struct):
    """A plugin's harness may have used these keys of `info` for anything, so their types are not relied on."""

    verify: _Verify | None = None
    oracle: Any = None
    box: Any = None
    refused_hosts: Any = None

    def notices(self) -> dict[str, str]:
        """Return the details by kind."""
        found = {
            "tests_not_started": self.verify and self.verify.not_started,
            "limit_met": dig(self.box, "limits_met"),
            "hosts_refused": self.refused_hosts,
        }
        if status := dig(self.oracle, "exit_code"):
            last_line = str(dig(self.oracle, "output")).strip().rpartition("\n")[2]
            found["oracle_failed"] = f"exit status {status}" + (f", after: {last_line}" if last_line else "")
        return {kind: ", ".join(map(str, it)) if isinstance(it, list) else str(it) for kind, it in found.items() if it}
