"""The four stages as separate processes on a real Redis."""

import contextlib
import http.client
import json
import re
import shutil
import signal
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest

from ..support.model import last_text
from ..support.project import read_jsonl
from ..support.world import ROOT, shared, wait_for

OK = "say('ok')"


@pytest.mark.data
@pytest.mark.parametrize(
    ("solver", "right"),
    [("6b_finetuning", 286), ("6b_verification", 515), ("175b_finetuning", 458), ("175b_verification", 742)],
)
def test_all_of_gsm8k_gives_the_published_score(fleet, model, solver, right):
    rows = read_jsonl(shared("data/gsm8k/example_model_solutions.jsonl"))
    published = {row["question"]: row[solver] for row in rows}
    model.answer = lambda request: published[last_text(request)]["solution"]
    fleet.workers()
    overrides = ["--taskset.path", shared("data/gsm8k/test.jsonl"), "--env.agent.client.base_url", model.url]
    assert fleet.start("submit", "gsm8k", "--wait", *overrides).wait() == 0
    traces = fleet.traces("gsm8k").values()
    assert (len(traces), sum(trace["reward"] == 1 for trace in traces)) == (1319, right)
    assert all(trace["reward"] == published[trace["task"]["data"]["question"]]["is_correct"] for trace in traces)


@pytest.mark.slow
def test_memory_levels_off_over_ten_thousand_rollouts(fleet):
    echo = {"harness": {"id": "command", "command": ["cat"]}}
    fleet.config(["ok"] * 100, agent=echo, rollouts=100, limits={"tail_bytes": 2**19, "lag_bytes": 2**22})
    workers = [psutil.Process(worker.pid) for worker in fleet.workers()]
    fleet.run("submit", "run.toml")

    def sizes_at(results):
        wait_for(lambda: fleet.count("scored") >= results, seconds=600)
        return [worker.memory_info().rss for worker in workers] + [fleet.redis.client.info()["used_memory"]]

    growth = [(late - early) / 6000 for early, late in zip(sizes_at(3000), sizes_at(9000), strict=True)]
    # In bytes a rollout. A trace here has 1,500, and the sink keeps an index entry of about 500.
    assert max(growth) < 1000, growth
    assert len(fleet.finished()) == 10_000


@pytest.mark.slow
def test_honcho_starts_the_procfile_and_rewards_travel_with_the_run(fleet):
    fleet.write("user/own.py", "def f(trace): return len(trace.last_reply)")
    fleet.config([OK, "say('\\x1b[2J\\x9b')"], rewards={"correct": {"fn": "user/own.py:f"}})
    assert "no session worker" in fleet.run("submit", "run.toml").stderr
    shutil.rmtree(fleet.path / "user")
    (fleet.path / "run.jsonl").unlink()
    tail, tools = fleet.start("tail", "run"), Path(sys.executable).parent
    shutil.copy(ROOT / "Procfile", fleet.path)
    honcho = fleet.start("start", "--port", 0, program=str(tools / "honcho"), PATH=f"{tools}:{fleet.env['PATH']}")
    assert sorted(trace["reward"] for trace in fleet.finished().values()) == [2, 5]
    assert (fleet.path / "runs/run/rewards/1-own.py").exists()
    honcho.wait_to_say("Dashboard: http://127.0.0.1:")
    honcho.terminate()
    honcho.finish()
    assert honcho.output.count("stopped (rc=") == 4
    assert (tail.finish(), tail.output.count("rollout.scored")) == (0, 2)
    assert re.search(r'0-0 attempt 1 turn 0 turn.ended {"stop_reason":"end_turn","reply":"ok"}', tail.output)
    assert not {"\x1b", "\x9b"} & set(tail.output)


def test_status_shows_backlogs_workers_and_missing_stages(fleet):
    fleet.config([OK, OK, fleet.gated(), fleet.gated()], queue="gpu")
    fleet.run("submit", "run.toml")
    fleet.worker("session")
    assert "`rollstream worker session --queue gpu`" in fleet.run("status").stdout
    fleet.worker("session", "--queue", "gpu", "--concurrency", 1)
    wait_for(lambda: fleet.launches == 1)
    status = fleet.status()
    assert (
        status.items()
        >= {"total": 4, "queued": 3, "running": 1, "scored": 0, "errors": 0, "cancelled": 0, "done": False}.items()
    )
    assert status["backlog"] == {"session": 1, "scorer": 2, "sink": 0}
    assert [note.split(":")[0] for note in status["notes"]] == ["no scorer worker", "no sink worker"]
    fleet.open_gate()
    fleet.workers("scorer")
    wait_for(lambda: fleet.count("scored") == 4)
    everything = json.loads(fleet.run("status", "--json").stdout)
    assert (everything["runs"][0]["backlog"]["sink"], everything["runs"][0]["done"]) == (4, False)
    assert [worker["stage"] for worker in everything["workers"]] == ["scorer", "session", "session"]
    assert "Stages with no worker: sink" in fleet.run("status").stdout
    assert "its runs are: run" in fleet.run("status", "rum", code=2).stderr


