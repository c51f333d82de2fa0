"""Computes the bars of a run's charts."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from ..formatting import number
from .results import Row

MAX_DISTINCT_VALUES = 12
BINS = 20
MAX_STEPS = 48
STEPS = {
    **{count: f"{count} s" for count in (1, 2, 5, 10, 30)},
    **{60 * count: f"{count} min" for count in (1, 2, 5, 10, 30)},
    **{3600 * count: f"{count} h" for count in (1, 3, 12, 24, 168)},
}


@dataclass
class Bar:
    label: str
    count: int
    failed: int = 0
    bounds: tuple[float, float] | None = None
    """The lowest and highest reward that the bar covers."""

    @property
    def title(self) -> str:
        return " to ".join(dict.fromkeys(map(number, self.bounds))) if self.bounds else self.label


def reward_bars(rows: Collection[Row]) -> list[Bar]:
    counts = Counter(row.reward for row in rows if row.reward is not None)
    values = sorted(counts)
    # Rewards that are written alike, such as 0.3 and 0.1 + 0.2, share a bar.
    alike = itertools.islice(itertools.groupby(values, number), MAX_DISTINCT_VALUES + 1)
    if len(groups := [(label, list(same)) for label, same in alike]) <= MAX_DISTINCT_VALUES:
        return [Bar(label, sum(counts[it] for it in same), bounds=(same[0], same[-1])) for label, same in groups]
    low, width = values[0], values[-1] / BINS - values[0] / BINS
    decimals = 1 - math.floor(math.log10(width)) if width else 0
    bars = [Bar(number(round(low + index * width, decimals)), 0) for index in range(BINS)]
    for value in values:
        bar = bars[min(BINS - 1, int((value - low) / width)) if width else 0]
        bar.count, bar.bounds = bar.count + counts[value], (bar.bounds[0] if bar.bounds else value, value)
    return bars


def endings(rows: Collection[Row]) -> Counter[tuple[int, bool]]:
    """Count the rollouts by the second in which they ended, and by whether they lack a score."""
    return Counter((int(row.ended), row.status != "scored") for row in rows if row.ended)


def throughput_bars(ends: Counter[tuple[int, bool]], until: float = 0) -> tuple[str, list[Bar]]:
    """Return the length of a time step as text, and a bar for each step with the rollouts that ended in it.

    The bars go on to `until`, so that a run in which nothing ends any more shows that.
    """
    if not ends:
        return "", []
    first, last = min(ends)[0], max(max(ends)[0], int(until))
    step = next((step for step in STEPS if (last - first) / step < MAX_STEPS), max(STEPS))
    start = max(first // step, last // step - MAX_STEPS) * step
    clock = "%H:%M:%S" if step < 60 else "%H:%M" if step < 3600 else "%d %b %H:%M"
    bars = [Bar(time.strftime(clock, time.localtime(moment)), 0) for moment in range(start, last + 1, step)]
    for (second, has_failed), count in ends.items():
        if second >= start:
            bar = bars[(second - start) // step]
            bar.count += count
            bar.failed += count * has_failed
    return STEPS[step], bars
