"""`rollstream report --html`: one page that needs no server, network or script."""

import asyncio
import itertools
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from markupsafe import Markup

from ...configs.errors import UsageError
from ...pipeline.results.findings import Finding, read_findings
from ...pipeline.results.folder import read_seats
from ...pipeline.results.leaderboard import leaderboard
from ...pipeline.results.report import Report
from ..report_text import headline
from . import charts
from .rendering import fill, fill_briefly
from .results import Results
from .sample import Choice, choose

MAX_TRANSCRIPTS = 60
MAX_TRANSCRIPT_BYTES, MAX_ALL_BYTES = 250_000, 5_000_000
TEXT_LIMITS = (6000, 1000, 200)
"""The lengths to which a transcript's texts are cut, tried in turn until it fits."""
STYLES = ("style.css", "rollout.css", "board.css")


class _Transcript(NamedTuple):
    anchor: str
    choice: Choice
    html: Markup


class _Links:
    def __init__(self, names: list[str], transcripts: Mapping[str, list[_Transcript]]) -> None:
        self._names, each = names, list(itertools.chain(*transcripts.values()))
        self._tasks = {(it.choice.run, it.choice.row.task): f"#{it.anchor}" for it in reversed(each)}
        self._rollouts = {(it.choice.run, it.choice.row.id): f"#{it.anchor}" for it in each}

    def run(self, name: str) -> str:
        return f"#run-{self._names.index(name) + 1}"

    def task(self, name: str, task: str) -> str | None:
        return self._tasks.get((name, task))

    def rollout(self, name: str, rollout: str) -> str | None:
        return self._rollouts.get((name, rollout))


def _check_target(path: Path) -> None:
    """Raise UsageError if writing the page would replace a file that is not a page."""
    if path.exists() and not path.is_file():
        raise UsageError(f"--html: {path} is not a plain file; give a file's name, such as report.html")
    if path.exists() and path.suffix.lower() not in (".html", ".htm") and path.stat().st_size:
        raise UsageError(f"--html: {path} exists and is not a page; give another name, such as report.html")


def write_report(path: Path, reports: Mapping[str, Report], figures: dict[str, Any]) -> None:
    """`figures` are what `report --json` prints for these runs."""
    _check_target(path)
    board = figures if "task_sets" in figures else leaderboard([it.entry(name) for name, it in reports.items()])
    names = list(reports)
    reports = {run["name"]: reports[run["name"]] for run in board["runs"]}
    results = {name: _read(report) for name, report in reports.items()}
    transcripts = _transcripts(reports, results)
    runs = [
        {
            "name": name,
            "spec": report.spec,
            "figures": (its := report.figures()),
            "headline": headline(its | {"errors_by_cause": []}).splitlines()[1:],
            "rewards": charts.reward_bars(results[name].rows.values()),
            "transcripts": transcripts[name],
        }
        for name, report in reports.items()
    ]
    styles = "".join((Path(__file__).with_name("static") / name).read_text() for name in STYLES)
    page = fill(
        "report.html",
        board=board,
        comparison=figures if "difference" in figures else None,
        names=names,
        runs=runs,
        links=_Links(list(reports), transcripts),
        styles=Markup(styles),
        version=version("rollstream"),
        written_at=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".report-", dir=path.parent) as staging:
        (draft := Path(staging, "page")).write_text(page, encoding="utf-8")
        draft.replace(path)


def _read(report: Report) -> Results:
    asyncio.run((results := Results(report.spec)).read_folder(report.folder.files))
    return results


def _transcripts(reports: Mapping[str, Report], results: Mapping[str, Results]) -> dict[str, list[_Transcript]]:
    scans = {name: read_findings(report.folder, report.spec.uid) for name, report in reports.items()}
    found, size = defaultdict[str, list[_Transcript]](list), 0
    for number, choice in enumerate(itertools.islice(choose(results, scans), MAX_TRANSCRIPTS), 1):
        assert not isinstance(choice.row.place, str)
        lines = results[choice.run].read_lines(reports[choice.run].folder.files, choice.row.place)
        html = _render(f"t{number}", lines, choice, scans[choice.run])
        if (size := size + len(html.encode())) > MAX_ALL_BYTES:
            break
        found[choice.run].append(_Transcript(f"t{number}", choice, Markup(html)))
    return found


def _render(anchor: str, lines: bytes, choice: Choice, scans: dict[str, dict[str, Finding]]) -> str:
    values = {"anchor": anchor, "scans": scans, "seats": read_seats(lines, f"{choice.run}, rollout {choice.row.id}")}
    for limit in TEXT_LIMITS:
        html = fill_briefly("report_transcript.html", limit, limit == TEXT_LIMITS[0], with_steps=True, **values)
        if len(html.encode()) <= MAX_TRANSCRIPT_BYTES:
            return html
    return fill_briefly("report_transcript.html", TEXT_LIMITS[1], False, with_steps=False, **values)
