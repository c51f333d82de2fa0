"""Starts `rollstream` commands by forking a process that has already imported them.

Importing is most of a short command's time, and the quick tests run about 200 commands. A forked command is a real
process that runs the real `main`. It does not test the imports, and /proc shows the server's command line and
environment for it. So the slow tests, and any command that is given variables of its own, start the installed program.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import tempfile

# Modules that are programs of their own, or that import pytest or RQ.
NOT_PRELOADED = ("__main__", "workers.agent", "workers.supervisor", "workers.testing", ".rq_job")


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


def _preload():
    """Import every module, and build the pydantic models, which otherwise build themselves on first use."""
    from pydantic import BaseModel

    for name in ("configs", "schemas", "pipeline", "workers", "cli"):
        package = importlib.import_module(f"rollstream.{name}")
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not any(part in found.name for part in NOT_PRELOADED):
                importlib.import_module(found.name)
    models = [BaseModel]
    for model in models:
        models += model.__subclasses__()
        if model.__module__.startswith("rollstream."):
            model.model_rebuild()


def _serve():
    from rollstream.cli.main import main

    status = [1]

    # Registered first, this runs after every other exit handler. It skips Python's slow teardown of all the modules.
    @atexit.register
    def exit_at_once():
        sys.stdout.flush()
        os._exit(status[0])

    gc.disable()
    _preload()
    gc.enable()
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
    try:
        main()
    except SystemExit as ending:
        status[0] = ending.code or 0


if __name__ == "__main__":
    _serve()
