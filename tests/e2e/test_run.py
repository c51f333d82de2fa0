"""`rollstream run` and `replay`, as a user types them."""

import contextlib
import json
import os
import pty
import re
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import psutil
import pytest

from ..support.model import Raw, last_text
from ..support.world import ROLLSTREAM, boxes_in, processes_of, program, wait_for

OK = "say('ok')"


def test_the_demo_needs_no_redis_and_says_what_it_is(project):
    tools = project.path / "bin"
    tools.mkdir()
    for name in ("sh", "wc", "awk", "sort", "tail", "uniq", "grep", "ls", "mv"):
        (tools / name).symlink_to(shutil.which(name))
    result = project.run("run", "demo", PATH=str(tools))
    assert "fakeredis" in result.stderr
    assert "scripted" in result.stderr
    assert "20/20, 0 running, 0 errors, mean reward 0.800" in result.stderr
    assert "\x1b" not in result.output
    traces = project.traces("demo")
    assert {trace["task"]["key"] for trace in traces.values() if not trace["reward"]} == {
        "largest-uneven",
        "distinct-mixed",
    }
    assert all(len(trace["turns"]) == 2 and len(trace["calls"]) == 4 for trace in traces.values())
    summary = project.summary("demo")
    assert summary == {
        "rollouts": 20,
        "scored": 20,
        "errors": 0,
        "cancelled": 0,
        "reward": {"mean": 0.8, "stderr": pytest.approx(2 / 15)},
        "pass_at_k": {"1": 0.8, "2": 0.8},
    }


@pytest.mark.slow
def test_a_terminal_gets_a_bar(project):
    project.config([OK] * 3)
    ours, theirs = pty.openpty()
    options = {"cwd": project.path, "env": project.env | {"TERM": "xterm", "COLUMNS": "120"}}
    screen = b""
    with subprocess.Popen([ROLLSTREAM, "run", "run.toml"], stdout=subprocess.DEVNULL, stderr=theirs, **options):
        os.close(theirs)
        with os.fdopen(ours, "rb") as terminal, contextlib.suppress(OSError):
            while data := terminal.read1():
                screen += data
    assert "━" in screen.decode()
    assert "3/3, 0 running, 0 errors, mean reward 1.000" in screen.decode()


def test_the_printed_redis_cli_line_shows_a_live_two_turn_session(project):
    program("redis-cli")
    project.config([{"prompt": "say('first reply'); meta({'n': 1})", "followups": [project.gated()], "answer": "ok"}])
    run = project.start("run", "run.toml")
    wait_for(lambda: project.launches)
    line = re.search(r"Watch: (.*)", run.output)[1]

    def watch():
        return subprocess.run(line, shell=True, capture_output=True, text=True, check=True).stdout

    seen = wait_for(lambda: (text := watch()).count("turn.started") == 2 and text)
    assert "type\nturn.ended\nrollout\n0-0\nattempt\n1\nseq\n6\nturn\n0\ndata\n" in seen
    assert '{"namespace":"ns","index":0,"value":{"n":1}}' in seen
    assert "rollout.completed" not in seen
    assert stat.S_IMODE(Path(line.split()[2]).parent.stat().st_mode) == 0o700
    project.open_gate()
    assert run.finish() == 0


def test_bad_input_is_reported_before_anything_runs(project):
    project.config([project.counting()] * 600 + [{"prompt": "x"}])
    assert (
        "run.jsonl, line 601: rewards.correct needs the column 'answer'"
        in project.run("run", "run.toml", code=2).stderr
    )
    project.config([project.counting()], rewards={"correct": {"fn": "absent.py:f"}})
    assert "rewards.correct.fn: cannot read" in project.run("run", "run.toml", code=2).stderr
    project.config([project.counting()], rewards={"correct": {"fn": "absent_module:f"}})
    assert "No module named 'absent_module'" in project.run("run", "run.toml", code=2).stderr
    assert (project.launches, (project.path / "runs").exists()) == (0, False)


