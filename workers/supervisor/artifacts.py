"""Collects artifacts from a workspace. The agent may have left symlinks or special files there, so none is trusted."""

import base64
import contextlib
import os
import stat
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

MAX_ARTIFACTS = 1000


def _matches(root: Path, folder: Path, parts: Sequence[str]) -> Iterator[Path]:
    """Yield the paths that match a glob's parts. No folder outside `root` is listed, and `**` follows no symlink."""
    entries: list[Path] = []
    with contextlib.suppress(OSError):
        entries = sorted(folder.iterdir())
    if parts[0] == "**":
        yield from _matches(root, folder, parts[1:] or ["*"])
    for entry in entries:
        if parts[0] == "**":
            if entry.is_dir() and not entry.is_symlink():
                yield from _matches(root, entry, parts)
        elif fnmatchcase(entry.name, parts[0]):
            if len(parts) == 1:
                yield entry
            elif entry.is_dir() and entry.resolve().is_relative_to(root):
                yield from _matches(root, entry, parts[1:])


def _read(root: Path, path: Path, room: int) -> dict[str, Any]:
    target = Path(os.path.realpath(path))
    if not target.is_relative_to(root):
        return {"skipped": "a link that leaves the workspace"}
    try:
        status = target.lstat()
        if not stat.S_ISREG(status.st_mode):
            return {"skipped": "not a regular file"}
        if status.st_size > room:
            return {"size": status.st_size, "skipped": "over taskset.artifact_max_bytes"}
        with os.fdopen(os.open(target, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            data = file.read(room)
    except OSError as error:
        return {"skipped": error.strerror}
    try:
        return {"size": len(data), "text": data.decode()}
    except UnicodeDecodeError:
        return {"size": len(data), "base64": base64.b64encode(data).decode()}


def collect(root: Path, globs: Sequence[str], max_bytes: int, exclude: Collection[str]) -> dict[str, Any]:
    artifacts: dict[str, Any] = {}
    if root.is_symlink():
        return artifacts
    hidden = {root / name for name in exclude}
    for glob in globs:
        for path in _matches(root, root, PurePosixPath(glob).parts):
            name = str(path.relative_to(root))
            if name in artifacts or Path(os.path.realpath(path)) in hidden or path.is_dir():
                continue
            if len(artifacts) == MAX_ARTIFACTS:
                return artifacts | {name: {"skipped": f"this and any later match: over {MAX_ARTIFACTS} files"}}
            artifact = artifacts[name] = _read(root, path, max_bytes)
            max_bytes -= 0 if "skipped" in artifact else artifact["size"]
    return artifacts
