"""The contract of a runtime."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ...configs.runtime import RuntimeConfig
from ..process import KILL_SECONDS, Process, Receiver, Tail, within

OUTPUT_TAIL_BYTES = 64 * 2**10


@dataclass(frozen=True)
class Finished:
    exit_code: int | None
    """None if the program ran out of time."""
    stdout: str
    stderr: str


class Runtime(ABC):
    """One box. It owns every process started in it, and none outlives it."""

    config_type: ClassVar[type[RuntimeConfig]]
    id: str
    workspace: str
    """The working directory, as programs in the box see it."""
    home: str

    def __init__(self, config: RuntimeConfig) -> None:
        self.config = config

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def open_process(
        self, argv: Sequence[str], env: Mapping[str, str], on_stdout: Receiver, on_stderr: Receiver
    ) -> Process:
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

    async def run(self, argv: Sequence[str], timeout: float | None = None) -> Finished:
        """Run a program to its end, keeping the end of its output."""
        stdout, stderr = Tail(OUTPUT_TAIL_BYTES), Tail(OUTPUT_TAIL_BYTES)
        process = await self.open_process(argv, {}, stdout, stderr)
        process.close_stdin()
        if await within(timeout, process.exited):
            return Finished(process.exited.result(), str(stdout), str(stderr))
        process.send_signal(signal.SIGKILL)
        await within(KILL_SECONDS, process.exited)
        return Finished(None, str(stdout), str(stderr))
