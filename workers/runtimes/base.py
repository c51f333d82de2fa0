"""The Runtime base class and the types that its methods use."""

import asyncio
import os
import posixpath
import signal
import socket
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from ...configs.paths import INTERPRETER, SYSTEM_PATH
from ...configs.runtime import RuntimeConfig
from ...schemas.tree import Tree
from ..clock import AgentClock
from ..failures import Unsupported
from ..host.process import KILL_SECONDS, LiveProcess, Receiver, Tail, within
from ..supervisor.files import Entries
from .archives import Spool

OUTPUT_TAIL_BYTES = 64 * 2**10
OWN_PYTHON = "{python}"


@dataclass(frozen=True)
class Finished:
    """The result of `Runtime.run`. `stdout` and `stderr` hold the last 64 KiB of each stream."""

    exit_code: int | None
    """The exit status (-N for signal N), or None if the program timed out."""
    stdout: str
    stderr: str


def in_bash(command: str) -> list[str]:
    """Return the argv that runs a shell command in bash, as Harbor does, or in sh if the image has no bash."""
    return ["sh", "-c", 'command -v bash >/dev/null && exec bash -c "$0"; exec sh -c "$0"', command]


class Service(Protocol):
    """A server in the worker, such as the gateway, that programs in a box connect to. See `Runtime.reach`."""

    async def loopback(self) -> str:
        """Return the service's origin on the host's loopback interface, such as "http://127.0.0.1:8000"."""
        ...

    async def serve(self, connection: socket.socket) -> None:
        """Take over a connected socket and serve its requests in the background.

        A runtime calls this for each connection that it forwards out of a box with its own network.
        """
        ...


class Sidecar(Protocol):
    """A compose service that runs beside the box. See `Runtime.sidecar`."""

    async def run(self, argv: Sequence[str], timeout: float | None = None, user: str | None = None) -> Finished:
        """Run a program in the service, as its own user unless `user` is given."""
        ...

    async def read_tree(self, path: str, exclude: Sequence[str], max_bytes: int) -> Entries:
        """Like `Runtime.read_tree`."""
        ...


@dataclass(frozen=True)
class Needs:
    """The files on the worker's host that programs in a box need. Combine two with `+`.

    A box that has its own root file system must make them visible, read-only.
    """

    mounts: tuple[str, ...] = ()
    """Files and folders that must appear at the same paths as on the host."""
    code: tuple[str, ...] = ()
    """Folders of code that may appear at any path. `Runtime.host_path` returns that path."""
    interpreters: tuple[str, ...] = ()
    """Python or Node executables that must work in the box, with their libraries.

    `Runtime.host_program` returns the name to run each by. The worker's own Python is always available.
    """

    def __add__(self, other: "Needs") -> "Needs":
        return Needs(self.mounts + other.mounts, self.code + other.code, self.interpreters + other.interpreters)

    @classmethod
    def of_command(cls, argv: Sequence[str]) -> "Needs":
        """Return what a command needs: the host's files that it names by absolute path.

        System paths such as /usr/bin are left out, because the box has its own.
        """
        named = [word for word in argv if word.startswith("/") and not SYSTEM_PATH.match(word)]
        named = list(filter(os.path.isfile, named))
        interpreters = tuple(word for word in named if word == argv[0] and INTERPRETER.fullmatch(Path(word).name))
        return cls(mounts=tuple(word for word in named if word not in interpreters), interpreters=interpreters)


@dataclass(frozen=True)
class Compose:
    """Says that `BoxPlan.build` has a docker-compose.yaml, whose service `main` is the box."""

    folder: str
    """Where the file lies on the producer's host."""
    variables: Mapping[str, str]
    """The only variables of the task or the worker that the file can read."""
    allow_host: Collection[str]
    """What the file may ask of the host: "files", "network" or "privileges"."""


