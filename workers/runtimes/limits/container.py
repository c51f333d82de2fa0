"""The limits that a container engine can enforce, and how it is told of them."""

import os
from pathlib import Path
from typing import Any

from ....schemas.encoding import dig
from ..engine import Engine
from .cgroups import CONTROLLERS
from .chosen import Limits, Obstacles, in_bytes

_DOCKER_KEYS = {"cpu": "CpuCfsQuota", "memory": "MemoryLimit", "processes": "PidsLimit"}


def obstacles(engine: Engine) -> Obstacles:
    """An engine only warns of a limit that it cannot enforce, and goes on without it, so it is asked beforehand."""
    info = engine.info
    if engine.is_podman:
        is_rootless = dig(info, "host", "security", "rootless")
        offered = dig(info, "host", "cgroupControllers") or ()
        offered = () if is_rootless and dig(info, "host", "cgroupVersion") == "v1" else offered
        missing = [key for key, name in CONTROLLERS.items() if name not in offered]
        has_quota = not is_rootless and dig(info, "store", "graphDriverName") == "overlay" and _has_xfs_quota(engine)
    else:
        missing = [key for key, name in _DOCKER_KEYS.items() if not info.get(name)]
        has_quota = info.get("Driver") in ("btrfs", "zfs") or (
            info.get("Driver") == "overlay2" and _has_xfs_quota(engine)
        )
    remedy = "run it as root, or on cgroups v2 with that controller delegated"
    found = {key: f"{engine.name} has no {CONTROLLERS[key]} controller; {remedy}" for key in missing}
    no_quota = f"{engine.name}'s storage has no quotas; keep it on XFS mounted with pquota, use bwrap"
    return found | ({} if has_quota else {"disk": no_quota})


def _has_xfs_quota(engine: Engine) -> bool:
    if not engine.storage or not Path("/proc/mounts").exists():
        return False
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    around = [it for it in mounts if Path(engine.storage).is_relative_to(it[1])]
    _, _, kind, options, *_ = max(reversed(around), key=lambda it: len(it[1]))
    return kind == "xfs" and "prjquota" in options.split(",")


def compose_keys(limits: Limits) -> dict[str, Any]:
    """Return the limits as keys of a compose service."""
    keys = {
        # Docker refuses more cores than the host has.
        "cpus": limits.cpu and min(limits.cpu, os.cpu_count() or limits.cpu),
        **dict.fromkeys(("mem_limit", "memswap_limit"), limits.memory and in_bytes(limits.memory)),
        "pids_limit": limits.processes,
        "shm_size": limits.shared_memory and in_bytes(limits.shared_memory),
        "storage_opt": limits.disk and {"size": str(limits.disk_bytes)},
    }
    return {key: value for key, value in keys.items() if value}


def run_options(limits: Limits) -> list[str]:
    names = {"mem_limit": "memory", "memswap_limit": "memory-swap"}
    return [
        f"--{names.get(key, key.replace('_', '-'))}="
        + (f"size={value['size']}" if key == "storage_opt" else str(value))
        for key, value in compose_keys(limits).items()
    ]
