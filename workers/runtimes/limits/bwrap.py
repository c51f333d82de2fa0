"""The limits that bwrap can enforce on this host."""

from ....configs.runtime import BwrapConfig
from ...failures import NotInstalled
from ..base import BoxPlan
from ..bwrap_base import can_size_tmpfs
from . import cgroups, disk_image
from .chosen import Limits, Obstacles

_OLD_BWRAP = "this bwrap cannot give a tmpfs a size; install bubblewrap 0.7 or later"


def obstacles(with_disk: bool = True) -> Obstacles:
    """Finding out about the disk takes a trial mount, which `with_disk=False` saves."""
    found = dict(cgroups.obstacles())
    if not can_size_tmpfs():
        found["shared_memory"] = _OLD_BWRAP
        found |= {"disk": _OLD_BWRAP} if with_disk and not disk_image.can_mount() else {}
    return found


def choose(config: BwrapConfig, plan: BoxPlan) -> Limits:
    """Raises NotInstalled."""
    found = dict(obstacles(with_disk=bool(config.disk)))
    if plan.disk and not config.disk and not disk_image.can_mount():
        found["disk"] = ""  # The files would be held in memory, which is too dear to do unasked.
    asks_for_a_group = config.cpu or config.memory or config.processes or plan.cpu or plan.memory
    if cgroups.needs_a_scope() and not asks_for_a_group:
        found["processes"] = ""
    limits = Limits.choose(config, plan, found)
    if limits.disk and limits.memory and limits.disk >= limits.memory and not disk_image.can_mount():
        raise NotInstalled(
            "this user cannot mount a disk, so the box's files are held in its memory; "
            f"set runtime.memory above runtime.disk ({limits.disk:g}), or run the worker as root"
        )
    return limits
