"""Keeps the results that a `run` could not store when it ended, since its own Redis ends with it."""

import contextlib
import secrets
import shutil
from pathlib import Path

from ...configs.paths import cache_folder
from ...pipeline.files.local import LocalFiles
from ...pipeline.redis.live import read_unwritten
from ...pipeline.redis.status import RunStatus
from ...pipeline.redis.store import Store
from ...pipeline.results.folder import RunFolder
from ...pipeline.results.lines import Outline, scan
from ...schemas.packed_tokens import unpack_line


def unsaved_folder(uid: str) -> Path:
    return cache_folder() / "unsaved" / Path(uid).name


async def set_aside(store: Store, status: RunStatus) -> None:
    """Copy the run's unwritten results to this user's cache. Raises OSError."""
    (files := LocalFiles(unsaved_folder(status.uid))).prepare()
    files.path.chmod(0o700)
    async for results in read_unwritten(store, status.name):
        lines = (unpack_line(line) + b"\n" for seats in results for line in seats)
        files.write(f"{secrets.token_hex(8)}.jsonl", lines, None)


def take_back(folder: RunFolder) -> None:
    """Store the results that an earlier `run` of this folder set aside."""
    if not (spec := folder.find_spec()) or not (unsaved := unsaved_folder(spec.uid)).is_dir():
        return
    with folder.files.writing(), contextlib.closing(folder.open_traces(spec.uid)) as traces:
        for path in unsaved.glob("*.jsonl"):
            with path.open("rb") as file:
                found = scan(file, str(path), spec.uid, Outline)
                traces.write([(outline, lines.rstrip(b"\n")) for outline, lines in found if outline])
    shutil.rmtree(unsaved)
