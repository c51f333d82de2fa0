"""The sink worker: reads the `traces` stream and writes to each run's folder."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from ...configs.errors import UsageError
from ...pipeline.redis.clients import OpenRun, SinkClient, TraceEntry
from ...pipeline.redis.store import RedisAway
from ...pipeline.results.folder import FolderBusy, RunFolder
from ...pipeline.results.tracefile import Outline, TraceFile
from ...pipeline.spend import Spend
from ...schemas.job import RunSpec
from ...schemas.packed_tokens import unpack_line
from ..worker import LARGE_BATCH_BYTES, Worker

log = logging.getLogger(__name__)

BATCH_TRACES = 500
RETRY_SECONDS = 1
REMIND_SECONDS = 30
SPEND_SECONDS = 0.4


class RunWriter:
    """Writes one run's folder for this sink. Its methods block, so the worker calls them in a thread."""

    def __init__(self, folder: RunFolder, uid: str) -> None:
        self.folder = folder
        self.uid = uid
        self.traces = TraceFile(folder.traces_path, uid)
        self.spec_version = 0
        self.resume_at = 0.0
        self.warned_at: float | None = None
        self.spend, self.spend_written_at = Spend(), 0.0

    def holds_this_run(self) -> bool:
        """Return whether the folder holds this run, rather than nothing or another run of the same name."""
        stored = self.folder.find_spec()
        return stored is not None and stored.uid == self.uid

    def can_take_over(self, last_written: str) -> bool:
        """Return whether this sink's folder has every result that other sinks have acknowledged."""
        if not self.holds_this_run():
            return False
        with self.folder.lock():
            return self._has_all_results(last_written)

    def _has_all_results(self, last_written: str) -> bool:
        self.traces.catch_up()
        return self.traces.reaches(last_written)

    def read(self, rollouts: Sequence[str]) -> dict[str, bytes]:
        with self.folder.lock():
            self.traces.catch_up()
            return {
                rollout: self.traces.line(rollout) if rollout in self.traces.results else b"" for rollout in rollouts
            }

    def write_spec(self, spec: RunSpec, surveyed_at: float) -> None:
        if self.folder.find_spec() and not self.holds_this_run():
            # The folder holds another run. If that was written after our survey of Redis, this sink may have been
            # paused meanwhile and ours may be the outdated run, so do not move the folder aside.
            if surveyed_at < self.folder.config_path.stat().st_mtime <= time.time():
                raise FolderBusy(f"another run has just taken {self.folder.path}")
            with self.folder.lock("run"):
                log.warning("Moved an earlier run to %s", self.folder.move_aside(), extra={"run": spec.name})
        self.folder.path.mkdir(parents=True, exist_ok=True)
        with self.folder.lock():
            self.folder.write_spec(spec)

    def write_spend(self, spend: Spend) -> None:
        with self.folder.lock():
            if self.holds_this_run() and spend.usd >= self.folder.read_spend(self.uid).usd:
                self.folder.write_spend(self.uid, spend)
        self.spend, self.spend_written_at = spend, time.monotonic()

    def write(self, traces: Sequence[tuple[Outline, bytes]], last_written: str, summarise: bool) -> None:
        with self.folder.lock():
            if not self.holds_this_run() or not self._has_all_results(last_written):
                raise UsageError("it is missing earlier results; restore them, or rerun them with `submit --resume`")
            self.traces.write(traces)
            if summarise:
                self.folder.write_summary(self.traces)


