"""What every runtime must do, as tests."""

import asyncio
import signal
import uuid
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import psutil
import pytest
import pytest_asyncio

from ..failures import NotInstalled
from ..host.cleanup import cleanup
from ..local.solo import Agent, make_agent
from ..runtimes.base import OUTPUT_TAIL_BYTES, Runtime
from .waiting import eventually


class _Sleepers:
    """A `sleep` command with a unique argument, so that its processes can be counted, whichever box they are in."""

    def __init__(self, count_processes: Callable[[list[str]], int]) -> None:
        self.command = f"sleep {10**6 + uuid.uuid4().int % 10**8}"
        self._count_processes = count_processes

    def __len__(self) -> int:
        return self._count_processes(self.command.split())


async def _shell(box: Runtime, script: str) -> str:
    result = await box.run(["sh", "-c", script])
    assert result.exit_code == 0, result
    return result.stdout


class RuntimeContract:
    """Define the fixture `runtime_config`. The box needs `sh` and the usual tools, such as those of busybox."""

    pytestmark = pytest.mark.asyncio

    @pytest.fixture
    def runtime_config(self) -> dict[str, Any]:
        """The table `[env.agent.runtime]`, as in `{"type": "my-runtime"}`."""
        raise NotImplementedError("define the fixture runtime_config in your subclass")

    def count_processes(self, argv: list[str]) -> int:
        """How many processes run that command, in any box. Override it if your boxes are on another machine."""
        return sum(process.info["cmdline"] == argv for process in psutil.process_iter(["cmdline"]))

    @pytest.fixture
    def agent(self, runtime_config: dict[str, Any]) -> Agent:
        return make_agent({"harness": {"id": "command", "command": ["sh"]}, "runtime": runtime_config})

    @pytest_asyncio.fixture
    async def box(self, agent: Agent) -> AsyncIterator[Runtime]:
        async with agent.open_box() as box:
            yield box
        # A second close must do no harm.
        await box.close()

    def _sleepers(self) -> _Sleepers:
        return _Sleepers(self.count_processes)

    async def test_run_gives_a_finished_result(self, box: Runtime) -> None:
        result = await box.run(["sh", "-c", 'pwd; echo "$0" >&2; cat; exit 3', "$(not a command)"])
        assert (result.exit_code, result.stdout, result.stderr) == (3, f"{box.workspace}\n", "$(not a command)\n")
        assert (await box.run(["sh", "-c", "kill -TERM $$"])).exit_code == -signal.SIGTERM
        assert (await box.run(["sh", "-c", 'echo "$A"'], env={"A": "é $B"})).stdout == "é $B\n"
        long = (await box.run(["seq", "200000"])).stdout
        assert (len(long) <= OUTPUT_TAIL_BYTES, long[-7:]) == (True, "200000\n")
        with pytest.raises(NotInstalled, match="no-such-program"):
            await box.run(["no-such-program"])

    async def test_a_timeout_ends_the_program_and_a_child_that_holds_the_pipe_delays_nothing(
        self, box: Runtime
    ) -> None:
        sleepers = self._sleepers()
        assert (await box.run(sleepers.command.split(), timeout=0.5)).exit_code is None
        assert not sleepers
        assert await _shell(box, f"{sleepers.command} & echo left") == "left\n"

    async def test_programs_that_start_together_or_during_an_end_do_not_outlive_their_box(self, agent: Agent) -> None:
        sleepers = self._sleepers()
        async with agent.open_box() as neighbour:
            await _shell(neighbour, ":")
            async with agent.open_box() as box:
                await asyncio.gather(*(_shell(box, f"setsid {sleepers.command} > /dev/null 2>&1 &") for _ in range(3)))
                await eventually(lambda: len(sleepers) == 3)
                await box.end_processes()
                await eventually(lambda: not sleepers)
                await _shell(box, ":")
                starting = asyncio.create_task(box.open_process(sleepers.command.split(), {}, print, print))
                await asyncio.sleep(0)
                await box.end_processes()
                await eventually((await starting).exited.done)

    async def test_open_process_is_live_in_both_directions(self, box: Runtime) -> None:
        heard = bytearray()
        process = await box.open_process(["cat"], {}, heard.extend, heard.extend)
        for word in (b"one", bytes(range(256)) * 20_000):
            process.write(word)
            await eventually(lambda word=word: heard.endswith(word))
        await process.stop(patience=60)
        assert (process.exited.result(), len(heard)) == (0, 5_120_003)

    async def test_a_program_that_reads_nothing_and_ignores_sigterm_is_stopped_and_blocks_no_other(
        self, box: Runtime
    ) -> None:
        heard = bytearray()
        deaf = await box.open_process(["sh", "-c", "trap '' TERM; echo up; exec sleep 600"], {}, heard.extend, print)
        deaf.write(b"x" * 2**20)
        await eventually(lambda: heard)
        assert await _shell(box, "echo served") == "served\n"
        await deaf.stop(patience=0.1)
        assert deaf.exited.result() == -signal.SIGKILL

    async def test_files_are_written_past_whatever_is_in_the_way_and_collected(
        self, box: Runtime, tmp_path: Path
    ) -> None:
        (tmp_path / "outside").write_text("kept")
        await _shell(
            box, f"ln -s {tmp_path}/outside link; ln -s {tmp_path} folder; mkdir -p in/the/way; ln -s /etc/passwd out"
        )
        await box.write_files(
            box.workspace, {"link": "é", "folder/outside": "b", "in": "c", "run": "#!/bin/sh\necho ran"}
        )
        assert await _shell(box, "cat link folder/outside in; ./run; printf '\\377' > binary") == "ébcran\n"
        assert (tmp_path / "outside").read_text() == "kept"
        assert await box.collect(["link", "binary", "out", "in"], 100, ["in"]) == {
            "link": {"size": 2, "text": "é"},
            "binary": {"size": 1, "base64": "/w=="},
            "out": {"skipped": "a link that leaves the workspace"},
        }

    async def test_boxes_start_empty_and_share_neither_files_nor_the_workers_environment(
        self, agent: Agent, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        monkeypatch.setenv("REDIS_URL", "redis://secret")
        async with agent.open_box() as first, agent.open_box() as second:
            await _shell(first, 'touch mine "$HOME/mine"')
            assert await _shell(second, 'ls -A . "$HOME" | grep mine; env | grep secret; true') == ""
            assert first.id != second.id

    async def test_end_processes_ends_all_and_the_box_goes_on(self, box: Runtime) -> None:
        sleepers = self._sleepers()
        await _shell(
            box, f"echo kept > file; {sleepers.command} & setsid {sleepers.command} & env -i {sleepers.command} &"
        )
        await eventually(lambda: len(sleepers) == 3)
        await box.end_processes()
        await eventually(lambda: not sleepers)
        assert await _shell(box, 'cat file; rm -rf "$PWD"') == "kept\n"
        assert await _shell(box, "pwd") == f"{box.workspace}\n"

    async def test_nothing_outlives_the_box_even_if_its_start_is_cancelled(self, agent: Agent) -> None:
        sleepers = self._sleepers()
        async with agent.open_box() as box:
            await _shell(box, f"mkdir -p a/b; chmod 0 a; setsid {sleepers.command} &")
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

    async def test_a_borrower_shares_the_workspace_and_ends_only_its_own(self, agent: Agent) -> None:
        owners, borrowers = self._sleepers(), self._sleepers()
        async with agent.open_box() as box:
            await _shell(box, f"echo owner > note; {owners.command} &")
            script = f'{borrowers.command} & printf guest >> note; printf %s "$HOME"'
            trace = await agent.run_async(script, box=box)
            assert trace.runtime, trace.errors
            assert (trace.ok, trace.runtime.id, trace.runtime.borrowed) == (True, box.id, True), trace.errors
            assert trace.last_reply != box.home
            await eventually(lambda: (len(owners), len(borrowers)) == (1, 0))
            assert await _shell(box, f"cat note; test ! -e {trace.last_reply}") == "owner\nguest"
        own = (await agent.run_async("true")).runtime
        assert own
        assert (own.type, own.borrowed, own.id != box.id) == (box.config.type, False, True)
