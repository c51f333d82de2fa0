"""Each feature of Harbor's format, on each runtime that has it, and beside Harbor itself."""

import json
import shutil
import subprocess

import pytest

from rollstream.pipeline.tasks.compose.variables import Variables, escaped

from ..support import harbor_features as features
from ..support.engines import HOST_ADDRESS, PATH
from ..support.harbor import BWRAP, ORACLE, config
from ..support.images import BASE, base_archive
from ..support.redis_server import free_port
from ..support.sites import serve
from ..support.world import ROOT, program, require, wait_for

IDLE = {"id": "command", "command": ["true"]}


def rewards(project, runtime, harness, name, **changes):
    """Return the rewards by task, and what to show if they are wrong."""
    config(project, runtime, harness, concurrency=4, **changes)
    project.run("run", "run.toml", "--name", name, patience=600)
    traces = {trace["task"]["key"]: trace for trace in project.traces(name).values()}
    shown = {key: (trace["root_reply"], trace["info"], trace["errors"]) for key, trace in traces.items()}
    assert not any(trace["errors"] or "teardown_errors" in trace["info"] for trace in traces.values()), shown
    return {key: trace["reward"] for key, trace in traces.items()}, json.dumps(shown, indent=1)


def check_oracle_and_idle(project, runtime, tasks, **changes):
    features.write(project, tasks)
    # The oracle ignores a task's MCP servers, and the idle agent's `cat` answers a request with the request.
    for harness, name, reward in ((ORACLE, "oracle", 1), (IDLE, "idle", 0)):
        got, shown = rewards(project, runtime, harness, name, **changes)
        assert got == dict.fromkeys(tasks, reward), shown


def test_on_bwrap_the_oracle_scores_one_and_an_idle_agent_zero(project):
    serve(project, ["127.0.0.2", "127.0.0.3"], port := free_port())
    tasks = features.ON_ANY_RUNTIME | features.with_an_allowlist(port)
    check_oracle_and_idle(project, BWRAP, tasks, taskset={"allow_host": ["network"]})
    oracle, idle = project.traces("oracle"), project.traces("idle")
    assert oracle["allowlist-0"]["info"]["refused_hosts"] == ["127.0.0.3", "127.0.0.2"]
    separate = oracle["separate-verifier-0"]["info"]
    assert separate["artifacts"]["/app/out/deep/b"] == {"size": 2, "text": "x\n"}
    assert [it["command"] for it in separate["verify"]["failed_collect"]] == ["exit 1"]
    assert [turn["prompt"] for turn in oracle["steps-0"]["turns"]] == ["Do one.", "Do two."]
    assert [(it["name"], it["gate"]) for it in idle["steps-0"]["info"]["steps"]] == [("one", "reward is 0, below 1")]


def test_on_an_engine_the_oracle_scores_one_and_an_idle_agent_zero(project, engine):
    serve(project, ["127.0.0.2", "127.0.0.3"], port := free_port())
    serve(project, [HOST_ADDRESS], port, engine.enter)
    tasks = features.ON_ANY_RUNTIME | features.WITH_COMPOSE | features.with_an_allowlist(port)
    tasks |= features.with_networks(f"http://{HOST_ADDRESS}:{port}/")
    check_oracle_and_idle(project, {"type": engine.name}, tasks, taskset={"allow_host": ["network"]})
    assert (project.path / "tasks/services/environment/given/note").read_text() == "noted\n"
    assert "store:/tmp/seen/order" in project.traces("oracle")["services-0"]["info"]["artifacts"]


