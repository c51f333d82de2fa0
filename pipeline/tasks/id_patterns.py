"""Matches tasks' ids against the ids and globs that a user gives."""

import fnmatch
import glob
import re
from collections.abc import Iterable

from ...configs.errors import UsageError, list_names


class IdPatterns:
    """Ids and globs. It remembers which of them have matched, since one that never does is a mistake."""

    def __init__(self, patterns: Iterable[str], key: str) -> None:
        self.unmatched = dict.fromkeys(patterns)
        self._key, self._ids = key, set(self.unmatched)
        self._globs = {it: re.compile(fnmatch.translate(it)) for it in self._ids if glob.has_magic(it)}
        self._examples: list[str] = []

    def matches(self, task_id: str) -> bool:
        found = [pattern for pattern, regex in self._globs.items() if regex.match(task_id)]
        found += [task_id] if task_id in self._ids else []
        for pattern in found:
            self.unmatched.pop(pattern, None)
        self._examples += [task_id] if len(self._examples) < 3 else []
        return bool(found)

    def require_matches(self) -> None:
        if self.unmatched:
            raise UsageError(
                f"{self._key}: no task's id matches {list_names(map(repr, self.unmatched))}; "
                f"the ids look like {list_names(map(repr, self._examples))}"
            )
