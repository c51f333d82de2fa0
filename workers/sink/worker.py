"""The sink worker: reads the `traces` stream and writes to each run's folder."""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections.abc import Coroutine, Iterator, Sequence
from typing import Any

import msgspec

from ...configs.errors import UsageError
from ...pipeline.files.base import Changed, Files, FolderBusy, Location
from ...pipeline.files.opening import open_files
from ...pipeline.redis.clients import OpenRun, SinkClient, TraceEntry
from ...pipeline.redis.lost_runs import end_offers
from ...pipeline.redis.specs import UnreadableSpec, fetch_spec
from ...pipeline.redis.store import RedisAway
from ...pipeline.results.folder import RunFolder
from ...pipeline.results.lines import Outline
from ...pipeline.spend import Spend
from ...schemas.packed_tokens import unpack_line
from ..worker import LARGE_BATCH_BYTES, Worker
from .checking import check_run, offer_fed_runs, offer_if_lost
from .writer import FolderGone, RunWriter

log = logging.getLogger(__name__)

BATCH_TRACES = 500
RUNS_AT_ONCE = 4
RETRY_SECONDS = 1
REMIND_SECONDS = 30
SPEND_SECONDS = 0.4
# An object store charges for each request, so results and costs are gathered for longer.
STORE_BATCH_SECONDS, STORE_SPEND_SECONDS = 2, 10


