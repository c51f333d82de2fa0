"""Paths, waiting helpers and leak checks."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from rollstream.workers.testing.waiting import eventually as eventually

ROOT = Path(__file__).parents[2]
ROLLSTREAM = str(Path(sys.executable).with_name("rollstream"))
PUPPET = [sys.executable, "-S", "-E", str(Path(__file__).with_name("puppet.py"))]
STOCK_SERVER = str(ROOT / "configs/examples/stock_server.py")
PATIENCE = 60
STARTED = psutil.Process().create_time()


def require(found, what):
    """If `found` is false, skip the test on a developer's machine, and fail it in CI."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return found


def program(name):
    return require(shutil.which(name), f"{name} on PATH")


def ask(peer, code, *args):
    """Run code with the Python that has verifiers or Harbor, and return the JSON that it prints."""
    python = require(shutil.which(ROOT / f".venv-{peer}/bin/python"), "make test-slow")
    return json.loads(subprocess.check_output([python, "-c", f"import json, sys\n{code}", *args]))


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs the public data at ../shared/{name}")
    return path


def wait_for(condition, what="the condition", seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def processes_of(folder):
    """Live processes that mention the folder, as everything started with it as TMPDIR does."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            # Reading the traits is slow, and a process older than this one cannot be ours.
            is_younger = process.pid != os.getpid() and process.create_time() >= STARTED
            if is_younger and process.status() != psutil.STATUS_ZOMBIE:
                traits = [process.cwd(), *process.cmdline(), *process.environ().values()]
                if any(str(folder) in trait for trait in traits):
                    found.append(process)
    return found


def boxes_in(folder):
    return sorted(Path(folder).glob("rs-scratch-*/box-*"))
