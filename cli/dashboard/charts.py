"""Computes the bars of a run's charts."""

import math
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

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


def reward_bars(rows: Collection[Row]) -> list[Bar]:
    counts = Counter(row.reward for row in rows if row.reward is not None)
    values = sorted(counts)
    if len(values) <= MAX_DISTINCT_VALUES:
        return [Bar(f"{value:.3g}", counts[value], bounds=(value, value)) for value in values]
    low, width = values[0], values[-1] / BINS - values[0] / BINS
    bars = [Bar(f"{low + index * width:.3g}", 0) for index in range(BINS)]
    for value in values:
        bar = bars[min(BINS - 1, int((value - low) / width)) if width else 0]
        bar.count, bar.bounds = bar.count + counts[value], (bar.bounds[0] if bar.bounds else value, value)
    return bars


def throughput_bars(rows: Collection[Row]) -> tuple[str, list[Bar]]:
    """Return the length of a time step as text, and a bar for each step with the rollouts that ended in it."""
    ends = [row.ended for row in rows if row.ended]
    if not ends:
        return "", []
    first, last = min(ends), max(ends)
    step = next((step for step in STEPS if (last - first) / step < MAX_STEPS), max(STEPS))
    start = max(first // step, last // step - MAX_STEPS) * step
    clock = "%H:%M:%S" if step < 60 else "%H:%M" if step < 3600 else "%d %b %H:%M"
    steps = range(math.floor((last - start) / step) + 1)
    bars = [Bar(time.strftime(clock, time.localtime(start + index * step)), 0) for index in steps]
    for row in rows:
        if row.ended >= start:
            bar = bars[int((row.ended - start) / step)]
            bar.count += 1
            bar.failed += row.status != "scored"
    return STEPS[step], bars
