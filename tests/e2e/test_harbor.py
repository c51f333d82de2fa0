"""Running Harbor tasks, and `rollstream debug`."""

import json
import os
import pty
import shutil
import subprocess
import threading

import pytest

from rollstream.configs import UsageError

from ..support.harbor import BWRAP, ORACLE, SHELL, config, plan, task
from ..support.model import bash_call
from ..support.project import toml
from ..support.world import PATIENCE, ROLLSTREAM, ROOT, program, require

TASKS = ROOT / "tests/fixtures/harbor"


@pytest.mark.slow
def test_harbor_itself_takes_our_tasks_as_valid_and_reads_the_same_instruction(project):
    python = require(shutil.which(ROOT / ".venv-harbor/bin/python"), "make test-slow")
    code = (
        "import json, sys; from harbor.models.task.task import Task;"
        "print(json.dumps([[Task.is_valid_dir(path), Task(path).instruction] for path in sys.argv[1:]]))"
    )
    said = subprocess.check_output([python, "-c", code, *sorted(TASKS.iterdir())], env={"HOME": project.path})
    assert json.loads(said) == [[True, it.info.data.prompt] for it in plan(project, path=TASKS).tasks]


def test_the_oracle_scores_one_and_doing_nothing_scores_zero(project, isolated):
    program("busybox")
    config(project, isolated, ORACLE, TASKS)
    warned = "the host's programs are used instead" in project.run("run", "run.toml").stderr
    assert warned == (isolated == BWRAP)
    traces = project.traces()
    assert {name: trace["reward"] for name, trace in traces.items()} == {"server-0": 1, "total-0": 1}
    total = traces["total-0"]
    assert (total["task"]["key"], total["task"]["data"]["difficulty"], total["metrics"]) == (
        "total",
        "easy",
        {"files": 2},
    )
    assert (total["turns"][0]["prompt"][:13], total["info"]["verify"]["exit_code"]) == ("Write the sum", 3)
    assert total["agent"]["runtime"]["workdir"] == "/app"
    project.run(
        "run", "run.toml", "--name", "idle", "--env.agent.harness", toml({"id": "command", "command": ["true"]})
    )
    assert [trace["reward"] for trace in project.traces("idle").values()] == [0, 0]
    project.run("run", "run.toml", "--name", "ended", "--taskset.verify.keep_processes", "false", "--taskset.limit", 1)
    assert project.traces("ended")["server-0"]["reward"] == 0


@pytest.mark.slow
def test_64_rollouts_at_once_each_have_their_own_tests_and_logs(project, model, isolated):
    everyone = threading.Barrier(64, timeout=3 * PATIENCE)

    def answer(request):
        if request["messages"][-1]["role"] == "tool":
            everyone.wait()
            return "done"
        return bash_call(request["messages"][-1]["content"])

    model.answer = answer
    for number in range(64):
        test = f'[ "$(ls /tests /logs/agent | xargs)" = "/logs/agent: {number} /tests: only-{number} test.sh" ] &&'
        files = {f"tests/only-{number}": ""}
        task(project, number, f"{test} echo {number} > /logs/verifier/reward.txt", f"touch /logs/agent/{number}",
             "environment.network_mode = 'no-network'", **files)  # fmt: skip
    config(project, isolated, {"id": "bash"}, concurrency=64, env={"agent": model.seat})
    project.run("run", "run.toml", patience=600)
    assert {name: trace["reward"] for name, trace in project.traces().items()} == {f"{n}-0": n for n in range(64)}


