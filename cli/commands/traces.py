"""The commands that go through a run's stored traces."""

from pathlib import Path
from typing import Any

import click

from .options import FOLDER, LocalPath

commands = click.Group()


@commands.command()
@click.argument("folder", type=FOLDER, metavar="DIR/RUN")
@click.option("--format", "kind", type=click.Choice(["verifiers", "atif", "messages", "parquet"]), required=True)
@click.option("--out", type=LocalPath(path_type=Path), required=True, help="The file to create; for atif, a folder.")
@click.option("--min-reward", type=float, metavar="REWARD", help="Export only rollouts that scored at least this.")
def export(**options: Any) -> int:
    """Write a run's traces in another program's format."""
    from ..export import export

    return export(**options)


@commands.command()
@click.argument("folder", type=FOLDER, metavar="DIR/RUN")
@click.option("--config", metavar="FILE", help="Take the rewards and metrics from this file.")
@click.option("--out", type=FOLDER, required=True, metavar="DIR", help="The new run goes in DIR/RUN.")
@click.option("--fresh", is_flag=True, help="If DIR/RUN already exists under --out, move it aside.")
def replay(**options: Any) -> int:
    """Score saved traces again, with no agent or Redis."""
    from ..replay import replay

    return replay(**options)
