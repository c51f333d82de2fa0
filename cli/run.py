"""`rollstream run`"""

import logging
import shlex
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..pipeline.files.base import Location
from ..pipeline.files.opening import open_files
from ..pipeline.results.folder import RunFolder
from ..pipeline.sweep import Plans
from ..workers import run as run_locally
from ..workers.local.checks import check_out_folder, check_settings
from .dry_run import check_and_show
from .exits import Exit, exit_status
from .formatting import counted
from .leaderboard import describe_leaderboard
from .logs import set_up_logging
from .progress import ProgressDisplay
from .report_text import headline
from .startup import prepare_for_children
from .terminal import say, show


def run(
    config: str,
    overrides: Mapping[str, str],
    url: str | None,
    out: Location,
    fresh: bool,
    dry_run: bool,
    retry_errors: bool,
    fail_under: float | None,
    workers: int,
) -> int:
    set_up_logging()
    # Do not log each failed rollout: the summary at the end lists the failures by cause.
    for stage in ("session", "scorer"):
        logging.getLogger(f"rollstream.workers.{stage}").setLevel(logging.ERROR)
    if dry_run:
        plans = Plans.load(config, overrides)
        check_settings(plans, say)
        for plan in plans.runs:
            check_out_folder(plan, open_files(out))
        return check_and_show(plans)
    prepare_for_children()
    # Both signals raise KeyboardInterrupt, even where a shell started this command with SIGINT ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        with ProgressDisplay() as progress:
            figures = run_locally(
                config,
                out,
                url,
                fresh,
                overrides=overrides,
                retry_errors=retry_errors,
                workers=workers,
                on_progress=progress.update,
                on_note=say,
            )
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    counts = progress.latest
    means = _show_sweep(figures, counts, out) if "sweep" in counts else _show_run(figures, out)
    if not counts["done"]:
        return Exit.FAILURES  # A run has stopped, and a note has said why.
    if failures := counts["errors"] + counts["cancelled"]:
        if reason := counts["stopped_because"]:
            say(reason)
        say(f"Add --retry-errors to rerun the {counted(failures, 'rollout')} without a score.")
    for name, reason in figures.get("not_run", {}).items():
        say(f"Not run: {name}: {reason}")
    return max(exit_status(failures + len(figures.get("not_run", ())), mean, fail_under) for mean in means)


def _show_run(figures: dict[str, Any], out: Location) -> list[float | None]:
    """Return the mean reward."""
    folder = RunFolder(open_files(out) / figures["run"])
    show(f"{headline(figures)}\nTraces: {folder.traces_path}")
    reader = shlex.join(["rollstream", "show", str(folder.path), *(["--errors"] if figures["errors"] else [])])
    say(f"Read them with `{reader}` or `{_dashboard_command(out)}`.")
    return [figures["reward"]["mean"]]


def _show_sweep(figures: dict[str, Any], counts: dict[str, Any], out: Location) -> list[float | None]:
    """Return the mean reward of each run that the config has now."""
    show(describe_leaderboard(figures))
    place = open_files(out) / counts["sweep"]
    # An ordinary run may have the sweep's name.
    runs = shlex.quote(str(place)) + ("-*" if RunFolder(place).files.exists() else "")
    say(f"For a page, use `rollstream report {runs} --html {counts['sweep']}.html` or `{_dashboard_command(out)}`.")
    names = {run["run"] for run in counts["runs"]}
    return [run["reward"]["mean"] for run in figures["runs"] if run["run"] in names]


def _dashboard_command(out: Location) -> str:
    return shlex.join(["rollstream", "dashboard", *([] if out == Path("runs") else [str(out)])])