def test_an_outage_is_never_scored(project, model):
    def answer(request):
        text, asked = last_text(request), sum(last_text(other) == last_text(request) for other in model.requests)
        return Raw(429, "slow down", {"Retry-After": "0"}) if text == "0" or (text == "1" and asked <= 2) else "ok"

    model.answer = answer
    project.config([f"say(chat('{n}'))" for n in range(10)], agent=model.seat, gateway={"retries": 2})
    assert "1 x ProviderUnavailable" in project.run("run", "run.toml", code=1).stdout
    summary, traces = project.summary(), project.traces()
    assert (summary["scored"], summary["errors"], summary["reward"]["mean"]) == (9, 1, 1.0)
    assert (traces["0-0"]["reward"], [error["attempt"] for error in traces["0-0"]["errors"]]) == (None, [1, 2, 3])
    assert (traces["1-0"]["rollout"]["attempt"], traces["1-0"]["errors"]) == (1, [])


def test_a_crash_is_an_error_and_only_crashes_give_no_mean(project):
    project.config([project.counting()] * 19 + [project.counting("os._exit(3)")])
    project.run("run", "run.toml", code=1)
    assert (project.summary()["scored"], project.summary()["errors"], project.launches) == (19, 1, 20)
    project.config(["os._exit(3)"] * 20, name="all")
    assert "Mean reward: none" in project.run("run", "all.toml", "--fail-under", 0.5, code=1).stdout
    assert (project.summary("all")["errors"], project.summary("all")["reward"]["mean"]) == (20, None)


@pytest.mark.slow
def test_a_bad_key_stops_the_run_early_and_it_goes_on_once_mended(project, model):
    model.answer = lambda _: Raw(401, "no such key")
    project.config(["say(chat('ok'))"] * 40, agent=model.seat, concurrency=2)
    assert (
        "Stopped early, since every rollout failed in the same way: the provider answered 401: no such key"
        in project.run("run", "run.toml", code=1).stderr
    )
    summary = project.summary()
    assert len(model.requests) == summary["errors"] == 40 - summary["cancelled"] <= 7
    model.answer = last_text
    project.run("run", "run.toml", "--retry-errors", "--concurrency", 8)
    assert project.summary()["scored"] == 40


@pytest.mark.slow
def test_one_refusal_of_every_first_call_stops_the_run_early_and_it_goes_on_once_mended(project, model):
    model.answer = lambda _: Raw(400, f"this model takes no tools (request {len(model.requests)})")
    project.config(["say(chat('ok'))"] * 30, agent=model.seat, concurrency=2)
    reason = "Stopped early, since every rollout failed in the same way: the provider answered 400: this model takes no"
    assert reason in project.run("run", "run.toml", code=1).stderr
    assert len(model.requests) == project.summary()["errors"] == 30 - project.summary()["cancelled"] <= 7
    model.answer = last_text
    project.run("run", "run.toml", "--retry-errors", "--concurrency", 8)
    assert project.summary()["scored"] == 30


def test_a_run_without_rewards_has_traces_and_no_mean(project):
    project.config([OK], rewards=None)
    assert (
        "1 rollout of 1 task; 1 scored, 0 errors, 0 cancelled\nMean reward: none"
        in project.run("run", "run.toml").stdout
    )


def test_fail_under(project):
    project.config([OK, "say('no')"])
    project.run("run", "run.toml", "--fail-under", 0.6, code=3)
    project.run("run", "run.toml", "--fail-under", 0.5)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_records_no_result_leaves_nothing_and_resumes(project, scratch, number):
    project.config([project.counting()] * 3 + [project.gated()] * 3)
    run = project.start("run", "run.toml")
    wait_for(lambda: project.launches == 6 and len(project.traces()) == 3)
    assert "another rollstream is using" in project.run("run", "run.toml", code=2).stderr
    run.send_signal(number)
    assert run.finish() == (130 if number == signal.SIGINT else -9)
    wait_for(lambda: not boxes_in(scratch) and not processes_of(project.path))
    before = project.traces()
    assert (len(before), "Traceback" in run.output) == (3, False)
    project.open_gate()
    assert "reusing 3 results" in project.run("run", "run.toml").stderr
    assert (project.launches, project.summary()["scored"]) == (9, 6)
    assert before.items() <= project.traces().items()


