"""The dashboard's view of one run, read from its folder if that can be reached, and from Redis while it is there."""

import asyncio
from collections import Counter, deque
from typing import Any

from ...configs.errors import UsageError
from ...pipeline.redis import live
from ...pipeline.redis.status import RunStatus
from ...pipeline.redis.store import Store
from ...pipeline.results.folder import read_seats
from ...pipeline.results.report import cost_figures
from ...pipeline.spend import Spend
from ...schemas.job import RunSpec
from ...schemas.trace import WireTrace
from . import charts
from .folders import FoundFolder
from .results import Results, Row

READ_WAIT_SECONDS = 1
KEPT_EVENTS = 100_000


class RunView:
    def __init__(self, name: str, spec: RunSpec, found: FoundFolder | None) -> None:
        self.name, self.spec, self.found, self.folder = name, spec, found, found and found.folder
        self.store: Store | None = None
        self.status: RunStatus | None = None
        self.results = Results(spec)
        self.problem = ""
        self._reading: asyncio.Task[None] | None = None
        self._overview: tuple[object, dict[str, Any]] = None, {}
        self._events: deque[dict[str, str]] = deque(maxlen=KEPT_EVENTS)
        self._reading_events = asyncio.Lock()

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

    @property
    def live_state(self) -> str:
        """One word for what a live run is doing."""
        assert self.status
        status = self.status
        return "stopped" if status.halt else "paused" if status.paused else "waiting" if status.hold else "running"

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
            failed = [row for row in rows if row.cause]
            examples, causes = {row.cause: row for row in reversed(failed)}, Counter(row.cause for row in failed)
            overview = {
                "figures": tally.details(),
                "kept": sum((row.spend for row in rows), Spend()),
                "causes": [(count, examples[cause]) for cause, count in causes.most_common()],
                "stops": sorted({row.stop for row in rows}),
                "stopped_early": Counter(row.stop for row in rows if row.stopped_early).most_common(),
                "without_answer": sum(row.lacks_answer for row in rows),
                "notices": Counter(words for row in rows for words in row.notices).most_common(),
                "rewards": charts.reward_bars(rows),
                "throughput": charts.throughput_bars(rows),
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
