"""The commands that start, watch and control runs."""

from typing import Any

import click

from ..overrides import ConfigCommand
from .options import COUNT, FOLDER, as_json, config_options, out, redis

# A copy of the types in schemas/event.py. Importing that package would load pydantic, which is slow.
EVENT_TYPES = (
    *("rollout.started", "turn.started", "update", "meta", "model.call", "turn.ended"),
    *("rollout.completed", "rollout.retried", "rollout.scored"),
)

commands = click.Group()


@commands.command(cls=ConfigCommand)
@config_options
@out
@click.option("--retry-errors", is_flag=True, help="Also rerun the rollouts that failed or were cancelled.")
@click.option("--fail-under", type=float, metavar="MEAN", help="Exit with 3 if the mean reward is lower.")
@click.option(
    "--workers", type=COUNT, default=1, metavar="N", help="Divide the live sessions among N processes. Default: 1."
)
def run(**options: Any) -> int:
    """Run all four stages on this machine. Repeat the command to resume."""
    from ..run import run

    return run(**options)


@commands.command(cls=ConfigCommand)
@config_options
@click.option("--wait", is_flag=True, help="Show progress until every result is on disk.")
@click.option("--resume", type=FOLDER, metavar="DIR/RUN", help="Reuse the results in this folder.")
def submit(**options: Any) -> int:
    """Enqueue a run for the workers. Only missing rollouts are added."""
    from ..submit import submit

    return submit(**options)


@commands.command("serve-env")
@click.argument("config")
@click.option("--address", default="tcp://127.0.0.1:5000", help="Where to listen. Default: tcp://127.0.0.1:5000.")
@redis
@click.option("--fresh", is_flag=True, help="Start over under the same name.")
def serve_env(**options: Any) -> int:
    """Run the rollouts that prime-rl asks for, as an env server of verifiers does."""
    from ..serve_env import serve_env

    return serve_env(**options)


@commands.command()
@click.argument("run", required=False)
@as_json
@redis
def status(**options: Any) -> int:
    """Show runs, workers and each stage's backlog."""
    from ..watch import status

    return status(**options)


@commands.command()
@click.argument("run")
@click.option(
    "--rollout", "rollouts", multiple=True, metavar="ID", help="Show only the events of this rollout or group."
)
@click.option(
    "--type",
    "types",
    multiple=True,
    type=click.Choice(EVENT_TYPES),
    metavar="TYPE",
    help="Show only events of this type.",
)
@as_json
@redis
def tail(**options: Any) -> int:
    """Follow a run's events until it is done."""
    from ..watch import tail

    return tail(**options)


@commands.command()
@click.argument("run")
@redis
@click.option("--wait", is_flag=True, help="Return only when no call is in flight.")
@click.option("--abort", is_flag=True, help="Drop the calls in flight. They are made again after `unpause`.")
def pause(**options: Any) -> int:
    """Hold a run's model calls, and start no more of its rollouts."""
    from ..control import pause

    return pause(**options, paused=True)


@commands.command()
@click.argument("run")
@redis
@click.option("--policy-version", type=int, metavar="N", help="The version of the weights that later calls get.")
def unpause(**options: Any) -> int:
    """Let a paused run go on."""
    from ..control import pause

    return pause(**options, paused=False)


@commands.command()
@click.argument("run")
@redis
def cancel(**options: Any) -> int:
    """Stop a run. Rollouts with no result yet are recorded as cancelled."""
    from ..control import cancel

    return cancel(**options)


@commands.command()
@click.argument("run")
@click.option("--task", "tasks", multiple=True, metavar="ID", help="Only this task's rollouts. It may be a glob.")
@redis
def retry(**options: Any) -> int:
    """Rerun the rollouts that failed or were cancelled."""
    from ..control import retry

    return retry(**options)


@commands.command()
@click.argument("run")
@redis
def forget(**options: Any) -> int:
    """Free a finished run's keys in Redis. Its folder stays."""
    from ..control import forget

    return forget(**options)


@commands.command()
@click.argument("run")
@click.argument("feed")
@redis
def drop(**options: Any) -> int:
    """Stop keeping results for a feed whose reader will not return."""
    from ..control import drop

    return drop(**options)
