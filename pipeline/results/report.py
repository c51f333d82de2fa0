"""Computes the figures of `rollstream report` from a run's folder, reading one trace at a time."""

import statistics
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec

from ...configs.errors import UsageError, suggest
from ...schemas.encoding import encode
from ..spend import Spend
from .error_causes import ErrorCauses, cause_of_rollout
from .folder import RunFolder
from .leaderboard import Entry
from .lines import Outline
from .notices import NoticeFields
from .statistics import ByTask, Tally

MAX_SPLITS = 1000
NO_VALUE = "(none)"
UNSPENT = {"agent_completed", "max_rounds", NO_VALUE}
"""The stop conditions of scored rollouts that did not run out of a budget."""


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    cached_input_tokens: int = 0
    reasoning_tokens: int = 0


class _Call(msgspec.Struct):
    usage: _Usage | None = None
    cost: float | None = None
    error: msgspec.Raw = msgspec.Raw()


class _Judge(msgspec.Struct):
    cost: float | None = None
    answer: msgspec.Raw = msgspec.Raw()


class _Samples(msgspec.Struct):
    count: int
    splits: dict[str, int]


class _Info(NoticeFields):
    samples: _Samples | None = None
    judges: dict[str, _Judge] = {}
    extracted_answers: dict[str, str | None] = {}


class _Error(msgspec.Struct):
    type: str
    message: str


class _Span(msgspec.Struct):
    start: float = 0.0
    end: float = 0.0


class Details(Outline, kw_only=True):
    calls: list[_Call] = []
    extra_usage: list[_Usage] = []
    metrics: dict[str, float] = {}
    errors: list[_Error] = []
    timing: dict[str, float | _Span] = {}
    info: _Info = msgspec.field(default_factory=_Info)

    def costs(self) -> list[float | None]:
        """Return the cost of each call and judge that used tokens, with None for an unknown price."""
        costs = [call.cost for call in self.calls if call.cost is not None or call.usage or not call.error]
        return costs + [judge.cost for judge in self.info.judges.values() if judge.cost is not None or judge.answer]

    def unanswered(self) -> list[str]:
        """Return the keys of the rewards and metrics that found no answer in a scored reply."""
        return [key for key, answer in self.info.extracted_answers.items() if answer is None and self.ok]

    def spans(self) -> dict[str, _Span]:
        """Return the time span of each phase that happened."""
        return {phase: span for phase, span in self.timing.items() if isinstance(span, _Span) and span.end}


def _tokens(usages: Iterable[_Usage]) -> Counter[str]:
    tokens: Counter[str] = Counter()
    for usage in usages:
        tokens["input"] += usage.prompt_tokens + usage.cached_input_tokens
        tokens["cached"] += usage.cached_input_tokens
        tokens["output"] += usage.completion_tokens
    return tokens


