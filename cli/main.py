"""The `rollstream` program."""

import gc
import os
import sys

import click

from ..configs.errors import UsageError
from .commands import runs, setup, traces, views, workers
from .exits import Exit
from .terminal import say


@click.group(
    commands=[it for part in (runs, workers, views, traces, setup) for it in part.commands.commands.values()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="rollstream")
def cli() -> None:
    """Run AI agents on tasks, and get one scored trace for each attempt. Try: rollstream run demo"""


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
