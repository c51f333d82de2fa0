"""Finds the run folders under the dashboard's folder, and reads their small files."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ...configs.errors import UsageError
from ...pipeline.files.base import Files
from ...pipeline.files.local import LocalFiles
from ...pipeline.results.folder import CONFIG, SUMMARY, RunFolder
from ...pipeline.results.segments import TRACES
from ...pipeline.spend import Spend
from ...schemas.job import RunSpec

DEPTH = 2
STORE_SECONDS = 5
"""An object store is asked this often at most, since it takes several requests for each run."""


class FoundFolder(NamedTuple):
    name: str
    folder: RunFolder
    spec: RunSpec
    changed_at: float
    summary: dict[str, Any] | None
    """The content of summary.json, if that is up to date."""
    spend: Spend


class Folders:
    def __init__(self, root: Files) -> None:
        self._root, self._is_local = root, isinstance(root, LocalFiles)
        self._specs: dict[str, tuple[object, RunSpec]] = {}
        self._found: list[FoundFolder | Exception] = []
        self._found_at = -float("inf")

    def find(self) -> list[FoundFolder | Exception]:
        """Return each run, or its problem, so that one broken run does not hide the others. It blocks."""
        if self._is_local:
            return list(map(self._read, self._root.folders_with([TRACES], DEPTH)))
        if time.monotonic() - self._found_at > STORE_SECONDS:
            with ThreadPoolExecutor(8) as threads:
                self._found = list(threads.map(self._read, self._root.folders_with([CONFIG], DEPTH)))
            self._found_at = time.monotonic()
        return self._found

    def _read(self, name: str) -> FoundFolder | Exception:
        try:
            folder = RunFolder(self._root / name)
            version = (config := folder.files.find(CONFIG)) and (config, config.modified)
            if not version or self._specs.get(name, (None,))[0] != version:
                self._specs[name] = version, folder.read_spec()
            changed_at = folder.changed_at((spec := self._specs[name][1]).uid)
            summary, spend = _summary(folder, changed_at), folder.read_spend(spec.uid)
            return FoundFolder(name or self._root.name, folder, spec, changed_at, summary, spend)
        except (UsageError, OSError) as problem:
            return problem


def _summary(folder: RunFolder, changed_at: float) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if (file := folder.files.find(SUMMARY)) and file.modified >= changed_at:
            summary = json.loads(folder.files.read(SUMMARY))
            return summary if "mean" in summary["reward"] else None
    return None
