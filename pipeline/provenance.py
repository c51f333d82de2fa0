"""Records what a run is made from: rollstream's version, the task files and the agent's files."""

import hashlib
import itertools
import os
import re
import shlex
from collections.abc import Collection, Iterator
from importlib.metadata import version
from pathlib import Path

from ..configs.errors import UsageError
from ..configs.loading import CONFIG_DIR
from ..configs.paths import INTERPRETER, SYSTEM_PATH
from ..configs.run import RunConfig
from ..schemas.provenance import Provenance

# A file that a shell redirects into, or a log, is the agent's output and not a part of it.
_REDIRECTION = re.compile(r"""(?:>|\btee (?:-a )?)\s*(?:"[^"]*"|'[^']*'|\S+)""")


def record_provenance(
    config: RunConfig,
    config_dir: Path,
    task_files: Collection[Path] = (),
    revision: str | None = None,
    skipped_tasks: dict[str, list[str]] | None = None,
) -> Provenance:
    commands = [getattr(seat.harness, "command", None) for seat in config.env.seats().values()]
    commands += [server.command for server in (config.taskset.mcp_servers or {}).values()]
    named = {path for command in commands if isinstance(command, list) for path in _named_files(command)}
    return Provenance(
        version=version("rollstream"),
        task_files={str(path): _digest(path) for path in task_files},
        revision=revision,
        skipped_tasks=skipped_tasks or None,
        agent_files={_portable(path, config_dir): _digest(path) for path in sorted(named.difference(task_files))},
    )


def _named_files(command: list[str]) -> Iterator[Path]:
    """Yield the files that a command names: as words, after "=", or in a shell's script.

    A relative name counts if it is in a folder that the command names, as in `cd DIR && python -m agent`.
    """
    pieces = [piece for word in map(str, command) for piece in (word, *_shell_words(word))]
    names = {name for piece in pieces for name in (piece, piece.partition("=")[2]) if name}
    paths = {name for name in names if name.startswith("/")}
    modules = {module.replace(".", "/") for option, module in itertools.pairwise(pieces) if option == "-m"}
    relative = names - paths | {f"{it}{ending}" for it in modules for ending in (".py", "/__main__.py")}
    # Use os.path, because Path's own tests raise an error if the word is too long for a file name.
    paths |= {f"{folder}/{name}" for folder in filter(os.path.isdir, paths) for name in (*relative, "__main__.py")}
    for path in map(Path, filter(os.path.isfile, paths)):
        if not SYSTEM_PATH.match(str(path)) and path.suffix != ".log" and not INTERPRETER.fullmatch(path.name):
            yield path


def _shell_words(script: str) -> list[str]:
    words = shlex.shlex(_REDIRECTION.sub(" ", script), posix=True, punctuation_chars=True)
    words.whitespace_split = True
    try:
        return list(words)
    except ValueError:  # A word with an unpaired quote is no script.
        return []


def _portable(path: Path, config_dir: Path) -> str:
    """Write the path so that it stays the same if the project is moved."""
    return f"{CONFIG_DIR}/{path.relative_to(config_dir)}" if path.is_relative_to(config_dir) else str(path)


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UsageError(f"cannot read {path} to record its digest: {error.strerror}") from None
