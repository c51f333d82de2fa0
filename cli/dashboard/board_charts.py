"""Places the marks of a leaderboard's charts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..conclusions import Figures
from ..formatting import number
from ..terminal import dollars

LEFT, RIGHT, TOP, BOTTOM = 44, 388, 14, 222
SHADES = 5
LOG_RATIO = 20
MAX_TASKS, MAX_CELLS = 300, 6000


@dataclass
class Point:
    row: int
    run: Figures
    x: float
    y: float
    interval: list[float]
    title: str


@dataclass
class Scatter:
    measure: str
    points: list[Point]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    is_log: bool
    left_out: int


def share(value: float, bounds: Sequence[float]) -> float:
    """Return how far the value is from the worst reward to the best, from 0 to 1."""
    return (value - bounds[0]) / ((bounds[1] - bounds[0]) or 1)


def shade(value: float, bounds: Sequence[float]) -> int:
    """Only the worst reward has the first shade, and only the best has the last."""
    part = share(value, bounds)
    return SHADES if part >= 1 else math.ceil(part * (SHADES - 1))


def reward_against_cost(runs: Sequence[Figures], bounds: Sequence[float]) -> Scatter | None:
    """Plot the mean against the cost of a rollout or, if fewer than two prices are known, against its tokens."""
    ranked = [(row, run) for row, run in enumerate(runs, 1) if run["rank"]]
    for key, measure, write in (("usd", "cost", dollars), ("tokens", "tokens", "{:,.0f}".format)):
        known = [(row, run, amount) for row, run in ranked if (amount := run["per_rollout"][key]) is not None]
        if len(known) > 1 and any(amount for _, _, amount in known):
            place, ticks, is_log = _axis([amount for _, _, amount in known])

            def height(value: float) -> float:
                return round(BOTTOM - (BOTTOM - TOP) * share(value, bounds), 1)

            points = [
                Point(
                    row,
                    run,
                    place(amount),
                    height(run["reward"]["mean"]),
                    [height(end) for end in run["reward_interval"] or ()],
                    f"{run['name']}: {number(run['reward']['mean'])} for {write(amount)}",
                )
                for row, run, amount in known
            ]
            levels = [bounds[0] + (bounds[1] - bounds[0]) * quarter / 4 for quarter in range(5)]
            x_ticks = [(place(tick), f"${number(tick)}" if key == "usd" else write(tick)) for tick in ticks]
            y_ticks = [(height(level), f"{level:.3g}") for level in levels]
            return Scatter(measure, points, x_ticks, y_ticks, is_log, len(ranked) - len(known))
    return None


def _axis(amounts: Sequence[float]) -> tuple[Callable[[float], float], list[float], bool]:
    """Return where each amount goes, the amounts to label, and whether the scale is logarithmic."""
    least, most, width = min(amounts), max(amounts), RIGHT - LEFT - 24
    if least and most / least > LOG_RATIO:
        first, last = math.floor(math.log10(least)), math.ceil(math.log10(most))
        ticks = [10.0**power for power in range(first, last + 1, 1 + (last - first) // 5)]
        return lambda it: round(LEFT + width * (math.log10(it) - first) / (last - first), 1), ticks, True
    unit = 10 ** math.floor(math.log10(most / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 4 >= most)
    ticks = [step * index for index in range(math.ceil(most / step) + 1)]
    return lambda it: round(LEFT + width * it / ticks[-1], 1), ticks, False


def tasks_shown(runs: Sequence[Figures]) -> int:
    return min(MAX_TASKS, MAX_CELLS // len(runs))
