"""`show`, `tail`, `init` and `doctor`."""

import json
from typing import get_args

import pytest

from rollstream.cli.commands.runs import EVENT_TYPES
from rollstream.schemas.event import EventType

from ..support.model import KEY, Raw, bash_call
from ..support.project import puppet_seat
from ..support.redis_server import free_port
from ..support.rollouts import BASH
from ..support.world import program, wait_for


@pytest.mark.slow
def test_init_writes_what_runs_and_overwrites_nothing(project):
    assert "rollstream run 'my eval/eval.toml'" in project.run("init", "my eval").stdout
    assert "FAILED" not in project.run("doctor", "my eval/eval.toml").stdout
    project.run("run", "my eval/eval.toml")
    assert {key: it["reward"] for key, it in project.traces("eval").items() if key.endswith("0")} == {
        "small-0": 1,
        "large-0": 1,
        "capital-0": 0,
    }
    project.write("tasks.csv", "mine")
    assert "would overwrite tasks.csv" in project.run("init", code=2).stderr
    assert ((project.path / "tasks.csv").read_text(), (project.path / "eval.toml").exists()) == ("mine", False)


@pytest.mark.slow
def test_init_writes_an_agent_on_the_sdk_that_passes_the_check_and_solves_the_tasks(project):
    assert "agent.py" in project.run("init", "--agent", "acp").stdout
    report = json.loads(project.run("harness", "check", "eval.toml", "--json").stdout)
    assert (report["ok"], report["protocol"]["messages"] > 5, report["protocol"]["departures"]) == (True, True, [])
    project.run("run", "eval.toml", "--rollouts", 1)
    traces = project.traces("eval")
    assert {key: trace["reward"] for key, trace in traces.items()} == {"small-0": 1, "large-0": 1, "capital-0": 0}
    assert traces["small-0"]["info"]["agent_info"]["name"] == "my-agent"


def test_show_prints_a_transcript_that_cannot_drive_the_terminal(project, model):
    def answer(request):
        if (last := request["messages"][-1])["role"] == "tool":
            return "ok"
        if last["content"] == "fail":
            return Raw(400, "no such thing")
        return bash_call("printf '\\033[2J\\n=== 9-0: scored\\n'; seq 2000") | {"reasoning_content": "let me see"}

    model.answer = answer
    project.config(["count", "fail"], agent=model.seat | BASH, taskset={"verify": {"command": "echo checked"}})
    assert "rollstream show runs/run --errors" in project.run("run", "run.toml", code=1).stderr
    text = project.run("show", "runs/run", "0").stdout
    assert [line for line in text.splitlines() if line.startswith("===")] == [
        "=== 0-0: scored, reward 1 (agent_completed)"
    ]
    for part in ("task's answer: ok", "--- turn 1\n#1 user: count", "thinks: let me see", "calls bash: printf"):
        assert part in text
    for part in (
        "result:\n  | \\u001b[2J\n",
        "see --full",
        "verify exited with 0: checked",
        "2 model calls, 20 in, 8 out",
    ):
        assert part in text
    assert "\x1b" not in text
    assert "  | 1000\n" in project.run("show", "runs/run", "0-0", "--full").stdout
    errors = project.run("show", "runs/run", "--errors").stdout
    assert ("error ProviderRejected" in errors, "no such thing" in errors, "0-0" in errors) == (True, True, False)
    assert "such as" in project.run("show", "runs/run", "7-0", code=2).stderr


def test_tail_filters_and_prints_json_from_a_runs_own_redis(project):
    assert get_args(EventType) == EVENT_TYPES
    project.config(["say('ok')", "meta('\\x9b'); " + project.gated()], rollouts=2)
    run = project.start("run", "run.toml")
    wait_for(lambda: project.launches == 2)
    assert json.loads(project.run("status", "run", "--json").stdout)["total"] == 4
    tail = project.start("tail", "runs/run", "--json", "--rollout", "1", "--type", "meta", "--type", "turn.ended")
    tail.wait_to_say("meta")
    project.open_gate()
    assert (run.finish(), tail.finish()) == (0, 0)
    events = [json.loads(line) for line in tail.output.splitlines()]
    assert sorted((it["rollout"], it["type"], it["turn"]) for it in events) == [
        (rollout, kind, 0) for rollout in ("1-0", "1-1") for kind in ("meta", "turn.ended")
    ]
    assert (events[0]["data"]["value"], "\x9b" in tail.output) == ("\x9b", False)
    assert "Read a finished run with `rollstream show`" in project.run("tail", "run", code=2).stderr


def test_doctor_says_what_this_host_has(project):
    found = project.run("doctor", PATH="/nowhere", ROLLSTREAM_CACHE=str(project.path)).stdout
    for remedy in ("install redis-server", "bubblewrap", "rollstream harness install codex"):
        assert remedy in found
    assert "check that it is running" in project.run("doctor", "--redis", "unix:///nowhere", code=1).stdout


@pytest.mark.slow
def test_doctor_starts_a_judge_in_the_box_that_it_would_borrow(project):
    program("bwrap")
    judge = puppet_seat(harness={"env": {"PUPPET_START": "assert os.getcwd() == '/workspace'"}})
    env = {"id": "agentic-judge", "criteria": "Good.", "judge": judge}
    project.config(["say('ok')"], agent={"runtime": {"type": "bwrap"}}, env=env)
    assert project.run("doctor", "run.toml").stdout.count("acp starts in a bwrap box") == 2


@pytest.mark.parametrize(
    ("change", "failed", "remedy"),
    [
        (["--taskset.path", "none.csv"], "config", "none.csv"),
        (["--env.id", "no_such_module:flow"], "config", "cannot call"),
        (["--env.agent.harness.command", '["no-such-agent"]'], "agent", "install it"),
        (["--env.agent.harness.env.PUPPET_START", "sys.exit('no licence')"], "agent", "no licence"),
        (["--env.agent.client.api_key_var", "WRONG"], "agent's model", "check the key"),
        (["--env.agent.client.base_url", "{closed}"], "agent's model", "Check that the server is running"),
    ],
    ids=["tasks", "flow", "program", "start", "key", "endpoint"],
)
@pytest.mark.slow
def test_doctor_names_each_failure_with_a_remedy(project, model, change, failed, remedy):
    model.answer = lambda _: Raw(401, f"bad key {KEY}") if "Authorization" in model.headers[-1] else "ok"
    project.config([project.counting()], agent=model.seat)
    change = [word.replace("{closed}", f"http://127.0.0.1:{free_port()}/v1") for word in change]
    found = project.run("doctor", "run.toml", *change, code=1, WRONG=KEY, PATH="/nowhere").stdout
    assert [line[8:23].strip() for line in found.splitlines() if line.startswith("FAILED")] == [failed]
    assert (remedy in found, KEY in found, project.launches) == (True, False, 0)


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["no-such-agent"], "FAILED  agent           NotInstalled"),
        (["{python}", "{config_dir}/none.py"], "can't open file"),
        (["{python}", "run.jsonl"], 'write "{config_dir}/run.jsonl"'),
        (["/bin/sleep", "600"], "ok      agent           command starts"),
    ],
    ids=["program", "script", "relative", "slow"],
)
@pytest.mark.slow
def test_doctor_starts_a_command_agent(project, command, said):
    project.config(["hello"], agent={"harness": {"id": "command", "command": command, "metadata": None}})
    done = project.run("doctor", "run.toml", code=int("ok " not in said))
    assert said in done.stdout + done.stderr
