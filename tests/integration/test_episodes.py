"""Flows between seats, and rollouts with no Redis."""

import asyncio

import pytest

from rollstream.configs import UsageError
from rollstream.workers import make_agent

from ..support.model import Raw
from ..support.project import puppet_seat
from ..support.rollouts import Attempt
from ..support.tokens import by_bytes, training


@pytest.mark.parametrize(
    ("said", "user", "expected"),
    [
        ("say('more')", {}, "max_rounds"),
        ("[DONE]", {}, "said nothing"),
        (Raw(503, "down"), {}, "seat user: the provider answered 503"),
        ("say('more')", {"max_turns": 1}, "seat user: its agent was stopped by max_turns"),
    ],
)
async def test_a_user_that_fails_is_not_held_against_the_agent(model, said, user, expected):
    model.answer = lambda _: said
    env = {"id": "user-sim", "user": model.seat | user, "max_rounds": 2}
    attempt = await Attempt("A situation.", env=env, gateway={"retries": 0})
    if expected == "max_rounds":
        assert (attempt.replies, attempt.trace.stop_condition) == (["more"] * 2, expected)
    else:
        assert [expected in trace.errors[-1].message and not trace.is_completed for trace in attempt.traces] == [
            True
        ] * 2
        assert attempt.remedy == ("retry" if "503" in expected else "none")


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        (
            "with suppress(TimeoutError): await wait_for(agent.turn('time.sleep(600)'), 0.2)",
            "cut the seat's work short",
        ),
        ("[await rival.turn('respond(\"refusal\")') for _ in range(2)]", "seat rival was stopped by refusal"),
        (
            "[await agent.turn('respond(\"refusal\")') for _ in range(2)]; agent.reward('a', 1)",
            "seat agent was stopped",
        ),
        ("(helper := create_task(sleep(9))).cancel(); await helper", "awaited an asyncio task that was cancelled"),
    ],
)
async def test_a_flow_that_was_cut_short_is_not_judged(steps, words):
    flow = (
        "from asyncio import *\nfrom contextlib import suppress\nasync def play(rollout):\n"
        f"    agent, rival = await rollout.open('agent'), await rollout.open('rival')\n    {steps}"
    )
    attempt = await Attempt("", env={"id": "flow.py:play", "rival": puppet_seat()}, sources={"flow.py": flow})
    assert (attempt.error.type, words in attempt.error.message) == ("FlowError", True)


async def test_another_seats_secret_does_not_reach_a_trace_as_token_ids(model, monkeypatch):
    monkeypatch.setenv("TOKEN", "lasting-secret-1")
    model.answer = by_bytes
    flow = (
        "async def play(rollout):\n    agent, rival = await rollout.open('agent'), await rollout.open('rival')\n"
        "    await agent.turn('chat(%r)' % await rival.turn('say(os.environ[\"TOKEN\"])'))"
    )
    env = {"id": "flow.py:play", "rival": puppet_seat(harness={"forward_env": ["TOKEN"]})}
    trace = (await Attempt("", agent=training(model), env=env, sources={"flow.py": flow})).trace
    assert ([node.token_ids for node in trace.nodes], trace.agent.trainable) == ([[], []], False)


async def test_a_seats_time_is_counted_over_all_its_turns():
    attempt = await Attempt(*["time.sleep(0.7); say('ok')"] * 5, agent={"timeout": {"rollout": 2}})
    assert (attempt.trace.stop_condition, len(attempt.replies) <= 3) == ("agent_timeout", True)


async def test_make_agent_runs_and_scores_a_task_even_inside_a_running_loop():
    agent, rewards = make_agent(puppet_seat()), {"correct": {"fn": "exact"}}
    assert asyncio.get_running_loop()
    trace = agent.run({"prompt": "say('ok')", "answer": "ok"}, rewards=rewards)
    assert (trace.last_reply, trace.reward, agent.run("os._exit(1)").status) == ("ok", 1, "error")
    with pytest.raises(UsageError, match="needs the column 'answer'"):
        agent.run("say('ok')", rewards=rewards)