def test_cancel_stops_the_running_starts_no_more_and_closes_the_group(fleet):
    fleet.config([fleet.gated()], rollouts=8, limits={"max_live": 2})
    fleet.workers("session", "session", "scorer", "sink")
    waiting = fleet.start("submit", "run.toml", "--wait")
    wait_for(lambda: fleet.launches == 2)
    assert "2 running, 6 queued" in fleet.run("cancel", "run").stdout
    assert waiting.finish() == 1
    assert [(entry["status"], entry["reward"]) for entry in fleet.redis.entries("run", "traces")] == [
        ("cancelled", "")
    ] * 8
    assert (
        fleet.launches,
        fleet.summary()["cancelled"],
        sum(bool(trace["turns"]) for trace in fleet.traces().values()),
    ) == (2, 8, 2)


@pytest.mark.slow
def test_retry_launches_only_the_errors_and_leaves_the_rest_unchanged(fleet):
    script = f"printf x >> {fleet.path}/launches; read -r word; test $word = ok -o -e {fleet.path}/gate && echo ok"
    fleet.config(["ok"] * 297 + ["no"] * 3, agent={"harness": {"id": "command", "command": ["sh", "-c", script]}})
    fleet.workers()
    fleet.run("submit", "run.toml", "--wait", code=1)
    scored = {key: trace for key, trace in fleet.traces().items() if trace["ok"]}
    fleet.open_gate()
    assert "Retrying 3" in fleet.run("retry", "run").stdout
    traces = fleet.finished()
    assert (len(scored), fleet.launches, scored.items() <= traces.items()) == (297, 303, True)
    assert (fleet.summary()["rollouts"], fleet.summary()["scored"], fleet.status()["errors"]) == (300, 300, 0)
    retried = traces["299-0"]
    assert (retried["rollout"]["revision"], retried["reward"], retried["errors"][0]["type"]) == (2, 1, "AgentCrashed")


@pytest.mark.slow
def test_retry_scores_finished_work_again_from_the_disk(fleet):
    fleet.write("r.py", "def f(trace): return float(open('mended').read())")
    limits = {"lag_bytes": 200_000, "tail_bytes": 1000}
    fleet.config([fleet.counting("say('x' * 50_000)")] * 12, rewards={"correct": {"fn": "r.py:f"}}, limits=limits)
    fleet.workers()
    fleet.run("submit", "run.toml", "--wait", code=1)
    client = fleet.redis.client
    assert sum(client.memory_usage(key, samples=0) for key in client.scan_iter()) < 700_000, "the traces are 2,000,000"
    fleet.write("mended", "1")
    fleet.run("retry", "run")
    assert ([trace["reward"] for trace in fleet.finished().values()], fleet.launches) == ([1] * 12, 12)

    shutil.copytree(fleet.path / "runs", fleet.path / "old")
    (fleet.path / "old/run/traces.jsonl").write_text("")
    assert "has continued in" in fleet.run("submit", "run.toml", "--resume", "old/run", code=2).stderr


@pytest.mark.slow
def test_the_folder_resumes_a_run_on_an_empty_redis_and_wins_over_a_full_one(fleet):
    fleet.config([fleet.counting()] * 3 + [fleet.counting("os._exit(1)")])
    fleet.workers()
    fleet.run("submit", "run.toml", "--wait", code=1)
    path = fleet.path / "runs/run/traces.jsonl"
    for lost in ("0-0", "1-0"):
        path.write_text("".join(line for line in path.read_text().splitlines(True) if f'"id":"{lost}"' not in line))
        assert "reusing 3 results" in fleet.run("submit", "run.toml", "--resume", "runs/run", "--wait", code=1).stdout
        assert (len(fleet.traces()), fleet.status()["scored"], fleet.status()["errors"]) == (4, 3, 1)
        fleet.redis.client.flushall()
    assert fleet.launches == 6
    fleet.run("submit", "run.toml", "--wait", code=1)
    assert fleet.traces()["0-0"]["rollout"]["run_uid"] != fleet.traces("run.1")["0-0"]["rollout"]["run_uid"]


