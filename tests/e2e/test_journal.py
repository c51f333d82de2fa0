"""Rollouts that lose their worker late, and what they pay for in all."""

import json
import signal

import pytest

from ..support.long_task import LongTask, as_unbroken, interrupt
from ..support.providers import KEY_VARIABLE, strict
from ..support.rollouts import BASH
from ..support.service import PRICE

pytestmark = pytest.mark.usefixtures("short_leases")


def configure(fleet, provider, task, tasks, agent=BASH, name="run"):
    fleet.env[KEY_VARIABLE] = provider.key
    seat = provider.seat | {"client": provider.seat["client"] | {"price": PRICE}}
    fleet.config([f"Task {number}." for number in range(tasks)], name, agent | seat, **task.settings)


@pytest.mark.parametrize(
    ("number", "profile"), [(signal.SIGKILL, "vllm"), (signal.SIGTERM, "anthropic")], ids=["SIGKILL", "SIGTERM"]
)
def test_two_rollouts_of_50_turns_that_are_hit_in_turn_40_pay_for_102_calls(fleet, number, profile):
    with strict(profile, task := LongTask(50, 40)) as provider:
        configure(fleet, provider, task, 2)
        traces, paid = interrupt(fleet, task, 2, number), task.paid
        configure(fleet, provider, task, 2, name="unbroken")
        fleet.run("submit", "unbroken.toml", "--wait")
    assert (paid, provider.refusals, provider.losses) == (102, [], [])
    for trace in traces:
        assert (trace["reward"], trace["rollout"]["attempt"]) == (1, 2)
        assert [bool(call.get("replayed")) for call in trace["calls"]] == [True] * 39 + [False] * 11
        assert [bool(call["cost"]) for call in trace["calls"]] == [False] * 39 + [True] * 11
        assert as_unbroken(trace) == as_unbroken(fleet.traces("unbroken")[trace["rollout"]["id"]])
    costs = [json.loads(fleet.run("report", f"runs/{it}", "--json").stdout)["cost"] for it in ("run", "unbroken")]
    assert costs[0]["usd"] == pytest.approx(costs[1]["usd"], rel=0.1)
    assert fleet.redis.client.keys("*journal*") == []


@pytest.mark.slow
def test_a_conversation_goes_live_after_a_tool_whose_output_has_changed(fleet):
    with strict("anthropic", task := LongTask(20, 16, timed_turn=5)) as provider:
        configure(fleet, provider, task, 1)
        [trace] = interrupt(fleet, task, 1, signal.SIGKILL)
    assert [bool(call.get("replayed")) for call in trace["calls"]] == [True] * 5 + [False] * 15
    assert (trace["reward"], task.paid, provider.refusals) == (1, 31, [])


def test_a_stopped_run_goes_on_from_its_journal(fleet):
    with strict("vllm", task := LongTask(6, None)) as provider:
        configure(fleet, provider, task, 1)
        fleet.workers()
        a_dollar_a_token = "--env.agent.client.price.output", "1e6"
        fleet.run("submit", "run.toml", "--wait", *a_dollar_a_token, "--limits.max_cost", 100, code=1)
        paid_at_the_stop = task.paid
        fleet.run("submit", "run.toml", "--wait", *a_dollar_a_token)
    [trace] = fleet.traces().values()
    assert 0 < paid_at_the_stop < task.paid == 6
    assert (trace["reward"], sum("replayed" in call for call in trace["calls"])) == (1, paid_at_the_stop)


@pytest.mark.agents
@pytest.mark.parametrize("runtime", ["subprocess", "bwrap"])
@pytest.mark.parametrize(
    ("name", "profile"), [("pi", "vllm"), ("claude-code", "anthropic"), ("claude-code", "vllm"), ("codex", "openai")]
)
def test_a_real_agent_gets_the_kept_answers_while_its_requests_are_the_same(fleet, preset_seat, name, profile, runtime):
    with strict(profile, task := LongTask(20, 16), "responses" if name == "codex" else None) as provider:
        configure(fleet, provider, task, 1, preset_seat(name, runtime={"type": runtime}))
        [trace] = interrupt(fleet, task, 1, signal.SIGKILL)
    replayed = sum("replayed" in call for call in trace["calls"])
    # Codex puts a random id in the output of each command, so its requests are never the same again.
    assert (trace["reward"], replayed, task.paid) == ((1, 0, 36) if name == "codex" else (1, 15, 21))
