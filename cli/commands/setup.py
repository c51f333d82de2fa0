"""The commands that set up and check a project, an agent or a host."""

from pathlib import Path
from typing import Any

import click

from ..overrides import ConfigCommand
from .options import LocalPath, as_json, out, redis

commands = click.Group()


@commands.command()
@click.argument("folder", type=LocalPath(file_okay=False, path_type=Path), default=".", metavar="[DIR]")
@click.option(
    "--agent",
    type=click.Choice(["bash", "acp"]),
    default="bash",
    help="With acp, also write a starter agent that uses the official ACP SDK. Default: bash, the built-in agent.",
)
def init(**options: Any) -> int:
    """Write a starter config, tasks and a reward, ready to run."""
    from ..init import init

    return init(**options)


@commands.command(cls=ConfigCommand)
@click.argument("config", required=False)
@redis
def doctor(**options: Any) -> int:
    """Check Redis, runtimes and agents. With a CONFIG, start its agent and call its model."""
    from ..doctor import doctor

    return doctor(**options)


@commands.command()
@click.argument("engine", type=click.Choice(["docker", "podman"]), required=False)
@click.option("--remove", is_flag=True, help="Remove them, except those that a container is using.")
def images(**options: Any) -> int:
    """List the container images that rollstream has built or pulled on this host."""
    from ..images import images

    return images(**options)


@commands.command(cls=ConfigCommand)
@click.argument("config", metavar="RUNTIME|CONFIG")
@click.option("--run", "only", metavar="RUN", help="Only this run's boxes.")
@click.option("--remove", is_flag=True, help="Remove them, even those in use.")
def boxes(**options: Any) -> int:
    """List the boxes that rollstream has at Prime, at Modal or in a Kubernetes namespace."""
    from ..boxes import boxes

    return boxes(**options)


@commands.command(cls=ConfigCommand)
@click.argument("config")
@click.option("--task", "task_id", required=True, metavar="ID", help="The task whose box to boot.")
@out
@click.argument("command", nargs=-1, metavar="[-- COMMAND]")
def debug(**options: Any) -> int:
    """Open a task's box with no agent. Run a command or a shell in it, then verify."""
    from ..debug import debug

    return debug(**options)


@commands.group()
def harness() -> None:
    """List, install and check agents."""


@harness.command("list")
@as_json
def list_harnesses(**options: Any) -> int:
    """Show which harnesses are installed, and how well each has been tested."""
    from ..harness import list_harnesses

    return list_harnesses(**options)


@harness.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
def install(**options: Any) -> int:
    """Install a preset's tested version into this host's cache."""
    from ..harness import install

    return install(**options)


@harness.command(cls=ConfigCommand)
@click.argument("config", metavar="ID|CONFIG")
@as_json
def check(**options: Any) -> int:
    """Run an agent through two turns, a tool call and a cancel, and check its messages against ACP."""
    from ..harness import check

    return check(**options)
