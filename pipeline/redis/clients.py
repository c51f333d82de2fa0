"""The workers' clients for Redis, one class for each stage. The files in `lua/` describe each transition."""

import hashlib
import itertools
import os
import secrets
import socket
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec

from ...configs.env import PRIMARY
from ...schemas.encoding import encode
from ...schemas.event import Event
from ...schemas.job import Job, Remedy
from ...schemas.messages import Error
from ...schemas.trace import WireTrace, to_lines
from ...schemas.versions import first_version
from ..spend import Spend
from .call_reports import AccountReport
from .calls import CallsClient
from .keys import journal_key, run_key
from .likeness import first_call_likeness
from .specs import SpecCache
from .status import Stage, WorkerInfo
from .store import Payloads, Store, as_text

DEFAULT_LEASE = 30.0
ATTEMPTS_IN_A_BATCH = 1000  # Lua passes at most 8,000 values to one command.
JOB_VERSIONS = (1, 2, 3, 4, 5, 6)  # Must match KNOWN_VERSIONS in lua/common.lua


def _job(fields: Sequence[Any]) -> Job:
    run, uid, spec_version, rollout, attempt, revision, token, *rest = fields
    return Job(run.decode(), uid.decode(), spec_version, rollout.decode(), attempt, revision, token.decode(), *rest)


def _headers(events: Iterable[Event]) -> list[tuple[str, str, str]]:
    # The numbers are sent as text, because Redis is slow to convert a Lua number to text.
    return [(str(seq), kind, "" if turn is None else str(turn)) for seq, kind, turn, _ in events]


def _claim(job: Job, events: Iterable[Event] = ()) -> dict[str, Any]:
    return {"run": job.run, "uid": job.uid, "rollout": job.rollout, "token": job.token, "events": _headers(events)}


def _checksum(job: Job) -> int:
    """It must match `leases.checksum` in lua/leases.lua."""
    return int(job.token[:8], 16) + int(job.token.rpartition(".")[2])


def _outcome(trace: WireTrace, failed: bool, **more: Any) -> str:
    error = {"error": f"{trace.errors[-1].type}: {trace.errors[-1].message[:300]}"} if failed else {}
    return encode({**more, "stop_condition": trace.stop_condition, **error}).decode()


def _result_fields(trace: WireTrace) -> dict[str, Any]:
    """Return the fields of a result that Redis keeps, so that `retry` can replace it."""
    errors = b"".join(encode(error.model_dump()) + b"\n" for error in trace.errors)
    return {"status": trace.status, "errors": errors.decode(), "finished": trace.is_completed}


class WorkerClient:
    """The base of the stages' clients. It names the worker, and sends its heartbeats (`lua/fleet.lua`)."""

    stage: Stage
    queue: str | None = None

    def __init__(self, store: Store, lease: float = DEFAULT_LEASE, only: str | None = None) -> None:
        self.store = store.with_patience()
        self.lease = lease
        self.only = only
        self.specs = SpecCache(self.store)
        self.name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(3)}"
        self._identity = {"worker": self.name, "lease": round(lease * 1000), "only": only}
        self.calls = CallsClient(self.store, self.name, self.stage)
        self.unreported_accounts: Callable[[], list[AccountReport]] = list
        """Gives the reports that Redis may not have yet. They go with the work that they paid for."""
        self.stalls: dict[str, str] = {}
        """What the next heartbeat gives as `WorkerInfo.stalls`."""

    async def heartbeat(self, busy: int, handled: int = 0) -> list[str]:
        """Report that this worker is alive, and expire other workers' overdue leases so that their rollouts rerun.

        Returns the names of some open runs whose version this worker does not know.
        """
        refused = [it.partition(" ")[0] for it in self.specs.unreadable.values()]
        host, pid = socket.gethostname(), os.getpid()
        info = WorkerInfo(self.name, self.stage, host, pid, busy, self.queue, self.only, handled, refused, self.stalls)
        return [run.decode() for run in await self._transition("heartbeat", worker=info)]

    async def backlog(self) -> int:
        """Return how many rollouts wait for this stage, over the fleet. For a session worker, those of its queue."""
        return await self._transition("backlog", stage=self.stage, queue=self.queue)

    async def leave(self) -> None:
        await self._transition("leave", name=self.name)

    def _accounts(self) -> dict[str, Any]:
        return {"accounts": self.unreported_accounts() or None, "stage": self.stage}

    async def _transition(self, transition: str, payloads: Payloads = (), /, **arguments: Any) -> Any:
        unreadable = self.specs.unreadable or None
        return await self.store.transition(transition, payloads, unreadable=unreadable, **(self._identity | arguments))


