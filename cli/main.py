"""The commands and their options. Each imports its implementation when it runs, so that light ones start quickly."""

import gc
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ..configs.errors import UsageError
from .exits import Exit
from .overrides import ConfigCommand
from .terminal import say

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _options(*options: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


FOLDER = click.Path(file_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)
SECONDS = click.FloatRange(min=0, max=10**6)

redis = click.option("--redis", "url", metavar="URL", envvar="REDIS_URL", help="Default: $REDIS_URL.")
out = click.option("--out", type=FOLDER, default="runs", metavar="DIR", help="Where runs' folders go. Default: runs.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
config_options = _options(
    click.argument("config"),
    redis,
    click.option("--fresh", is_flag=True, help="Start over under the same name. An old folder is moved aside."),
    click.option("--dry-run", is_flag=True, help="Check the config and the tasks, and print the resolved config."),
)
worker_options = _options(
    redis,
    click.option(
        "--lease",
        type=click.FloatRange(min=0.5, max=10**6),
        default=30,
        metavar="SECONDS",
        help="How long this worker may be silent before others take its work. Default: 30.",
    ),
    click.option(
        "--drain", type=SECONDS, default=25, metavar="SECONDS", help="Time to finish in on SIGTERM. Default: 25."
    ),
    click.option("--run", "only", metavar="RUN", help="Serve this run alone."),
    click.option("--log-format", type=click.Choice(["text", "json"]), default="text"),
    click.option("--log-level", type=click.Choice(["info", "warning", "error"]), default="info"),
    click.option("--metrics-port", type=click.IntRange(0, 65535), metavar="PORT", help="Serve Prometheus metrics."),
    click.option("--metrics-host", default="127.0.0.1", metavar="HOST", help="Default: 127.0.0.1."),
    click.option("--supervised", is_flag=True, hidden=True, help="Stop when stdin ends."),
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="rollstream")
def cli() -> None:
    """Run AI agents on tasks, and get one scored trace for each attempt. Try: rollstream run demo"""


@cli.command(cls=ConfigCommand)
@config_options
@out
@click.option("--retry-errors", is_flag=True, help="Also run again what failed or was cancelled.")
@click.option("--fail-under", type=float, metavar="MEAN", help="Exit with 3 if the mean reward is lower.")
@click.option("--workers", type=COUNT, default=1, metavar="N", help="Processes that share the live sessions.")
def run(**options: Any) -> int:
    """Run all four stages on this machine. The same command again resumes."""
    from .run import run

    return run(**options)


@cli.command(cls=ConfigCommand)
@config_options
@click.option("--wait", is_flag=True, help="Show progress until every result is on disk.")
@click.option("--resume", type=FOLDER, metavar="DIR/RUN", help="Reuse the results in this folder.")
def submit(**options: Any) -> int:
    """Enqueue a run for the workers. It adds only what is missing."""
    from .submit import submit

    return submit(**options)


@cli.group()
def worker() -> None:
    """Start a worker of one stage. Any number of each can serve one Redis."""


@worker.command()
@click.option("--concurrency", type=COUNT, default=32, metavar="N", help="Live sessions. Default: 32.")
@click.option("--queue", default="rollouts", metavar="NAME", help="Default: rollouts.")
@worker_options
def session(**options: Any) -> int:
    """Hold live agent sessions."""
    from .workers import session

    return session(**options)


@worker.command()
@click.option("--concurrency", type=COUNT, default=64, metavar="N", help="Traces scored at once. Default: 64.")
@click.option(
    "--processes", type=COUNT, default=8, metavar="N", help="For reward code; more while calls are slow. Default: 8."
)
@worker_options
def scorer(**options: Any) -> int:
    """Score finished rollouts."""
    from .workers import scorer

    return scorer(**options)


@worker.command()
@out
@worker_options
def sink(**options: Any) -> int:
    """Write traces to disk."""
    from .workers import sink

    return sink(**options)


@cli.command()
@click.argument("run", required=False)
@as_json
@redis
def status(**options: Any) -> int:
    """Show runs, workers and each stage's backlog."""
    from .watch import status

    return status(**options)


@cli.command()
@click.argument("run")
@redis
def tail(**options: Any) -> int:
    """Follow a run's events until it is done."""
    from .watch import tail

    return tail(**options)


@cli.command()
@click.argument("run")
@redis
def cancel(**options: Any) -> int:
    """Stop a run. What has no result yet is recorded as cancelled."""
    from .control import cancel

    return cancel(**options)


@cli.command()
@click.argument("run")
@redis
def retry(**options: Any) -> int:
    """Run again the rollouts that failed or were cancelled."""
    from .control import retry

    return retry(**options)


@cli.command()
@click.argument("folder", type=FOLDER, metavar="DIR/RUN")
@click.argument("second", type=FOLDER, metavar="[DIR/RUN]", required=False)
@click.option("--by", metavar="COLUMN", help="Split by a column of the tasks.")
@as_json
def report(**options: Any) -> int:
    """Print a run's statistics, or compare a second run with it."""
    from .report import report

    return report(**options)


@cli.command()
@click.argument("folder", type=FOLDER, metavar="DIR/RUN")
@click.option("--config", metavar="FILE", help="Take the rewards and metrics from this file.")
@click.option("--out", type=FOLDER, required=True, metavar="DIR", help="The new run goes in DIR/RUN.")
def replay(**options: Any) -> int:
    """Score saved traces again, with no agent or Redis."""
    from .replay import replay

    return replay(**options)


def main() -> None:
    try:
        code = cli.main(prog_name="rollstream", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        code = Exit.USAGE
    except click.Abort:
        code = Exit.INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = Exit.OK
    except (UsageError, OSError) as error:
        say(f"error: {error}")
        code = Exit.USAGE
    # Nothing is left to free, and a last collection over all that we imported takes a fifth of a second.
    gc.freeze()
    sys.exit(code)
