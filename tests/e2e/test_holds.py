"""Outages, pauses, stops and cost, as a user of the commands sees them."""

import json
import re
import urllib.request

import pytest

from rollstream.configs import UsageError
from rollstream.pipeline import Run

from ..support.service import A_DOLLAR_A_CALL, NO_CREDIT, OVERLOADED, asking
from ..support.world import program, wait_for


def cost_of(project):
    return json.loads(project.run("report", "runs/run", "--json").stdout)["cost"]


def rewards_of(project):
    return [trace["reward"] for trace in project.traces().values()]


@pytest.mark.parametrize("redis", ["private", pytest.param("in process", marks=pytest.mark.slow)])
def test_run_stops_when_the_credit_is_gone_and_the_same_command_goes_on(service, project, redis):
    env = {} if redis == "private" else {"PATH": str(project.path)}
    service.fail_after(5, NO_CREDIT)
    project.config([asking(it, calls=2) for it in range(6)], agent=service.seat(price=A_DOLLAR_A_CALL), concurrency=1)
    stopped = project.run("run", "run.toml", code=1, **env)
    assert ("fakeredis" in stopped.stderr, "insufficient_quota" in stopped.stderr) == (redis != "private", True)
    assert "Cost: $5.00 ($1.00 on attempts without a result)\nUnfinished: 4 more" in stopped.stdout
    assert rewards_of(project) == [1, 1]
    service.fail_with(None)
    assert "reusing 2 results" in project.run("run", "run.toml", **env).stderr
    assert (rewards_of(project), cost_of(project)) == ([1] * 6, {"usd": 13, "discarded_usd": 1})


def test_a_cap_with_no_known_price_is_refused_before_any_call(service, project):
    project.config([asking("a")], agent=service.seat(), limits={"max_cost": 5})
    assert "set env.agent.client.price" in project.run("run", "run.toml", code=2).stderr
    assert (service.log, (project.path / "runs").exists()) == ([], False)


@pytest.mark.slow
def test_an_outage_and_a_pause_are_named_in_the_progress_line_and_in_status(service, project):
    program("redis-server")
    service.fail_after(4)
    project.config([asking(it, calls=2) for it in range(6)], agent=service.seat(price=A_DOLLAR_A_CALL), concurrency=1)
    run = project.start("run", "run.toml")
    run.wait_to_say("$4.00 of about $11.00, waiting out an outage")
    assert "waiting out an outage" in project.run("status", "runs/run").stdout
    assert "run is paused" in project.run("pause", "runs/run").stdout
    run.wait_to_say("paused until `rollstream unpause run`")
    service.fail_with(None)
    status = json.loads(project.run("status", "run", "--json").stdout)
    assert (status["paused"], status["cost"]["usd"], len(service.answered())) == (True, 4, 4)
    assert "no longer paused" in project.run("unpause", "run").stdout
    assert (run.finish(), rewards_of(project), service.repeated()) == (0, [1] * 6, [])


@pytest.mark.slow
def test_what_a_killed_worker_spent_is_counted_and_the_metrics_have_each_workers_part(service, fleet):
    fleet.lease = 3
    service.fail_after(3)
    fleet.config([asking("a", calls=5)], agent=service.seat(price=A_DOLLAR_A_CALL))
    doomed, *_ = fleet.workers()
    submit = fleet.start("submit", "run.toml", "--wait")
    wait_for(lambda: service.refused() and fleet.status()["cost"]["usd"] == 3)
    doomed.kill()
    service.fail_with(None)
    worker = fleet.worker("session", "--metrics-port", 0)
    assert (submit.finish(), "Cost: $8.00" in submit.output) == (0, True)
    assert cost_of(fleet) == {"usd": 8, "discarded_usd": 3}
    with urllib.request.urlopen(re.search(r"http://\S+/metrics", worker.output)[0]) as response:
        assert 'rollstream_cost_usd_total{stage="session"} 5.0' in response.read().decode()


@pytest.mark.slow
def test_submit_waits_only_until_the_run_stops(service, fleet):
    service.fail_after(1, OVERLOADED)
    fleet.config([asking("a", calls=2)], agent=service.seat(), gateway={"retries": 1, "patience": 1})
    fleet.workers()
    assert "(gateway.patience)" in fleet.run("submit", "run.toml", "--wait", code=1).stderr
    status = fleet.status()
    assert (status["queued"], status["done"], "503" in status["stopped_because"]) == (1, False, True)
    service.fail_with(None)
    fleet.run("submit", "run.toml", "--wait")
    assert rewards_of(fleet) == [1]


@pytest.mark.slow
def test_a_trainers_step_waits_out_an_outage_and_is_told_of_a_stop(service, fleet):
    config = fleet.config([], agent=service.seat(), taskset={"path": None}, feeds=["trainer"], gateway={"retries": 1})
    fleet.workers()

    def step(run, feed, name):
        run.submit({"prompt": asking(name, calls=2), "answer": "ok"}, group=name)
        return [trace.reward for group in feed.groups(timeout=30) for trace in group.traces]

    with Run(config, redis=fleet.redis.url) as run, run.feed("trainer") as feed:
        service.fault = lambda _: OVERLOADED if service.answered() and len(service.refused()) < 8 else None
        assert step(run, feed, "first") == [1]
        feed.ack()
        service.fail_with(NO_CREDIT)
        with pytest.raises(UsageError, match=r"has stopped.*insufficient_quota"):
            step(run, feed, "second")
    service.fail_with(None)
    with Run(config, redis=fleet.redis.url) as run, run.feed("trainer") as feed:
        assert step(run, feed, "second") == [1]


@pytest.mark.slow
def test_a_resume_that_comes_too_early_stops_again_even_with_no_score_yet(service, project):
    service.fail_after(1)
    project.config([asking("a", calls=2)], agent=service.seat(), gateway={"retries": 1, "patience": 1})
    for _ in range(2):
        assert ("(gateway.patience)" in project.run("run", "run.toml", code=1).stderr, rewards_of(project)) == (
            True,
            [],
        )
    service.fail_with(None)
    project.run("run", "run.toml")
