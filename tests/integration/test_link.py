"""The link to a remote box, with the real relay and supervisor. They run in a bwrap box, and are not its process 1."""

import asyncio
import random
import sys

import pytest

from rollstream.workers import make_agent
from rollstream.workers.clock import AgentClock
from rollstream.workers.failures import BoxError
from rollstream.workers.runtimes.remote import link as link_module
from rollstream.workers.runtimes.remote import scripts
from rollstream.workers.runtimes.remote.link import Link
from rollstream.workers.runtimes.supervised import SUPERVISOR, SUPERVISOR_OPTIONS

from ..support.world import eventually, program


class Stream:
    """It breaks, in the middle of a write or a read, once `budget` bytes have passed."""

    def __init__(self, budget):
        self.budget, self.output, self.is_stalled = budget, asyncio.Queue(), False

    def _allowed(self, data):
        data, self.budget = data[: max(self.budget, 0)], self.budget - len(data)
        if self.budget <= 0:
            self.output.put_nowait(b"")
        return data

    async def read(self):
        return self._allowed(await self.output.get())

    async def write(self, data):
        await asyncio.sleep(0.02)  # The time that a request takes.
        if not self.is_stalled:
            self.process.write(self._allowed(data))

    async def close(self):
        """Like a provider's, it leaves the program running."""


class Remote:
    def __init__(self, box):
        self.box, self.streams, self.budget, self.gone = box, [], lambda: 2**40, None
        self.link = Link(self._attach, self._why_gone)
        self.supervisor = self.link.supervisor

    async def _attach(self, may_start):
        supervisor = [self.box.host_program(sys.executable), *SUPERVISOR_OPTIONS, SUPERVISOR]
        stream, argv = Stream(self.budget()), scripts.attach_command(supervisor, "box", may_start)
        stream.process = await self.box.open_process(argv, {}, stream.output.put_nowait, print)
        stream.process.stdout_closed.add_done_callback(lambda _: stream.output.put_nowait(b""))
        self.streams.append(stream)
        return stream

    async def _why_gone(self):
        return self.gone

    async def start(self, script):
        process = await self.supervisor.spawn(["sh", "-c", script], {}, "/tmp", (heard := bytearray()).extend, print)
        return process, heard

    async def sleepers(self):
        return (await self.box.run(["sh", "-c", "cat /proc/[0-9]*/comm"])).stdout.split().count("sleep")


@pytest.fixture
async def remote():
    program("bwrap")
    async with make_agent(
        {"harness": {"id": "command", "command": ["sh"], "mounts": [SUPERVISOR]}, "runtime": {"type": "bwrap"}}
    ).open_box() as box:
        (remote := Remote(box)).link.open()
        yield remote
        await remote.link.close()


async def test_no_byte_is_lost_or_repeated_when_streams_break_anywhere(remote):
    process, heard = await remote.start("cat")
    seeded = random.Random(0)
    remote.budget, remote.streams[0].budget = lambda: seeded.randrange(2**21, 2**22), 1000
    process.write(data := seeded.randbytes(6 * 2**20))
    assert remote.supervisor.is_full
    await eventually(lambda: len(heard) >= len(data))
    assert (heard == data, len(remote.streams) > 4) == (True, True)


async def test_only_the_supervisors_own_descendants_end_and_all_do_at_the_close(remote):
    await remote.box.run(["sh", "-c", "setsid sleep 600 >&- 2>&- &"])
    for end in (lambda: remote.supervisor.call("end_processes"), remote.link.close):
        process, heard = await remote.start("(setsid sleep 600 >&- 2>&- &); ls /proc/self/fd")
        await process.exited
        while await remote.sleepers() != 2:
            pass
        await end()
        while (left := await remote.sleepers()) > 1:
            pass
        assert (left, heard.split()) == (1, [b"0", b"1", b"2", b"3"])


async def test_a_silent_stream_stops_the_agents_clock_and_is_replaced(remote, monkeypatch):
    await remote.supervisor.call("describe")
    monkeypatch.setattr(link_module, "SILENT_SECONDS", 1)
    monkeypatch.setattr(link_module, "LATE_SECONDS", 0.1)
    remote.link.clocks.append(clock := AgentClock())
    remote.streams[0].is_stalled = True
    async with clock.running(0.8):
        await remote.supervisor.call("describe")
    assert len(remote.streams) > 1


async def test_a_killed_supervisor_and_a_box_that_is_gone_are_box_errors(remote):
    with pytest.raises(BoxError, match="lost its supervisor, which was killed by signal 9"):
        await (await remote.start("kill -9 $PPID"))[0].exited
        await remote.supervisor.call("describe")
    (other := Remote(remote.box)).gone = "its machine burnt"
    other.budget = lambda: 0
    other.link.open()
    with pytest.raises(BoxError, match="the box is gone: its machine burnt"):
        await other.supervisor.call("describe")


async def test_a_program_in_the_box_cannot_take_the_link_over(remote):
    await remote.supervisor.call("describe")
    (stranger := Remote(remote.box)).link.open()
    await eventually(lambda: len(stranger.streams) > 1)
    await stranger.link.close()
    assert (bool(await remote.supervisor.call("describe")), len(remote.streams)) == (True, 1)
