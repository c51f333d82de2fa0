"""The built-in rewards, which score the last reply or the result of the verify command."""

import re
from collections import deque
from decimal import Decimal
from typing import Any, NamedTuple

from ...configs.errors import suggest
from ...configs.rewards import ScoringConfig
from ...pipeline.tasks.answers.choices import chosen_options
from ...pipeline.tasks.answers.columns import accepted_values, row_with
from ...pipeline.tasks.answers.expressions import expected_expression, given_expression
from ...pipeline.tasks.answers.numbers import expected_number, given_number
from ...pipeline.tasks.answers.options import DEFAULT_COLUMN, expected_options, options_of
from ...pipeline.tasks.answers.texts import as_text, contains_answer, equals_answer
from ...schemas.thinking import names_thinking, without_thinking
from ...schemas.trace import WireTrace
from ..failures import RewardError
from ..redaction import tail

MAX_ANSWER_CHARACTERS = 200


class Graded(NamedTuple):
    """The result of a reward that takes an answer from the reply."""

    score: bool
    answer: str | None
    """What it took, or None if the reply had no answer."""


def _graded(is_right: bool, answer: str | None) -> Graded:
    if answer and len(answer) > MAX_ANSWER_CHARACTERS:
        answer = answer[: MAX_ANSWER_CHARACTERS - 1] + "…"
    return Graded(is_right, answer or None)


def _reply(trace: WireTrace) -> str:
    return without_thinking(trace.last_reply)


def _answers(trace: WireTrace, field: str) -> list[Any]:
    answers = accepted_values(trace.task.data.get(field))
    if not answers or not all(as_text(answer).strip() for answer in answers):
        raise RewardError(f"the task has no answer in its column {field!r}")
    return answers


def exact(trace: WireTrace, field: str, ignore_case: bool) -> Graded:
    reply = _reply(trace).strip()
    return _graded(any(equals_answer(reply, answer, ignore_case) for answer in _answers(trace, field)), reply)


def contains(trace: WireTrace, field: str, ignore_case: bool) -> Graded:
    reply = _reply(trace).strip()
    found = [answer for answer in _answers(trace, field) if contains_answer(reply, answer, ignore_case)]
    return _graded(bool(found), as_text(found[0]).strip() if found else reply)


def numeric(trace: WireTrace, field: str, tolerance: float) -> Graded:
    expected = [expected_number(as_text(answer)) for answer in _answers(trace, field)]
    if (given := given_number(_reply(trace).strip())) is None:
        return _graded(False, None)
    return _graded(any(abs(given - right) <= Decimal(str(tolerance)) for right in expected), f"{given:f}")


def math(trace: WireTrace, field: str, timeout: float) -> Graded:
    """The scorer enforces `timeout`, from outside this process."""
    from .symbolic import equals_any

    expected = [expected_expression(as_text(answer)) for answer in _answers(trace, field)]
    is_right = equals_any(given := given_expression(_reply(trace)), expected)
    return _graded(bool(is_right), None if is_right is None else given)


def choice(
    trace: WireTrace, field: str, choices: str | list[str] | None = None, answer_is: str | None = None
) -> Graded:
    options = options_of(row_with(trace.task.data, choices or DEFAULT_COLUMN), choices)
    expected = expected_options(_answers(trace, field), options, answer_is)
    chosen = chosen_options(_reply(trace), options)
    right = [index for index in chosen if index in expected]
    return _graded(bool(right), options.labels[(right or chosen)[0]] if chosen else None)


def regex(trace: WireTrace, pattern: str, field: str | None = None) -> Graded | bool:
    reply = trace.last_reply if names_thinking(pattern) else _reply(trace)
    if field is None:
        return bool(re.search(pattern, reply))
    answers, last = _answers(trace, field), deque(re.finditer(pattern, reply), 1)
    given = (last[0][min(1, last[0].re.groups)] or "").strip() if last else ""
    return _graded(any(equals_answer(given, answer) for answer in answers), given)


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
