"""A small process that waits for its parent to end, then kills the parent's children and removes its files.

It is run as a script, so it imports nothing from rollstream. It reads lines from stdin: +GROUP adds a process group to
kill, and -GROUP removes one. The end of stdin means that the parent has exited or been killed.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Container
from pathlib import Path

# Workers also clean up after dead workers of earlier releases, whose scripts have this suffix.
SCRIPT_SUFFIX = ".will"


def kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def kill_escaped_processes(sessions: Container[int], folder: str, known: Container[int] = ()) -> None:
    """Kill every process that is in one of `sessions` or has its HOME under `folder`.

    This finds processes that left their process group, and needs /proc. `known` lists sessions that this worker
    started. Those that are not in `sessions` belong to other boxes and are skipped, which saves reading their
    environments.
    """
    mark = b"\0HOME=" + os.fsencode(folder) + b"/"
    for _ in range(10):  # Repeat, because a process may fork during the scan.
        found = False
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                session = os.getsid(int(entry.name))
                if session in known and session not in sessions:
                    continue
                environment = (entry / "environ").read_bytes()
                if session in sessions or mark in b"\0" + environment:
                    os.kill(int(entry.name), signal.SIGKILL)
                    found = True
        if not found:
            return


def remove_tree(path: str) -> None:
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):
        # Agents can leave read-only folders, and folders nested deeper than Python's recursion limit.
        subprocess.run(["chmod", "-R", "u+rwx", path], stderr=subprocess.DEVNULL, check=False)
        if stderr := subprocess.run(["rm", "-rf", path], capture_output=True, text=True, check=False).stderr:
            raise OSError(stderr.strip()) from None


def run_cleanup_scripts(scratch: str) -> None:
    for script in Path(scratch).glob(f"*{SCRIPT_SUFFIX}"):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(["sh", script], stdin=subprocess.DEVNULL, capture_output=True, timeout=120, check=False)


def main(scratch: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
    for group in groups:
        kill_group(group)
    kill_escaped_processes(groups, scratch)
    run_cleanup_scripts(scratch)
    # Retry, because a process that is being killed may still create a file.
    for _ in range(20):
        with contextlib.suppress(OSError):
            return remove_tree(scratch)
        time.sleep(0.1)


if __name__ == "__main__":
    main(sys.argv[1])
