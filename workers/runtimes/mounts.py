"""Which parts of the host a box sees."""

import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from ..failures import NotInstalled
from ..host.cleanup import cleanup

HIDDEN_VARIABLE = "ROLLSTREAM_HIDE"
SYSTEM = tuple(map(Path, ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")))

# Runs in several threads add to the variable, and none may overwrite another's paths.
_hiding = threading.Lock()


class Mount(NamedTuple):
    source: Path
    target: Path


def hide(*paths: Path | str) -> None:
    """Hide paths from every box of this process and of the workers that it starts. A URL needs no hiding."""
    with _hiding:
        hidden = [*_hidden_by_variable(), *(str(path.resolve()) for path in paths if isinstance(path, Path))]
        os.environ[HIDDEN_VARIABLE] = os.pathsep.join(dict.fromkeys(hidden))


def hide_socket(url: str | None) -> None:
    """If the Redis URL names a Unix socket, hide it from boxes. Even a read-only mount would let them connect."""
    if url and url.startswith("unix://"):
        hide(Path(unquote(urlsplit(url).path)))


def _hidden_by_variable() -> list[str]:
    return [path for path in os.environ.get(HIDDEN_VARIABLE, "").split(os.pathsep) if path]


def is_under(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def in_place(paths: Iterable[str]) -> Iterator[Mount]:
    """Yield a mount for each path at the same location in the box.

    Raises NotInstalled for a relative or missing one.
    """
    for path in map(Path, paths):
        if not path.is_absolute() or not path.exists():
            raise NotInstalled(
                f"cannot mount {path}: give the full path of a file or folder that this worker has "
                "({config_dir} stands for the config's folder)"
            )
        yield Mount(path.resolve(), Path(os.path.normpath(path)))


def outermost(mounts: Iterable[Mount]) -> list[Mount]:
    """Return the mounts, leaving out any whose target is inside another mount's target."""
    kept: list[Mount] = []
    for mount in sorted(set(mounts), key=lambda mount: mount.target):
        if not is_under(mount.target, (outer.target for outer in kept)):
            kept.append(mount)
    return kept


def masks(mounts: Iterable[Mount], hidden: Iterable[str]) -> list[Mount]:
    """Return the hidden paths that the mounts would expose, each with the place in the box to cover.

    A hidden path that is itself mounted is left visible, since it was asked for explicitly.
    """
    secrets = {Path(path).resolve() for path in (*hidden, *_hidden_by_variable(), cleanup().scratch)}
    return outermost(
        Mount(secret, mount.target / secret.relative_to(mount.source))
        for mount in mounts
        for secret in secrets
        if secret != mount.source and secret.is_relative_to(mount.source) and secret.exists()
    )


def venv_of(interpreter: str) -> Path | None:
    prefix = Path(interpreter).parent.parent
    return prefix if (prefix / "pyvenv.cfg").exists() else None


def installation_of(interpreter: str) -> list[Path]:
    """Return the paths that a Python or Node executable needs to run, with as few unrelated files as possible."""
    binary = Path(os.path.realpath(interpreter))
    prefix, home = binary.parent.parent, Path.home()
    parts = [binary]
    if binary.name.startswith(("python", "node")) and prefix not in (home, Path("/")):
        shared = prefix == home / ".local" or is_under(prefix, SYSTEM)
        parts += [prefix / name for name in (("lib", "lib64") if shared else ("bin", "lib", "lib64", "ssl"))]
    return [part for part in (*parts, venv_of(interpreter)) if part and part.exists()]
