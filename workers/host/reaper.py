"""A small process that outlives its parent just long enough to end the parent's children and remove its files.

It is run by its path, so it imports nothing of ours. Its input is lines of +GROUP and -GROUP; the end of that input
means that the parent has gone, however it went.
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


def kill_strays(sessions: Container[int], folder: str, known: Container[int] = ()) -> None:
    """Kill what left its process group but is still in one of the sessions, or has its HOME under the folder.

    This needs /proc. Sessions that are `known` to be others' are passed over, which keeps it cheap.
    """
    mark = b"\0HOME=" + os.fsencode(folder) + b"/"
    for _ in range(10):  # A stray may fork while we look.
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
        # Agents leave read-only folders, and folders nested deeper than Python recurses.
        subprocess.run(["chmod", "-R", "u+rwx", path], stderr=subprocess.DEVNULL, check=False)
        if complaint := subprocess.run(["rm", "-rf", path], capture_output=True, text=True, check=False).stderr:
            raise OSError(complaint.strip()) from None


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
    kill_strays(groups, scratch)
    run_cleanup_scripts(scratch)
    # A dying process may still add a file.
    for _ in range(20):
        with contextlib.suppress(OSError):
            return remove_tree(scratch)
        time.sleep(0.1)


if __name__ == "__main__":
    main(sys.argv[1])
