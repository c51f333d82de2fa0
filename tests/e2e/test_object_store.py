"""Runs whose results, and tasks, are in a real S3 server."""

import gzip
import json
import signal
import time

import pytest
from playwright.sync_api import expect

from rollstream.pipeline import read_episodes

from ..support.browser import new_page, start_dashboard
from ..support.project import read_jsonl
from ..support.s3_server import KEY, READER_ID
from ..support.world import wait_for

OK = "say('ok')"
FILES = ["config.json", "rewards/1-reward.py", "summary.json", "traces.jsonl"]


def stored(url):
    return {episode.traces[0].rollout.id: episode.reward for episode in read_episodes(url)}


def stored_count(s3, url):
    return len(stored(url)) if "config.json" in s3.names(url) else 0


def test_a_run_is_interrupted_read_resumed_retried_replayed_and_started_over(s3, project):
    url, out = f"{s3.out}/my évals/run", ("--out", f"{s3.out}/my évals/")
    project.write("reward.py", "def correct(trace):\n    return trace.last_reply == 'ok'\n")
    flaky = project.counting(f"os.path.exists({str(project.path / 'mended')!r}) or os._exit(1); {OK}")
    project.config([project.counting(), flaky, project.gated()], rewards={"correct": {"fn": "reward.py:correct"}})
    running = project.start("run", "run.toml", *out)
    wait_for(lambda: stored_count(s3, url) == 2)
    assert json.loads(project.run("status", url, "--json").stdout)["running"] == 1
    assert "another rollstream is using" in project.run("run", "run.toml", *out, code=2).stderr
    running.send_signal(signal.SIGINT)
    assert (running.finish(), "traces.jsonl" in s3.names(url)) == (130, False)
    assert "1 scored, 1 error" in project.run("report", url).stdout
    assert "AgentCrashed" in project.run("show", url, "--errors").stdout
    assert s3.out in project.run("report", f"{s3.out}/my évals", code=2).stderr.partition("such as")[2]

    project.open_gate()
    assert "reusing 2 results" in project.run("run", "run.toml", *out, code=1).stderr
    project.write("mended", "")
    assert f"Traces: {url}/traces.jsonl" in project.run("run", "run.toml", *out, "--retry-errors").stdout
    traces = s3.traces(url)
    assert (s3.names(url), project.launches, traces["1-0"]["rollout"]["revision"]) == (FILES, 5, 2)
    assert json.loads(s3.read(url, "summary.json"))["scored"] == 3

    project.run("export", url, "--format", "messages", "--out", "messages.jsonl")
    project.run("replay", url, "--out", f"{s3.out}/again")
    assert (len(read_jsonl(project.path / "messages.jsonl")), s3.names(f"{s3.out}/again/run")) == (3, FILES)
    assert "0 tasks got better" in project.run("report", url, f"{s3.out}/again/run").stdout
    assert f"Moved the earlier run to {url}.1" in project.run("run", "run.toml", *out, "--fresh").stderr
    assert (s3.traces(f"{url}.1"), s3.names(url), project.launches) == (traces, FILES, 8)
    assert not list(project.path.glob("s3*"))


@pytest.mark.usefixtures("short_leases")
def test_any_sink_takes_over_and_an_outage_of_the_store_loses_nothing(s3, fleet):
    url, gates = f"{s3.out}/run", [fleet.path / name for name in "abc"]
    fleet.config([OK, *(fleet.counting(f"until({str(gate)!r}); {OK}") for gate in gates)], rollouts=2)
    fleet.workers("session", "scorer")
    frozen = fleet.worker("sink", "--out", s3.out)
    waiting = fleet.start("submit", "run.toml", "--wait")
    wait_for(lambda: stored_count(s3, url) == 2)
    frozen.send_signal(signal.SIGSTOP)
    killed = fleet.worker("sink", "--out", s3.out)
    gates[0].touch()
    wait_for(lambda: len(stored(url)) == 4)
    killed.kill()
    s3.relay.mode = "refusing"
    last = fleet.worker("sink", "--out", s3.out)
    gates[1].touch()
    last.wait_to_say("Nothing is lost")
    wait_for(lambda: fleet.status()["backlog"]["sink"] == 2)
    s3.relay.mode = "open"
    frozen.send_signal(signal.SIGCONT)
    gates[2].touch()
    assert (waiting.finish(), f"Results: {url}" in waiting.output) == (0, True)
    assert ([trace["reward"] for trace in s3.traces(url).values()], fleet.launches) == ([1] * 8, 6)
    fleet.redis.client.flushall()
    assert "reusing 8 results" in fleet.run("submit", "run.toml", "--resume", url, "--wait").stdout


