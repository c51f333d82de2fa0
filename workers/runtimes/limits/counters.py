"""Reads what a box has used from the files of its control group, of version 1 or 2."""

import re
from collections.abc import Mapping
from typing import Any

from .chosen import Limits, in_bytes

FILES = {
    1: ("memory.max_usage_in_bytes", "memory.oom_control", "pids.events", "pids.peak"),
    2: ("memory.peak", "memory.events", "pids.events", "pids.peak"),
}


def read_usage(texts: Mapping[str, str], limits: Limits) -> dict[str, Any]:
    """Return keys for `Runtime.usage`. `texts` has the content of those of FILES that exist."""

    def number(names: tuple[str, ...], label: str = "") -> int:
        found = re.search(rf"^{label} ?(\d+)$", "".join(texts.get(name, "") for name in names), re.MULTILINE)
        return int(found[1]) if found else 0

    events, peak = ("memory.events", "memory.oom_control"), number(("memory.peak", "memory.max_usage_in_bytes"))
    usage: dict[str, Any] = {"peak_memory": peak} if peak else {}
    met = []
    # Both counters also rise when the limit is that of the host, or of a group around all the boxes.
    if number(events, "oom_kill"):
        if limits.memory and (number(events, "oom") or peak >= 0.95 * in_bytes(limits.memory)):
            met.append("memory")
        else:
            usage["harm"] = "the host ran out of memory, and killed a process of the box; set runtime.memory"
    if number(("pids.events",), "max"):
        if limits.processes and (number(("pids.peak",)) or limits.processes) >= limits.processes:
            met.append("processes")
        else:
            usage["harm"] = "the host ran out of processes, and the box could not start one; lower runtime.processes"
    return usage | ({"limits_met": met} if met else {})