class Owner(msgspec.Struct):
    """A worker's use of an account at a provider of boxes."""

    owner: str
    """The label of its boxes."""
    table: str
    """The keys of the runtime's config that choose the account, as JSON."""
    fingerprint: str
    seen: int
    """When it last asked for a box."""


class SessionClient(WorkerClient):
    """A session worker's transitions, which are in `lua/sessions.lua`."""

    stage = "session"

    def __init__(self, store: Store, queue: str, lease: float = DEFAULT_LEASE, only: str | None = None) -> None:
        super().__init__(store, lease, only)
        self.queue = queue
        self._taking: str | None = None
        self._later_takes: dict[str, bool] = {}
        """The requests for jobs that the latest renewal's list cannot have."""
        self._ending: set[Job] = set()

    async def take(self, count: int, suspect: bool = True, job: str | None = None) -> tuple[list[Job], Job | None]:
        """Start up to `count` jobs, or only the RQ job `job`. Returns the jobs, and the suspect among them, if any.

        A suspect is a rollout that is on its last attempt after its worker died. It may have caused that crash. With
        `suspect=False`, no suspect is started.
        """
        self._taking = secrets.token_hex(12)
        self._later_takes[self._taking] = True
        try:
            suspected, found = await self._transition(
                "take", queue=self.queue, count=count, suspect=suspect, job=job, request=self._taking
            )
        finally:
            self._taking = None
        jobs = [_job(fields) for fields in found]
        return jobs, jobs[0] if jobs and jobs[0].rollout == suspected.decode() else None

    async def renew(
        self, jobs: Sequence[Job], unanswered: Container[Job] = ()
    ) -> list[Literal["held", "cancelled", "handed_back", "lost"]]:
        """`unanswered` has the jobs to which no model has answered yet."""
        self._later_takes = {self._taking: True} if self._taking else {}
        checksum = sum(_checksum(job) for job in jobs if job not in self._ending)
        changing = {"taking": self._taking, "ending": [(job.run, job.rollout, job.token) for job in self._ending]}
        if await self._transition("renew", sum=str(checksum), runs={job.run for job in jobs}, **changing):
            return ["held"] * len(jobs)
        claims = [_claim(job) | ({"is_unanswered": True} if job in unanswered else {}) for job in jobs]
        verdicts = await self._transition("renew_each", jobs=claims, later_takes=self._later_takes)
        return [verdict.decode() for verdict in verdicts]

    async def coming_groups(self, run: str, uid: str, rollouts: int) -> list[str]:
        """Return the groups of the rollouts in the RQ queue, and of that many more that wait behind them."""
        groups = await self._transition("coming_groups", run=run, uid=uid, count=rollouts)
        return list(dict.fromkeys(group.decode() for group in groups))

    async def box_turn(self, owner: str, table: str, fingerprint: str, per_second: float) -> float:
        """Take a turn to create a remote box, and return the seconds until it comes."""
        account = {"owner": owner, "table": table, "fingerprint": fingerprint}
        return await self._transition("box_turn", interval=1000 / per_second, **account) / 1000

    async def dead_owners(self, skip: Iterable[str]) -> list[Owner]:
        found = await self._transition("dead_owners", skip=dict.fromkeys(skip, True))
        return [msgspec.json.decode(owner, type=Owner, strict=False) for owner in found]

    async def forget_owner(self, owner: str, seen: int | None = None) -> None:
        await self._transition("forget_owner", owner=owner, seen=seen)

    async def task_of(self, run: str, group: str) -> bytes | None:
        task: Any = await self.store.attempt(lambda: self.store.redis.hget(run_key(run, "tasks"), group))
        return task

    async def publish(self, events: Mapping[Job, Sequence[Event]], versions: Mapping[Job, int] = {}) -> float:
        """Return the seconds to wait before publishing again, which grow with the fleet's load.

        `versions` has the policy version of each attempt's first call, where that is known.
        """
        batches: list[tuple[str, list[tuple[Any, ...]]]] = []
        payloads = []
        for job in sorted(events, key=lambda job: job.run):
            if not batches or batches[-1][0] != job.run or len(batches[-1][1]) >= ATTEMPTS_IN_A_BATCH:
                batches.append((job.run, []))
            version = [as_text(versions[job])] if job in versions else []
            batches[-1][1].append((job.rollout, job.token, _headers(events[job]), *version))
            payloads += [event.data for event in events[job]]
        return await self._transition("publish_events", payloads, batches=batches, **self._accounts()) / 1000

    async def kept_calls(self, job: Job) -> list[bytes]:
        entries: Any = await self.store.attempt(lambda: self.store.redis.hvals(journal_key(job.run, job.rollout)))
        return entries

    async def keep_calls(self, job: Job, entries: Sequence[bytes]) -> None:
        """Add entries to the rollout's journal. They are dropped if Redis needs its memory for results."""
        if not await self.store.is_nearly_full():
            digests = [hashlib.sha256(entry).hexdigest()[:24] for entry in entries]
            await self._transition("keep_calls", entries, digests=digests, **_claim(job), **self._accounts())

    async def commit(
        self,
        job: Job,
        events: Sequence[Event],
        seats: Sequence[WireTrace],
        remedy: Remedy | None,
        lines: Sequence[bytes] = (),
    ) -> Literal["completed", "retried", "fenced"]:
        """`lines` is the seats' JSON, if the caller already has it."""
        trace = seats[0]
        error: Error | None = trace.errors[-1] if remedy else None
        sent = b"\n".join(lines) if lines and not job.may_pack else to_lines(seats, job.may_pack)
        verdict = await self._end(
            "commit",
            job,
            events,
            sent,
            remedy=remedy,
            version=as_text(first_version(trace.calls, trace.rollout.policy_version)),
            error=error and encode(error.model_dump()).decode(),
            message=error and error.message,
            likeness=first_call_likeness(seats) if remedy == "none" else None,
            outcome=_outcome(trace, failed=error is not None),
        )
        return verdict.decode()

    async def hand_back(self, job: Job, events: Sequence[Event]) -> None:
        await self._end("hand_back", job, events)

    async def _end(self, transition: str, job: Job, events: Sequence[Event], *trace: bytes, **arguments: Any) -> Any:
        payloads = [*trace, *(event.data for event in events)]
        self._ending.add(job)
        try:
            return await self._transition(transition, payloads, **_claim(job, events), **self._accounts(), **arguments)
        finally:
            self._ending.discard(job)


