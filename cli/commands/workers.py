"""The commands that start workers."""

from typing import Any

import click

from .options import COUNT, SECONDS, combined, out, redis

worker_options = combined(
    redis,
    click.option(
        "--lease",
        type=click.FloatRange(min=0.5, max=10**6),
        default=30,
        metavar="SECONDS",
        help="Other workers take over this worker's work after this long without a heartbeat. Default: 30.",
    ),
    click.option(
        "--drain",
        type=SECONDS,
        default=25,
        metavar="SECONDS",
        help="Time allowed to finish work after SIGTERM. Default: 25.",
    ),
    click.option("--run", "only", metavar="RUN", help="Serve only this run, or several with commas between them."),
    click.option("--log-format", type=click.Choice(["text", "json"]), default="text"),
    click.option("--log-level", type=click.Choice(["info", "warning", "error"]), default="info"),
    click.option("--metrics-port", type=click.IntRange(0, 65535), metavar="PORT", help="Serve metrics and probes."),
    click.option(
        "--metrics-host",
        default="127.0.0.1",
        metavar="HOST",
        help="The address to serve metrics on. Default: 127.0.0.1.",
    ),
    click.option("--supervised", is_flag=True, hidden=True, help="Stop when stdin closes."),
)

commands = click.Group()


@commands.group()
def worker() -> None:
    """Start a worker for one stage. Any number of each can share one Redis."""


@worker.command()
@click.option("--concurrency", type=COUNT, default=32, metavar="N", help="Rollouts to run at once. Default: 32.")
@click.option("--queue", default="rollouts", metavar="NAME", help="The queue to take jobs from. Default: rollouts.")
@click.option(
    "--max-recorded",
    type=COUNT,
    metavar="MIB",
    help="What all its live rollouts may record together. Default: an eighth of the host's memory.",
)
@worker_options
def session(**options: Any) -> int:
    """Run agents on queued rollouts."""
    from ..workers import session

    return session(**options)


@worker.command()
@click.option("--concurrency", type=COUNT, default=64, metavar="N", help="Traces scored at once. Default: 64.")
@click.option(
    "--processes",
    type=COUNT,
    default=8,
    metavar="N",
    help="Processes for reward code; more are started while calls are slow. Default: 8.",
)
@worker_options
def scorer(**options: Any) -> int:
    """Score finished rollouts."""
    from ..workers import scorer

    return scorer(**options)


@worker.command()
@out
@worker_options
def sink(**options: Any) -> int:
    """Write traces to disk."""
    from ..workers import sink

    return sink(**options)