def test_run_on_a_shared_redis_serves_its_own_run_only_and_keeps_its_folder(fleet):
    fleet.config([fleet.counting()], name="other")
    fleet.run("submit", "other.toml")
    fleet.worker("sink", "--out", "elsewhere")
    fleet.config([OK] * 3)
    fleet.run("run", "run.toml")
    assert (len(fleet.traces()), fleet.launches, (fleet.path / "elsewhere/run").exists()) == (3, 0, False)
    shutil.rmtree(fleet.path / "runs")
    fleet.run("run", "run.toml")
    assert len(fleet.traces()) == 3


@pytest.mark.slow
def test_sigterm_drains_then_hands_back_without_spending_a_retry(fleet):
    stuck = fleet.counting(f"os.path.exists({str(fleet.path / 'later')!r}) or until_cancelled(); say('ok')")
    fleet.config([fleet.gated(), stuck, fleet.counting()], agent={"retries": {"max_retries": 0}})
    fleet.run("submit", "run.toml")
    first = fleet.worker("session", "--concurrency", 2, "--drain", 3, lease=600)
    wait_for(lambda: fleet.launches == 2)
    first.terminate()
    first.wait_to_say("Draining")
    fleet.open_gate()
    assert (first.finish(), fleet.launches, fleet.status()["backlog"]["scorer"]) == (0, 2, 1)

    second = fleet.worker("session", "--concurrency", 1, "--drain", 600, lease=600)
    wait_for(lambda: fleet.launches == 3)
    second.terminate()
    second.wait_to_say("Draining")
    second.send_signal(signal.SIGINT)
    assert (second.finish(), fleet.status()["running"]) == (0, 0)

    fleet.write("later", "")
    fleet.workers()
    results = {
        key: (trace["reward"], trace["rollout"]["attempt"], trace["errors"]) for key, trace in fleet.finished().items()
    }
    assert results == {"0-0": (1, 1, []), "1-0": (1, 3, []), "2-0": (1, 1, [])}


def test_logs_carry_ids_and_every_worker_serves_metrics(fleet):
    fleet.config([OK, "print('\\x1b[31m', file=sys.stderr); os._exit(1)"])
    session = fleet.worker("session", "--metrics-port", 0)
    scorer, sink = (fleet.worker(stage, "--metrics-port", 0, "--log-format", "json") for stage in ("scorer", "sink"))
    fleet.run("submit", "run.toml", "--wait", code=1)
    assert "warning session run=run rollout=1-0 Attempt 1: AgentCrashed" in session.output
    assert "\x1b" not in session.output
    records = [json.loads(line) for line in scorer.output.splitlines()]
    assert {(record["run"], record["rollout"]) for record in records if "run" in record} == {
        ("run", "0-0"),
        ("run", "1-0"),
    }
    for worker, expected in (
        (session, 'rollstream_handled_total{outcome="completed",stage="session"} 2.0'),
        (scorer, 'rollstream_handled_total{outcome="error",stage="scorer"} 1.0'),
        (sink, 'rollstream_handled_total{outcome="written",stage="sink"} 2.0'),
    ):
        with urllib.request.urlopen(re.search(r"http://\S+/metrics", worker.output)[0]) as response:
            assert expected in response.read().decode()


def test_workers_export_the_backlog_and_are_not_ready_while_redis_is_away(fleet):
    def get(path):
        with contextlib.closing(http.client.HTTPConnection(re.search(r"http://(\S+)/", worker.output)[1])) as server:
            server.request("GET", path)
            return (answer := server.getresponse()).status, answer.read().decode()

    fleet.config([fleet.gated()] * 5)
    fleet.run("submit", "run.toml")
    worker = fleet.worker("session", "--metrics-port", 0, "--concurrency", 2)
    wait_for(lambda: fleet.launches == 2)
    assert 'rollstream_backlog{queue="rollouts",stage="session"} 3.0' in get("/metrics")[1]
    assert get("/readyz") == (200, "ok")
    fleet.redis.process.send_signal(signal.SIGSTOP)
    try:
        assert (get("/readyz")[0], get("/healthz")[0], "rollstream_backlog" in get("/metrics")[1]) == (503, 200, False)
    finally:
        fleet.redis.process.send_signal(signal.SIGCONT)
