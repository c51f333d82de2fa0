"""The commands that show results."""

from pathlib import Path
from typing import Any

import click

from .options import FOLDER, LocalPath, as_json, redis

commands = click.Group()


@commands.command()
@click.argument("folder", type=FOLDER, metavar="DIR/RUN")
@click.argument("others", type=FOLDER, metavar="[DIR/RUN]...", nargs=-1)
@click.option("--by", metavar="COLUMN", help="Split by a column of the tasks.")
@as_json
@click.option("--html", type=LocalPath(dir_okay=False, path_type=Path), help="Also write a page that opens offline.")
def report(**options: Any) -> int:
    """Print a run's statistics, compare two runs, or rank more or a sweep's."""
    from ..report import report

    return report(**options)


@commands.command()
@click.argument("folder", type=FOLDER, metavar="DIR/RUN")
@click.argument("rollout", required=False)
@click.option("--errors", is_flag=True, help="Show only rollouts that failed or were cancelled.")
@click.option("--flagged", metavar="SCAN", help="Show only rollouts that this scan flagged (model-labelled).")
@click.option("--full", is_flag=True, help="Do not shorten long texts.")
def show(**options: Any) -> int:
    """Print the transcripts of one rollout, one task or a whole run."""
    from ..show import show

    return show(**options)


@commands.command()
@click.argument("folder", type=FOLDER, default="runs", metavar="[DIR]")
@redis
@click.option("--port", type=click.IntRange(0, 65535), default=8700, help="Default: 8700. 0 picks a free port.")
@click.option("--host", default="127.0.0.1", help="The address to listen on, as in a container. Default: 127.0.0.1.")
def dashboard(**options: Any) -> int:
    """Serve read-only web pages of runs. It shows those in DIR and in Redis, and has no login."""
    from ..dashboard.server import dashboard

    return dashboard(**options)