@pytest.mark.slow
def test_status_finds_a_run_whose_folder_is_removed_and_says_so(project):
    project.config([project.counting(), project.gated()])
    run = project.start("run", "run.toml")
    wait_for(lambda: project.launches == 2 and len(project.traces()) == 1)
    shutil.move(project.path / "runs/run", project.path / "elsewhere")
    project.open_gate()
    wait_for(lambda: "the folder has been removed" in project.run("status", "run").stdout)
    shutil.move(project.path / "elsewhere", project.path / "runs/run")
    assert (run.finish(), len(project.traces())) == (0, 2)


def test_resume_refuses_what_would_change_a_score_and_names_it(project, model):
    project.write("r.py", "def f(trace): return 1")
    project.config([OK, OK], agent=model.seat, rewards={"own": {"fn": "r.py:f"}})
    project.run("run", "run.toml")
    before = (project.path / "runs/run/traces.jsonl").read_bytes()
    changes = ["--env.agent.model", "other", "--env.agent.sampling.temperature", 1, "--env.agent.timeout.rollout", 5]
    changes += ["--env.agent.harness.env.A", "b", "--rewards.correct.weight", 2, "--taskset.limit", 1]
    project.write("r.py", "def f(trace): return 0")
    project.write("run.jsonl", json.dumps({"prompt": "edited", "answer": "ok"}))
    message = project.run("run", "run.toml", *changes, code=2).stderr
    for expected in (
        'env.agent.model: "test-model" is now "other"',
        "sampling.temperature: unset is now 1.0",
        "timeout.rollout",
        "harness.env.A",
        "rewards.correct.weight",
        "rewards.own: its file was edited",
        "task '0' was edited",
        "task '1' was removed",
        "--fresh",
    ):
        assert expected in message
    assert (project.path / "runs/run/traces.jsonl").read_bytes() == before
    project.run("run", "run.toml", "--fresh", code=1)
    assert (project.path / "runs/run.1/traces.jsonl").read_bytes() == before
    assert project.traces()["0-0"]["rollout"]["run_uid"] != project.traces("run.1")["0-0"]["rollout"]["run_uid"]


@pytest.mark.slow
def test_resume_allows_another_place_endpoint_and_concurrency_and_more_work(project, model):
    seat = model.seat | {"harness": {"env": {"HERE": "{config_dir}"}}}
    project.config([project.counting()] * 3, agent=seat)
    assert "2 scored rollouts never called the model" in project.run("run", "run.toml", "--taskset.limit", 2).stdout
    for name in ("run.toml", "run.jsonl"):
        project.write(f"moved/{name}", (project.path / name).read_text())
    changes = ["--concurrency", 1, "--rollouts", 2, "--env.agent.retries.max_retries", 0]
    changes += ["--env.agent.client.base_url", "http://127.0.0.1:1/v1", "--out", "../runs"]
    assert "reusing 2 results" in project.run("run", "run.toml", *changes, cwd=project.path / "moved").stderr
    assert (project.launches, len(project.traces()), project.summary()["scored"]) == (6, 6, 6)


def test_resume_runs_again_only_a_line_that_is_torn_or_deleted(project):
    project.config([project.counting()] * 4)
    project.run("run", "run.toml")
    path = project.path / "runs/run/traces.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(lines[0] + lines[2] + lines[3][:100])
    project.run("run", "run.toml")
    assert (project.launches, len(project.traces())) == (6, 4)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n").rstrip())
    assert "reusing 4 results" in project.run("run", "run.toml").stderr


FLAKY_REWARD = (
    "import os\ndef f(trace):\n    assert trace.last_reply == 'ok' or os.path.exists('mended')\n    return 1\n"
)


@pytest.mark.slow
def test_retry_errors_rescores_finished_work_and_reruns_only_the_rest(project):
    project.write("r.py", FLAKY_REWARD)
    crash_once = f"os.path.exists({str(project.path / 'mended')!r}) or os._exit(3); say('ok')"
    project.config(
        [project.counting(code) for code in (OK, "say('odd')", crash_once)], rewards={"correct": {"fn": "r.py:f"}}
    )
    project.run("run", "run.toml", code=1)
    project.write("mended", "")
    project.run("run", "run.toml", code=1)
    assert project.launches == 3
    project.run("run", "run.toml", "--retry-errors")
    assert project.launches == 4
    history = {
        key: (trace["rollout"]["revision"], [error["type"] for error in trace["errors"]])
        for key, trace in project.traces().items()
    }
    assert history == {"0-0": (1, []), "1-0": (2, ["AssertionError"]), "2-0": (2, ["AgentCrashed"])}


