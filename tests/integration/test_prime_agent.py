import sys

import pytest

from rollstream.configs.rewards import PRIME_AGENT_GUARDS
from rollstream.workers import prime_agent

from ..support import replayer
from ..support.prime_agent import MISSING, verdict
from ..support.project import read_jsonl
from ..support.rollouts import Attempt
from ..support.world import shared

A_CHILD = {"spawned_and_finished": 1, "child_failed": 0, "subagent_tokens": 110}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("subagent", A_CHILD),
        ("slow-child", A_CHILD),
        ("gate", {"autonomous_continued": 1, "gate_attempted": 1, "gate_failed": 1}),
        # Its /refine completed with an empty list of changes.
        ("goal", {"goal_progressed": 1, "refinement_applied": 0, "goal_or_refinement": 1, "compactions": 1}),
    ],
)
async def test_the_guards_on_real_exchanges_replayed_through_a_session(name, expected):
    path = shared(f"transcripts/prime-agent-{name}.jsonl")
    messages = [record["msg"] for record in read_jsonl(path)]
    prompts = [
        message["params"]["prompt"][0]["text"] for message in messages if message.get("method") == "session/prompt"
    ]
    end = {"namespace": prime_agent.NAMESPACE, "match": {"phase": "terminalQuiescence"}}
    harness = {"command": [sys.executable, "-I", replayer.__file__, str(path)], "metadata": {"end_of_turn": end}}
    attempt = await Attempt(*prompts, agent={"harness": harness})
    trace = attempt.trace
    assert len(attempt.replies) == len(prompts)
    nothing = dict.fromkeys(PRIME_AGENT_GUARDS, MISSING) | {"subagent_tokens": 0, "compactions": 0}
    assert {guard: verdict(guard, trace) for guard in PRIME_AGENT_GUARDS} == nothing | expected
    sequence = [event["eventSequence"] for event in trace.meta(prime_agent.NAMESPACE) if event]
    assert sequence == list(range(1, 1 + sum(message.get("method") == "session/update" for message in messages)))
    for turn in range(len(prompts)):
        ends = [event for event in trace.meta(prime_agent.NAMESPACE, turn) if event["phase"] == "terminalQuiescence"]
        assert [event["promptTurnId"] for event in ends] == [turn + 1]
