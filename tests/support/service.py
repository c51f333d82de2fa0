"""The strict provider as a service that goes down, limits its callers, and keeps its own count of what it bills."""

import bisect
import contextlib
import json
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from .provider import ApiError, HttpError, StrictProvider

ASKER = [sys.executable, "-S", "-E", str(Path(__file__).with_name("asker.py"))]
PRICE = {"input": 3.0, "cached_input": 0.3, "output": 15.0}
A_DOLLAR_A_CALL = {"input": 0, "output": 1e6}
"""The price at which the answer "ok" costs one dollar."""
VERDICT = json.dumps({"verdicts": [True]})
HEALTH_CHECK = "Say ok."
OVERLOADED = HttpError(ApiError("The server is overloaded.", 503))
LIMITED = HttpError(ApiError("Too many requests.", 429))
NO_CREDIT = HttpError(ApiError("You exceeded your current quota: insufficient_quota", 429))
BAD_KEY = HttpError(ApiError("Unauthorized", 401))


def asking(name, **options):
    """A task for the asker, whose right answer is "ok"."""
    return json.dumps({"name": str(name), **options})


class SlidingWindow:
    """Takes up to `limit` in any `seconds`. With `counts_refusals`, as at OpenAI, a refused request counts too."""

    def __init__(self, limit, seconds=60, counts_refusals=False):
        self.limit, self.seconds, self.counts_refusals, self._taken = limit, seconds, counts_refusals, []

    def takes(self, now):
        self._taken = [moment for moment in self._taken if moment > now - self.seconds]
        has_room = len(self._taken) < self.limit
        self._taken += [now] if has_room or self.counts_refusals else []
        return has_room


class FixedWindow:
    def __init__(self, limit, seconds=60):
        self.limit, self.seconds, self._taken, self._start = limit, seconds, Counter(), None

    def takes(self, now):
        self._start = self._start or now
        self._taken[window := (now - self._start) // self.seconds] += 1
        return self._taken[window] <= self.limit


class TokenBucket:
    """Refills at `limit` in `seconds`, up to `burst`, as Anthropic's limits do."""

    def __init__(self, limit, seconds=60, burst=None):
        self.limit, self.seconds, self._burst = limit, seconds, burst or limit
        self._level, self._at = self._burst, None

    def takes(self, now):
        self._level = min(self._burst, self._level + (now - (self._at or now)) * self.limit / self.seconds)
        has_room, self._at = self._level >= 1, now
        self._level -= has_room
        return has_room


class Asked(NamedTuple):
    at: float
    text: str
    is_answered: bool


class Service:
    """It answers "ok", or a judge's verdict, unless `fault(text)` gives another outcome or `limiter` refuses."""

    def __init__(self, profile="vllm", seconds=0.0, limiter=None):
        self.seconds, self.limiter = seconds, limiter
        self.refusal = LIMITED
        self.answer = lambda text: VERDICT if "Criteria:" in text else "ok"
        self.fault = lambda text: None
        self.open = threading.Event()
        """Answers wait until this is set."""
        self.open.set()
        self.log, self.in_flight, self.most_in_flight = [], 0, 0
        self._lock = threading.Lock()
        self.provider = StrictProvider(profile, self._answer, ["chat"])

    def __enter__(self):
        self.url = self.provider.__enter__().base_url
        return self

    def __exit__(self, *_):
        self.open.set()
        self.provider.__exit__()

    def client(self, **more):
        return {"base_url": self.url, "api_key_var": "SERVICE_KEY", **more}

    def seat(self, **client):
        harness = {"id": "command", "command": ASKER, "metadata": None}
        return {"harness": harness, "model": self.provider.model, "client": self.client(**client)}

    def judge(self, **args):
        """The rewards of a run that this service judges."""
        return {"correct": {"fn": "judge", "args": self.client(model=self.provider.model, rubric=["Good"], **args)}}

    @property
    def env(self):
        return {"SERVICE_KEY": self.provider.key}

    def fail_with(self, outcome):
        self.fault = lambda text: outcome

    def fail_after(self, answers, outcome=OVERLOADED):
        self.fault = lambda _: outcome if len(self.answered()) >= answers else None

    def answered(self):
        """The agents' calls that were answered, in the order of their arrival."""
        return sorted(it for it in self.log if it.is_answered and it.text != HEALTH_CHECK)

    def refused(self):
        return [it for it in self.log if not it.is_answered]

    def repeated(self):
        return [text for text, count in Counter(it.text for it in self.answered()).items() if count > 1]

    def most_in(self, seconds):
        """The most requests that arrived within any so many seconds."""
        times = sorted(it.at for it in self.log)
        return max(bisect.bisect(times, start + seconds) - index for index, start in enumerate(times))

    def billed_usd(self):
        return (
            sum(
                (it.input - it.cached) * PRICE["input"]
                + it.cached * PRICE["cached_input"]
                + it.output * PRICE["output"]
                for it in self.provider.billed
            )
            / 1e6
        )

    def _answer(self, conversation):
        text, arrived = conversation.messages[-1].text, time.monotonic()
        text = HEALTH_CHECK if text.startswith(HEALTH_CHECK) else text
        with self._lock:
            if self.limiter and not self.limiter.takes(time.monotonic()):
                self.log.append(Asked(arrived, text, False))
                return self.refusal
        if not (outcome := self.fault(text)):
            with self._working():
                self.open.wait()
                time.sleep(self.seconds)
            outcome = self.fault(text) or self.answer(text)
        self.log.append(Asked(arrived, text, isinstance(outcome, str)))
        return outcome

    @contextlib.contextmanager
    def _working(self):
        with self._lock:
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        yield
        with self._lock:
            self.in_flight -= 1