@pytest.mark.slow
def test_workers_share_the_concurrency_over_processes(project, scratch):
    program("redis-server")
    project.config([project.gated("say('ok'); meta(os.getcwd().split('/')[-3])")] * 4, concurrency=4)
    run = project.start("run", "run.toml", "--workers", 2)
    wait_for(lambda: project.launches == 4)
    project.open_gate()
    assert run.finish() == 0, run.output
    assert len({trace["info"]["acp_meta"]["ns"][0] for trace in project.traces().values()}) == 2


@pytest.mark.slow
def test_replay_scores_again_from_the_folder_alone(project):
    project.write("r.py", FLAKY_REWARD)
    project.config(
        [project.counting(code) for code in (OK, "say('odd ok')", "os._exit(3)")], rewards={"correct": {"fn": "r.py:f"}}
    )
    project.run("run", "run.toml", code=1)
    original = (project.path / "runs/run/traces.jsonl").read_bytes()
    for name in ("r.py", "run.toml", "run.jsonl"):
        (project.path / name).unlink()
    project.write("mended", "")

    def rewards(out):
        return [trace["reward"] for _, trace in sorted(project.traces(out=out).items())]

    project.run("replay", "runs/run", "--out", "same", code=1, REDIS_URL="unix:///no/such/socket")
    project.write("new.toml", '[rewards.strict]\nfn = "exact"\nweight = 2\n[metrics.loose]\nfn = "contains"\n')
    project.run("replay", "runs/run", "--config", "new.toml", "--out", "new", code=1)
    assert (rewards("runs"), rewards("same"), rewards("new")) == ([1, None, None], [1, 1, None], [2, 0, None])
    assert project.traces(out="new")["1-0"]["metrics"] == {"loose": 1}
    assert (project.summary(out="new")["reward"]["mean"], project.summary(out="new")["errors"]) == (1, 1)
    compared = project.run("report", "runs/run", "new/run").stdout
    assert all(said in compared for said in ("rewards.strict.fn: unset is now", "its file was removed", "new/run"))
    assert "never overwrites" in project.run("replay", "runs/run", "--out", "runs", "--fresh", code=2).stderr
    assert "add --fresh" in project.run("replay", "runs/run", "--out", "new", code=2).stderr
    project.run("replay", "runs/run", "--out", "new", "--fresh", code=1)
    assert (rewards("new"), (project.path / "new/run.1/traces.jsonl").exists()) == ([1, 1, None], True)
    project.write("bad.toml", '[rewards.r]\nfn = "exact"\nargs = { field = "anser" }\n')
    assert (
        "did you mean 'answer'?"
        in project.run("replay", "runs/run", "--config", "bad.toml", "--out", "bad", code=2).stderr
    )
    assert (list((project.path / "bad").iterdir()), project.launches) == ([], 3)
    assert (project.path / "runs/run/traces.jsonl").read_bytes() == original


@pytest.mark.slow
def test_replay_takes_the_new_configs_folder_and_scoring_timeout(project):
    project.write("r.py", "import time\ndef f(trace):\n    time.sleep(600)")
    project.config([OK], agent={"timeout": {"scoring": 1}}, rewards={"correct": {"fn": "r.py:f"}})
    project.run("run", "run.toml", code=1)
    project.write("new/score", "0.5")
    project.write(
        "new/r.py", "import time\ndef f(_):\n time.sleep(1.2)\n return float(open(__file__[:-4] + 'score').read())"
    )
    project.write("new/c.toml", 'env.agent.timeout.scoring = 60\nrewards.r.fn = "r.py:f"')
    project.run("replay", "runs/run", "--config", "new/c.toml", "--out", "again")
    assert project.summary(out="again")["reward"]["mean"] == 0.5


def test_a_run_whose_own_redis_dies_says_so_and_ends(project):
    program("redis-server")
    project.config([project.gated()])
    run = project.start("run", "run.toml")
    wait_for(lambda: project.launches)
    next(child for child in psutil.Process(run.pid).children() if child.name() == "redis-server").kill()
    assert run.finish() == 2
    assert "the run's own Redis was killed by signal 9" in run.output
