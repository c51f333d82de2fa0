"""Tells a feed's reader which results it has already received. After a rollback, Redis delivers some of them again."""

from collections.abc import Iterable

from ...schemas.trace import WireTrace

REMEMBERED = 100_000


class Repeats:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, int, str], str] = {}
        """The id of the entry in which each of the latest results first came."""
        self._unacknowledged: dict[str, set[str]] = {}
        """For each such entry that the reader still holds, the entries that repeat it."""
        self.to_acknowledge: list[str] = []
        """The entries that repeat a result which is already acknowledged."""

    def is_new(self, entry_id: str, trace: WireTrace) -> bool:
        result = trace.rollout.id, trace.rollout.revision, trace.agent.name
        if (first := self._entries.get(result)) is None:
            self._entries[result], self._unacknowledged[entry_id] = entry_id, set()
            if len(self._entries) > 2 * REMEMBERED:
                self._entries = dict(list(self._entries.items())[-REMEMBERED:])
        elif first in self._unacknowledged:
            self._unacknowledged[first].add(entry_id)
        else:
            self.to_acknowledge.append(entry_id)
        return first is None

    def with_repeats(self, entry_ids: Iterable[str]) -> list[str]:
        return [it for first in entry_ids for it in {first, *self._unacknowledged.get(first, ())}]

    def note_acknowledged(self, entry_ids: Iterable[str]) -> None:
        for entry_id in entry_ids:
            self._unacknowledged.pop(entry_id, None)