class SinkWorker(Worker[SinkClient]):
    """Each run is served by its own task, so that one that is slow to write does not hold up the others."""

    def __init__(self, client: SinkClient, out: Location | Files, assurance: str = "Nothing is lost") -> None:
        """`assurance` says what becomes of the results while they cannot be written."""
        super().__init__(client)
        self._out, self._assurance = open_files(out), assurance
        self._writers: dict[str, RunWriter] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._slots = asyncio.Semaphore(RUNS_AT_ONCE)
        self._held: set[str] = set()
        self._passed_over: dict[str, str] = {}
        """By uid, the names of the runs that changed while their tasks were going."""
        self._renewed_at: dict[str, float] = {}
        self._epoch = b""

    @property
    def busy(self) -> int:
        return len(self._held)

    def unfinished(self) -> bool:
        # A drain has nothing to wait for: `hand_back` lets each batch end, and unacknowledged entries stay in the
        # stream.
        return False

    async def step(self, take_more: bool) -> bool:
        # What the survey says of a run is out of date if that run's task was still going when it was made.
        for key in [key for key, task in self._tasks.items() if task.done()]:
            self._tasks.pop(key).result()
        again = [self._passed_over.pop(uid) for uid in self._passed_over.keys() - self._tasks.keys()]
        surveyed = await self.client.survey(again, self._tasks)
        runs = self.client.runs.values()
        self._held = {run.name for run in runs if run.holder == self.client.name}
        for uid in self._writers.keys() - {run.uid for run in runs} - self._tasks.keys():
            self._start(uid, self._let_go(self._writers.pop(uid)))
        if self._epoch != self.client.epoch and "epoch" not in self._tasks:
            self._start("epoch", self._begin_epoch(self.client.epoch))
        for run in surveyed:
            if run.uid not in self._writers:
                self._writers[run.uid] = RunWriter(RunFolder(self._out / run.name), run.name, run.uid)
            if run.uid in self._tasks:
                self._passed_over[run.uid] = run.name
            elif (run.name in self._held or not run.holder) and time.monotonic() >= self._writers[run.uid].resume_at:
                self._start(run.uid, self._try_to_serve(run, self._writers[run.uid]))
        ours = (self._writers[run.uid] for run in runs if run.holder in ("", self.client.name))
        self.client.stalls = {writer.uid: writer.stall for writer in ours if writer.stall}
        return False

    def _start(self, key: str, work: Coroutine[Any, Any, None]) -> None:
        async def run() -> None:
            # `_try_to_serve` reports its own failures. The other tasks only make offers, which may be left unmade.
            with contextlib.suppress(OSError, UsageError):
                async with self._slots:
                    await work

        self._tasks[key] = asyncio.create_task(run())

    async def renew(self) -> None:
        # A sink may hold hundreds of runs, so it renews each only when some of its lease has passed.
        now = time.monotonic()
        self._renewed_at = {run: self._renewed_at.get(run, -math.inf) for run in self._held}
        if due := [run for run, at in self._renewed_at.items() if now - at > self.client.lease / 8]:
            await self.client.renew(due)
            self._renewed_at |= dict.fromkeys(due, now)

    async def hand_back(self) -> None:
        await asyncio.gather(*self._tasks.values())
        # A private Redis ends with its run, so what the last attempts spent must reach the folder first.
        for run in await self.client.survey(self._held) if self._held else ():
            if run.holder == self.client.name and run.home and (writer := self._writers.get(run.uid)):
                with contextlib.suppress(OSError, UsageError):
                    await _save_spend(writer, (await self.client.take(run, writer.folder.home, 0)).spend)
                await asyncio.to_thread(writer.leave)
        for writer in self._writers.values():
            writer.traces.close()
        await self.client.renew(self._held, release=True)

    async def _begin_epoch(self, epoch: bytes) -> None:
        await offer_fed_runs(self.client, self._out)
        await end_offers(self.client.store, epoch)
        self._epoch = epoch

    async def _let_go(self, writer: RunWriter) -> None:
        with contextlib.closing(writer.traces):
            await offer_if_lost(self.client, writer)

    async def _try_to_serve(self, run: OpenRun, writer: RunWriter) -> None:
        try:
            if await self._serve(run, writer):
                self.wake()
            writer.stall = ""
        except RedisAway:
            pass
        except UnreadableSpec:
            await self.client.renew([run.name], release=True)
        except Changed:
            # Another sink has written, so ask Redis again who holds the run, and what is still to be stored.
            writer.acknowledged = None
        except FolderBusy as problem:
            # A lock is usually released quickly, so log only if the wait lasts.
            writer.warned_at = writer.warned_at or time.monotonic()
            _warn(run, writer, f"Waiting: {problem}")
        except Exception as problem:
            await self._stall(run, writer, problem)

    async def _serve(self, run: OpenRun, writer: RunWriter) -> bool:
        """Do the next piece of work for one run. Return whether more may be waiting."""
        if run.holder != self.client.name and not await self._take_over(run, writer):
            return False
        if writer.spec_version != run.spec_version and not await self._write_spec(run, writer):
            return False
        if run.unchecked or run.last_written != writer.acknowledged:
            await check_run(self.client, run, writer)
            return True
        if not writer.is_local and not run.is_urgent and time.monotonic() - writer.written_at < STORE_BATCH_SECONDS:
            return False
        entries, rescore, edition, spend = await self.client.take(run, writer.folder.home, BATCH_TRACES)
        spend_seconds = SPEND_SECONDS if writer.is_local else STORE_SPEND_SECONDS
        if edition or time.monotonic() - writer.spend_written_at > spend_seconds:
            await _save_spend(writer, spend)
        if rescore:
            await self.client.rescore(run, await asyncio.to_thread(writer.read, rescore))
        if edition:
            return await self._finish(run, writer, edition)
        return await self._write(run, writer, entries) if entries else bool(rescore)

    async def _write(self, run: OpenRun, writer: RunWriter, entries: Sequence[TraceEntry]) -> bool:
        def write() -> int:
            writer.write(traces := list(_rollouts(run, entries)), run.last_written)
            return len(traces)

        written = await asyncio.to_thread(write)
        writer.warned_at, writer.acknowledged = None, writer.traces.last_written
        is_last = await self.client.acknowledge(run, entries, writer.acknowledged)
        self.handled["written"] += written
        return is_last or sum(len(entry.line) for entry in entries) > LARGE_BATCH_BYTES or len(entries) >= BATCH_TRACES

    async def _finish(self, run: OpenRun, writer: RunWriter, edition: str) -> bool:
        # While a replaced master still took writes, another sink may have stored other results than those in Redis.
        adopted, agrees = await check_run(self.client, run, writer)
        if adopted or not agrees:
            return True
        await asyncio.to_thread(writer.finish, run.last_written)
        await self.client.finish(run, edition)
        writer.warned_at = None
        log.info("All results are in %s", writer.folder.path, extra={"run": run.name})
        return False

    async def _write_spec(self, run: OpenRun, writer: RunWriter) -> bool:
        """Returns False if the run has been deleted or replaced."""
        if not (spec := await self.client.specs.get(run.name, run.uid, run.spec_version)):
            return False
        stored = await asyncio.to_thread(writer.folder.find_spec)
        if stored and stored.uid != run.uid:
            if run.home:  # Redis has gone back to before the folder's run took this one's place.
                await self.client.renew([run.name], release=True)
                return False
            # This sink may have been frozen since its survey, and then ours is the outdated run.
            if not await fetch_spec(self.client.store, run.name, run.uid):
                return False
            moved_to = await asyncio.to_thread(writer.move_aside, stored)
            log.warning("Moved an earlier run to %s", moved_to, extra={"run": run.name})
        await asyncio.to_thread(writer.write_spec, spec)
        writer.spec_version = run.spec_version
        return True

    async def _take_over(self, run: OpenRun, writer: RunWriter) -> bool:
        if run.home and not await asyncio.to_thread(writer.can_take_over, run.home, run.last_written):
            writer.resume_at = time.monotonic() + RETRY_SECONDS
            _warn(run, writer, f"Standing by: the run's results are in {run.home}, and {writer.folder.path} lacks them")
            return False
        if not await self.client.hold(run):
            return False
        self._held.add(run.name)
        writer.spec_version, writer.acknowledged = 0, None
        log.info("Writing to %s", writer.folder.path, extra={"run": run.name})
        return True

    async def _stall(self, run: OpenRun, writer: RunWriter, problem: Exception) -> None:
        """Pause the run after a failed write. Release it if another sink may do better: that needs no local folder."""
        writer.resume_at = time.monotonic() + RETRY_SECONDS
        self.handled["stalled"] += 1
        cause = problem if isinstance(problem, OSError | UsageError) else repr(problem)
        remedy = "" if isinstance(problem, FolderGone) else f". {self._assurance}; fix the cause and writing resumes"
        _warn(run, writer, f"Cannot write to {writer.folder.path}: {cause}{remedy}")
        # A path may have bytes that are not UTF-8, and the heartbeat is JSON.
        writer.stall = f"the sink cannot write to {writer.folder.home}: {cause}".encode(errors="replace").decode()
        if not run.home or not writer.is_local:
            await self.client.renew([run.name], release=True)


