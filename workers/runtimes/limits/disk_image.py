"""Limits a bwrap box's files by giving it a file system of its own, in a sparse file. Only root can mount one."""

import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from ...host.cleanup import cleanup

_PATH = f"{os.defpath}:/usr/sbin:/sbin"
# The mount is in a namespace of its own, so it ends with the box, even if the worker is killed.
_MOUNT = f"""PATH={_PATH}
mkfs.ext4 -q -m 0 -b 4096 -i 8192 -O ^has_journal,^resize_inode -E nodiscard,lazy_itable_init "$1/disk" >&2 &&
mount -o loop,noinit_itable,nobarrier "$1/disk" "$1/root" && rmdir "$1/root/lost+found" && mkdir "$1/root/.src" &&
shift && unset PATH PWD && exec "$@"
"""


def mount_command(folder: Path, size: int) -> list[str]:
    """Return the words to put before a command, so that it finds a new file system at `folder`/root."""
    (folder / "root").mkdir()
    with (folder / "disk").open("wb") as image:
        image.truncate(size + size // 32)  # The table of files takes that share.
    return [shutil.which("unshare", path=_PATH) or "unshare", "--mount", "/bin/sh", "-c", _MOUNT, "-", str(folder)]


@cache
def can_mount() -> bool:
    if os.getuid() or not shutil.which("unshare", path=_PATH):
        return False
    with tempfile.TemporaryDirectory(dir=cleanup().scratch) as folder:
        command = [*mount_command(Path(folder), 2**24), "/bin/sh", "-c", ":"]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0
