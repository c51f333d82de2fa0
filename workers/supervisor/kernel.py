"""What the supervisor asks of Linux to protect itself, and to keep hold of its descendants when it is not process 1."""

import _signal  # pyright: ignore[reportMissingImports]
import os
import time

_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36
POLITE_SIGNALS = (_signal.SIGHUP, _signal.SIGINT, _signal.SIGQUIT, _signal.SIGTERM)
END_SECONDS = 10


def _prctl(option: int, value: int) -> int:
    import _ctypes

    class Function(_ctypes.CFuncPtr):
        _flags_ = _ctypes.FUNCFLAG_CDECL

    return Function(_ctypes.dlsym(_ctypes.dlopen(None), "prctl"))(option, value, 0, 0, 0)  # pyright: ignore


def block_proc_access() -> None:
    """Make this process non-dumpable.

    Otherwise programs of the same user could write to its pipes through /proc, and forge a verify result.
    """
    _prctl(_PR_SET_DUMPABLE, 0)


def ignore_polite_signals() -> None:
    """Survive an agent's `pkill python`, as process 1 does."""
    for number in POLITE_SIGNALS:
        _signal.signal(number, _signal.SIG_IGN)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent exits, so that none can leave. Raises OSError."""
    if _prctl(_PR_SET_CHILD_SUBREAPER, 1) or os.readlink("/proc/self") != str(os.getpid()):
        raise OSError("the box's kernel has no subreapers, or its /proc is not its own")


def kill_descendants() -> None:
    """Kill every descendant and no other process. The caller reaps them. Raises OSError if some stay."""
    deadline, before = time.monotonic() + END_SECONDS, None
    # A process that forks and exits during a scan can hide its child from that scan, so two scans must agree.
    while (found := _descendants()) != before or any(found.values()):
        if time.monotonic() > deadline:
            raise OSError(f"{sum(found.values())} processes of the box cannot be killed")
        for pid in found:
            try:  # noqa: SIM105  # contextlib is slow to import
                os.kill(pid, _signal.SIGKILL)
            except OSError:
                pass
        before = found
        time.sleep(0.001)


def _descendants() -> "dict[int, bool]":
    """Return, for each descendant, whether it is still alive."""
    children: dict[int, dict[int, bool]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                state, parent = file.read().rpartition(b")")[2].split()[:2]
        except (OSError, ValueError):
            continue
        children.setdefault(int(parent), {})[int(name)] = state not in b"ZX"
    found, waiting = {}, [os.getpid()]
    while waiting:
        found |= (direct := children.pop(waiting.pop(), {}))
        waiting += direct
    return found
