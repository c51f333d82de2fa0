"""Spreads a worker's rollouts over the servers of one model, and keeps them off those that are down."""

import math
import random
import time
from collections.abc import Collection, Hashable, Sequence

FAILURES_TO_BE_DOWN = 3
LONGEST_REST_SECONDS = 30


class FailureStreak:
    """The failures since the last answer. One task's calls may always fail, so it also counts their tasks."""

    def __init__(self) -> None:
        self.count = 0
        self._sources: set[Hashable] = set()

    def add(self, source: Hashable) -> None:
        self.count += 1
        if len(self._sources) < 16:
            self._sources.add(source)

    def reaches(self, count: int, sources: int) -> bool:
        return self.count >= count and len(self._sources) >= sources

    def clear(self) -> None:
        self.count = 0
        self._sources.clear()


class Replica:
    def __init__(self) -> None:
        self.callers = 0
        self.down_since: float | None = None
        self.answered_at = -math.inf
        self._failures = FailureStreak()
        self._next_trial = 0.0

    def note_answer(self) -> None:
        self._failures.clear()
        self.down_since, self.answered_at = None, time.monotonic()

    def note_failure(self, source: Hashable) -> None:
        self._failures.add(source)
        if self._failures.reaches(FAILURES_TO_BE_DOWN, 2):
            self.mark_down()

    def mark_down(self) -> None:
        self.down_since = self.down_since or time.monotonic()
        self.put_off_trial()

    @property
    def takes_callers(self) -> bool:
        """A replica that is down gets one caller now and then, whose call shows whether it is back."""
        return not self.down_since or time.monotonic() >= self._next_trial

    def put_off_trial(self) -> None:
        now = time.monotonic()
        self._next_trial = now + min(max(1, (now - (self.down_since or now)) / 2), LONGEST_REST_SECONDS)


class Replicas(dict[str, Replica]):
    """The replicas of one endpoint, by URL."""

    def __missing__(self, url: str) -> Replica:
        return self.setdefault(url, Replica())

    def choose(self, urls: Sequence[str], avoided: Collection[str]) -> str:
        """Return the replica with the fewest callers, among the usable ones if there are any.

        Ties are broken by chance, so that the workers of a fleet do not all begin with the same one.
        """
        url = min(urls, key=lambda it: (it in avoided, not self[it].takes_callers, self[it].callers, random.random()))
        if self[url].down_since:
            self[url].put_off_trial()
        return url
