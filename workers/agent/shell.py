"""A shell that keeps its working directory and variables between commands."""

import contextlib
import os
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from subprocess import Popen

    from .client import Client

KEPT_BYTES = 8000  # Of a long output, this much is kept from the start and this much from the end.
_SIGKILL = 9


def child_environment() -> dict[str, str]:
    """Return the environment for the programs that the agent starts: its own, without the model's settings."""
    secret = ("OPENAI_", "ANTHROPIC_", "SYSTEM_PROMPT_FILE")
    return {name: value for name, value in os.environ.items() if not name.startswith(secret)}


class Shell:
    def __init__(self, client: "Client", cwd: str, timeout: float) -> None:
        self._client = client
        self._cwd = cwd
        self._timeout = timeout
        self._process: Popen[bytes] | None = None

    def run(self, command: str) -> tuple[str, bool]:
        """Run a command. Return its output, and whether it succeeded. Raises Cancelled."""
        if "\0" in command:
            return "A command cannot contain a NUL character.", False
        output = _Output(os.urandom(16).hex().encode())
        try:
            ending = self._execute(command, output)
        except BaseException:
            self._discard(with_jobs=True)
            raise
        text = output.text()
        return (f"{text}\n[{ending}]".lstrip("\n") if ending else text), not ending

    def _execute(self, command: str, output: "_Output") -> str:
        """Run a command, adding to `output`. Return a note on how it failed, or "" if it succeeded."""
        process = self._process = self._process if self._process and self._process.poll() is None else self._start()
        assert process.stdin and process.stdout
        # After the command, the shell prints a marker and the exit status. `eval` stops a syntax error or an unclosed
        # quote from consuming that part. The marker goes to descriptor 9, a copy of our pipe, so it arrives even if the
        # command has redirected the shell's own output.
        quoted = command.replace("'", "'\\''")
        script = (
            f"command eval '{quoted}' </dev/null 9>&-; {{ printf '%s%03d' {output.marker.decode()} $? >&9; }} 2>&-\n"
        )
        process.stdin.write(script.encode(errors="replace"))
        process.stdin.flush()
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            # Poll, because a background job can keep the pipe open after the shell has exited.
            readable = self._client.wait_for(process.stdout.fileno(), 0.1)
            data = os.read(process.stdout.fileno(), 2**16) if readable else b""
            if (status := output.add(data)) is not None:
                return f"exit status {status}" if status else ""
            if not data and (readable or process.poll() is not None):
                return f"the shell exited with status {self._discard(with_jobs=False)}; the next command gets a new one"
        self._discard(with_jobs=True)
        return f"stopped after {self._timeout:g} seconds; the next command gets a new shell"

    def _start(self) -> "Popen[bytes]":
        import subprocess

        has_bash = any(os.access(f"{folder}/bash", os.X_OK) for folder in os.get_exec_path())
        os.makedirs(self._cwd, exist_ok=True)
        process = subprocess.Popen(
            ["bash" if has_bash else "sh"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=self._cwd,
            env=child_environment(),
        )
        assert process.stdin
        process.stdin.write(b"exec 9>&1\n")
        return process

    def _discard(self, with_jobs: bool) -> int | None:
        """Kill the shell, with its descendants if `with_jobs`. Return its exit status, or None if none ran."""
        process, self._process = self._process, None
        if not process:
            return None
        for pid in _descendants(process.pid) if with_jobs else []:
            with contextlib.suppress(OSError):
                os.kill(pid, _SIGKILL)
        process.kill()
        return process.wait()


def _descendants(root: int) -> list[int]:
    """Return the pid `root` and the pids of all its descendants.

    The shell's jobs cannot be found by process group. The shell shares the agent's group, so that ending the agent ends
    it.
    """
    import glob
    import subprocess

    parents: dict[int, int] = {}
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError), open(path, "rb") as file:
            parents[int(path.split("/")[2])] = int(file.read().rpartition(b")")[2].split()[1])
    if not parents:  # macOS has no /proc, and slim Linux images have no ps.
        listing = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, check=False).stdout
        parents = {int(pid): int(parent) for pid, parent in map(bytes.split, listing.splitlines())}
    pids = [root]
    for ancestor in pids:
        pids += [pid for pid, parent in parents.items() if parent == ancestor]
    return pids


class _Output:
    """Keeps the start and the end of a command's output, up to the marker that carries its exit status."""

    def __init__(self, marker: bytes) -> None:
        self.marker = marker
        self._kept = b""
        self._dropped = 0

    def add(self, data: bytes) -> int | None:
        """Add output. Return the command's exit status once the marker has arrived, and None until then."""
        self._kept += data
        before, found, after = self._kept.rpartition(self.marker)
        finished = bool(found) and after[:3].isdigit() and len(after) >= 3
        if finished:
            self._kept = before
        if (excess := len(self._kept) - 2 * KEPT_BYTES) > 0:
            self._kept = self._kept[:KEPT_BYTES] + self._kept[-KEPT_BYTES:]
            self._dropped += excess
        return int(after[:3]) if finished else None

    def text(self) -> str:
        gap = f"\n[{self._dropped} bytes left out]\n".encode() if self._dropped else b""
        return (self._kept[:KEPT_BYTES] + gap + self._kept[KEPT_BYTES:]).decode(errors="replace")
