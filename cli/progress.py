"""Shows a run's progress: as a bar on a terminal, and as plain lines anywhere else."""

import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

from .formatting import counted
from .terminal import dollars, one_line, printable, say

if TYPE_CHECKING:
    from rich.progress import Progress

FIRST_LINE_SECONDS, LINE_SECONDS = 1, 5
HOLD_CHARACTERS = 240

Counts = dict[str, Any]


def _results(counts: Counts) -> int:
    return counts["scored"] + counts["errors"] + counts["cancelled"]


def _is_held(counts: Counts) -> bool:
    return bool(counts["held_because"])


class ProgressDisplay:
    """Use it with `with`, and pass its `update` as `on_progress`. It shows nothing before the first update."""

    def __init__(self) -> None:
        self.latest: Counts = {}
        self._started = self._line_due = self._said_at = 0.0
        self._results_at_start = 0
        self._bar: Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def update(self, counts: Counts) -> None:
        now = time.monotonic()
        if not self.latest:
            self._started, self._line_due, self._results_at_start = now, now + FIRST_LINE_SECONDS, _results(counts)
            self._bar = _start_bar() if sys.stderr.isatty() else None
        if self.latest and _is_held(counts) and not _is_held(self.latest):
            self._line_due = min(self._line_due, self._said_at + FIRST_LINE_SECONDS)
        self.latest = counts
        text = self._describe(now - self._started)
        if bar := self._bar:
            bar.update(bar.task_ids[0], total=counts["total"], completed=_results(counts), description=text)
            bar.refresh()
        elif counts["done"] or now >= self._line_due:
            self._said_at, self._line_due = now, now + LINE_SECONDS
            say(text)

    def _describe(self, seconds: float) -> str:
        counts, results = self.latest, _results(self.latest)
        parts = [f"{results}/{counts['total']}", f"{counts['running']} running", counted(counts["errors"], "error")]
        if counts["cancelled"]:
            parts.append(f"{counts['cancelled']} cancelled")
        if counts["mean_reward"] is not None:
            parts.append(f"mean reward {counts['mean_reward']:.3f}")
        if (gained := results - self._results_at_start) > 0 and not counts["done"]:
            parts.append(f"ETA {timedelta(seconds=round(seconds / gained * (counts['total'] - results)))}")
        if (cost := counts["cost"])["usd"] is not None:
            has_estimate = cost["projected_usd"] and not counts["done"]
            parts.append(dollars(cost["usd"]) + (f" of about {dollars(cost['projected_usd'])}" if has_estimate else ""))
        if hold := counts["held_because"] or (not counts["done"] and counts["stopped_because"]):
            parts.append(printable(one_line(hold, HOLD_CHARACTERS)))
        return ", ".join(parts)


def _start_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.table import Column

    columns = (
        BarColumn(bar_width=24),
        TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
    )
    bar = Progress(*columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False)
    bar.start()
    bar.add_task("")
    return bar
