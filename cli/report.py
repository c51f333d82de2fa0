"""`rollstream report`"""

import json
from collections.abc import Sequence
from pathlib import Path

from ..configs.errors import UsageError
from ..pipeline.files.base import Location
from ..pipeline.results.comparison import compare
from ..pipeline.results.folder import RunFolder
from ..pipeline.results.leaderboard import leaderboard
from ..pipeline.results.report import Report
from ..pipeline.results.sweep_folders import find_sweep_folders
from .exits import Exit
from .leaderboard import describe_leaderboard
from .report_text import describe_comparison, describe_run
from .terminal import say, show


def report(folder: Location, others: Sequence[Location], by: str | None, as_json: bool, html: Path | None) -> int:
    runs, has_sweep = _find_runs([folder, *others])
    if by and (len(runs) > 1 or has_sweep):
        raise UsageError("--by works on a single run; leave it out to compare runs")
    reports = {name: Report(run, by) for name, run in zip(_names(runs), runs, strict=True)}
    if len(runs) > 2 or has_sweep:
        figures = leaderboard([it.entry(name) for name, it in reports.items()])
        text = describe_leaderboard(figures)
    elif len(runs) == 2:
        figures = compare(*reports.values())
        text = describe_comparison(figures, [run.path for run in runs], list(reports))
    else:
        figures = next(iter(reports.values())).figures()
        text = describe_run(figures)
    if html:
        from .dashboard.offline import write_report  # The templates and the web server are slow to import.

        write_report(html, reports, figures)
    show(json.dumps(figures, indent=2) if as_json else text)
    if html:
        say(f"Wrote {html}. It holds transcripts, so read them before you share it.")
    return Exit.OK


def _find_runs(locations: Sequence[Location]) -> tuple[list[RunFolder], bool]:
    """Return the runs' folders, and whether a sweep was named."""
    runs, has_sweep = [], False
    for location in locations:
        folder = RunFolder(location)
        of_sweep = [] if folder.find_spec() else find_sweep_folders(location)
        runs += of_sweep or [folder]
        has_sweep |= bool(of_sweep)
    # Counting a run twice would distort a ranking, while comparing it with itself does no harm.
    different = list({folder.home: folder for folder in runs}.values())
    return (different, True) if has_sweep or len(runs) > 2 else (runs, False)


def _names(runs: Sequence[RunFolder]) -> list[str]:
    """Name each run after its folder, with the whole path where that is needed to tell two apart."""
    short = [folder.files.name for folder in runs]
    names = [str(run.path) if short.count(name) > 1 else name for run, name in zip(runs, short, strict=True)]
    return [f"{name} (again)" if name in names[:index] else name for index, name in enumerate(names)]
