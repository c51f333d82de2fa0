"""What a worker knows about one model at one base URL, from all the calls that it has made to it."""

import asyncio
from collections.abc import Hashable, Iterable

from ....pipeline.prices import Pricing
from ..adjustments import Adjustment
from ..apis.base import EndpointApi
from .meter import Meter
from .queue import CallQueue
from .replicas import FailureStreak, Replicas
from .shared import Shared

MAX_ADJUSTMENTS = 64
"""An agent may send a new `max_tokens` in every call, and each refused value is an adjustment of its own."""


class Endpoint(Shared):
    def __init__(self, name: str, queue: CallQueue) -> None:
        self.name, self.queue = name, queue
        self.replicas, self.meter, self.failures = Replicas(), Meter(), FailureStreak()
        self.listed_pricings: dict[str | None, Pricing | None] = {}
        """The price table's entry, by the config's `provider`."""
        self.answered_api: EndpointApi | None = None
        self.last_answered_task: Hashable = None
        self.last_refused_task: Hashable = None
        """The task of the last call that got a 429."""
        self.slowest_refusal = 0.0
        """The most seconds that a 429 has taken to arrive."""
        self.answers_after_refusal = 0
        """How many calls were answered after a 429. They show that the endpoint has a real limit."""
        self.resting_calls = 0
        """How many calls are waiting before their next try."""
        self.health_checks: dict[Hashable, asyncio.Task[Exception | None]] = {}
        """The checks that are under way, so that calls which fail together share one."""
        self.adjustments: list[Adjustment] = []
        """The changes without which the endpoint refused a request, and with which it answered."""
        self.gives_finish_reasons: dict[tuple[str, bool], bool] = {}
        """Whether its answers have a finish reason, by the API's path and by whether they are streamed."""
        self.finding_out = asyncio.Lock()
        """Held while a call is repeated to fill in `gives_finish_reasons`, so that this is paid for once."""

    def learn(self, adjustments: Iterable[Adjustment]) -> None:
        for new in (it for it in adjustments if it.is_lasting):
            kept = [old for old in self.adjustments if old != new and not new.undoes(old)]
            self.adjustments = [*kept, new][-MAX_ADJUSTMENTS:]
