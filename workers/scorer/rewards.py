"""The built-in rewards on the last reply and on the evidence."""

import re
from decimal import MAX_EMAX, Decimal, localcontext

from ...pipeline.answers import accepted_answers, expected_number, numbers_in
from ...schemas.trace import WireTrace
from ..failures import RewardError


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
    given = numbers_in(trace.last_reply)[-1:]
    with localcontext(Emax=MAX_EMAX):  # A reply may be a million digits.
        return any(abs(number - right) <= Decimal(str(tolerance)) for right in expected for number in given)


def regex(trace: WireTrace, pattern: str, field: str | None = None) -> bool:
    matches = list(re.finditer(pattern, trace.last_reply))
    if field is None:
        return bool(matches)
    answers = _answers(trace, field)
    return bool(matches) and (matches[-1][min(1, matches[-1].re.groups)] or "").strip() in answers


def verify(trace: WireTrace) -> bool:
    evidence = trace.info.get("verify")
    if not evidence:
        raise RewardError("the trace has no verify result; the run needed [taskset.verify]")
    if evidence["timed_out"]:
        raise RewardError("the verify command gave no verdict within env.agent.timeout.finalize")
    return evidence["exit_code"] == 0
