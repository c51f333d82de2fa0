"""The contract that every runtime keeps."""

import asyncio
import signal
import uuid

import psutil
import pytest

from rollstream.workers import make_agent
from rollstream.workers.failures import NotInstalled
from rollstream.workers.host.cleanup import cleanup
from rollstream.workers.runtimes import subprocess as runtime
from rollstream.workers.runtimes.base import OUTPUT_TAIL_BYTES

from .support.project import puppet_seat
from .support.world import eventually, program, require


@pytest.fixture(params=["subprocess", "no namespace", "bwrap", pytest.param("podman", marks=pytest.mark.slow)])
def agent(request, monkeypatch):
    config = {"type": request.param}
    if request.param == "subprocess":
        require(runtime.unshare_command(), "PID namespaces")
    elif request.param == "no namespace":
        monkeypatch.setattr(runtime, "unshare_command", lambda: None)
        config = {"type": "subprocess"}
    elif program(request.param) and request.param == "podman":
        config["image"] = request.getfixturevalue("image")
    return make_agent(puppet_seat(runtime=config))


@pytest.fixture
async def box(agent):
    async with agent.open_box() as box:
        yield box
    await box.close()


class Sleepers:
    """Processes that the host can tell from all others, whichever box they are in."""

    def __init__(self):
        self.seconds = str(10**6 + uuid.uuid4().int % 10**8)
        self.command = f"sleep {self.seconds}"

    def __len__(self):
        return sum(it.info["cmdline"] == ["sleep", self.seconds] for it in psutil.process_iter(["cmdline"]))


async def shell(box, script):
    result = await box.run(["sh", "-c", script])
    assert result.exit_code == 0, result
    return result.stdout


async def test_run_gives_a_finished_result(box):
    result = await box.run(["sh", "-c", 'pwd; echo "$0" >&2; cat; exit 3', "$(not a command)"])
    assert (result.exit_code, result.stdout, result.stderr) == (3, f"{box.workspace}\n", "$(not a command)\n")
    assert (await box.run(["sh", "-c", "kill -TERM $$"])).exit_code == -signal.SIGTERM
    assert (await box.run(["sh", "-c", 'echo "$A"'], env={"A": "é $B"})).stdout == "é $B\n"
    long = (await box.run(["seq", "200000"])).stdout
    assert (len(long) <= OUTPUT_TAIL_BYTES, long[-7:]) == (True, "200000\n")
    with pytest.raises(NotInstalled, match="no-such-program"):
        await box.run(["no-such-program"])


async def test_a_timeout_ends_the_program_and_a_child_that_holds_the_pipe_delays_nothing(box):
    sleepers = Sleepers()
    assert (await box.run(sleepers.command.split(), timeout=0.5)).exit_code is None
    assert not sleepers
    assert await shell(box, f"{sleepers.command} & echo left") == "left\n"


async def test_programs_that_start_together_or_during_an_end_do_not_outlive_their_box(agent):
    sleepers = Sleepers()
    async with agent.open_box() as neighbour:
        await shell(neighbour, ":")
        async with agent.open_box() as box:
            await asyncio.gather(*(shell(box, f"setsid {sleepers.command} > /dev/null 2>&1 &") for _ in range(3)))
            await eventually(lambda: len(sleepers) == 3)
            await box.end_processes()
            await eventually(lambda: not sleepers)
            await shell(box, ":")
            starting = asyncio.create_task(box.open_process(sleepers.command.split(), {}, print, print))
            await asyncio.sleep(0)
            await box.end_processes()
            await eventually((await starting).exited.done)


async def test_open_process_is_live_in_both_directions(box):
    heard = bytearray()
    process = await box.open_process(["cat"], {}, heard.extend, heard.extend)
    for word in (b"one", bytes(range(256)) * 20_000):
        process.write(word)
        await eventually(lambda word=word: heard.endswith(word))
    await process.stop(patience=60)
    assert (process.exited.result(), len(heard)) == (0, 5_120_003)


