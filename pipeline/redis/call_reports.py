"""What a worker and Redis tell each other about model calls. `lua/calls.lua` reads and writes these."""

from typing import Literal

import msgspec

from ...configs.endpoint import EndpointConfig
from ..spend import Spend


class AccountReport(msgspec.Struct, omit_defaults=True):
    """One worker's part in one run's calls. Its totals only grow, so it can be sent any number of times."""

    id: str
    run: str
    uid: str
    spend: Spend
    answered: list[str]
    """The ids of the endpoints that have answered a call of the run."""
    stop: str | None = None
    """Why the run must stop, if this worker has found a reason."""
    obeyed: int = 0
    """The `signal` that the worker has last heard, or 0 while a pause must still wait for its calls."""
    is_idle: bool = False
    """Whether it will make no call before it has asked for the run's state again."""
    confirmed: Spend | None = None
    """The part of `spend` that Redis has had before. If Redis has lost that, the run's folder counts it."""


class AccountState(msgspec.Struct):
    answered: str = ""
    """The ids of the endpoints that have answered a call of the run on any worker, with spaces between them."""
    is_paused: bool = False
    is_closed: bool = False
    """Whether the run is cancelled, done or deleted. Only a scorer is told this; an agent's calls are paused."""
    stop: str = ""
    usd_left: float | None = None
    signal: int = 0
    """How often the run has been paused or unpaused."""
    resumes: int = 0
    """How often the run has been resumed after a halt."""
    aborts: bool = False
    """Whether the pause drops the calls in flight."""
    policy_version: int | None = None
    """The version that the last `unpause` named."""


class Limits(msgspec.Struct, omit_defaults=True, frozen=True):
    rpm: int | None = None
    tpm: int | None = None
    max_calls: int | None = None

    @staticmethod
    def of(config: EndpointConfig) -> "Limits":
        return Limits(config.rpm, config.tpm, config.max_calls)

    def stricter(self, other: "Limits") -> "Limits":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Limits(*(min(filter(None, pair), default=None) for pair in pairs))

    def __bool__(self) -> bool:
        return bool(self.rpm or self.tpm or self.max_calls)


class Hold(msgspec.Struct):
    """An endpoint refuses everyone, so only one call at a time is sent, to look for its return."""

    kind: Literal["outage", "limit"]
    reason: str
    retry_after: float = 0.0


class Refusals(msgspec.Struct):
    """The answers of 429 since the last report."""

    paces: list[int]
    """For each, the number of the pace at which its request was sent."""
    latest: Hold
    sent_last_second: int


class QueueReport(msgspec.Struct, omit_defaults=True):
    """The state of one worker's queue for one endpoint, and what has happened since its last report."""

    id: str
    in_flight: int
    waiting: int
    is_probing: bool
    add: list[tuple[float, str]]
    """New tickets, each as its place in the order and "WORKER NUMBER TOKENS KIND"."""
    remove: list[str]
    corrections: list[tuple[float, int]]
    """For each call that has ended, the seconds since it was sent, and its real tokens minus its ticket's."""
    limits: Limits | None = None
    lead: float | None = None
    """The seconds from the start of the latest rollout to its first call."""
    hold: Hold | None = None
    recovery: Literal["answered", "healthy"] | None = None
    """Ends a hold. "answered" means that a held call got its answer, and "healthy" that only a check did."""
    refusals: Refusals | None = None


class QueueState(msgspec.Struct):
    is_open: bool = False
    """Whether calls may be sent without a ticket."""
    granted: list[str] = []
    probe: str = ""
    """The granted ticket whose call looks for the end of the hold."""
    hold: Hold | None = None
    pace: int = 0
    """0 if calls are not paced. Otherwise a number that changes each time that the pace is set."""
    recoveries: int = 0
    wait: float | None = None
    """The seconds after which this worker's next ticket may be granted."""
