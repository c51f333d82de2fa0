"""The runtime's contract, with and without a PID namespace."""

import pytest

from rollstream.configs.runtime import SubprocessConfig
from rollstream.workers.estate import estate
from rollstream.workers.runtimes import subprocess as runtime
from rollstream.workers.runtimes.base import OUTPUT_TAIL_BYTES

from .support.world import eventually, processes_of, require


@pytest.fixture(params=["namespace", "no namespace"])
async def box(request, monkeypatch):
    if request.param == "namespace":
        require(runtime.unshare_command(), "PID namespaces")
    else:
        monkeypatch.setattr(runtime, "unshare_command", lambda: None)
    box = runtime.SubprocessRuntime(SubprocessConfig())
    await box.start()
    yield box
    await box.close()
    await box.close()


async def test_run_gives_a_finished_result(box):
    result = await box.run(["sh", "-c", 'pwd; echo "$0" >&2; exit 3', "$(not a command)"])
    assert (result.exit_code, result.stdout, result.stderr) == (3, f"{box.workspace}\n", "$(not a command)\n")
    assert (await box.run(["sleep", "600"], timeout=0.5)).exit_code is None
    long = (await box.run(["seq", "200000"])).stdout
    assert (len(long) <= OUTPUT_TAIL_BYTES, long[-7:]) == (True, "200000\n")


async def test_open_process_is_live_in_both_directions(box):
    heard = bytearray()
    process = await box.open_process(["cat"], {}, heard.extend, heard.extend)
    for word in (b"one", b"two"):
        process.write(word)
        await eventually(lambda word=word: heard.endswith(word))
    await process.stop(patience=60)
    assert process.exited.result() == 0


async def test_end_processes_ends_all_and_the_box_goes_on(box):
    await box.run(["sh", "-c", "echo kept > file; sleep 600 & setsid sleep 600 & env -i timeout 600 sleep 600 &"])
    await eventually(lambda: len(processes_of(box.workspace)) == 4)
    await box.end_processes()
    await eventually(lambda: not processes_of(box.workspace))
    assert (await box.run(["cat", "file"])).stdout == "kept\n"


async def test_the_reaper_forgets_an_id_that_a_stranger_could_get(box):
    process = await box.open_process(["true"], {}, print, print)
    await process.exited
    assert process.pid not in estate().groups
