"""Starts `rollstream` commands by forking a process that has already imported them.

Importing is most of a short command's time, and the quick tests run about 200 commands. A forked command is a real
process that runs the real `main`. It does not test the imports, and /proc shows the server's command line and
environment for it. So the slow tests, and any command that is given variables of its own, start the installed program.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile

PRELOADED = ("main", "run", "submit", "workers", "watch", "control", "report", "show", "replay", "export", "doctor")


class ForkServer:
    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="fork-")
        self._address = f"{self._folder.name}/socket"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._address)
            listener.listen()
            self.process = subprocess.Popen([sys.executable, "-P", __file__], stdin=listener)

    def start(self, argv, cwd, env, stdout, stderr):
        """`stdout` and `stderr` are the paths of files to append to."""
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(self._address)
        request = {"argv": argv, "cwd": str(cwd), "env": env, "output": [str(stdout), str(stderr)]}
        connection.sendall(json.dumps(request).encode() + b"\n")
        return Forked(argv, connection)

    def close(self):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()


class Forked:
    """What the tests use of `subprocess.Popen`."""

    def __init__(self, argv, connection):
        self._argv, self._connection, self.returncode = argv, connection, None
        self.pid = self._read_number()

    def _read_number(self):
        return int(self._connection.recv(10, socket.MSG_WAITALL))

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._connection], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self._argv, timeout)
            self.returncode = self._read_number()
            self._connection.close()
        return self.returncode

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _wait_for_request():
    """Returns a request, in a new process. Between it and the server is a third, which reports its id and its exit."""
    listener = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        connection, _ = listener.accept()
        with connection:
            if os.fork():
                continue
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.detach()
            with connection.makefile() as lines:
                request = json.loads(lines.readline())
            if not (pid := os.fork()):
                return request
            with contextlib.suppress(OSError):
                connection.sendall(b"%10d" % pid)
                connection.sendall(b"%10d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)


def _serve():
    for name in PRELOADED:
        importlib.import_module(f"rollstream.cli.{name}")
    from rollstream.cli.main import main
    from rollstream.configs import AgentConfig, RunConfig
    from rollstream.schemas import WireTrace
    from rollstream.schemas.job import RunSpec
    from rollstream.schemas.task import Task

    for model in (AgentConfig, RunConfig, RunSpec, Task, WireTrace):
        model.model_rebuild()
    gc.freeze()

    request = _wait_for_request()
    for descriptor, path in enumerate([os.devnull, *request["output"]]):
        opened = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT)
        os.dup2(opened, descriptor)
        os.close(opened)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["argv"]
    main()


if __name__ == "__main__":
    _serve()
