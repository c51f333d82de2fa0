"""A subprocess box may reuse an earlier box's PID namespace, but never one with a process or a mount left in it."""

import os

import psutil
import pytest

from rollstream.workers import make_agent
from rollstream.workers.runtimes import namespace

from ..support.project import puppet_seat
from ..support.world import eventually, require

NEW = "2"
"""The id of the first program in a namespace."""


@pytest.fixture(params=["directly", "through nsenter"])
async def shell(monkeypatch, request):
    """Runs a script in a box of its own while another box is in use, and gives the shell's id and output."""
    require(namespace.unshare_command(), "PID namespaces")
    if request.param == "directly":
        require(namespace.namespace_thread(), "CAP_SYS_ADMIN")
    else:
        monkeypatch.setattr(namespace, "namespace_thread", lambda: None)
    monkeypatch.setattr(namespace, "MAX_AGE_SECONDS", 600)
    agent = make_agent(puppet_seat())

    async def shell(script=":"):
        async with agent.open_box() as box:
            result = await box.run(["sh", "-ec", f"echo $$; {script}"])
        assert result.exit_code == 0, result
        return result.stdout.split()

    async with agent.open_box() as busy:
        await busy.run(["true"])
        yield shell
    assert not holders()


def holders():
    return [child for child in psutil.Process().children() if child.name() in ("unshare", "cat")]


async def test_an_unchanged_namespace_is_passed_on_and_shows_nothing_of_its_last_box(shell):
    assert await shell() == [NEW]
    own, *seen = await shell("cd /proc; echo [0-9]*")
    assert own != NEW
    assert seen == ["1", own]


async def test_one_with_a_process_left_is_ended(shell):
    await shell("setsid sleep 600 > /dev/null 2>&1 &")
    assert len(holders()) == 1
    assert await shell() == [NEW]


async def test_one_with_a_mount_left_is_ended(shell, tmp_path):
    require(os.getuid() == 0, "root")
    await shell(f"mount -t tmpfs none {tmp_path}; touch {tmp_path}/left")
    assert await shell(f"ls {tmp_path}") == [NEW]


async def test_a_spare_that_has_aged_is_replaced(shell, monkeypatch):
    await shell()
    monkeypatch.setattr(namespace, "MAX_AGE_SECONDS", 0)
    assert await shell() == [NEW]
    assert len(holders()) == 1


async def test_a_spare_that_was_killed_is_replaced(shell):
    [busy] = holders()
    await shell()
    [spare] = set(holders()) - {busy}
    spare.kill()
    await eventually(lambda: not spare.is_running())
    assert await shell() == [NEW]
