"""The harness of `rollstream debug`. It runs a command or a shell in place of the agent, on the user's terminal."""

import asyncio
import contextlib
import os
import shutil
import sys
import termios
import threading
import tty
from collections.abc import Iterator, Sequence

from ...configs.harness import HarnessConfig
from ..host.process import LiveProcess, Receiver, Tail
from ..runtimes.base import OUTPUT_TAIL_BYTES, Needs
from .base import Harness, HarnessSession, SessionContext

SHELL = ("sh", "-c", 'exec "$(command -v bash || echo sh)"')
# Programs in a box get pipes and no terminal, so this script creates a pseudo-terminal inside the box.
_IN_A_TERMINAL = """
import os, pty, sys
resize = ["sh", "-c", 'stty cols "$COLUMNS" rows "$LINES" 2>/dev/null; exec "$@"', "-"]
sys.exit(os.waitstatus_to_exitcode(pty.spawn(resize + sys.argv[1:])))
"""


@contextlib.contextmanager
def _raw_terminal() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


def _forward_stdin(process: LiveProcess) -> None:
    """Copy our stdin to the process. This uses a thread, because stdin may be a file, which asyncio cannot poll."""
    loop = asyncio.get_running_loop()

    def pump() -> None:
        with contextlib.suppress(RuntimeError):
            with contextlib.suppress(OSError):
                while data := os.read(0, 2**16):
                    loop.call_soon_threadsafe(process.write, data)
            loop.call_soon_threadsafe(process.close_stdin)

    threading.Thread(target=pump, daemon=True).start()


class DebugSession(HarnessSession):
    _process: LiveProcess | None = None

    def __init__(self, context: SessionContext, command: Sequence[str]) -> None:
        super().__init__(context)
        self._command = command

    async def answer(self, prompt: str) -> str:
        box, transcript, stdout = self.context.box, self.context.transcript, Tail(OUTPUT_TAIL_BYTES)
        argv, env, interactive = [*(self._command or SHELL)], self.context.env, os.isatty(0) and os.isatty(1)
        if interactive:
            columns, lines = shutil.get_terminal_size()
            argv = [box.host_program(sys.executable), "-I", "-S", "-c", _IN_A_TERMINAL, *argv]
            env = {"TERM": os.environ.get("TERM", "xterm"), "COLUMNS": str(columns), "LINES": str(lines)} | env
        with _raw_terminal() if interactive else contextlib.nullcontext():
            self._process = await box.open_process(argv, env, _tee(1, stdout), _tee(2, transcript.stderr))
            _forward_stdin(self._process)
            status = await asyncio.shield(self._process.exited)
        transcript.reports["debug"] = {"command": list(self._command), "exit_code": status}
        transcript.add_text(str(stdout))
        return "end_turn"

    async def shut_down(self) -> None:
        if self._process:
            await self._process.stop(patience=0.5)


def _tee(descriptor: int, kept: Receiver) -> Receiver:
    """Return a receiver that passes its data to `kept` and also writes it to our file descriptor."""

    def receive(data: bytes) -> None:
        kept(data)
        with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as output:
            output.write(data)

    return receive


class DebugHarness(Harness[HarnessConfig]):
    """Replaces another harness and reports the same needs, so that the box is the one that the agent would get."""

    takes_images = takes_history = takes_mcp_servers = True

    def __init__(self, replaced: Harness[HarnessConfig], command: Sequence[str]) -> None:
        super().__init__(replaced.config)
        self._replaced, self._command = replaced, command

    def needs(self) -> Needs:
        return self._replaced.needs()

    async def open_session(self, context: SessionContext) -> HarnessSession:
        return DebugSession(context, self._command)