def test_a_verdict_is_what_the_tests_wrote_and_nothing_else_is_a_score(project):
    txt, json_file = "/logs/verifier/reward.txt", "/logs/verifier/reward.json"
    for name, text in {"empty": "", "word": "abc", "nan": "nan", "zero": "0", "half": " 0.5\\n"}.items():
        task(project, name, f"echo the log; printf '{text}' > {txt}")
    task(project, "nothing", "echo the log")
    task(project, "both", f"echo 0 > {txt}; echo '{{\"score\": 1}}' > {json_file}")
    task(project, "bad-json", f'echo the log; echo 1 > {txt}; echo \'{{"reward": "1"}}\' > {json_file}')
    task(project, "pipe", f"echo the log; mkfifo {txt}")
    task(project, "stale", "echo the log", f"echo 1 > {txt}; echo '{{\"reward\": 1}}' > {json_file}")
    task(project, "linked", "echo the log", f"mkdir -p /mine/verifier; rm -r /logs; ln -s /mine /logs; echo 1 > {txt}")
    task(
        project,
        "planted",
        f"ls /tests | wc -l > {txt}",
        "ls /tests /solution && exit 1; mkdir /tests; touch /tests/conftest.py",
    )
    task(project, "slow-agent", instruction="sleep 600", settings="agent.timeout_sec = 0.5")
    task(project, "slow-tests", f"echo 1 > {txt}; sleep 600", settings="verifier.timeout_sec = 0.5")
    config(project)
    project.run("run", "run.toml", code=1)
    traces = {name.removesuffix("-0"): trace for name, trace in project.traces().items()}
    scored = {name: trace["reward"] for name, trace in traces.items() if trace["ok"]}
    assert scored == {"zero": 0, "half": 0.5, "both": 1, "planted": 1, "slow-agent": 1}
    assert traces["slow-agent"]["is_timeout"]
    for name in traces.keys() - scored.keys():
        assert traces[name]["reward"] is None
        assert ("no verdict within" if name == "slow-tests" else "the log") in traces[name]["errors"][-1]["message"]


@pytest.mark.slow
def test_tasks_travel_to_a_fleet_with_only_the_variables_that_the_config_allows(fleet):
    settings = 'environment.env = { A = "plain", B = "${REDIS_URL:-unset}" }\nverifier.env = { KEY = "${JUDGE_KEY}" }'
    verdict = 'echo "{\\"tests\\": ${#KEY}, \\"style\\": 0.25}" > /logs/verifier/reward.json; echo "$KEY"'
    task(fleet, "one", verdict, 'echo "$A $B $KEY"; cat given.txt', settings, **{"environment/given.txt": "given"})
    config(fleet)
    assert "allow that in taskset.forward_env" in fleet.run("submit", "run.toml", code=2).stderr
    config(fleet, taskset={"forward_env": ["JUDGE_KEY"]}, rewards={"mine": {"fn": "verify", "args": {"key": "tests"}}})
    fleet.run("submit", "run.toml")
    shutil.rmtree(fleet.path / "tasks")
    fleet.worker("session", JUDGE_KEY="judge-key-1")
    fleet.workers("scorer", "sink")
    trace = fleet.finished()["one-0"]
    assert (trace["reward"], trace["metrics"], trace["turns"][0]["reply"]) == (
        11,
        {"style": 0.25},
        "plain unset \ngiven",
    )
    assert trace["info"]["verify"]["stdout"] == "[redacted]\n"
    fleet.write("other.toml", 'rewards.mine = { fn = "verify" }')
    fleet.run("replay", "runs/run", "--config", "other.toml", "--out", "again", code=1)
    assert "in args.key, choose from: tests, style" in fleet.traces(out="again")["one-0"]["errors"][-1]["message"]


@pytest.mark.slow
def test_in_a_container_the_tasks_users_and_entrypoint_apply(project, image):
    dockerfile = f'FROM {image}\nCOPY enter /\nENTRYPOINT ["sh", "/enter"]\n'
    files = {"environment/Dockerfile": dockerfile, "environment/enter": 'echo noise; touch /tmp/entered; exec "$@"'}
    settings = (
        "agent.user = 'guest'\n[environment]\nnetwork_mode = 'no-network'\n"
        "healthcheck = { command = 'test -e /tmp/entered', interval_sec = 0.2, retries = 50 }"
    )
    instruction = "id -un > /dev/stdout; pwd; touch /logs/agent/mine ~/mine"
    task(project, "one", "id -un; echo 1 > /logs/verifier/reward.txt", instruction, settings, **files)
    config(project, {"type": "podman"})
    project.run("run", "run.toml")
    trace = project.traces()["one-0"]
    assert (trace["turns"][0]["reply"], trace["info"]["verify"]["stdout"]) == ("guest\n/\n", "root\n")


