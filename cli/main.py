"""The commands and their options. Each command imports its implementation only when it runs, to start quickly."""

import gc
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ..configs.errors import UsageError
from ..configs.paths import is_s3_url, refuse_unknown_url, refuse_url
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


class _LocalPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        refuse_url(value, param.opts[0] if param else "")
        return super().convert(value, param, ctx)


class _Folder(click.Path):
    """A folder of results, on this machine or in an object store."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        refuse_unknown_url(value)
        return value if is_s3_url(value) else super().convert(value, param, ctx)


FOLDER = _Folder(file_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)
SECONDS = click.FloatRange(min=0, max=10**6)
# A copy of the types in schemas/event.py. Importing that package would load pydantic, which is slow.
EVENT_TYPES = (
    *("rollout.started", "turn.started", "update", "meta", "model.call", "turn.ended"),
    *("rollout.completed", "rollout.retried", "rollout.scored"),
)

redis = click.option("--redis", "url", metavar="URL", envvar="REDIS_URL", help="The Redis server. Default: $REDIS_URL.")
out = click.option(
    "--out", type=FOLDER, default="runs", metavar="DIR", help="A folder or s3:// URL for the runs. Default: runs."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
config_options = _options(
    click.argument("config"),
    redis,
    click.option("--fresh", is_flag=True, help="Start over under the same name. An old folder is moved aside."),
    click.option(
        "--dry-run", is_flag=True, help="Check the config and the tasks. Print the config and the first task."
    ),
)
worker_options = _options(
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
    click.option("--run", "only", metavar="RUN", help="Serve only this run."),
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


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="rollstream")
def cli() -> None:
    """Run AI agents on tasks, and get one scored trace for each attempt. Try: rollstream run demo"""


@cli.command(cls=ConfigCommand)
@config_options
@out
@click.option("--retry-errors", is_flag=True, help="Also rerun the rollouts that failed or were cancelled.")
@click.option("--fail-under", type=float, metavar="MEAN", help="Exit with 3 if the mean reward is lower.")
@click.option(
    "--workers", type=COUNT, default=1, metavar="N", help="Divide the live sessions among N processes. Default: 1."
)
def run(**options: Any) -> int:
    """Run all four stages on this machine. Repeat the command to resume."""
    from .run import run

    return run(**options)


@cli.command(cls=ConfigCommand)
@config_options
@click.option("--wait", is_flag=True, help="Show progress until every result is on disk.")
@click.option("--resume", type=FOLDER, metavar="DIR/RUN", help="Reuse the results in this folder.")
def submit(**options: Any) -> int:
    """Enqueue a run for the workers. Only missing rollouts are added."""
    from .submit import submit

    return submit(**options)


@cli.command("serve-env")
@click.argument("config")
@click.option("--address", default="tcp://127.0.0.1:5000", help="Where to listen. Default: tcp://127.0.0.1:5000.")
@redis
@click.option("--fresh", is_flag=True, help="Start over under the same name.")
def serve_env(**options: Any) -> int:
    """Run the rollouts that prime-rl asks for, as an env server of verifiers does."""
    from .serve_env import serve_env

    return serve_env(**options)


@cli.group()
def worker() -> None:
    """Start a worker for one stage. Any number of each can share one Redis."""


@worker.command()
@click.option("--concurrency", type=COUNT, default=32, metavar="N", help="Rollouts to run at once. Default: 32.")
@click.option("--queue", default="rollouts", metavar="NAME", help="The queue to take jobs from. Default: rollouts.")
@worker_options
def session(**options: Any) -> int:
    """Run agents on queued rollouts."""
    from .workers import session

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
    from .watch import tail

    return tail(**options)


@cli.command()
@click.argument("run")
@redis
@click.option("--wait", is_flag=True, help="Return only when no call is in flight.")
@click.option("--abort", is_flag=True, help="Drop the calls in flight. They are made again after `unpause`.")
def pause(**options: Any) -> int:
    """Hold a run's model calls, and start no more of its rollouts."""
    from .control import pause

    return pause(**options, paused=True)


@cli.command()
@click.argument("run")
@redis
@click.option("--policy-version", type=int, metavar="N", help="The version of the weights that later calls get.")
def unpause(**options: Any) -> int:
    """Let a paused run go on."""
    from .control import pause

    return pause(**options, paused=False)


@cli.command()
@click.argument("run")
@redis
def cancel(**options: Any) -> int:
    """Stop a run. Rollouts with no result yet are recorded as cancelled."""
    from .control import cancel

    return cancel(**options)


@cli.command()
@click.argument("run")
@click.option("--task", "tasks", multiple=True, metavar="ID", help="Only this task's rollouts. It may be a glob.")
@redis
def retry(**options: Any) -> int:
    """Rerun the rollouts that failed or were cancelled."""
    from .control import retry

    return retry(**options)


@cli.command()
@click.argument("run")
@redis
def forget(**options: Any) -> int:
    """Free a finished run's keys in Redis. Its folder stays."""
    from .control import forget

    return forget(**options)


@cli.command()
@click.argument("run")
@click.argument("feed")
@redis
def drop(**options: Any) -> int:
    """Stop keeping results for a feed whose reader will not return."""
    from .control import drop

    return drop(**options)


