"""Scans the results of a run that have no finding yet, and stores each finding as it comes."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from ....configs.errors import UsageError
from ....configs.scan import ScanConfig
from ....pipeline.redis.store import connect
from ....pipeline.redis.unowned_calls import UnownedCallsClient
from ....pipeline.results.findings import Finding, Scan, ScanFolder
from ....pipeline.results.folder import RunFolder
from ....pipeline.results.passages import Transcript, seats_of
from ....pipeline.spend import Spend
from ...failures import RunStopped
from ...gateway.endpoints.pool import Endpoints
from .reader import Reader, Tokens
from .sections import Section, sections_of

STORE_SECONDS = 0.5
BATCHES_A_MERGE = 500
FAILURES_TO_STOP = 10

Rollout = tuple[str, int, list[Section]]
"""A result's id, its revision and its text."""


class Scanner:
    def __init__(self, folder: RunFolder, config: ScanConfig) -> None:
        self.stored = ScanFolder(folder, config.scan_name)
        self.revisions: dict[str, int] = {}
        """The results that the scan covers."""
        self.never_started = 0
        """The results that it does not, because they were cancelled before anything happened."""
        self.findings: dict[str, Finding] = {}
        """Those of `revisions` that have been scanned, by this command or an earlier one."""
        self.waiting: set[str] = set()
        """The results that this command has yet to scan."""
        self.stopped_because: str | None = None
        self.tokens, self.spend = Tokens(), Spend()
        self._folder, self._config = folder, config
        # The cap on an answer's length is left out, since it cannot change an answer that was finished.
        sampling = config.sampling.model_dump(exclude={"max_tokens", "max_completion_tokens"})
        run_uid = folder.read_spec().uid
        self._scan = Scan(
            uid=uuid.uuid4().hex, run_uid=run_uid, question=config.asked, model=config.model, sampling=sampling
        )
        self._is_started, self._has_answer, self._new_failures = False, False, 0
        self._unstored: list[Finding] = []

    def plan(self, fresh: bool, limit: int | None) -> None:
        """Find out what is left to scan. Raises UsageError if a scan of this name has answers to something else."""
        earlier = {} if fresh else self._resume()
        for seat, _ in self._folder.read_traces(self._scan.run_uid, Transcript):
            if seat.status == "cancelled" and not seat.nodes and not seat.turns:
                self.never_started += 1
                continue
            self.revisions[rollout := seat.rollout.id] = seat.revision
            if rollout in earlier and earlier[rollout].revision == seat.revision:
                self.findings[rollout] = earlier[rollout]
        failed = [rollout for rollout, finding in self.findings.items() if finding.flagged is None]
        self.waiting = set([*(it for it in self.revisions if it not in self.findings), *failed][:limit])

    def _resume(self) -> dict[str, Finding]:
        if not (earlier := self.stored.find_scan()) or earlier.run_uid != self._scan.run_uid:
            return {}
        findings = self.stored.read(earlier)
        settings = ("question", "model", "sampling")
        if not (changed := [key for key in settings if getattr(earlier, key) != getattr(self._scan, key)]):
            self._scan, self._is_started = earlier, True
            return findings
        if any(finding.flagged is not None for finding in findings.values()):
            raise UsageError(
                f"the scan {self.stored.name} of {self._folder.path} was made with another {' and '.join(changed)}; "
                "give this one its own --name, or add --fresh to replace that one"
            )
        return {}

    def rollouts(self) -> Iterator[Rollout]:
        """Yield the results that are waiting."""
        for primary, lines in self._folder.read_traces(self._scan.run_uid, Transcript) if self.waiting else ():
            if primary.rollout.id in self.waiting:
                yield primary.rollout.id, primary.revision, sections_of(seats_of(primary, lines))

    async def run(self, redis: str | None, on_progress: Callable[[str | None], None]) -> None:
        """Call it after `plan`, both within the lock of `stored`. With `redis`, it shares that fleet's limits.

        `on_progress` is given the reason why the calls are held, if they are.
        """
        async with contextlib.AsyncExitStack() as stack:
            client = UnownedCallsClient(await stack.enter_async_context(connect(redis))) if redis else None
            endpoints = await stack.enter_async_context(Endpoints(client))
            reader, thread = Reader(self._config, endpoints), ThreadPoolExecutor(1)
            self.tokens, scanning = reader.tokens, asyncio.create_task(self._scan_all(reader))
            try:
                batches = 0
                while not (await asyncio.wait([scanning], timeout=STORE_SECONDS))[0]:
                    self.spend, batches = endpoints.spend(), batches + bool(self._unstored)
                    on_progress(reader.held_because)
                    merges = bool(self._unstored) and batches % BATCHES_A_MERGE == 0
                    await asyncio.get_running_loop().run_in_executor(thread, self._store, merges)
                scanning.result()
            except RunStopped as stop:
                self.stopped_because = str(stop).removeprefix("The run has stopped. ")
            finally:
                scanning.cancel()
                await asyncio.wait([scanning])
                self.spend = endpoints.spend()
                thread.shutdown()
                self._store(merges=True)

    async def _scan_all(self, reader: Reader) -> None:
        rollouts, under_way = self.rollouts(), set[asyncio.Task[None]]()

        async def wait_until_fewer_than(count: int) -> None:
            while len(under_way) >= count:
                for task in (await asyncio.wait(under_way, return_when=asyncio.FIRST_COMPLETED))[0]:
                    task.result()
                    under_way.remove(task)

        try:
            while rollout := await asyncio.to_thread(next, rollouts, None):
                await wait_until_fewer_than(self._config.concurrency)
                under_way.add(asyncio.create_task(self._scan_one(reader, rollout)))
            await wait_until_fewer_than(1)
        finally:
            for task in under_way:
                task.cancel()
            await asyncio.gather(*under_way, return_exceptions=True)

    async def _scan_one(self, reader: Reader, rollout: Rollout) -> None:
        finding = await reader.read(*rollout)
        finding.scan_uid = self._scan.uid
        self._has_answer |= finding.flagged is not None
        # Results that have failed before do not count, or a few that always fail would stop every resume.
        self._new_failures += finding.flagged is None and finding.rollout not in self.findings
        self.findings[finding.rollout] = finding
        self._unstored.append(finding)
        self.waiting.discard(finding.rollout)
        if not self._has_answer and self._new_failures >= FAILURES_TO_STOP and self.waiting:
            raise RunStopped(f"the first {self._new_failures} transcripts all failed, the last with {finding.error}")

    def _store(self, merges: bool) -> None:
        """Nothing is written before the first finding, so that a wrong key never costs `--fresh` the earlier scan."""
        if batch := self._unstored[:]:
            if not self._is_started:
                self.stored.start(self._scan)
                self._is_started = True
            self.stored.add(batch)
            del self._unstored[: len(batch)]
        if merges and self._is_started:
            self.stored.merge(self._scan)
