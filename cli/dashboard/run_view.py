"""The dashboard's view of one run, read from its folder if that can be reached, and from Redis while it is there."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Hashable
from typing import Any

from ...configs.errors import UsageError
from ...pipeline.files.local import LocalFiles
from ...pipeline.redis import live
from ...pipeline.redis.status import RunStatus, WorkerInfo
from ...pipeline.redis.store import Store
from ...pipeline.results.error_causes import ErrorCauses
from ...pipeline.results.findings import Finding, findings_version, read_findings
from ...pipeline.results.folder import read_seats
from ...pipeline.results.report import cost_figures
from ...pipeline.spend import Spend
from ...schemas.job import RunSpec
from ...schemas.trace import WireTrace
from . import charts
from .folders import STORE_SECONDS, FoundFolder
from .redis_view import RedisView
from .results import Results, Row

READ_WAIT_SECONDS = 1
KEPT_EVENTS = 100_000


class RunView:
    def __init__(self, name: str, spec: RunSpec, found: FoundFolder | None) -> None:
        self.name, self.spec, self.found, self.folder = name, spec, found, found and found.folder
        self.redis: RedisView | None = None
        self.status: RunStatus | None = None
        """What Redis last said of the run. During an outage it is from before that."""
        self.results = Results(spec)
        self.problem = ""
        self._reading: asyncio.Task[None] | None = None
        self._overview: tuple[object, dict[str, Any]] = None, {}
        self._events: deque[dict[str, str]] = deque(maxlen=KEPT_EVENTS)
        self._reading_events = asyncio.Lock()
        self._findings: tuple[Hashable, dict[str, dict[str, Finding]]] = None, {}
        self._findings_read_at = -float("inf")

    @property
    def outage(self) -> str:
        return self.redis.outage if self.redis else ""

    @property
    def store(self) -> Store | None:
        """The Redis that has the run, while it answers."""
        return self.redis.store if self.redis and self.status and not self.outage else None

    @property
    def workers(self) -> list[WorkerInfo]:
        """The workers that may serve the run, while it is live."""
        return [it for it in self.redis.workers if it.serves(self.spec.name)] if self.redis and self.is_live else []

    @property
    def total(self) -> int:
        planned = self.status.total if self.status else self.spec.total
        return max(planned, len(self.results.rows))

    @property
    def is_reading(self) -> bool:
        return bool(self._reading and not self._reading.done())

    @property
    def is_live(self) -> bool:
        return bool(self.status and not self.status.done)

    def counts(self, summary: dict[str, Any]) -> dict[str, int]:
        """Return how many rollouts are scored, errors or cancelled. `summary` is that of the results read so far."""
        is_current = self.status and not (self.outage and self.folder)
        counts = self.status.counts() if self.status and is_current else summary
        return {name: counts[name] for name in ("scored", "errors", "cancelled")}

    def state(self, summary: dict[str, Any]) -> str:
        """Return a word or two for what the run is doing, or for how it ended."""
        counts = self.counts(summary)
        is_whole = sum(counts.values()) >= self.total
        if self.outage and (self.is_live or not is_whole):
            return "unknown"
        if self.status and self.is_live:
            return self._live_state(self.status)
        if self.is_reading and not is_whole:
            return "reading"
        if counts["cancelled"]:
            return "cancelled"
        return "unfinished" if not is_whole else "failed" if counts["errors"] and not counts["scored"] else "done"

    def _live_state(self, status: RunStatus) -> str:
        if status.halt or status.paused:
            return "stopped" if status.halt else "paused"
        if not self.workers:
            return "no workers"
        if status.stop:
            return "stopping"
        is_stuck = not status.running and status.obstacles(self.workers)
        return "waiting" if status.hold or is_stuck else "running"

    @property
    def changed_at(self) -> float:
        return self.found.changed_at if self.found else 0

    @property
    def unseen(self) -> int:
        """The number of results that were trimmed from the stream before we read it, and are only on another host."""
        return max(0, self.status.results - len(self.results.rows)) if self.status and not self.folder else 0

    def stored_summary(self) -> dict[str, Any] | None:
        """Return the run's summary.json if it is up to date, or None.

        It lets the list of runs avoid reading every finished run's traces.
        """
        return self.found.summary if self.found and not self.is_live else None

    def overview(self) -> dict[str, Any]:
        """Return the figures and charts over all results. They are recomputed only when there are new results."""
        if (tally := self.results.tally) is not self._overview[0]:
            rows = self.results.rows.values()
            causes = ErrorCauses()
            for row in rows:
                if row.failure:
                    causes.add(row.failure, row.id, row.outcome)
            overview = {
                "figures": tally.details(),
                "kept": sum((row.spend for row in rows), Spend()),
                "causes": causes.commonest(),
                "stops": sorted({row.stop for row in rows}),
                "stopped_early": Counter(row.stop for row in rows if row.stopped_early).most_common(),
                "without_answer": sum(row.lacks_answer for row in rows),
                "notices": Counter(words for row in rows for words in row.notices).most_common(),
                "rewards": charts.reward_bars(rows),
                "endings": charts.endings(rows),
            }
            self._overview = tally, overview
        return self._overview[1]

    def cost(self) -> dict[str, float | None]:
        """Return what `report` gives as `cost`, with the estimate for the whole run while it is live."""
        stored = self.found.spend if self.found else Spend()
        cost = cost_figures(self.overview()["kept"], self.status.spend if self.status else stored)
        if self.status and self.is_live:
            # Running attempts, and results that are not read yet, would show as discarded.
            return cost | {"discarded_usd": None, "projected_usd": self.status.cost()["projected_usd"]}
        return cost | {"projected_usd": None} | ({"discarded_usd": None} if self.is_reading or self.unseen else {})

    async def findings(self) -> dict[str, dict[str, Finding]]:
        """Return the findings by scan and by rollout. Raises UsageError if a scan's files are damaged."""
        pause = 0 if self.folder and isinstance(self.folder.files, LocalFiles) else STORE_SECONDS
        if self.folder and time.monotonic() - self._findings_read_at >= pause:
            if (version := await asyncio.to_thread(findings_version, self.folder)) != self._findings[0]:
                self._findings = version, await asyncio.to_thread(read_findings, self.folder, self.spec.uid)
            self._findings_read_at = time.monotonic()
        return self._findings[1]

    async def catch_up(self) -> None:
        """Read new results, waiting at most READ_WAIT_SECONDS.

        Reading a large file continues in the background, and pages show the results read so far.
        """
        if not self._reading or self._reading.done():
            self._reading = asyncio.create_task(self._read())
        await asyncio.wait([self._reading], timeout=READ_WAIT_SECONDS)

    async def _read(self) -> None:
        try:
            if self.folder:
                await self.results.read_folder(self.folder.files)
            while not self.folder and self.store and not await self.results.read_stream(self.store):
                pass
            self.problem = ""
        except (UsageError, OSError) as problem:
            self.problem = str(problem)

    async def lines(self, row: Row) -> bytes:
        """Return the rollout's traces as stored, one line for each seat."""
        if self.folder and not isinstance(row.place, str):
            return await asyncio.to_thread(self.results.read_lines, self.folder.files, row.place)
        found = await live.read_results(self.store, self.spec.name, *str(row.place).split()) if self.store else []
        if not found:
            home = self.status.home if self.status else "the sink's folder"
            raise UsageError(f"Rollout {row.id} is no longer in Redis. It is in {home}; start the dashboard there.")
        return b"\n".join(found[0][2])

    async def seats(self, row: Row) -> list[WireTrace]:
        return read_seats(await self.lines(row), f"Rollout {row.id}")

    async def events(self, rollout: str) -> list[dict[str, str]]:
        """Return the events of the rollout's latest attempt."""
        async with self._reading_events:
            if self.store:
                after = self._events[-1]["id"] if self._events else "0-0"
                self._events.extend(await live.read_events(self.store, self.spec.name, after))
        events = [event for event in self._events if event.get("rollout") == rollout]
        # A resume on a new Redis numbers attempts from 1 again, so start at the last rollout.started event.
        start = max((index for index, event in enumerate(events) if event["type"] == "rollout.started"), default=0)
        return [event for event in events[start:] if event["attempt"] == events[-1]["attempt"]]