def test_on_bwrap_copies_land_as_in_docker_and_scripts_run_as_in_harbor(project):
    dockerfile = "FROM a\nARG D=/app\nRUN mkdir $D\nCOPY a.txt $D\nCOPY a.txt /etc\nCOPY a.txt /opt/b.txt\nWORKDIR ${D}"
    test = "# a canary\n#!/bin/bash\necho said; [[ -e /app/a.txt && -e /etc/a.txt && -e /opt/b.txt ]] &&"
    files = {"environment/Dockerfile": dockerfile, "environment/a.txt": "", "solution/solve.sh": "true"}
    test += " grep -c said /logs/verifier/test-stdout.txt > /logs/verifier/reward.txt"
    task(project, "copies", **files, **{"tests/test.sh": test})
    late = {"solution/solve.sh": "#!/bin/sh\nsh -c 'until [ -e /tests ]; do sleep 0.01; done; touch /late'; true"}
    test = "sleep 0.5; ls / | grep -c late > /logs/verifier/reward.txt"
    task(project, "late", test, settings="agent.timeout_sec = 0.3", **late)
    config(project, harness=ORACLE)
    project.run("run", "run.toml")
    assert {name: trace["reward"] for name, trace in project.traces().items()} == {"copies-0": 1, "late-0": 0}


def test_no_mount_shows_a_tasks_tests_or_the_results(project):
    task(project, "one", instruction=f"find {project.path} -name test.sh -o -name run.toml")
    (project.path / "subset").mkdir()
    (project.path / "subset/one").symlink_to("../tasks/one")
    config(project, harness=SHELL | {"mounts": ["{config_dir}"]}, path="subset")
    project.run("run", "run.toml")
    assert project.traces()["one-0"]["turns"][0]["reply"] == f"{project.path}/run.toml\n"
    assert "would show the results" in project.run("run", "run.toml", "--out", ".", code=2).stderr
    with pytest.raises(UsageError, match="would show the tasks"):
        plan(project, harness=SHELL | {"mounts": ["{config_dir}/tasks"]})


def test_debug_runs_a_command_in_the_tasks_box_and_then_verifies(project, isolated):
    config(
        project,
        isolated,
        {"id": "bash"},
        TASKS,
        env={"agent": {"model": "m", "client": {"base_url": "http://none/v1", "api_key_var": "UNSET"}}},
    )
    assert "did you mean 'total'" in project.run("debug", "run.toml", "--task", "totl", code=2).stderr
    result = project.run("debug", "run.toml", "--task", "total", "--", "sh", "-c", "echo 60 > total.txt; pwd", "--name")
    assert (result.stdout, "Reward: 1.0" in result.stderr) == ("/app\n", True)
    [trace] = project.traces("run-debug").values()
    seat = trace["agent"]
    assert (seat["name"], seat["trainable"], seat["runtime"]["type"], trace["reward"]) == (
        "debug",
        False,
        isolated["type"],
        1,
    )
    assert seat["runtime"]["id"]
    project.run("debug", "run.toml", "--task", "total", "--", "false")
    [trace] = project.traces("run-debug").values()
    assert (trace["reward"], trace["info"]["debug"]["exit_code"]) == (0, 1)
    assert trace["info"]["image_cached"] is (None if isolated == BWRAP else True)
    project.run("report", "runs/run-debug")


def test_debug_gives_a_shell_with_a_terminal(project):
    project.config([{"prompt": "p", "files": {"given": ""}}], taskset={"verify": {"command": "test -e typed"}},
                   rewards={"correct": {"fn": "verify"}})  # fmt: skip
    ours, theirs = pty.openpty()
    with subprocess.Popen([ROLLSTREAM, "debug", "run.toml", "--task", "0"], cwd=project.path, stdin=theirs,
                          stdout=theirs, stderr=theirs) as command:  # fmt: skip
        shown = b""
        while not shown.endswith((b"# ", b"$ ")):
            shown += os.read(ours, 4096)
        os.write(ours, b"test -t 0 && mv given typed; exit\r")
        assert command.wait(PATIENCE) == 0
    for descriptor in (ours, theirs):
        os.close(descriptor)
    assert project.traces("run-debug")["0-0"]["reward"] == 1