def _spread(seconds: "array[float]") -> dict[str, float]:
    ordered = sorted(seconds)
    p95 = ordered[-(-len(ordered) * 95 // 100) - 1]
    return {"mean": statistics.fmean(ordered), "median": statistics.median(ordered), "p95": p95, "max": ordered[-1]}


def spend_of(primary: Details, lines: bytes) -> Spend:
    """Return what a stored rollout cost, over all its seats and judges."""
    spend, others = Spend(), lines.splitlines()[1:] if primary.rollout.seats > 1 else []
    for seat in (primary, *(msgspec.json.decode(line, type=Details) for line in others)):
        for usd in seat.costs():
            spend.add(usd)
    return spend


def cost_figures(kept: Spend, spent: Spend) -> dict[str, float | None]:
    """Return the report's `cost`, from what the results cost and all that the run has spent."""
    if not (kept + spent).is_known:
        return {"usd": None, "discarded_usd": None}
    # The run's total may be a moment behind its results, and a replay's folder has none.
    usd = max(spent.usd, kept.usd)
    estimated = {"estimated_usd": round(spent.estimated_usd, 10)} if spent.estimated_usd else {}
    return {"usd": round(usd, 10), "discarded_usd": round(usd - kept.usd, 10), **estimated}


class Report:
    def __init__(self, folder: RunFolder, by: str | None = None) -> None:
        self.folder, self.spec = folder, folder.read_spec()
        self.tally = Tally()
        self.task_hashes: dict[str, int] = {}
        self._by = by
        self._splits: dict[str, Tally] = defaultdict(Tally)
        self._columns: set[str] = set()
        self._scores: dict[str, dict[str, ByTask]] = {"rewards": defaultdict(ByTask), "metrics": defaultdict(ByTask)}
        self._causes = ErrorCauses()
        self._notices: dict[str, dict[str, Any]] = {}
        self._stops: Counter[str] = Counter()
        self._without_calls = 0
        self._without_answer: Counter[str] = Counter()
        self._tokens: Counter[str] = Counter()
        self._judge_tokens: Counter[str] = Counter()
        self._seconds: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self._sample_counts: Counter[int] = Counter()
        self._split_reasons: Counter[str] = Counter()
        self._kept = Spend()
        for trace, lines in folder.read_traces(self.spec.uid, Details):
            self._add(trace, lines)
            self._kept += spend_of(trace, lines)
        self._spent = folder.read_spend(self.spec.uid)
        if by and self._columns and by not in self._columns:
            raise UsageError(f"--by: no task has the column {by!r}; {suggest(by, sorted(self._columns))}")

    def figures(self) -> dict[str, Any]:
        details = self.tally.details()
        figures = {
            "run": self.spec.name,
            **details,
            "unfinished": max(0, self.spec.total - details["rollouts"]),
            **{kind: {name: s.estimate() for name, s in scores.items()} for kind, scores in self._scores.items()},
            "errors_by_cause": self._errors_by_cause(),
            "scored_without_model_calls": self._without_calls,
            "scored_without_answer": dict(sorted(self._without_answer.items())),
            "notices": list(self._notices.values()),
            "skipped_tasks": self.spec.skipped_tasks,
            "stop_conditions": dict(self._stops.most_common()),
            "tokens": {kind: self._tokens[kind] for kind in ("input", "cached", "output")},
            "judge_tokens": {kind: self._judge_tokens[kind] for kind in ("input", "cached", "output")},
            "cost": cost_figures(self._kept, self._spent),
            "seconds": {phase: _spread(seconds) for phase, seconds in self._seconds.items()},
        }
        if counts := self._sample_counts:
            mean = sum(count * rollouts for count, rollouts in counts.items()) / counts.total()
            figures["samples"] = {"mean": mean, "max": max(counts), "splits": dict(self._split_reasons.most_common())}
        if self._by:
            splits = {value: self._splits[value].details() for value in sorted(self._splits)}
            figures["by"] = {"column": self._by, "values": splits}
        return figures

    def entry(self, name: str | None = None) -> Entry:
        """Return the run as a leaderboard takes it."""
        seconds = sum(sum(each) for phase, each in self._seconds.items() if phase != "scoring")
        facts = cost_figures(self._kept, self._spent), self._tokens, seconds, self._errors_by_cause()
        return Entry(name or self.spec.name, self.spec, self.tally, self.task_hashes, *facts)

    def _errors_by_cause(self) -> list[dict[str, Any]]:
        return [cause.figures() for cause in self._causes.commonest()]

    def _add(self, trace: Details, lines: bytes) -> None:
        task = trace.task.key
        self.task_hashes[task] = hash(trace.task.hash)
        for tally in (self.tally, self._split_of(trace)) if self._by else (self.tally,):
            tally.add(task, trace.status, trace.reward, trace.full_marks)
        if trace.ok:
            self._without_calls += bool(self.spec.config.env.agent.model and not trace.calls)
            for key, answer in trace.info.extracted_answers.items():
                self._without_answer[key] += answer is None
            for kind, details in trace.info.notices().items():
                example = {"kind": kind, "count": 0, "rollout": trace.rollout.id, "example": details}
                self._notices.setdefault(kind, example)["count"] += 1
            if samples := trace.info.samples:
                self._sample_counts[samples.count] += 1
                self._split_reasons.update(samples.splits)
            self._stops[trace.stop_condition or NO_VALUE] += 1
            for name, reward in trace.rewards.items():
                self._scores["rewards"][name].add(task, reward.score)
            for name, value in trace.metrics.items():
                self._scores["metrics"][name].add(task, value)
        elif trace.errors and trace.status == "error":
            self._causes.add(cause_of_rollout(lines), trace.rollout.id, trace.errors[-1].message)
        self._tokens.update(_tokens(call.usage for call in trace.calls if call.usage))
        if trace.extra_usage:
            self._judge_tokens.update(_tokens(trace.extra_usage))
        for phase, span in trace.spans().items():
            self._seconds[phase].append(span.end - span.start)

    def _split_of(self, trace: Details) -> Tally:
        row = msgspec.json.decode(trace.task.data)
        row |= row.pop("columns", {})
        self._columns.update(row)
        value = row.get(self._by)
        label = NO_VALUE if value in (None, "") else value if isinstance(value, str) else encode(value).decode()
        if label not in self._splits and len(self._splits) >= MAX_SPLITS:
            raise UsageError(f"--by: the column {self._by!r} has over {MAX_SPLITS} values; choose a coarser one")
        return self._splits[label]
