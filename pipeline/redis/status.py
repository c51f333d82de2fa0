"""Reads the status of runs, feeds and workers."""

from typing import Any, Literal

import msgspec

from ...configs.errors import UsageError
from ..spend import Spend
from .store import Store

Stage = Literal["session", "scorer", "sink"]


class WorkerInfo(msgspec.Struct, omit_defaults=True):
    name: str
    stage: Stage
    host: str
    pid: int
    busy: int
    """How much the worker holds: live sessions, traces being scored, or runs being written, depending on its stage."""
    queue: str | None = None
    only: str | None = None
    """The only runs that the worker serves, with commas between them, or None if it serves all runs."""
    handled: int = 0
    """How many attempts or traces the worker has handled since it started."""
    refused: list[str] = []
    """The uids of the runs whose config the worker cannot read."""
    stalls: dict[str, str] = {}
    """Why a sink cannot write a run's results, by the run's uid."""

    def serves(self, run: str) -> bool:
        return self.only is None or run in self.only.split(",")


class FeedStatus(msgspec.Struct):
    name: str
    unacknowledged: int
    stale: int
    has_reader: bool
    lag: int | None = None
    """How many entries the feed has not acknowledged, whether read or not. None if the server cannot tell."""


class RunStatus(msgspec.Struct):
    name: str
    uid: str
    known_version: bool
    queue: str
    total: int
    submitted: int
    running: int
    completed: int
    """The number of rollouts that are waiting for the scorer."""
    scored: int
    errors: int = msgspec.field(name="error")
    cancelled: int
    unwritten: int
    done: bool
    closed: bool
    """Whether the run is done and every feed has acknowledged all its results."""
    fed: bool
    """Whether the run's groups are submitted by a program, instead of being read from a task file."""
    taking: bool
    """Whether a fed run still accepts groups."""
    stop: str
    """Why the run was stopped. Empty if it was not."""
    halt: str
    """Why the run's model calls cannot go on until it is opened again. Empty if they can."""
    parked: bool
    """Whether the run is halted, no worker is busy with it, and its results are on disk."""
    paused: bool
    held_because: str
    """The outage or the limit that the run's calls wait for, if any."""
    waiting_because: str
    holder: str
    home: str
    last_written: str
    reward_sum: float
    rewarded: int
    spend: Spend
    results_usd: float
    """What the latest `priced_results` results cost."""
    priced_results: int
    full_until: str = ""
    """What Redis waits for, if it is full."""
    taskless: int = 0
    """How many failed rollouts are retried once their task is submitted again."""
    unchecked: bool = False
    """Whether Redis may have lost writes since a sink last compared the run with its folder."""
    has_freed_errors: bool = False
    sweep: str = ""

    @property
    def is_over(self) -> bool:
        """Whether nothing more will happen to the run unless a user acts."""
        return self.done or self.parked

    @property
    def stopped_because(self) -> str:
        return self.stop or (self.halt and f"The run has stopped. {self.halt}")

    @property
    def hold(self) -> str:
        """What holds the run's model calls: a pause, an outage or a limit. Empty if nothing does."""
        if self.done or self.stopped_because or (self.results == self.total and not self.paused):
            return ""
        return f"paused until `rollstream unpause {self.name}`" if self.paused else self.held_because

    @property
    def lack_of_tasks(self) -> str:
        lack = f"the tasks of {self.taskless} rollouts to retry are no longer in Redis: submit the config again"
        return lack if self.taskless else ""

    def cost(self) -> dict[str, float | None]:
        """Return the dollars spent so far, and an estimate for the whole run. Each is None if it is not known."""
        if not self.spend.is_known:
            return {"usd": None, "projected_usd": None}
        # A running rollout is taken to be half paid for.
        to_pay = self.queued + self.running / 2
        mean = self.results_usd / self.priced_results if self.priced_results else None
        projected = None if mean is None or self.taking else round(self.spend.usd + mean * to_pay, 10)
        return {"usd": round(self.spend.usd, 10), "projected_usd": projected}

    @property
    def results(self) -> int:
        return self.scored + self.errors + self.cancelled

    @property
    def queued(self) -> int:
        return self.total - self.running - self.completed - self.results

    def counts(self) -> dict[str, Any]:
        """Return the counts in their public form.

        Rollouts that wait for the scorer count as queued, so that the counts add up to the total.
        """
        return {
            "run": self.name,
            "total": self.total,
            "queued": self.queued + self.completed,
            "running": self.running,
            "scored": self.scored,
            "errors": self.errors,
            "cancelled": self.cancelled,
            "done": self.done,
            "open": self.taking,
            "backlog": {"session": self.queued, "scorer": self.completed, "sink": self.unwritten},
            "cost": self.cost(),
            "paused": self.paused,
            "held_because": self.hold or None,
            "stopped_because": self.stopped_because or None,
        }

    def notes(self, workers: list[WorkerInfo]) -> list[str]:
        """Return why the run was stopped or is held, followed by its obstacles."""
        return [*filter(None, [self.stopped_because, self.hold, self.lack_of_tasks]), *self.obstacles(workers)]

    def obstacles(self, workers: list[WorkerInfo]) -> list[str]:
        """Return the reasons why the run is not making progress, or will not finish."""
        if self.is_over:
            return []
        serving = [worker for worker in workers if worker.serves(self.name)]
        stages = {worker.stage for worker in serving if worker.queue in (None, self.queue)}
        needed = {"session": self.queued + self.running > 0, "scorer": self.results < self.total, "sink": True}
        found = [
            f"no {stage} worker: start `rollstream worker {stage}"
            + (f" --queue {self.queue}`" if stage == "session" else "`")
            for stage in needed
            if needed[stage] and stage not in stages
        ]
        if "sink" in stages and self.unwritten and self.home and not self.holder:
            found.append(f"no sink holds the run: start one that has its folder, {self.home}")
        found += sorted({worker.stalls[self.uid] for worker in serving if self.uid in worker.stalls})
        if self.submitted < self.total:
            found.append(f"{self.submitted} of {self.total} are submitted: if the producer has died, run it again")
        if self.full_until:
            found.append(f"Redis is full: raise its maxmemory, or wait for {self.full_until}")
        if refusing := sorted({worker.stage for worker in serving if self.uid in worker.refused}):
            found.append(f"{' and '.join(refusing)} workers cannot read the run's config: upgrade them")
        if self.queued and self.waiting_because not in ("", "stopped", "calls are held"):
            found.append(f"new rollouts are paused: {self.waiting_because}")
        return found


async def find_run(store: Store, run: str) -> RunStatus | None:
    reply = await store.transition("inspect", run=run)
    status = msgspec.json.decode(reply, type=RunStatus, strict=False) if reply else None
    if status and not status.known_version:
        raise UsageError(f"run {run!r} belongs to another version of rollstream; use that version, or another name")
    return status


async def get_run(store: Store, run: str) -> RunStatus:
    if status := await find_run(store, run):
        return status
    known = ", ".join(await list_runs(store)) or "none"
    raise UsageError(f"{store.label} has no run {run!r}; its runs are: {known}")


async def list_runs(store: Store) -> list[str]:
    return sorted(name.decode() for name in await store.transition("list_runs"))


async def list_feeds(store: Store, run: str) -> list[FeedStatus]:
    feeds = [msgspec.json.decode(feed, type=FeedStatus) for feed in await store.transition("inspect_feeds", run=run)]
    return sorted(feeds, key=lambda feed: feed.name)


async def list_workers(store: Store) -> list[WorkerInfo]:
    workers = [msgspec.json.decode(worker, type=WorkerInfo) for worker in await store.transition("list_workers")]
    return sorted(workers, key=lambda worker: (worker.stage, worker.name))
