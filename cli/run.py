"""`rollstream run`"""

import logging
import shlex
import signal
from collections.abc import Mapping
from pathlib import Path

from ..pipeline.files.base import Location
from ..pipeline.files.opening import open_files
from ..pipeline.producer import Plan
from ..pipeline.results.folder import RunFolder
from ..workers import run as run_locally
from ..workers.local.checks import check_out_folder, check_settings
from .dry_run import check_and_show
from .exits import Exit, exit_status
from .logs import set_up_logging
from .progress import ProgressDisplay
from .report import headline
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
        plan = Plan.load(config, overrides)
        check_settings(plan, say)
        check_out_folder(plan, open_files(out))
        return check_and_show(plan)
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
    folder = RunFolder(open_files(out) / figures["run"])
    show(f"{headline(figures)}\nTraces: {folder.traces_path}")
    reader = shlex.join(["rollstream", "show", str(folder.path), *(["--errors"] if figures["errors"] else [])])
    browser = shlex.join(["rollstream", "dashboard", *([] if out == Path("runs") else [str(out)])])
    say(f"Read them with `{reader}` or `{browser}`.")
    failures, reason = figures["errors"] + figures["cancelled"], progress.latest["stopped_because"]
    if not progress.latest["done"]:
        return Exit.FAILURES  # The run has stopped, and a note has said why.
    if failures:
        if reason:
            say(reason)
        say(f"Add --retry-errors to rerun the {failures} rollouts that have no score.")
    return exit_status(failures, figures["reward"]["mean"], fail_under)