@dataclass(frozen=True, eq=False)
class Completed:
    job: Job
    trace: bytes
    """One JSON line for each seat. Empty if the rollout ended without a trace, for example because its worker died."""
    stop_condition: str
    stop_reason: str
    scorer_lost: bytes = b""
    """An error to add to the trace in place of scoring it, because it has crashed too many scorers."""


class ScorerClient(WorkerClient):
    """A scorer's transitions, which are in `lua/scoring.lua`."""

    stage = "scorer"

    async def take(
        self, count: int, held: Iterable[Job] = (), suspect: bool = True
    ) -> tuple[list[Completed], Job | None]:
        """Take completed rollouts to score. Returns them, and the suspect among them, if any.

        A suspect is an entry that several scorers took without publishing a result, so it may have crashed them.
        """
        by_run = Counter(job.run for job in held)
        suspected, found = await self._transition(
            "take_completed", count=count, held=by_run, suspect=suspect, turn=secrets.randbelow(1000)
        )
        entries = [
            Completed(_job(job), trace, stop.decode(), why.decode(), lost) for job, trace, stop, why, lost in found
        ]
        return entries, next((entry.job for entry in entries if entry.job.token == suspected.decode()), None)

    async def renew(self, jobs: Iterable[Job], release: bool = False) -> None:
        await self._transition(
            "renew_completed", jobs=[_claim(job) for job in jobs], release=release, **self._accounts()
        )

    async def publish(self, results: Sequence[tuple[Job, Sequence[WireTrace]]]) -> set[str]:
        """Returns the runs that take no result yet. Theirs must be published again later."""
        described = [
            _claim(job)
            | _result_fields(trace := seats[0])
            | {
                "group_size": trace.rollout.group_size,
                "seats": [
                    {
                        "name": PRIMARY if it is trace else it.agent.name,
                        "reward": "" if it.reward is None else repr(it.reward),
                    }
                    for it in seats
                ],
                "policy_version": "" if trace.rollout.policy_version is None else str(trace.rollout.policy_version),
                "outcome": _outcome(trace, not trace.ok, status=trace.status, reward=trace.reward),
            }
            | ({"usd": usd} if (usd := sum(it.cost or 0 for it in seats)) else {})
            for job, seats in results
        ]
        # redis-py passes a memoryview on as it is, but copies bytes into large new buffers, which is slow.
        lines = [memoryview(trace.to_json()) for _, seats in results for trace in seats]
        deferred = await self._transition("publish_results", lines, results=described, **self._accounts())
        return {run.decode() for run in deferred}