@pytest.mark.parametrize("engine", [pytest.param("docker", marks=pytest.mark.slow)], indirect=True)
def test_harbor_itself_gives_the_same_rewards(project, engine):
    """Harbor changes networks with an image from a registry, so the tasks that need that are left out."""
    harbor = require(shutil.which(ROOT / ".venv-harbor/bin/harbor"), "make test-slow")
    engine("import", "-", image := f"{BASE}-bash", input=base_archive(bash=program("bash"), tar=program("tar")))
    # Harbor no longer sets the variables of the log folders that older compose files mount.
    tasks = features.ON_ANY_RUNTIME | {"services": features.WITH_COMPOSE["services"]}
    tasks = {name: {path: text.replace(BASE, image) for path, text in files.items()} for name, files in tasks.items()}
    features.write(project, tasks)
    env = engine.env | {"HOME": str(project.path / "home"), "DOCKER_BUILDKIT": "0", "HARBOR_TELEMETRY": "0"}
    for harness, agent, reward in ((ORACLE, "oracle", 1), (IDLE, "nop", 0)):
        ours, _ = rewards(project, {"type": "docker"}, harness, agent)
        argv = [program("unshare"), "--net", harbor, "run", "--path", "tasks", "--agent", agent, "--job-name", agent]
        done = subprocess.run(argv, cwd=project.path, env=env, capture_output=True, text=True, check=False)
        results = [json.loads(path.read_text()) for path in project.path.glob(f"jobs/{agent}/*/result.json")]
        theirs = {it["task_name"]: (it["verifier_result"] or {}).get("rewards", {}).get("reward") for it in results}
        assert theirs == ours == dict.fromkeys(tasks, reward), (done.stderr, [it["exception_info"] for it in results])


def test_each_rollout_has_its_own_project_and_nothing_is_left_after_a_kill(fleet, engine):
    waiting = "hostname > /shared/$(hostname); sleep 600"
    features.write(fleet, {"services": features.WITH_COMPOSE["services"] | {"instruction.md": waiting}})
    config(fleet, {"type": engine.name}, rollouts=2)
    fleet.run("submit", "run.toml")
    worker = fleet.worker("session")
    wait_for(lambda: len(fleet.events("turn.started")) == 2, "both agents")
    stores = [name for name in engine.leftovers() if name.endswith("-store")]
    assert len(stores) == 2
    for store in stores:
        assert len(wait_for(lambda store=store: engine("exec", store, "ls", "/inbox")).split()) == 1
    assert sum(name.endswith("_default") for name in engine.leftovers()) == 2
    worker.kill()
    wait_for(lambda: not engine.leftovers(), "the projects to be removed")


def test_a_service_that_fails_and_a_gpu_that_is_missing_are_errors_that_say_why(project, engine):
    db = {"image": BASE, "command": "sh -c 'echo no licence; exit 3'", "healthcheck": {"test": "false"}}
    compose = json.dumps({"services": {"db": db, "main": {"depends_on": {"db": {"condition": "service_healthy"}}}}})
    broken = features.feature("", "true", **{"environment/docker-compose.yaml": compose})
    features.write(project, {"broken": broken, "gpu": features.feature("environment.gpus = 64", "true")})
    config(project, {"type": engine.name}, ORACLE, env={"agent": {"retries": {"max_retries": 0}}})
    project.run("run", "run.toml", code=1)
    errors = {name: trace["errors"][-1] for name, trace in project.traces().items()}
    assert (errors["broken-0"]["type"], errors["gpu-0"]["type"]) == ("BoxError", "NotInstalled"), errors
    assert "no licence" in errors["broken-0"]["message"]
    assert "the task needs GPUs" in errors["gpu-0"]["message"]


@pytest.mark.slow
def test_variables_are_filled_in_as_compose_does(project):
    compose = require(shutil.which("docker-compose", path=PATH), "docker-compose on PATH")
    texts = ["$SET-$NONE", "$$SET $$$SET", "a$ $1 $", "${NONE:-${EMPTY:-${SET}}}}", "${NONE:-{a}}", "${SET:?why}"]
    texts += [f"${{{name}{sign}x}}" for name in ("SET", "EMPTY", "NONE") for sign in ("-", ":-", "+", ":+")]
    project.write("compose.yaml", json.dumps({"services": {"a": {"image": "a", "command": texts}}}))
    values = {"SET": "set", "EMPTY": ""}
    theirs = subprocess.check_output([compose, "config", "--format=json"], cwd=project.path, env=values)
    assert json.loads(theirs)["services"]["a"]["command"] == escaped(Variables(values).fill(texts))
