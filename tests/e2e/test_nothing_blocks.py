"""A bad record or config, a full disk or a full Redis affects only what it must, and says so."""

import json
import resource
import signal
import subprocess

import pytest

from rollstream.configs import UsageError
from rollstream.pipeline import Feed, Run, read_episodes

from ..support.feeds import config, task
from ..support.world import ROLLSTREAM, wait_for

OK = "say('ok')"
DEEP = json.loads("[" * 250 + "]" * 250)


def test_a_row_that_is_nested_too_deeply_is_refused_at_submit(fleet):
    seat = {"model": "m", "client": {"base_url": "http://127.0.0.1:9/v1"}}
    with Run(config(env={"agent": seat}), redis=fleet.redis.url) as run:
        with pytest.raises(UsageError, match="nested too deeply"):
            run.submit(task() | {"deep": DEEP})
        with pytest.raises(UsageError, match="nested too deeply"):
            run.submit(task(), sampling={"deep": DEEP})
        assert run.status()["total"] == 0


def test_no_record_blocks_a_feed_a_resume_or_an_export(fleet):
    fleet.config(["os._exit(1)", OK], feeds=["reader"])
    fleet.run("run", "run.toml", code=1)
    # An earlier release took such a row, and stored it with an error.
    traces = fleet.traces()
    traces["0-0"]["task"]["data"]["deep"] = DEEP
    fleet.write("runs/run/traces.jsonl", "".join(json.dumps(trace) + "\n" for trace in traces.values()))
    traces["0-0"]["rollout"]["id"] = "deep-0"
    for line in ("{not JSON", '{"version": 3}', json.dumps(traces["0-0"])):
        fleet.redis.client.xadd("rollstream:run:traces", {"rollout": "deep-0", "trace": line})
    with Feed("run", "reader", redis=fleet.redis.url) as feed:
        assert sorted(trace.rollout.id for trace in feed.traces(9)) == ["0-0", "1-0", "deep-0"]
        feed.ack()
    assert fleet.status()["feeds"][0]["unacknowledged"] == 0
    assert "reusing 2 results" in fleet.run("run", "run.toml", code=1).stderr
    assert DEEP in [it.task.data.row().get("deep") for it in read_episodes(fleet.path / "runs/run")]
    for kind in ("verifiers", "messages", "atif", "parquet"):
        fleet.run("export", "runs/run", "--format", kind, "--out", kind)


def test_a_config_that_workers_cannot_read_leaves_only_its_own_run_waiting(fleet):
    fleet.config([fleet.counting()] * 10, name="newer")
    fleet.config([OK])
    fleet.run("submit", "newer.toml")
    spec = json.loads(readable := fleet.redis.client.hget("rollstream:newer:run", "spec"))
    spec["config"]["key_of_a_later_release"] = 1
    fleet.redis.client.hset("rollstream:newer:run", "spec", json.dumps(spec))
    workers = fleet.workers()
    fleet.run("submit", "run.toml", "--wait")
    wait_for(lambda: "session and sink workers cannot read the run's config" in str(fleet.status("newer")["notes"]))
    assert (fleet.status("newer")["queued"], workers[2].output.count("key_of_a_later_release")) == (10, 1)
    fleet.redis.client.hset("rollstream:newer:run", mapping={"spec": readable, "spec_version": 2})
    assert [(it["reward"], it["errors"]) for it in fleet.finished("newer").values()] == [(1, [])] * 10