@dataclass(frozen=True)
class BoxPlan:
    """What the task and the agent ask of a box. A runtime reads it from `Runtime.plan`.

    If the runtime's config sets the same thing, the config wins. The exception is `image`, where the plan wins.
    """

    needs: Needs = Needs()
    hidden: Sequence[str] = ()
    """Host paths, such as the task file, that must stay hidden even if a folder that contains them is mounted."""
    image: str | None = None
    """The name of the task's container image."""
    build: Tree | None = None
    """A packed folder with a Dockerfile, from which to build the image if the host lacks it."""
    build_seconds: float = 1800
    """The time limit for building or pulling the image."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Environment variables for every program in the box."""
    workdir: str | None = None
    """The path that the task wants for the workspace."""
    last_workdir: str | None = None
    """The workspace's path if the config, `workdir` and the image all leave it unset."""
    user: str | None = None
    """The user that the agent runs as, in the form of `docker run --user`. None means the image's default."""
    cpu: float | None = None
    """The limit on CPU cores."""
    memory: float | None = None
    """The limit on memory, in GiB."""
    network: bool = False
    """Whether the box may use the network when it starts."""
    runs_entrypoint: bool = False
    """Whether to start the image's ENTRYPOINT in the background when the box starts."""
    disk: float | None = None
    """The limit on the box's files, in GiB."""
    gpus: int = 0
    """The number of GPUs."""
    network_changes: bool = False
    """Whether `Runtime.set_network` will be called."""
    compose: Compose | None = None
    """Set if the box is the main service of a compose project."""
    run: str = ""
    """The name of the run, for a box's label."""
    seconds: float | None = None
    """The sum of the rollout's time limits, or None if it is not known."""


