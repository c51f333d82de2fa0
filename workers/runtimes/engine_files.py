"""Checks that an engine can see the worker's files. Docker from snap, and an engine in a virtual machine, may not."""

import csv
import io
import re
import subprocess
import tarfile
from collections.abc import Iterable
from pathlib import Path

from ..failures import NotInstalled
from ..host.cleanup import MAX_TMPDIR_BYTES, cleanup
from .engine import COMMAND_SECONDS, Engine
from .mounts import Mount

_UNSEEN = re.compile(r"""(?:bind source path does not exist:|statfs|The path) (/[^\s:"]+)""")


def mount_options(mounts: Iterable[Mount]) -> list[str]:
    """Return the options that mount each of them read-only."""
    options = []
    for source, target in mounts:
        csv.writer(line := io.StringIO(), lineterminator="").writerow(
            ["type=bind", f"src={source}", f"dst={target}", "ro=true"]
        )
        options += ["--mount", line.getvalue()]
    return options


def raise_if_unseen(engine: Engine, error: str) -> None:
    """Raise NotInstalled if the engine's error says that it lacks a path which the worker has."""
    if not (found := _UNSEEN.search(error)) or not Path(path := found[1].rstrip(".")).exists():
        return
    remedy = "use an engine that runs directly on this host, as Docker Engine and podman do"
    if Path(path).is_relative_to(cleanup().scratch):
        remedy = f"set TMPDIR to a folder that it can see, of at most {MAX_TMPDIR_BYTES} characters, or {remedy}"
    raise NotInstalled(
        f"{engine.name} cannot see {path}, which a box needs, as happens with Docker from snap, Docker Desktop and a "
        f"remote engine; {remedy}"
    )


def check_engine_sees(engine: Engine, paths: Iterable[Path]) -> None:
    """Create a container that mounts the paths, from an empty image, and remove both. Raises NotInstalled."""
    if engine.is_podman and not engine.info["host"].get("serviceIsRemote"):
        return

    def call(*args: str, given: bytes = b"") -> "subprocess.CompletedProcess[bytes]":
        argv = [engine.program, *args]
        return subprocess.run(argv, input=given, capture_output=True, timeout=COMMAND_SECONDS, check=False)

    tarfile.open(fileobj=(empty := io.BytesIO()), mode="w").close()
    if not (image := call("import", "-", given=empty.getvalue()).stdout.decode().strip()):
        return
    try:
        mounts = mount_options(Mount(path, Path(f"/{number}")) for number, path in enumerate(paths))
        created = call("create", "--label", engine.label, "--network", "none", *mounts, image, "/none")
        if not created.returncode:
            call("rm", created.stdout.decode().strip())
        raise_if_unseen(engine, created.stderr.decode(errors="replace"))
    finally:
        call("rmi", image)