@pytest.mark.slow
def test_ctrl_c_over_a_disk_that_takes_no_more_keeps_the_results_for_the_resume(project):
    project.env["ROLLSTREAM_CACHE"] = str(project.path / "cache")
    project.config([project.gated("say('ok' + ' ' * 20_000)")] * 4)
    running = project.start("run", "run.toml")
    wait_for(lambda: project.launches == 4)
    resource.prlimit(running.pid, resource.RLIMIT_FSIZE, (10_000, resource.RLIM_INFINITY))
    project.open_gate()
    running.wait_to_say("a kill loses them")
    running.send_signal(signal.SIGINT)
    running.wait_to_say("4 results can be neither stored nor set aside")
    # The sink can no longer get at the folder, but the cache takes files again.
    (project.path / "runs/run/traces.jsonl").rename(project.path / "traces.jsonl")
    (project.path / "runs/run/traces.jsonl").mkdir()
    resource.prlimit(running.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    running.send_signal(signal.SIGINT)
    assert (running.finish(), "4 results could not be stored. They are kept in" in running.output) == (130, True)
    (project.path / "runs/run/traces.jsonl").rmdir()
    assert "reusing 4 results" in project.run("run", "run.toml").stderr
    assert (project.launches, len(project.traces()), list((project.path / "cache/unsaved").iterdir())) == (4, 4, [])


@pytest.mark.slow
def test_ctrl_c_says_how_many_finished_rollouts_it_drops_unscored(project):
    project.write("reward.py", "import time\n\ndef slow(trace):\n    time.sleep(trace.last_reply == 'ok' and 600)\n")
    project.config([OK], rewards={"correct": {"fn": "reward.py:slow"}})
    running = project.start("run", "run.toml")
    wait_for(lambda: (project.path / "runs/run/traces.jsonl").exists())
    wait_for(lambda: 'scorer": 1' in project.run("status", "runs/run", "--json").stdout)
    running.send_signal(signal.SIGINT)
    running.wait_to_say("Waiting for 1 finished rollouts")
    running.send_signal(signal.SIGINT)
    assert (running.finish(), "1 finished rollouts were not scored" in running.output) == (130, True)


@pytest.mark.parametrize(("stdout_too", "status"), [(False, 0), (True, 2)])
def test_a_log_on_a_full_disk_does_not_end_a_run(project, stdout_too, status):
    project.config([OK])
    with open("/dev/full", "w") as full:  # noqa: PTH123
        stdout = full if stdout_too else subprocess.PIPE
        done = subprocess.run([ROLLSTREAM, "run", "run.toml"], cwd=project.path, stdout=stdout, stderr=full)
    assert (done.returncode, len(project.traces())) == (status, 1)


@pytest.mark.slow
@pytest.mark.parametrize("command", [["submit", "--wait"], ["run"]], ids=" ".join)
def test_a_full_redis_frees_a_finished_run_for_the_next(fleet, command):
    fleet.redis.client.config_set("maxmemory", "16mb")
    if "submit" in command:
        fleet.worker("session", "--concurrency", 2)
        fleet.workers("scorer", "sink")
    for name in ("first", "second", "third"):
        fleet.config([{"prompt": OK, "answer": "ok", "ballast": "x" * 900_000}] * 16, name, concurrency=2)
        assert "16 scored" in fleet.run(*command, f"{name}.toml").stdout


@pytest.mark.slow
def test_a_failing_task_set_larger_than_redis_goes_through_and_can_be_retried(fleet):
    fleet.redis.client.config_set("maxmemory", "24mb")
    code = f"os.path.exists({str(fleet.path / 'mended')!r}) or os._exit(1); {OK}"
    fleet.config([{"prompt": code, "answer": "ok", "ballast": "x" * 250_000}] * 150)
    producer = fleet.start("submit", "run.toml", "--wait")
    producer.wait_to_say("is full; raise its maxmemory, or wait for the end of the unfinished rollouts of run")
    assert "Redis is full" in str(fleet.status()["notes"])
    fleet.worker("session", "--concurrency", 4)
    fleet.workers("scorer", "sink")
    assert (producer.finish(), "150 errors" in producer.output) == (1, True)
    fleet.write("mended", "")
    assert "submit the config again" in fleet.run("retry", "run").stderr
    fleet.run("cancel", "run")
    assert all(trace["task"]["hash"] for trace in fleet.finished().values())
    fleet.run("retry", "run")
    assert "submit the config again" in str(fleet.status()["notes"])
    assert "150 scored" in fleet.run("submit", "run.toml", "--wait").stdout


def test_forget_frees_a_run_only_when_nothing_in_it_is_still_needed(fleet):
    fleet.config([fleet.gated()], feeds=["reader"])
    *_, sink = fleet.workers()
    fleet.run("submit", "run.toml")
    assert "rollstream cancel run" in fleet.run("forget", "run", code=2).stderr
    fleet.open_gate()
    traces = fleet.finished()
    assert "rollstream drop run reader" in fleet.run("forget", "run", code=2).stderr
    fleet.run("drop", "run", "reader")
    assert "runs/run" in fleet.run("forget", "run").stdout
    assert (fleet.redis.client.keys("rollstream:run:*"), fleet.traces(), "lost" in sink.output) == ([], traces, False)
    assert "has no run 'run'" in fleet.run("forget", "run", code=2).stderr
