"""The part of a bwrap box that is the same for all of a worker's boxes, and so is prepared once."""

import contextlib
import os
import py_compile
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from ..failures import NotInstalled
from ..host.cleanup import cleanup
from .mounts import SYSTEM
from .supervised import SUPERVISOR

HOME = "/home/agent"
SHARED = "/.rollstream"
"""Where the shared folder appears in a box.

It is at the same depth as /etc, so that relative symlinks copied from /etc still resolve.
"""
SUPERVISOR_PROGRAM = f"{SHARED}/supervisor/__main__.pyc"

_ISOLATION = ("--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--as-pid-1", "--hostname", "box")
_DEVICES = ("--proc", "/proc", "--dev", "/dev")
MAX_ETC_BYTES = 64 * 2**20
_APPARMOR_PROFILE = "abi <abi/4.0>,\\nprofile bwrap {} flags=(unconfined) {{\\n  userns,\\n}}\\n"
# A box gets only part of /etc, because under a root worker it could read the secrets there. Each mount adds a
# millisecond to a box's start, so most entries are copied once instead.
_MOUNTED = ("alternatives", "ssl/certs", "pki/ca-trust", "pki/tls/certs")
_COPIED = (
    *("ld.so.cache", "ld.so.conf", "ld.so.conf.d", "localtime", "os-release", "debian_version", "ssl/openssl.cnf"),
    *("mime.types", "services", "protocols", "fonts", "terminfo", "python3*", "java*", "perl"),
)
_NETWORK_FILES = ("resolv.conf", "hosts", "nsswitch.conf")


def _system_options() -> list[str]:
    options = []
    for path in SYSTEM:
        if path.is_symlink():
            options += ["--symlink", str(path.readlink()), str(path)]
        elif path.exists():
            options += ["--ro-bind", str(path), str(path)]
    return [*options, *_DEVICES]


@cache
def find_bwrap() -> str:
    """Return the path of bwrap. Raises NotInstalled if it is missing or cannot create a sandbox on this host."""
    if not (program := shutil.which("bwrap")):
        remedy = (
            "install the package bubblewrap"
            if sys.platform == "linux"
            else "it runs only on Linux, so use docker or podman"
        )
        raise NotInstalled(f"the bwrap runtime needs the program bwrap; {remedy}")
    command = [program, *_ISOLATION, *_system_options(), "/bin/sh", "-c", ":"]
    probe = subprocess.run(command, capture_output=True, text=True, check=False)
    if probe.returncode:
        remedy = namespace_remedy(os.path.realpath(program), Path("/proc/sys"))
        raise NotInstalled(f"bwrap cannot make a sandbox on this host ({probe.stderr.strip()}); {remedy}")
    return program


def namespace_remedy(program: str, settings: Path) -> str:
    """Say how to allow user namespaces, given the folder of the kernel's settings."""

    def is_set(name: str, value: str) -> bool:
        return (settings / name).exists() and (settings / name).read_text().strip() == value

    if is_set("kernel/apparmor_restrict_unprivileged_userns", "1"):
        return (
            f"let AppArmor allow it user namespaces: printf '{_APPARMOR_PROFILE.format(program)}' "
            "| sudo tee /etc/apparmor.d/bwrap && sudo apparmor_parser -r /etc/apparmor.d/bwrap"
        )
    for name, wanted in (("kernel/unprivileged_userns_clone", 1), ("user/max_user_namespaces", 15000)):
        if is_set(name, "0"):
            return f"allow user namespaces: sudo sysctl {name.replace('/', '.')}={wanted}"
    return "allow unprivileged user namespaces; in a container, that takes --privileged"


@cache
def can_size_tmpfs() -> bool:
    command = [find_bwrap(), *_ISOLATION, *_system_options(), "--size", "4096", "--tmpfs", "/tmp", "/bin/sh", "-c", ":"]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def tmpfs(path: str, size: int) -> list[str]:
    """Return the options for a folder that is held in memory, and so needs a size."""
    return [*(["--size", str(size)] if can_size_tmpfs() else []), "--tmpfs", path]


@cache
def _shared_folder() -> tuple[Path, list[str]]:
    """Create the folder with the supervisor and the copy of /etc. Return it and the names of the /etc entries."""
    folder, uid, gid = cleanup().scratch / "bwrap", os.getuid(), os.getgid()
    # Compile the supervisor here: it cannot cache its bytecode in a read-only folder, and compiling would be the
    # slowest part of its start.
    for source in Path(SUPERVISOR).glob("*.py"):
        py_compile.compile(str(source), str(folder / "supervisor" / f"{source.stem}.pyc"), doraise=True)
    own = {
        "passwd": f"{'agent' if uid else 'root'}:x:{uid}:{gid}::{HOME}:/bin/bash\n",
        "group": f"{'agent' if gid else 'root'}:x:{gid}:\n",
        "hosts": "127.0.0.1 localhost box\n::1 localhost\n",
    }
    for name, text in own.items():
        (folder / name).write_text(text)
    names = [str(path.relative_to("/etc")) for pattern in _COPIED for path in Path("/etc").glob(pattern)]
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        # Skip what this user cannot read. A box could not read it either.
        with contextlib.suppress(OSError):
            if Path("/etc", name).is_dir():
                shutil.copytree(Path("/etc", name), folder / name, symlinks=True)
            else:
                shutil.copyfile(Path("/etc", name), folder / name)
    return folder, [*own, *names]


def base_command(root_options: list[str], network: bool) -> list[str]:
    return [find_bwrap(), *_ISOLATION, *root_options, *_base_options(network)]


@cache
def _base_options(network: bool) -> tuple[str, ...]:
    folder, names = _shared_folder()
    mounted = [name for name in (*_MOUNTED, *(_NETWORK_FILES if network else ())) if Path("/etc", name).exists()]
    options = [*_system_options(), "--ro-bind", str(folder), SHARED, *tmpfs("/etc", MAX_ETC_BYTES)]
    for name in names:
        options += [] if name in mounted else ["--symlink", f"{SHARED}/{name}", f"/etc/{name}"]
    for name in mounted:
        options += ["--ro-bind", f"/etc/{name}", f"/etc/{name}"]
    return (*options, "--share-net") if network else tuple(options)
