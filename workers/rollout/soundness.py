"""Decides whether a box was sound enough for the work in it to be judged."""

from typing import Any

from ..failures import AgentCrashed, BoxError, BoxLimitMet
from ..runtimes.base import Runtime


async def require_sound_box(box: Runtime, verify: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the box's usage. Raise BoxError if others harmed it, unless the work passed its tests all the same."""
    usage = await box.usage()
    if (harm := usage.pop("harm", None)) and not _passed(verify or {}):
        raise BoxError(harm)
    return usage


async def blame_the_box(box: Runtime, problem: Exception, info: dict[str, Any]) -> None:
    """After a failure, store the box's usage in `info`. If the box explains the failure, raise that instead."""
    try:
        usage = await require_sound_box(box)
    except BoxError:
        if isinstance(problem, BoxError):
            return
        raise
    info |= {"box": usage} if usage else {}
    if (met := usage.get("limits_met")) and isinstance(problem, AgentCrashed | BoxError | OSError):
        raise BoxLimitMet(f"the box met its limit on {' and '.join(met)}, and then: {problem}") from None


def _passed(verify: dict[str, Any]) -> bool:
    if "verdict" in verify:
        return min(verify["verdict"].values()) >= 1
    return verify.get("exit_code") == 0 and "no_verdict" not in verify