class Runtime(ABC):
    """One box: a place where programs run. It owns every process started in it, and none outlives it.

    To add a runtime, subclass this, set `config_type` and implement the abstract methods. Each box is a new instance. A
    rollout sets `plan`, calls `prepare` and `start`, uses the box, and always calls `close`. `RuntimeContract` in
    `rollstream.workers.testing` tests an implementation.
    """

    config_type: ClassVar[type[RuntimeConfig]]
    """The model of this runtime's config table, `[env.agent.runtime]`."""
    id: str
    """A unique name for the box, recorded in the trace.

    `id`, `workspace` and `home` must be set when `start` returns.
    """
    workspace: str
    """The working directory, as programs in the box see it."""
    home: str
    """The private HOME folder, as programs in the box see it."""
    plan = BoxPlan()
    """What the task and the agent ask of this box. The caller sets it before `prepare`."""
    image_was_cached: bool | None = None
    """Whether the host already had the image, or None if there is no image. Recorded as `info.image_cached`."""
    extra_start_seconds: float = 0
    """What `start` may take beyond `timeout.setup`, such as the time to wait for other services. `prepare` sets it."""
    arch: str | None = None
    """The architecture, amd64 or arm64, of a box that runs Linux whatever the worker's host is. Otherwise None."""

    def __init__(self, config: RuntimeConfig) -> None:
        self.config = config

    def check_host(self) -> None:
        """Raise NotInstalled if this host lacks something that the runtime needs."""

    async def prepare(self) -> None:
        """Do slow work that boxes share, such as building an image.

        `timeout.setup` does not apply here, so the method must enforce its own time limit.
        """

    @abstractmethod
    async def start(self) -> None:
        """Create the box, with a fresh workspace and home.

        Raise BoxError if that fails; the rollout is then retried.
        """

    @abstractmethod
    async def open_process(
        self, argv: Sequence[str], env: Mapping[str, str], on_stdout: Receiver, on_stderr: Receiver
    ) -> LiveProcess:
        """Start a program in the workspace and return it while it runs. Raise NotInstalled if the box lacks it.

        The program gets a minimal environment plus `env`, never the worker's own. The two callbacks receive its output
        as it arrives. If the agent has deleted the workspace, create it again.
        """

    @abstractmethod
    async def write_files(self, folder: str, files: Mapping[str, str]) -> None:
        """Write `files` (relative path to text) into `folder`, which is in the workspace or the home.

        Create missing folders, replace anything that is in the way, and never follow a symlink. Make a file executable
        if its text starts with "#!".
        """

    @abstractmethod
    async def collect(self, globs: Sequence[str], max_bytes: int, exclude: Collection[str]) -> dict[str, Any]:
        """Read the workspace's files that match `globs`, and return them in the format of `info.artifacts`.

        `max_bytes` limits their total size. `exclude` lists paths to leave out, relative to the workspace.
        """

    @abstractmethod
    async def end_processes(self) -> None:
        """Kill every process in the box. The box keeps its files and can run more programs."""

    @abstractmethod
    async def close(self) -> None:
        """Kill every process and remove the box. This must work after a failed `start`, and when called twice."""

    async def reach(self, service: Service) -> str:
        """Make the service reachable from the box, and return its origin as programs in the box see it.

        Override this if the box does not share the host's loopback interface.
        """
        return await service.loopback()

    def host_program(self, path: str) -> str:
        """Return the name by which programs in the box run the host's interpreter at `path`."""
        return path

    def host_path(self, path: str) -> str:
        """Return the path in the box of a folder in `Needs.code`, or of a file inside such a folder."""
        return path

    def command(self, argv: Sequence[str]) -> list[str]:
        """Return a config's command with `{python}` or a host interpreter replaced by its name in the box."""
        program, *args = argv
        if program == OWN_PYTHON or program in self.plan.needs.interpreters:
            program = self.host_program(sys.executable if program == OWN_PYTHON else program)
        return [program, *args]

    def raise_if_lost(self) -> None:
        """Raise BoxError if the box itself has died, so that the agent is not blamed for a crash that this caused."""

    def stop_while_unreachable(self, clock: AgentClock) -> None:
        """Keep the clock paused whenever the worker cannot reach the box."""

    async def catch_up(self) -> None:
        """Return once all that has happened in the box has reached the worker. It is called when a time limit ends."""

    async def become(self, user: str | None) -> None:
        """Run later programs as this user of the image. None selects the image's default user."""

    async def write_entries(self, folder: str, entries: Entries, emptied: bool = False) -> None:
        """Like `write_files`, but anywhere in the box, and for binary files, folders and symlinks too.

        With `emptied`, first remove everything in `folder`. Only Harbor tasks need this method and `read_file`.
        """
        raise self._not_for_harbor()

    async def make_folder(self, path: str) -> str:
        """Create the folder if it is missing, and return its path without symlinks."""
        made = await self.run(["sh", "-c", 'mkdir -p "$0" && cd "$0" && pwd -P', path])
        if made.exit_code:
            raise OSError(made.stderr.strip())
        return made.stdout.removesuffix("\n")

    async def read_file(self, path: str, limit: int) -> bytes | None:
        """Return the last `limit` bytes of a file, or None if it does not exist. Raises OSError if it is unreadable."""
        raise self._not_for_harbor()

    async def read_tree(self, path: str, exclude: Sequence[str], max_bytes: int) -> Entries:
        """Return a file, or a folder with all that it holds, by paths that start with the last part of `path`.

        The result is empty if the path does not exist. `exclude` has patterns as for `tar --exclude`. Once the files
        add up to `max_bytes`, each that does not fit is replaced by an entry of the mode `files.LEFT_OUT`.
        Unless a runtime overrides this, the box needs `tar`.
        """
        folder, name = posixpath.split(path)
        stderr, script = Tail(2000), '[ -e "$0/$1" ] || exit 0; exec tar -cf - -C "$0" "./$1"'
        with Spool() as spool:
            process = await self.open_process(["sh", "-c", script, folder, name], {}, spool.add, stderr)
            process.close_stdin()
            status = await asyncio.shield(process.exited)
            self.raise_if_lost()
            if status and spool.is_empty:
                raise Unsupported(f"cannot read {path} from the {self.config.type} box with tar: {stderr}")
            return await spool.read(name, exclude, max_bytes)

    async def set_network(self, connected: bool) -> None:
        """Connect the running box to the network, or cut it off. Its sidecars follow, and still reach each other."""
        raise Unsupported(f"the {self.config.type} runtime cannot change a box's network; use docker or podman")

    def sidecar(self, service: str) -> Sidecar:
        """Return another service of the box's compose project."""
        raise Unsupported(f"the box has no service {service!r}; name one of the task's docker-compose.yaml")

    async def usage(self) -> dict[str, Any]:
        """Return what the box has used and the limits that it met, for `info.box`. It is called before `close`.

        If something that the box did not cause has harmed it, such as a disk that another filled, the key `harm` says
        what. The attempt then fails with BoxError, unless its tests passed.
        """
        return {}

    async def make_room(self) -> None:
        """Before the tests, free what they need in order to start in a box that the agent has filled."""

    async def run(
        self, argv: Sequence[str], timeout: float | None = None, env: Mapping[str, str] | None = None
    ) -> Finished:
        """Run a program with no input and wait for it to exit. It is killed after `timeout` seconds."""
        stdout, stderr = Tail(OUTPUT_TAIL_BYTES), Tail(OUTPUT_TAIL_BYTES)
        process = await self.open_process(argv, env or {}, stdout, stderr)
        process.close_stdin()
        if not await within(timeout, process.exited):
            await self.catch_up()
        if not (in_time := process.exited.done()):
            process.send_signal(signal.SIGKILL)
            await within(KILL_SECONDS, process.exited)
        self.raise_if_lost()
        return Finished(process.exited.result() if in_time else None, str(stdout), str(stderr))

    def _not_for_harbor(self) -> Unsupported:
        return Unsupported(f"the {self.config.type} runtime cannot run Harbor tasks; use docker, podman or bwrap")
