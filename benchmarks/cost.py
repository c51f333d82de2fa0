"""Measures the time and the CPU time of a command, with every process that it starts."""

import contextlib
import os
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    seconds: float
    cpu: float
    output: str


def _new_cgroup():
    """Make a cgroup of version 2 inside this process's own. Return its folder, or None if that is not allowed."""
    with contextlib.suppress(OSError, StopIteration):
        mount = next(it.mountpoint for it in psutil.disk_partitions(all=True) if it.fstype == "cgroup2")
        own = next(it[4:] for it in Path("/proc/self/cgroup").read_text().splitlines() if it.startswith("0::/"))
        (folder := Path(mount, own, f"rollstream-benchmark-{os.getpid()}")).mkdir()
        return folder


def _machine_cpu_without(excluded):
    times = psutil.cpu_times()
    busy = times.user + times.nice + times.system + times.irq + times.softirq
    return busy - sum(sum(process.cpu_times()[:2]) for process in excluded)


def _run(argv, options):
    started = time.monotonic()
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return time.monotonic() - started, done.stdout


def _wait_until_empty(cgroup):
    deadline = time.monotonic() + 30
    while "populated 1" in (cgroup / "cgroup.events").read_text():
        assert time.monotonic() < deadline, f"the command left processes behind in {cgroup}"
        time.sleep(0.01)


def cost_of(argv, **options):
    """Run a command and return its Cost.

    A cgroup counts the CPU time. `wait4` would miss orphans, and even a subreaper would miss the processes that end
    with their PID namespace. Without a cgroup it is the whole machine's, minus that of this process and the model.
    """
    if not (cgroup := _new_cgroup()):
        print("  (cannot make a cgroup, so this counts the whole machine's CPU time)", flush=True)
        excluded = [psutil.Process(), *psutil.Process().children()]
        before = _machine_cpu_without(excluded)
        seconds, output = _run(argv, options)
        return Cost(seconds, _machine_cpu_without(excluded) - before, output)
    try:
        seconds, output = _run(["sh", "-c", 'echo $$ > "$0" && exec "$@"', cgroup / "cgroup.procs", *argv], options)
        _wait_until_empty(cgroup)
        counters = dict(map(str.split, (cgroup / "cpu.stat").read_text().splitlines()))
        return Cost(seconds, int(counters["usage_usec"]) / 1e6, output)
    finally:
        with contextlib.suppress(OSError):
            cgroup.rmdir()