@cli.command()
@click.argument("folder", type=FOLDER, metavar="DIR/RUN")
@click.option("--format", "kind", type=click.Choice(["verifiers", "atif", "messages", "parquet"]), required=True)
@click.option("--out", type=_LocalPath(path_type=Path), required=True, help="The file to create; for atif, a folder.")
@click.option("--min-reward", type=float, metavar="REWARD", help="Export only rollouts that scored at least this.")
def export(**options: Any) -> int:
    """Write a run's traces in another program's format."""
    from .export import export

    return export(**options)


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
@click.argument("rollout", required=False)
@click.option("--errors", is_flag=True, help="Show only rollouts that failed or were cancelled.")
@click.option("--full", is_flag=True, help="Do not shorten long texts.")
def show(**options: Any) -> int:
    """Print the transcripts of one rollout, one task or a whole run."""
    from .show import show

    return show(**options)


@cli.command()
@click.argument("folder", type=FOLDER, default="runs", metavar="[DIR]")
@redis
@click.option("--port", type=click.IntRange(0, 65535), default=8700, help="Default: 8700. 0 picks a free port.")
@click.option("--host", default="127.0.0.1", help="The address to listen on, as in a container. Default: 127.0.0.1.")
def dashboard(**options: Any) -> int:
    """Serve read-only web pages of runs. It shows those in DIR and in Redis, and has no login."""
    from .dashboard.server import dashboard

    return dashboard(**options)


@cli.command()
@click.argument("folder", type=_LocalPath(file_okay=False, path_type=Path), default=".", metavar="[DIR]")
@click.option(
    "--agent",
    type=click.Choice(["bash", "acp"]),
    default="bash",
    help="With acp, also write a starter agent that uses the official ACP SDK. Default: bash, the built-in agent.",
)
def init(**options: Any) -> int:
    """Write a starter config, tasks and a reward, ready to run."""
    from .init import init

    return init(**options)


@cli.command(cls=ConfigCommand)
@click.argument("config", required=False)
@redis
def doctor(**options: Any) -> int:
    """Check Redis, runtimes and agents. With a CONFIG, start its agent and call its model."""
    from .doctor import doctor

    return doctor(**options)


@cli.command()
@click.argument("engine", type=click.Choice(["docker", "podman"]), required=False)
@click.option("--remove", is_flag=True, help="Remove them, except those that a container is using.")
def images(**options: Any) -> int:
    """List the container images that rollstream has built or pulled on this host."""
    from .images import images

    return images(**options)


@cli.command(cls=ConfigCommand)
@click.argument("config", metavar="RUNTIME|CONFIG")
@click.option("--run", "only", metavar="RUN", help="Only this run's boxes.")
@click.option("--remove", is_flag=True, help="Remove them, even those in use.")
def boxes(**options: Any) -> int:
    """List the boxes that rollstream has at Prime, at Modal or in a Kubernetes namespace."""
    from .boxes import boxes

    return boxes(**options)


@cli.command()
@click.argument("folder", type=FOLDER, metavar="DIR/RUN")
@click.option("--config", metavar="FILE", help="Take the rewards and metrics from this file.")
@click.option("--out", type=FOLDER, required=True, metavar="DIR", help="The new run goes in DIR/RUN.")
@click.option("--fresh", is_flag=True, help="If DIR/RUN already exists under --out, move it aside.")
def replay(**options: Any) -> int:
    """Score saved traces again, with no agent or Redis."""
    from .replay import replay

    return replay(**options)


@cli.command(cls=ConfigCommand)
@click.argument("config")
@click.option("--task", "task_id", required=True, metavar="ID", help="The task whose box to boot.")
@out
@click.argument("command", nargs=-1, metavar="[-- COMMAND]")
def debug(**options: Any) -> int:
    """Open a task's box with no agent. Run a command or a shell in it, then verify."""
    from .debug import debug

    return debug(**options)


@cli.group()
def harness() -> None:
    """List, install and check agents."""


@harness.command("list")
@as_json
def list_harnesses(**options: Any) -> int:
    """Show which harnesses are installed, and how well each has been tested."""
    from .harness import list_harnesses

    return list_harnesses(**options)


@harness.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
def install(**options: Any) -> int:
    """Install a preset's tested version into this host's cache."""
    from .harness import install

    return install(**options)


@harness.command(cls=ConfigCommand)
@click.argument("config", metavar="ID|CONFIG")
@as_json
def check(**options: Any) -> int:
    """Run an agent through two turns, a tool call and a cancel, and check its messages against ACP."""
    from .harness import check

    return check(**options)


def main() -> None:
    # Imports create many objects and little garbage, so collecting at the default rate only slows the start.
    gc.set_threshold(50_000)
    try:
        code = cli.main(prog_name="rollstream", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        code = Exit.USAGE
    except click.Abort:
        code = Exit.INTERRUPTED
    except BrokenPipeError:
        code = Exit.OK
    except (UsageError, OSError) as error:
        say(f"error: {error}")
        code = Exit.USAGE
    try:
        sys.stdout.flush()
    except OSError:  # Python would try again as it exits, and replace the exit status with 120.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    # Skip the garbage collection at exit: it frees nothing useful, and takes 0.2 s over all the imported modules.
    gc.freeze()
    sys.exit(code)