def test_a_bad_bucket_or_key_is_found_before_the_run(s3, fleet):
    fleet.config([fleet.counting()])
    for expected, out, env in (
        ("there is no such bucket", "s3://no-such-bucket/evals", {}),
        ("the secret key is wrong", s3.out, {"AWS_SECRET_ACCESS_KEY": "not-" + KEY}),
        ("the store does not know the key", s3.out, {"AWS_ACCESS_KEY_ID": "nobody"}),
        ("access is denied", s3.out, {"AWS_ACCESS_KEY_ID": READER_ID}),
        ("AWS_PROFILE is not read", s3.out, {"AWS_ACCESS_KEY_ID": "", "AWS_PROFILE": "work"}),
        ("is not of the form s3://BUCKET/PATH", f"s3://id:{KEY}@bucket/evals", {}),
    ):
        for command in (["run", "run.toml"], ["worker", "sink"]):
            output = fleet.run(*command, "--out", out, code=2, **env).output
            assert (expected in output, KEY in output) == (True, False), output
    s3.relay.mode = "refusing"
    assert "check the store" in fleet.run("run", "run.toml", "--out", s3.out, "--dry-run", code=2).stderr
    assert (fleet.launches, s3.names(s3.out)) == (0, [])


def test_many_traces_take_few_requests_and_agents_get_no_key(s3, project):
    agent = {"harness": {"id": "command", "command": ["env"], "metadata": None}}
    project.config(["x"], agent=agent, rollouts=600)
    started = time.monotonic()
    project.run("run", "run.toml", "--out", s3.out)
    assert s3.relay.requests < 100 + 5 * (time.monotonic() - started)
    assert (len(s3.traces(f"{s3.out}/run")), KEY.encode() in s3.read(s3.out, "run/traces.jsonl")) == (600, False)


def test_task_files_come_from_the_store_and_an_edit_is_noticed(s3, project):
    project.env["ROLLSTREAM_CACHE"] = str(project.path / "cache")
    for name in ("set/a.jsonl.gz", "set/b.jsonl.gz", "set/old/c.jsonl.gz"):
        s3.client(s3.out).put(name, gzip.compress(json.dumps({"id": name, "prompt": OK, "answer": "ok"}).encode()))
    project.config([], taskset={"path": f"{s3.out}/set/*.jsonl.gz"})
    project.run("run", "run.toml")
    assert sorted(it["task"]["key"] for it in project.traces().values()) == ["set/a.jsonl.gz", "set/b.jsonl.gz"]
    s3.client(s3.out).put("set/a.jsonl.gz", gzip.compress(b'{"id": "set/a.jsonl.gz", "prompt": "x", "answer": "ok"}'))
    assert "task 'set/a.jsonl.gz' was edited" in project.run("run", "run.toml", code=2).stderr
    for expected, path in (("no object matches", f"{s3.out}/set"), ("no such bucket", "s3://no-such-bucket/t.jsonl")):
        assert expected in project.run("run", "run.toml", "--taskset.path", path, code=2).stderr


def test_the_dashboard_follows_a_run_in_the_store_through_its_merge(s3, project):
    project.config(["say('the first reply')", project.gated()])
    running = project.start("run", "run.toml", "--out", s3.out)
    wait_for(lambda: stored_count(s3, f"{s3.out}/run"))
    with new_page() as page:
        address = start_dashboard(project, s3.out)
        page.goto(f"{address}runs/run/rollouts/0-0")
        expect(page.locator("main")).to_contain_text("the first reply")
        page.goto(f"{address}runs/run")
        project.open_gate()
        assert running.finish() == 0
        expect(page.locator("#table td:first-child")).to_have_count(2, timeout=20_000)
        page.goto(f"{address}runs/run/rollouts/0-0")
        expect(page.locator("main")).to_contain_text("the first reply")


def test_a_sweep_in_a_store_is_resumed_and_reported_by_its_name(project, s3):
    project.config(["say('ok')"], sweep={"env.agent.max_turns": [5, 6]})
    project.run("run", "run.toml", "--out", s3.out)
    result = project.run("run", "run.toml", "--out", s3.out, "--sweep.env.agent.max_turns", "[5, 6, 7]")
    assert "3 runs, 3 rollouts; reusing 2 results" in result.stderr
    board = json.loads(project.run("report", f"{s3.out}/run", "--json", "--html", "page.html").stdout)
    assert [run["scored"] for run in board["runs"]] == [1, 1, 1]
    assert (project.path / "page.html").read_text().count('class="sample"') == 3
