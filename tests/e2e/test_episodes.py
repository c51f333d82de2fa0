"""Runs whose rollouts have several seats."""

import json

import pytest

from rollstream.pipeline import Feed, read_episodes
from rollstream.pipeline.results.folder import RunFolder
from rollstream.schemas import Episode, WireEpisode

from ..support.model import bash_call, last_text
from ..support.project import puppet_seat, read_jsonl
from ..support.tokens import by_bytes, training
from ..support.world import ROOT, program

BWRAP = {"runtime": {"type": "bwrap"}}


def test_a_simulated_user_holds_one_live_session_and_the_episode_is_one_rollout(fleet, model):
    lines = ["kept = os.getpid(); say('first')", "say('ok' if kept == os.getpid() else 'another process')", "[DONE]"]

    def answer(request):
        if request["model"] == "policy":
            return by_bytes(request)
        return by_bytes(request, lines[len(request["messages"]) // 2 - 1])

    model.answer = answer
    lines[0] += "; chat('think')"
    env = {"id": "user-sim", "user": training(model)}
    fleet.config(["You want a refund."] * 2, agent=training(model) | {"model": "policy"}, env=env, feeds=["trainer"])
    assert fleet.run("run", "run.toml").output.count("protects nothing") == 1
    assert (fleet.summary()["rollouts"], fleet.summary()["reward"]["mean"], fleet.status()["total"]) == (2, 1, 2)
    entries = fleet.redis.entries("run", "traces")
    assert [(it["seat"], it["seats"], it["reward"]) for it in entries] == [("agent", "2", "1.0"), ("user", "2", "")] * 2
    with Feed("run", "trainer", redis=fleet.redis.url) as feed:
        episodes = [episode for group in feed.groups(2) for episode in group.episodes]
    assert episodes == list(read_episodes(fleet.path / "runs/run"))
    agent, user = episodes[0].seat("agent"), episodes[0].seat("user")
    assert [(turn.prompt, turn.reply) for turn in agent.turns] == [(lines[0], "first"), (lines[1], "ok")]
    assert (user.agent.trainable, user.samples(), len(agent.samples()), user.ok) == (False, [], 1, True)
    assert "You want a refund." in user.nodes[0].message.content
    assert "tools" not in model.requests[0]
    assert {json.loads(event["data"])["seat"] for event in fleet.events("turn.started")} == {"agent", "user"}
    strict = Episode.of(read_jsonl(fleet.path / "runs/run/traces.jsonl")[:2])
    assert (type(strict.seat("user").agent.config.harness).__name__, strict.env.id) == ("ChatHarnessConfig", "user-sim")
    assert WireEpisode.model_validate_json(strict.model_dump_json()) == episodes[0]
    assert "env.user.model" in fleet.run("run", "run.toml", "--env.user.model", "other", code=2).stderr
    fleet.run("replay", "runs/run", "--out", "again")
    assert [[it.reward for it in episode.traces] for episode in read_episodes(fleet.path / "again/run")] == [
        [1, None]
    ] * 2


def test_a_judge_inspects_the_solvers_box_after_it_was_verified(project, model):
    def answer(request):
        if request["messages"][-1]["role"] == "tool":
            return {"good": "It is right.\n**SCORE:** 0.75", "odd": "SCORE: 7"}[last_text(request)]
        return bash_call("cat work; rm work")

    program("bwrap")
    model.answer = answer
    env = {"id": "agentic-judge", "judge": model.seat, "weight": 2, "field": "answer"}
    tasks = [f"write('work', {text!r}); say('done')" for text in ("good", "odd")]
    taskset = {"verify": {"command": "test -e work"}}
    project.config(tasks, agent=BWRAP, env=env, taskset=taskset, rewards={"correct": {"fn": "verify"}})
    assert "protects nothing" not in project.run("run", "run.toml", code=1).output
    good, odd = sorted(read_episodes(project.path / "runs/run"), key=lambda episode: episode.task.key)
    solver, judge = good.traces
    assert (good.reward, judge.runtime.id, judge.runtime.borrowed, judge.agent.trainable) == (
        2.5,
        solver.runtime.id,
        True,
        False,
    )
    assert "<reference>\nok\n</reference>" in judge.turns[0].prompt
    assert (odd.reward, [trace.status for trace in odd.traces], odd.errors[-1].type) == (
        None,
        ["error"] * 2,
        "FlowError",
    )
    project.run("run", "run.toml", "--retry-errors", code=1)
    lines = read_jsonl(project.path / "runs/run/traces.jsonl")
    assert [(it["rollout"]["revision"], it["agent"]["name"]) for it in lines] == [
        (1, "agent"),
        (1, "judge"),
        (2, "agent"),
        (2, "judge"),
    ]


FLOW = """
async def debate(rollout, rounds):
    agent, rival = await rollout.open("agent"), await rollout.open("rival")
    for _ in range(rounds):
        try:
            reply = await agent.turn(rollout.task.prompt)
        except Exception:
            reply = "swallowed"
    rival.reward("heard", len(await rival.turn(f"say({reply!r})")) / rollout.task["share"])
"""


@pytest.mark.slow
def test_a_flow_of_ones_own_travels_with_the_run_and_cannot_hide_a_failure(fleet):
    fleet.write("flow.py", FLOW)
    rows = [("say('ok')", 4), ("os._exit(1)", 1), ("say('ok')", 0)]
    env = {"id": "flow.py:debate", "args": {"round": 2}, "rival": puppet_seat()}
    fleet.config([{"prompt": code, "share": share, "answer": "ok"} for code, share in rows], env=env)
    assert "cannot call flow.py:debate" in fleet.run("run", "run.toml", code=2).stderr
    fleet.run("submit", "run.toml", "--env.args", "{ rounds = 2 }")
    (fleet.path / "flow.py").unlink()
    fleet.workers()
    assert fleet.run("tail", "run").stdout.count("rollout.scored") == 3
    good, crashed, buggy = sorted(read_episodes(fleet.path / "runs/run"), key=lambda episode: episode.task.key)
    assert [(it.agent.name, it.agent.trainable, len(it.turns), it.reward) for it in good.traces] == [
        ("agent", True, 2, 1),
        ("rival", True, 1, 0.5),
    ]
    assert (crashed.errors[-1].type, buggy.errors[-1].type) == ("AgentCrashed", "ZeroDivisionError")
    assert 'rollout.task["share"]' in buggy.errors[-1].traceback
    fleet.write("flow.py", FLOW + "# edited")
    assert "env: its file was edited" in fleet.run("submit", "run.toml", "--env.args", "{ rounds = 2 }", code=2).stderr

    path, whole = fleet.path / "runs/run/traces.jsonl", (fleet.path / "runs/run/traces.jsonl").read_bytes()
    last_two = b"".join(whole.splitlines(keepends=True)[-2:])
    for missing in (2, len(last_two.splitlines()[1]), len(last_two.splitlines()[1]) + 1, len(last_two) - 5):
        path.write_bytes(whole[:-missing])
        traces = RunFolder(path.parent).open_traces(good.run.id)
        traces.catch_up()
        assert (len(traces.results), path.read_bytes()) == (2, whole.removesuffix(last_two))
        traces.close()
    path.write_bytes(whole.partition(b"\n")[2])
    assert "lacks a seat" in fleet.run("report", "runs/run", code=2).stderr


def test_a_stored_run_with_seats_and_tokens_still_opens_whole(project):
    folder = ROOT / "tests/fixtures/trace-v3-seats"
    [episode] = read_episodes(folder)
    assert [json.loads(trace.to_json()) for trace in episode.traces] == read_jsonl(folder / "traces.jsonl")
    assert (episode.reward, bytes(episode.seat("agent").samples()[0].token_ids)) == (1, b"2+2?|4")
    assert "1 scored" in project.run("report", folder).stdout
