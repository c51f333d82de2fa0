"""Which versions of the policy sampled a call's tokens.

The server's own report counts first, then the version that `unpause` named, then the one given at submit.
"""

import re
from collections.abc import Iterable, Sequence

from .messages import ModelCall, WeightVersion

Versions = tuple[int, int]
"""The oldest and the newest."""

_NUMBERED = re.compile(r"(?:v|(?:global_)?step[-_]?|version[-_]?|checkpoint[-_]?)?(\d{1,18})", re.ASCII)


def _number_of(span: WeightVersion) -> int | None:
    """A server has a name such as "default" until a trainer sets one, and that cannot be compared with a step."""
    return int(match[1]) if (match := _NUMBERED.fullmatch(span.version)) else None


def span_of(versions: Iterable[int | None]) -> Versions | None:
    known = [version for version in versions if version is not None]
    return (min(known), max(known)) if known else None


def _version_at_start(call: ModelCall, submitted: int | None) -> int | None:
    return submitted if call.policy_version is None else call.policy_version


def versions_of(calls: Iterable[ModelCall], submitted: int | None) -> Versions | None:
    """Return the versions of those of the calls that were answered, or None if there is none or none is known."""
    versions: list[int | None] = []
    for call in (call for call in calls if call.node is not None):
        versions += (reported := list(map(_number_of, call.weight_versions or ())))
        if not reported or None in reported:
            versions += [_version_at_start(call, submitted), call.later_policy_version]
    return span_of(versions)


def first_version(calls: Sequence[ModelCall], submitted: int | None) -> int | None:
    """Return the oldest version of the first call that was answered."""
    first = next(([call] for call in calls if call.node is not None), [])
    return versions[0] if (versions := versions_of(first, submitted)) else None


def token_versions(call: ModelCall, count: int, submitted: int | None) -> list[int | None]:
    """Return the version of each of the `count` tokens that the call sampled."""
    versions = [_version_at_start(call, submitted)] * count
    for span in call.weight_versions or ():
        if (number := _number_of(span)) is not None:
            versions[span.start : span.end] = [number] * len(range(count)[span.start : span.end])
    return versions
