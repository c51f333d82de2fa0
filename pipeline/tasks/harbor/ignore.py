"""Applies a task's `.harborignore` files, which have the syntax of `.gitignore`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ....configs.loading import read_text

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

IGNORE_FILE = ".harborignore"


class Ignored:
    """Tells what to leave out of one folder of tests or of a solution. Only files in and below it have a say."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._rules: dict[Path, GitIgnoreSpec | None] = {}

    def __call__(self, path: Path) -> bool:
        """A symlink is also left out if its target is."""
        return self._matches(path) or (path.is_symlink() and self._matches(Path(os.path.realpath(path))))

    def _matches(self, path: Path) -> bool:
        if path == self._folder or not path.is_relative_to(self._folder):
            return False
        if path.name == IGNORE_FILE or self._matches(path.parent):
            return True
        for folder in path.parents[: len(path.relative_to(self._folder).parts)]:
            if rules := self._rules_in(folder):
                name = path.relative_to(folder).as_posix() + ("/" if path.is_dir() else "")
                if (verdict := rules.check_file(name).include) is not None:
                    return verdict
        return False

    def _rules_in(self, folder: Path) -> "GitIgnoreSpec | None":
        if folder not in self._rules:
            self._rules[folder] = None
            if (folder / IGNORE_FILE).is_file():
                from pathspec import GitIgnoreSpec

                self._rules[folder] = GitIgnoreSpec.from_lines(read_text(folder / IGNORE_FILE).splitlines())
        return self._rules[folder]
