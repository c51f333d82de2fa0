"""Our runtimes keep the contract that we ship for plugin authors."""

import asyncio
import os
import sys

import psutil
import pytest

from rollstream.workers import make_agent
from rollstream.workers.host.cleanup import cleanup
from rollstream.workers.runtimes import namespace
from rollstream.workers.runtimes import subprocess as runtime
from rollstream.workers.testing import RuntimeContract

from ..support.project import puppet_seat
from ..support.world import eventually, program, require


class TestRuntimes(RuntimeContract):
    @pytest.fixture(
        params=["subprocess", "nsenter", "no namespace", "bwrap", pytest.param("podman", marks=pytest.mark.slow)]
    )
    def runtime_config(self, request, monkeypatch):
        config = {"type": request.param}
        if request.param in ("subprocess", "nsenter"):
            require(runtime.unshare_command(), "PID namespaces")
            if request.param == "nsenter":
                monkeypatch.setattr(namespace, "namespace_thread", lambda: None)
            config = {"type": "subprocess"}
        elif request.param == "no namespace":
            monkeypatch.setattr(runtime, "unshare_command", lambda: None)
            monkeypatch.delattr(os, "pidfd_open")  # As on macOS
            config = {"type": "subprocess"}
        elif program(request.param) and request.param == "podman":
            config["image"] = request.getfixturevalue("image")
        return config


async def test_in_a_namespace_a_file_that_the_kernel_cannot_run_is_treated_as_a_shell_would(tmp_path):
    require(runtime.unshare_command(), "PID namespaces")
    for name, text in {"plain": "echo ran", "broken": "#!/no/such/program"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    async with make_agent(puppet_seat()).open_box() as box:
        plain, broken = [await box.run([str(tmp_path / name)]) for name in ("plain", "broken")]
    assert (plain.stdout, broken.exit_code) == ("ran\n", 127)


TRACED = """
import ctypes, os, time
agent = os.getpid()
if not os.fork():
    print(ctypes.CDLL(None).ptrace(0x4206, agent, 0, 0), flush=True)  # PTRACE_SEIZE
    os.kill(agent, 9)
time.sleep(600)
"""


async def test_a_debugger_that_holds_a_dead_program_does_not_stop_the_worker():
    require(runtime.unshare_command() and not os.getuid(), "PID namespaces, as root")
    async with make_agent(puppet_seat()).open_box() as box:
        process = await box.open_process([sys.executable, "-Sc", TRACED], {}, (said := []).append, said.append)
        await eventually(lambda: said and psutil.Process(process.pid).status() == "zombie")
        assert (said[0].strip(), (await box.run(["echo", "still here"])).stdout) == (b"0", "still here\n")


class TestRemoteRuntimes(RuntimeContract):
    """Their boxes are containers on this host, so their processes can be counted in the usual way."""

    @pytest.fixture
    def runtime_config(self, cloud):
        return cloud.runtime

    async def test_a_box_whose_start_is_cancelled_before_its_id_is_known_is_removed(self, agent, cloud):
        await (box := agent.new_box()).prepare()
        cloud.wire.delay = 0.3
        starting = asyncio.create_task(box.start())
        await eventually(cloud.boxes)
        starting.cancel()
        await asyncio.wait([starting])
        await box.close()
        assert not cloud.boxes()

    async def test_the_supervisor_is_not_process_1_and_ends_only_its_descendants(self, box):
        assert "supervisor" not in (first := await box.run(["cat", "/proc/1/cmdline"])).stdout
        await box.run(["sh", "-c", "kill $PPID; killall python python3"])
        await box.end_processes()
        assert await box.run(["cat", "/proc/1/cmdline"]) == first


async def test_the_reaper_forgets_an_id_that_a_stranger_could_get():
    async with make_agent(puppet_seat()).open_box() as box:
        process = await box.open_process(["true"], {}, print, print)
        await process.exited
        assert process.pid not in cleanup().groups
