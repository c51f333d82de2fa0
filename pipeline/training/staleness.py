"""Which results a feed skips."""

from collections.abc import Sequence

from ...schemas.trace import WireTrace
from .groups import Group


def is_stale(item: Group | WireTrace, current: int | None, max_staleness: int | None) -> bool:
    if max_staleness is None or current is None or not (versions := item.policy_versions):
        return False
    return current - versions[0] > max_staleness


def is_rewound(item: Group | WireTrace, rewound_to: Sequence[int]) -> bool:
    """Return whether a rewind since the item was submitted has undone it.

    The trainer submits the checkpoint's own step again, so only whole groups from earlier steps are kept.
    """
    traces = item.traces if isinstance(item, Group) else [item]
    if not traces or not (later := rewound_to[traces[0].rollout.rewinds or 0 :]):
        return False
    submitted, versions = traces[0].rollout.policy_version, item.policy_versions
    if submitted is None or not versions or any(trace.status == "cancelled" for trace in traces):
        return True
    return submitted >= min(later) or versions[1] > min(later)
