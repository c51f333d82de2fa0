import pytest

from rollstream.configs.rewards import PRIME_AGENT_GUARDS
from rollstream.workers import prime_agent
from rollstream.workers.scorer.scoring import Scoring

from ..support.prime_agent import MISSING, verdict
from ..support.rollouts import make_spec, make_trace

QUIET = {"quiescence": {"outstandingSubagents": 0}}


def child(status, tokens=None, name="a"):
    return {"subagents": [{"id": name, "status": status} | ({"tokenCount": tokens} if tokens is not None else {})]}


def autonomous(**fields):
    return {"autonomous": {"enabled": True, "continuationsUsed": 0, **fields}}


def goal(status, tokens):
    return {"goal": {"status": status, "objective": "x", "tokensUsed": tokens}}


def refinement(status, *changes):
    return {"refinement": {"status": status, "changes": list(changes)}}


@pytest.mark.parametrize(
    ("guard", "events", "expected"),
    [
        ("spawned_and_finished", [child("queued"), child("running"), child("done", 9), QUIET, child("done", 9)], 1),
        ("spawned_and_finished", [child("running", 9), child("error"), QUIET], 1),
        ("spawned_and_finished", [child("done", 9), QUIET], 0),
        ("spawned_and_finished", [child("done", 9), child("running", 9), QUIET], 0),
        ("spawned_and_finished", [child("running"), child("done", 0), QUIET], 0),
        ("spawned_and_finished", [child("running"), child("done"), child("done", 9, "b"), QUIET], 0),
        ("spawned_and_finished", [child("running"), child("done", 9), child("running", 1, "b"), QUIET], 0),
        (
            "spawned_and_finished",
            [QUIET, child("running"), child("done", 9), {"quiescence": {"outstandingSubagents": 1}}],
            0,
        ),
        ("spawned_and_finished", [child("running"), child("done", 9)], MISSING),
        ("spawned_and_finished", [QUIET], MISSING),
        ("child_failed", [child("error"), child("done", 9, "b")], 1),
        ("child_failed", [child("running"), child("cancelled")], 1),
        ("child_failed", [child("running"), child("done", 9)], 0),
        ("child_failed", [QUIET], MISSING),
        ("autonomous_continued", [autonomous(continuationsUsed=1), autonomous()], 1),
        ("autonomous_continued", [autonomous()], 0),
        ("autonomous_continued", [autonomous(enabled=False, continuationsUsed=1)], 0),
        ("autonomous_continued", [QUIET], MISSING),
        ("gate_attempted", [autonomous(gateAttempt=1), QUIET], 1),
        ("gate_attempted", [autonomous(gateAttempt=0), autonomous()], 0),
        ("gate_attempted", [QUIET], MISSING),
        ("gate_failed", [autonomous(gateAttempt=1, gateFailure="exited 1"), autonomous(gateAttempt=2)], 1),
        ("gate_failed", [autonomous(gateAttempt=1)], 0),
        ("gate_failed", [QUIET], MISSING),
        ("goal_progressed", [goal("active", 0), goal("budget_limited", 9)], 1),
        ("goal_progressed", [goal("complete", 0)], 1),
        ("goal_progressed", [goal("active", 0)], 0),
        ("goal_progressed", [goal("active", 9), goal("error", 9)], 0),
        ("goal_progressed", [refinement("complete", "x")], MISSING),
        ("refinement_applied", [refinement("complete", "x"), refinement("failed")], 1),
        ("refinement_applied", [refinement("complete")], 0),
        ("refinement_applied", [refinement("failed", "x")], 0),
        ("refinement_applied", [goal("complete", 9)], MISSING),
        ("goal_or_refinement", [goal("active", 9)], 1),
        ("goal_or_refinement", [goal("error", 0), refinement("complete", "x")], 1),
        ("goal_or_refinement", [refinement("failed")], 0),
        ("goal_or_refinement", [goal("error", 0)], 0),
        ("goal_or_refinement", [QUIET], MISSING),
        (
            "subagent_tokens",
            [child("running"), child("running", 5), child("done", 9), child("done", 9), child("done", 4, "b")],
            13,
        ),
        ("subagent_tokens", [QUIET, None], 0),
        ("compactions", [{"compaction": {}}, QUIET, {"compaction": {"tokensBefore": 9}}], 2),
        ("compactions", [QUIET], 0),
        *[(guard, [], MISSING) for guard in PRIME_AGENT_GUARDS],
    ],
)
def test_a_guard_reads_the_whole_history(guard, events, expected):
    trace = make_trace()
    trace.info = {"acp_meta": {prime_agent.NAMESPACE: events}} if events else {}
    assert verdict(guard, trace) == expected


async def test_by_name_absent_evidence_is_an_error_and_evidence_of_failure_is_zero():
    spec = make_spec(rewards={"spawned": {"fn": "prime_agent.spawned_and_finished"}})
    outcomes = []
    async with Scoring() as scoring:
        for events in ([QUIET], [child("done", 9), QUIET]):
            trace = make_trace(spec)
            trace.is_completed, trace.info = True, {"acp_meta": {prime_agent.NAMESPACE: events}}
            await scoring.score(spec, trace)
            outcomes.append((trace.reward, [error.type for error in trace.errors]))
    assert outcomes == [(None, ["MissingAcpMeta"]), (0, [])]