class SinkWorker(Worker[SinkClient]):
    def __init__(self, client: SinkClient, out: Path) -> None:
        super().__init__(client)
        self._out = out
        self._writers: dict[str, RunWriter] = {}
        self._held: set[str] = set()
        self._surveyed_at = 0.0

    @property
    def busy(self) -> int:
        return len(self._held)

    def unfinished(self) -> bool:
        # A drain has nothing to wait for: each batch is written within one step, and unacknowledged entries stay in the
        # stream.
        return False

    async def step(self, take_more: bool) -> bool:
        self._surveyed_at = time.time()
        runs = await self.client.survey()
        self._held = {run.name for run in runs if run.holder == self.client.name}
        for uid in self._writers.keys() - {run.uid for run in runs}:
            self._writers.pop(uid).traces.close()
        moved = False
        for run in runs:
            if run.uid not in self._writers:
                self._writers[run.uid] = RunWriter(RunFolder(self._out / run.name), run.uid)
            writer = self._writers[run.uid]
            try:
                moved |= time.monotonic() >= writer.resume_at and await self._serve(run, writer)
            except RedisAway:
                raise
            except FolderBusy as problem:
                # A lock is usually released quickly, so log only if the wait lasts.
                writer.warned_at = writer.warned_at or time.monotonic()
                _warn(run, writer, f"Waiting: {problem}")
            except (OSError, UsageError) as problem:
                await self._stall(run, writer, problem)
        return moved

    async def renew(self) -> None:
        if self._held:
            await self.client.renew(self._held)

    async def hand_back(self) -> None:
        # A private Redis ends with its run, so what the last attempts spent must reach the folder first.
        for run in await self.client.survey() if self._held else ():
            if run.holder == self.client.name and run.home and (writer := self._writers.get(run.uid)):
                with contextlib.suppress(OSError, UsageError):
                    await _save_spend(writer, (await self.client.take(run, writer.folder.home, 0)).spend)
        for writer in self._writers.values():
            writer.traces.close()
        await self.client.renew(self._held, release=True)

    async def _serve(self, run: OpenRun, writer: RunWriter) -> bool:
        """Do the next piece of work for one run. Return whether more may be waiting."""
        if run.name not in self._held and not await self._take_over(run, writer):
            return False
        if writer.spec_version != run.spec_version:
            if not (spec := await self.client.specs.get(run.name, run.uid, run.spec_version)):
                return False
            await asyncio.to_thread(writer.write_spec, spec, self._surveyed_at)
            writer.spec_version = run.spec_version
        entries, rescore, edition, spend = await self.client.take(run, writer.folder.home, BATCH_TRACES)
        if edition or time.monotonic() - writer.spend_written_at > SPEND_SECONDS:
            await _save_spend(writer, spend)
        if rescore:
            await self.client.rescore(run, await asyncio.to_thread(writer.read, rescore))
        if not entries and not edition:
            return bool(rescore)
        traces = await asyncio.to_thread(list, _rollouts(run, entries))
        await asyncio.to_thread(writer.write, traces, run.last_written, bool(edition))
        writer.warned_at = None
        if edition:
            await self.client.finish(run, edition)
            log.info("All results are in %s", writer.folder.path, extra={"run": run.name})
            return False
        last = traces[-1][0].rollout if traces else None
        is_last = await self.client.acknowledge(run, entries, last and f"{last.id} {last.revision}")
        self.handled["written"] += len(traces)
        return is_last or sum(len(entry.line) for entry in entries) > LARGE_BATCH_BYTES or len(entries) >= BATCH_TRACES

    async def _take_over(self, run: OpenRun, writer: RunWriter) -> bool:
        if run.holder:
            return False
        if run.home and not await asyncio.to_thread(writer.can_take_over, run.last_written):
            writer.resume_at = time.monotonic() + RETRY_SECONDS
            _warn(run, writer, f"Standing by: the run's results are in {run.home}, and {writer.folder.path} lacks them")
            return False
        if not await self.client.hold(run):
            return False
        self._held.add(run.name)
        writer.spec_version = 0
        log.info("Writing to %s", writer.folder.path, extra={"run": run.name})
        return True

    async def _stall(self, run: OpenRun, writer: RunWriter, problem: Exception) -> None:
        """Pause the run after a failed write. If it has no folder yet, release it so that another sink can try."""
        writer.resume_at = time.monotonic() + RETRY_SECONDS
        self.handled["stalled"] += 1
        _warn(
            run,
            writer,
            f"Cannot write to {writer.folder.path}: {problem}. Nothing is lost; fix the cause and writing resumes",
        )
        if not run.home:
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
