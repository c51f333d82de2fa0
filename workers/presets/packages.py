"""Installs an agent's tested version from npm or PyPI, with the dependencies that it was tested with."""

import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...configs.errors import UsageError
from ...configs.paths import cache_folder
from ..host.cache import exclusively
from ..host.reaper import remove_tree
from ..redaction import tail
from .compile_cache import compile_modules

FINISHED = "installed"
"""The marker file of a complete install. It is written last, so that an interrupted install is never used."""


@dataclass(frozen=True)
class Packages(ABC):
    """The pinned packages of one agent, which are installed in rollstream's cache folder."""

    name: str
    version: str
    requirements: Sequence[str]

    @property
    def folder(self) -> Path:
        return cache_folder() / "agents" / f"{self.name}-{self.version}"

    @property
    def installed(self) -> bool:
        # The interpreter is a link to the user's own, which an upgrade may have removed.
        return (self.folder / FINISHED).exists() and self.interpreter.exists()

    def install(self) -> bool:
        """Install the packages. Return False if they were already installed. Raises UsageError."""
        with exclusively(self.folder.name) as lock:
            if self.installed:
                # An earlier release, or another version of the interpreter, may have made the install.
                self._compile()
                return False
            if self.folder.exists():
                remove_tree(str(self.folder))
            self.folder.mkdir(parents=True)
            for step in self._steps():
                done = subprocess.run(
                    step, cwd=self.folder, stdin=subprocess.DEVNULL, capture_output=True, pass_fds=[lock], check=False
                )
                if done.returncode:
                    output = tail((done.stdout + done.stderr).decode(errors="replace"), 2000).strip()
                    raise UsageError(f"cannot install {self.name}; fix this error and try again:\n{output}")
            self._compile()
            (self.folder / FINISHED).touch()
            return True

    def warning(self) -> str | None:
        """Return why an install on this host would not get the tested dependencies, or None."""
        return None

    def compile_caches(self) -> dict[str, Path]:
        """Return the folder of Node's compile cache for each program that has one."""
        return {}

    def _compile(self) -> None:
        """Make the caches that are missing."""
        return

    @property
    @abstractmethod
    def interpreter(self) -> Path: ...

    @abstractmethod
    def script(self, program: str) -> Path: ...

    @abstractmethod
    def _steps(self) -> Iterator[Sequence[str]]: ...


@dataclass(frozen=True)
class Npm(Packages):
    as_of: str
    """A day on which the agent was tested, as YYYY-MM-DD. npm ignores what was published after it began, in UTC."""
    node: tuple[int, int] = (22, 19)
    """The oldest version of Node.js that the agent supports."""
    compiled: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each program that is to have a compile cache, globs under `node_modules` of the ES modules that it starts
    with. Their static imports are compiled too."""

    @property
    def interpreter(self) -> Path:
        return self.folder / "node"

    def script(self, program: str) -> Path:
        return (self.folder / "node_modules" / ".bin" / program).resolve()

    def compile_caches(self) -> dict[str, Path]:
        return {program: cache for program in self.compiled if (cache := self._cache_of(program)).is_dir()}

    def _cache_of(self, program: str) -> Path:
        return self.folder / "compile-cache" / program

    def _compile(self) -> None:
        for program, globs in self.compiled.items():
            modules = [path for glob in globs for path in self.folder.glob(f"node_modules/{glob}")]
            compile_modules(self.interpreter, modules, self._cache_of(program))

    def warning(self) -> str | None:
        if not _npm_has_cutoff():
            return None
        return (
            f"npm's config sets `before` or `min-release-age`, which replaces rollstream's date, {self.as_of}. "
            f"So the dependencies of {self.name} may differ from the tested ones."
        )

    def _steps(self) -> Iterator[Sequence[str]]:
        node, npm = shutil.which("node"), shutil.which("npm")
        # Ask Node for its real path. A version manager's shim would not find Node under the agent's HOME.
        asked = node and subprocess.run(
            [node, "-p", "process.versions.node + ' ' + process.execPath"], capture_output=True, text=True, check=False
        )
        version, _, path = asked.stdout.strip().partition(" ") if asked else ("", "", "")
        if not npm or not path or tuple(map(int, version.split(".")[:2])) < self.node:
            raise UsageError(
                f"{self.name} needs Node.js {self.node[0]}.{self.node[1]} or later, with npm, and PATH has "
                f"{version if npm and version else 'none'}; put a suitable version first on PATH and try again"
            )
        self.interpreter.symlink_to(path)
        # Skip install scripts, which would run third-party code on the host, outside any box.
        options = ["--prefix", ".", "--ignore-scripts", "--no-audit", "--no-fund"]
        cutoff = [] if _npm_has_cutoff() else [f"--before={self.as_of}T00:00:00Z"]
        yield [npm, "install", *options, *cutoff, *self.requirements]


def _npm_has_cutoff() -> bool:
    """Return whether the user's own npm config limits packages by date. npm may then refuse `--before`."""
    if not (npm := shutil.which("npm")):
        return False
    # `--global` leaves out the config of the current folder, which an install does not read either.
    command = [npm, "config", "get", "before", "--global"]
    asked = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    return asked.returncode == 0 and asked.stdout.strip() not in ("", "null", "undefined")


@dataclass(frozen=True)
class PyPi(Packages):
    pins: Sequence[str]
    """Each dependency, as NAME==VERSION. A date would not do: only a recent pip takes one, and not for every index."""

    @property
    def interpreter(self) -> Path:
        return self.folder / "bin" / "python"

    def script(self, program: str) -> Path:
        return self.folder / "bin" / program

    def _steps(self) -> Iterator[Sequence[str]]:
        yield [sys.executable, "-P", "-m", "venv", str(self.folder)]
        (self.folder / "pins.txt").write_text("\n".join(self.pins))
        pip = [str(self.interpreter), "-P", "-m", "pip"]
        yield [*pip, "install", "--quiet", "--constraint", "pins.txt", *self.requirements]