async def test_a_program_that_reads_nothing_and_ignores_sigterm_is_stopped_and_blocks_no_other(box):
    heard = bytearray()
    deaf = await box.open_process(["sh", "-c", "trap '' TERM; echo up; exec sleep 600"], {}, heard.extend, print)
    deaf.write(b"x" * 2**20)
    await eventually(lambda: heard)
    assert await shell(box, "echo served") == "served\n"
    await deaf.stop(patience=0.1)
    assert deaf.exited.result() == -signal.SIGKILL


async def test_files_are_written_past_whatever_is_in_the_way_and_collected(box, tmp_path):
    (tmp_path / "outside").write_text("kept")
    await shell(
        box, f"ln -s {tmp_path}/outside link; ln -s {tmp_path} folder; mkdir -p in/the/way; ln -s /etc/passwd out"
    )
    await box.write_files(box.workspace, {"link": "é", "folder/outside": "b", "in": "c", "run": "#!/bin/sh\necho ran"})
    assert await shell(box, "cat link folder/outside in; ./run; printf '\\377' > binary") == "ébcran\n"
    assert (tmp_path / "outside").read_text() == "kept"
    assert await box.collect(["link", "binary", "out", "in"], 100, ["in"]) == {
        "link": {"size": 2, "text": "é"},
        "binary": {"size": 1, "base64": "/w=="},
        "out": {"skipped": "a link that leaves the workspace"},
    }


async def test_boxes_start_empty_and_share_neither_files_nor_the_workers_environment(agent, monkeypatch):
    monkeypatch.setenv("REDIS_URL", "redis://secret")
    async with agent.open_box() as first, agent.open_box() as second:
        await shell(first, 'touch mine "$HOME/mine"')
        assert await shell(second, 'ls -A . "$HOME" | grep mine; env | grep secret; true') == ""
        assert first.id != second.id


async def test_end_processes_ends_all_and_the_box_goes_on(box):
    sleepers = Sleepers()
    await shell(box, f"echo kept > file; {sleepers.command} & setsid {sleepers.command} & env -i {sleepers.command} &")
    await eventually(lambda: len(sleepers) == 3)
    await box.end_processes()
    await eventually(lambda: not sleepers)
    assert await shell(box, 'cat file; rm -rf "$PWD"') == "kept\n"
    assert await shell(box, "pwd") == f"{box.workspace}\n"


async def test_nothing_outlives_the_box_even_if_its_start_is_cancelled(agent):
    sleepers = Sleepers()
    async with agent.open_box() as box:
        await shell(box, f"mkdir -p a/b; chmod 0 a; setsid {sleepers.command} &")
        await eventually(lambda: len(sleepers))
    await eventually(lambda: not sleepers)
    box = agent.new_box()
    await box.prepare()
    starting = asyncio.create_task(box.start())
    await asyncio.sleep(0)
    starting.cancel()
    await asyncio.wait([starting])
    await box.close()
    assert not list(cleanup().scratch.glob("box-*"))


async def test_a_borrower_shares_the_workspace_and_ends_only_its_own(agent):
    owners, borrowers = Sleepers(), Sleepers()
    async with agent.open_box() as box:
        await shell(box, f"echo owner > note; {owners.command} &")
        code = f"os.system('{borrowers.command} &'); write('note', 'guest', 'a'); say(os.environ['HOME'])"
        trace = await agent.run_async(code, box=box)
        assert (trace.ok, trace.runtime.id, trace.runtime.borrowed) == (True, box.id, True), trace.errors
        assert trace.last_reply != box.home
        await eventually(lambda: (len(owners), len(borrowers)) == (1, 0))
        assert await shell(box, f"cat note; test ! -e {trace.last_reply}") == "owner\nguest"
    own = (await agent.run_async("say('ok')")).runtime
    assert (own.type, own.borrowed, own.id != box.id) == (box.config.type, False, True)


async def test_the_reaper_forgets_an_id_that_a_stranger_could_get():
    async with make_agent(puppet_seat()).open_box() as box:
        process = await box.open_process(["true"], {}, print, print)
        await process.exited
        assert process.pid not in cleanup().groups
