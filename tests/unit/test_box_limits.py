"""Choosing a box's limits, and reading its control group of version 2, from files laid out as the kernel's are."""

import pytest

from rollstream.configs.runtime import BwrapConfig
from rollstream.workers.failures import NotInstalled
from rollstream.workers.runtimes.base import BoxPlan
from rollstream.workers.runtimes.bwrap_base import namespace_remedy
from rollstream.workers.runtimes.limits.cgroups import Parents, folders_of
from rollstream.workers.runtimes.limits.chosen import Limits
from rollstream.workers.runtimes.limits.counters import read_usage


def test_a_limit_that_cannot_be_enforced_is_refused_if_it_is_the_configs_and_noted_if_it_is_the_tasks():
    plan, obstacles = BoxPlan(cpu=1, memory=1, disk=10), {"disk": "no quotas", "processes": "no controller"}
    assert Limits.choose(BwrapConfig(cpu=2), plan, obstacles) == Limits(2, 1, None, None, 0.5, ["disk"])
    with pytest.raises(NotInstalled, match=r"runtime\.disk cannot be enforced on this host: no quotas"):
        Limits.choose(BwrapConfig(disk=1), plan, obstacles)


@pytest.mark.parametrize(
    ("texts", "met", "harm"),
    [
        ({"memory.events": "max 90\noom 0\noom_kill 0\n", "pids.events": "max 0\n"}, None, ""),
        ({"memory.events": "max 90\noom 1\noom_kill 1\noom_group_kill 0\n"}, ["memory"], ""),
        ({"memory.events": "max 0\noom 0\noom_kill 1\n"}, None, "the host ran out of memory"),
        ({"pids.events": "max 3\n", "pids.peak": "64\n"}, ["processes"], ""),
        ({"pids.events": "max 3\n", "pids.peak": "9\n"}, None, "the host ran out of processes"),
    ],
)
def test_a_boxs_own_limit_is_told_from_the_hosts(texts, met, harm):
    usage = read_usage(texts | {"memory.peak": "4096\n"}, Limits(memory=1, processes=64))
    assert (usage["peak_memory"], usage.get("limits_met"), usage.get("harm", "").split(",")[0]) == (4096, met, harm)


def test_a_delegated_group_of_version_2_is_found_and_given_its_controllers(project, monkeypatch):
    project.write("proc/self/cgroup", "0::/outer/worker\n")
    project.write("proc/self/mountinfo", f"30 23 0:26 /outer {project.path}/cg rw shared:4 - cgroup2 cgroup2 rw\n")
    own = folders_of("self", project.path / "proc")
    assert (own, Parents(own).folders) == ({"": project.path / "cg/worker"}, {})
    boxes = project.write("cg/boxes/cgroup.controllers", "io memory pids\n").parent
    monkeypatch.setenv("ROLLSTREAM_CGROUP", str(boxes))
    assert Parents(own).folders == {"memory": boxes, "pids": boxes}
    assert (boxes / "cgroup.subtree_control").read_text() == "+memory +pids"


@pytest.mark.parametrize(
    ("setting", "value", "words"),
    [
        ("kernel/apparmor_restrict_unprivileged_userns", "1", "profile bwrap /usr/bin/bwrap flags=(unconfined)"),
        ("kernel/unprivileged_userns_clone", "0", "sysctl kernel.unprivileged_userns_clone=1"),
        ("user/max_user_namespaces", "0", "sysctl user.max_user_namespaces="),
        ("user/max_user_namespaces", "9", "--privileged"),
    ],
)
def test_the_remedy_for_forbidden_user_namespaces_fits_the_host(project, setting, value, words):
    project.write(setting, f"{value}\n")
    assert words in namespace_remedy("/usr/bin/bwrap", project.path)
