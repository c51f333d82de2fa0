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


def kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def remove_tree(path: str) -> None:
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):
        # Agents leave read-only folders, and folders nested deeper than Python recurses.
        subprocess.run(["chmod", "-R", "u+rwx", path], stderr=subprocess.DEVNULL, check=False)
        if complaint := subprocess.run(["rm", "-rf", path], capture_output=True, text=True, check=False).stderr:
            raise OSError(complaint.strip()) from None


def main(scratch: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
    for group in groups:
        kill_group(group)
    # A dying process may still add a file.
    for _ in range(20):
        with contextlib.suppress(OSError):
            return remove_tree(scratch)
        time.sleep(0.1)


if __name__ == "__main__":
    main(sys.argv[1])