class OpenRun(NamedTuple):
    name: str
    uid: str
    spec_version: int
    holder: str
    home: str
    """The run's folder, as "HOST:PATH" or a URL. Empty until the folder has been created."""
    last_written: str
    """The last result written, as "ROLLOUT REVISION".

    Results are always written in the same order, so a copy of the file that has this result has all the earlier ones.
    """
    unchecked: str
    """Not empty if Redis may have lost writes, so that the sink must compare the run with its folder."""
    is_fed: bool
    is_urgent: bool
    """Whether the sink should write at once what there is, and not wait for a larger batch."""
    has_work: bool
    """Whether a sink may have something to do for it."""


class TraceEntry(NamedTuple):
    id: str
    rollout: str
    line: bytes


class SinkWork(NamedTuple):
    """The sink's next work on a run. At most one of the first three fields is non-empty."""

    entries: list[TraceEntry]
    rescore: list[str]
    """Rollouts whose traces the sink should read from disk and send to the scorer again."""
    edition: str
    """Set when only the summary remains to be written. Pass it to `finish` afterwards."""
    spend: Spend


class SinkClient(WorkerClient):
    """A sink's transitions, which are in `lua/storing.lua`."""

    stage = "sink"

    def __init__(self, store: Store, lease: float = DEFAULT_LEASE, only: str | None = None) -> None:
        super().__init__(store, lease, only)
        self.epoch = b""
        """As of the last survey. It changes whenever Redis may have lost writes."""
        self.runs: dict[str, OpenRun] = {}
        """Every run that is not done, by name, as of the last survey that looked at it."""
        self._surveyed_at, self._turns = 0, itertools.count()

    async def survey(self, again: Iterable[str] = (), busy: Container[str] = ()) -> list[OpenRun]:
        """Bring `runs` up to date. Return those that may need a sink, those named in `again`, and a few others.

        `busy` has the uids of the runs that the sink is working on, and so need not ask about.
        """
        again = {*again, *(run.name for run in self.runs.values() if run.has_work and run.uid not in busy)}
        known = {"epoch": self.epoch.decode(), "since": self._surveyed_at, "turn": next(self._turns)}
        self.epoch, self._surveyed_at, found, others = await self._transition("survey", again=again, **known)
        runs = [
            OpenRun(name.decode(), uid.decode(), version, *(it.decode() for it in rest[:4]), *map(bool, rest[4:]))  # pyright: ignore[reportArgumentType]
            for name, uid, version, *rest in found
        ]
        for name in list(self.runs) if others is None else map(bytes.decode, others):
            self.runs.pop(name, None)
        self.runs |= {run.name: run for run in runs}
        return runs

    async def hold(self, run: OpenRun) -> bool:
        seen = {"seen_home": run.home, "seen_written": run.last_written}
        return bool(await self._transition("hold", run=run.name, uid=run.uid, **seen))

    async def renew(self, runs: Iterable[str], release: bool = False) -> None:
        await self._transition("renew_holds", runs=list(runs), **({"lease": 0} if release else {}))

    async def take(self, run: OpenRun, home: str, count: int) -> SinkWork:
        spend, edition, found, rescore = await self._transition(
            "take_traces", run=run.name, uid=run.uid, home=home, count=count
        )
        entries = [TraceEntry(entry_id.decode(), name.decode(errors="replace"), line) for entry_id, name, line in found]
        rollouts = [rollout.decode() for rollout in rescore]
        return SinkWork(entries, rollouts, edition.decode(), msgspec.json.decode(spend, type=Spend, strict=False))

    async def rescore(self, run: OpenRun, traces: Mapping[str, bytes]) -> None:
        await self._transition("rescore", traces.values(), run=run.name, uid=run.uid, rollouts=list(traces))

    async def acknowledge(self, run: OpenRun, entries: Sequence[TraceEntry], last_written: str | None) -> bool:
        """Record that the entries are on disk. Returns whether all of the run's results are written."""
        written = [(entry.id, entry.rollout) for entry in entries]
        return bool(
            await self._transition("acknowledge", run=run.name, uid=run.uid, entries=written, last_written=last_written)
        )

    async def finish(self, run: OpenRun, edition: str) -> None:
        await self._transition("finish", run=run.name, uid=run.uid, edition=edition)
