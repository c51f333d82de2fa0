"""The contract of a runtime."""

import os
import re
import signal
import socket
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from ...configs.runtime import RuntimeConfig
from ...schemas.task import Tree
from ..failures import Unsupported
from ..host.process import KILL_SECONDS, LiveProcess, Receiver, Tail, within
from ..supervisor.files import Entries

OUTPUT_TAIL_BYTES = 64 * 2**10
OWN_PYTHON = "{python}"
_SYSTEM_PATH = re.compile(r"(/usr(/local)?)?/(s?bin|lib\d*|share|etc|proc|sys)/")
_INTERPRETER = re.compile(r"python[\d.]*|node")


@dataclass(frozen=True)
class Finished:
    exit_code: int | None
    """None if the program ran out of time."""
    stdout: str
    stderr: str


def in_bash(command: str) -> list[str]:
    """As Harbor runs commands. An image without bash gets sh."""
    return ["sh", "-c", 'command -v bash >/dev/null && exec bash -c "$0"; exec sh -c "$0"', command]


class Service(Protocol):
    """A server in the worker, which programs in a box need."""

    async def loopback(self) -> str:
        """Its origin on the host's loopback."""
        ...

    async def serve(self, connection: socket.socket) -> None: ...


@dataclass(frozen=True)
class Needs:
    """What programs need of the worker's host. A box with a root of its own shows them these, read-only."""

    mounts: tuple[str, ...] = ()
    """At the same paths."""
    code: tuple[str, ...] = ()
    """Where `host_path` says."""
    interpreters: tuple[str, ...] = ()
    """With their libraries, where `host_program` says. The worker's own Python is always there."""

    def __add__(self, other: "Needs") -> "Needs":
        return Needs(self.mounts + other.mounts, self.code + other.code, self.interpreters + other.interpreters)

    @classmethod
    def of_command(cls, argv: Sequence[str]) -> "Needs":
        """The host's files that it names by their full paths. The system's are left to the box."""
        named = [word for word in argv if word.startswith("/") and not _SYSTEM_PATH.match(word)]
        named = list(filter(os.path.isfile, named))
        interpreters = tuple(word for word in named if word == argv[0] and _INTERPRETER.fullmatch(Path(word).name))
        return cls(mounts=tuple(word for word in named if word not in interpreters), interpreters=interpreters)


@dataclass(frozen=True)
class BoxPlan:
    """What the task and the agent ask of a box. Where the runtime's config differs, that wins, except for the image."""

    needs: Needs = Needs()
    hidden: Sequence[str] = ()
    """Host paths that no mount may show."""
    image: str | None = None
    build: Tree | None = None
    build_seconds: float = 1800
    env: Mapping[str, str] = field(default_factory=dict)
    workdir: str | None = None
    last_workdir: str | None = None
    """For an image that names none either."""
    user: str | None = None
    cpu: float | None = None
    memory: float | None = None
    network: bool = False
    runs_entrypoint: bool = False


class Runtime(ABC):
    """One box. It owns every process started in it, and none outlives it."""

    config_type: ClassVar[type[RuntimeConfig]]
    id: str
    workspace: str
    """The working directory, as programs in the box see it."""
    home: str
    plan = BoxPlan()
    """Set before `prepare`."""
    image_was_cached: bool | None = None

    def __init__(self, config: RuntimeConfig) -> None:
        self.config = config

    def check_host(self) -> None:
        """Raise NotInstalled if this host cannot provide such a box."""

    async def prepare(self) -> None:
        """Work that boxes share, such as building an image. It is not under `timeout.setup`, and bounds itself."""

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def open_process(
        self, argv: Sequence[str], env: Mapping[str, str], on_stdout: Receiver, on_stderr: Receiver
    ) -> LiveProcess:
        """Start a program in the workspace, with `env` over a minimal environment. Raises NotInstalled."""

    @abstractmethod
    async def write_files(self, folder: str, files: Mapping[str, str]) -> None:
        """Write under the workspace or the home, replacing whatever is in the way and following no link."""

    @abstractmethod
    async def collect(self, globs: Sequence[str], max_bytes: int, exclude: Collection[str]) -> dict[str, Any]:
        """Read matching files of the workspace, in the form of `info.artifacts`."""

    @abstractmethod
    async def end_processes(self) -> None:
        """End all that runs in the box. Its files stay, and it can run more."""

    @abstractmethod
    async def close(self) -> None:
        """End and remove everything, even after a failed start. It may be called twice."""

    async def reach(self, service: Service) -> str:
        """Open a way to the service, and return its origin as programs in the box see it."""
        return await service.loopback()

    def host_program(self, path: str) -> str:
        """How to call, in the box, an interpreter of the worker's host."""
        return path

    def host_path(self, path: str) -> str:
        """Where the box shows a folder of `Needs.code`, or a file in one."""
        return path

    def command(self, argv: Sequence[str]) -> list[str]:
        """A config's command, as it is run here."""
        program, *args = argv
        if program == OWN_PYTHON or program in self.plan.needs.interpreters:
            program = self.host_program(sys.executable if program == OWN_PYTHON else program)
        return [program, *args]

    def raise_if_lost(self) -> None:
        """Raise BoxError if the box itself has gone, so that its programs' deaths are not held against them."""

    async def become(self, user: str | None) -> None:
        """Start programs as that user of the image from now on, or as its default one."""

    async def write_entries(self, folder: str, entries: Entries, emptied: bool = False) -> None:
        """Like `write_files`, anywhere in the box. Harbor tasks need this and `read_file`."""
        raise Unsupported(f"the {self.config.type} runtime cannot run Harbor tasks; use docker, podman or bwrap")

    async def read_file(self, path: str, limit: int) -> bytes | None:
        """The end of a file, or None if it is not there. Raises OSError."""
        raise Unsupported(f"the {self.config.type} runtime cannot run Harbor tasks; use docker, podman or bwrap")

    async def run(
        self, argv: Sequence[str], timeout: float | None = None, env: Mapping[str, str] | None = None
    ) -> Finished:
        """Run a program to its end, keeping the end of its output."""
        stdout, stderr = Tail(OUTPUT_TAIL_BYTES), Tail(OUTPUT_TAIL_BYTES)
        process = await self.open_process(argv, env or {}, stdout, stderr)
        process.close_stdin()
        if not (in_time := await within(timeout, process.exited)):
            process.send_signal(signal.SIGKILL)
            await within(KILL_SECONDS, process.exited)
        self.raise_if_lost()
        return Finished(process.exited.result() if in_time else None, str(stdout), str(stderr))
