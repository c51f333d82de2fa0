"""Reads the instructions and packs the folders of one Harbor task."""

import re
from pathlib import Path

from ....configs.loading import read_text
from ....schemas.tree import Tree
from .. import packing
from .ignore import IGNORE_FILE, Ignored

_CANARY_LINES = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*(?:\n|\Z))*(?:[ \t]*\n)*", re.IGNORECASE)


class TaskFiles:
    """Each method takes a path within the task, and raises ValueError or OSError."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has(self, path: str) -> bool:
        return (self.folder / path).exists()

    def instruction(self, path: str) -> str:
        """Return the text without the canary lines at its top, which mark a task for those who filter training data."""
        return _CANARY_LINES.sub("", read_text(self.folder / path))

    def pack(self, path: str) -> Tree:
        return packing.pack(self.folder / path, self.folder) if (self.folder / path).is_dir() else {}

    def pack_with_script(self, path: str, script: str) -> Tree:
        """Pack tests or a solution without what `.harborignore` names. The script, if it is there, is executable."""
        if not (folder := self.folder / path).is_dir():
            return {}
        tree = packing.pack(folder, self.folder, Ignored(folder))
        if not (folder / script).is_file():
            return tree
        if script not in tree:
            raise ValueError(f"{IGNORE_FILE} leaves out {path}/{script}, which is needed; remove that rule")
        self.check_script(f"{path}/{script}")
        return tree | {script: packing.file_entry(folder / script, executable=True)}

    def check_script(self, path: str) -> None:
        with (self.folder / path).open("rb") as file:
            first_line = file.readline(4096)
        if first_line.endswith(b"\r\n") or first_line.startswith((b"\xef\xbb\xbf", b"\xff\xfe")):
            raise ValueError(f"{path} has Windows line ends or a BOM; save it as UTF-8 with LF and no BOM")
