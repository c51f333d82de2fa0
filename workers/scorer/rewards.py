"""The built-in rewards, which score the last reply or the result of the verify command."""

import re
from decimal import MAX_EMAX, Decimal, localcontext

from ...configs.errors import suggest
from ...configs.rewards import ScoringConfig
from ...pipeline.tasks.answers import accepted_answers, expected_number, last_number
from ...schemas.trace import WireTrace
from ..failures import RewardError
from ..redaction import tail


def _answers(trace: WireTrace, field: str) -> list[str]:
    answers = [answer.strip() for answer in accepted_answers(trace.task.data.get(field))]
    if not answers or not all(answers):
        raise RewardError(f"the task has no answer in its column {field!r}")
    return answers


def exact(trace: WireTrace, field: str, ignore_case: bool) -> bool:
    fold = str.casefold if ignore_case else str
    return fold(trace.last_reply.strip()) in map(fold, _answers(trace, field))


def contains(trace: WireTrace, field: str, ignore_case: bool) -> bool:
    fold = str.casefold if ignore_case else str
    return any(fold(answer) in fold(trace.last_reply) for answer in _answers(trace, field))


def numeric(trace: WireTrace, field: str, tolerance: float) -> bool:
    expected = [expected_number(answer) for answer in _answers(trace, field)]
    if (given := last_number(trace.last_reply)) is None:
        return False
    with localcontext(Emax=MAX_EMAX):  # The number in a reply may have a million digits.
        return any(abs(given - right) <= Decimal(str(tolerance)) for right in expected)


def regex(trace: WireTrace, pattern: str, field: str | None = None) -> bool:
    matches = list(re.finditer(pattern, trace.last_reply))
    if field is None:
        return bool(matches)
    answers = _answers(trace, field)
    return bool(matches) and (matches[-1][min(1, matches[-1].re.groups)] or "").strip() in answers


def verify(trace: WireTrace, key: str | None = None) -> float:
    evidence = trace.info.get("verify")
    if not evidence:
        raise RewardError("the trace has no verify result; the run needed [taskset.verify]")
    if evidence["timed_out"]:
        limit = "its task's verifier.timeout_sec or " if trace.task.type == "HarborTask" else ""
        raise RewardError(f"the verify command gave no verdict within {limit}env.agent.timeout.finalize")
    if "no_verdict" in evidence:
        output = tail(evidence["stdout"] + evidence["stderr"], 2000).strip()
        raise RewardError(f"{evidence['no_verdict']}; the tests' output ends:\n{output}")
    if "verdict" in evidence:
        return evidence["verdict"][_chosen(evidence["verdict"], key)]
    return evidence["exit_code"] == 0


def _chosen(verdict: dict[str, float], key: str | None) -> str:
    key = key or (next(iter(verdict)) if len(verdict) == 1 else "reward")
    if key not in verdict:
        raise RewardError(f"the tests' verdict has no {key!r}; in args.key, {suggest(key, verdict)}")
    return key


def unclaimed_verdicts(trace: WireTrace, scoring: ScoringConfig) -> dict[str, float]:
    """Return the values in a Harbor task's verdict that no configured reward or metric reads."""
    verdict = trace.info.get("verify", {}).get("verdict", {})
    readers = [function for function in scoring.functions().values() if function.fn == "verify" and verdict]
    claimed = {_chosen(verdict, function.args.get("key")) for function in readers}
    return {name: value for name, value in verdict.items() if name not in claimed}
