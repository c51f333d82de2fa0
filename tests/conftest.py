import contextlib
import os
import shutil
import tempfile

import psutil
import pytest
from hypothesis import settings

from .support.model import Model
from .support.project import Fleet, Project
from .support.redis_server import DURABLE, RedisServer
from .support.world import boxes_in, processes_of, program, wait_for

# The tests start hundreds of processes, and each would compile our source anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

settings.register_profile("quick", max_examples=150, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def scratch():
    """The TMPDIR of all that the tests start. It is short, since socket paths go under it."""
    folder = os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(prefix="rs-", dir="/tmp")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def no_leaks(scratch):
    def leaks():
        found = []
        for process in {*processes_of(scratch), *psutil.Process().children(recursive=True)}:
            with contextlib.suppress(psutil.Error):
                our_reaper = process.ppid() == os.getpid() and "reaper.py" in " ".join(process.cmdline())
                if not our_reaper and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    yield
    try:
        wait_for(lambda: not leaks() and not boxes_in(scratch), seconds=15)
    except AssertionError:
        left = [process.cmdline() for process in leaks()], boxes_in(scratch)
        for process in leaks():
            process.kill()
        for box in boxes_in(scratch):
            shutil.rmtree(box)
        pytest.fail(f"leaked processes and boxes: {left}")


@pytest.fixture
def model():
    with contextlib.closing(Model()) as model:
        yield model


@pytest.fixture
def project(tmp_path):
    with contextlib.closing(Project(tmp_path)) as project:
        yield project


@pytest.fixture
def start_redis():
    with contextlib.ExitStack() as servers:
        yield lambda *options, name="redis-server", **more: servers.enter_context(
            contextlib.closing(RedisServer(program(name), *options, **more))
        )


@pytest.fixture
def fleet(tmp_path, start_redis):
    with contextlib.closing(Fleet(tmp_path, start_redis(*DURABLE))) as fleet:
        yield fleet
        for command in fleet.commands:
            assert "Traceback" not in command.output or getattr(command, "may_crash", False), command.output


@pytest.fixture
def short_leases(fleet):
    """For tests that wait for a lease to run out."""
    fleet.lease = 3