async def _save_spend(writer: RunWriter, spend: Spend) -> None:
    if spend.is_anything and spend != writer.spend:
        await asyncio.to_thread(writer.write_spend, spend)


def _warn(run: OpenRun, writer: RunWriter, message: str) -> None:
    """Log the message, at most once every REMIND_SECONDS for each run."""
    if writer.warned_at is None or time.monotonic() - writer.warned_at >= REMIND_SECONDS:
        writer.warned_at = time.monotonic()
        log.error("%s", message, extra={"run": run.name})


def _rollouts(run: OpenRun, entries: Sequence[TraceEntry]) -> Iterator[tuple[Outline, bytes]]:
    """Yield each rollout's outline with the lines of all its seats. A rollout that lacks a seat is skipped."""
    read = filter(None, (_read(run, entry) for entry in entries))
    for _, same in itertools.groupby(read, lambda trace: (trace[0].rollout.id, trace[0].rollout.revision)):
        (primary, *_), lines = zip(*same, strict=True)
        if len(lines) >= primary.rollout.seats:
            yield primary, b"\n".join(lines[: primary.rollout.seats])


def _read(run: OpenRun, entry: TraceEntry) -> tuple[Outline, bytes] | None:
    """Return the outline, and the line as it is stored: with plain lists of tokens, which any reader understands."""
    try:
        outline = msgspec.json.decode(entry.line, type=Outline)
        if outline.rollout.run_uid == run.uid and outline.rollout.id == entry.rollout and b"\n" not in entry.line:
            return outline, unpack_line(entry.line)
    except (ValueError, RecursionError):
        pass
    log.error("Skipped entry %s of the traces stream: it is not a trace of this run", entry.id, extra={"run": run.name})
    return None
