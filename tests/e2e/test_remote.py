"""Runs in remote boxes, through each maker's SDK. The fixture `cloud` fails a test that leaves a box."""

import contextlib
import json
import threading
import time

import psutil
import pytest

from ..support import harbor
from ..support import harbor_features as features
from ..support.clouds import only
from ..support.clouds.cloud import IMAGE
from ..support.director import Director
from ..support.engines import HOST_ADDRESS
from ..support.model import last_text
from ..support.redis_server import free_port
from ..support.sites import serve
from ..support.world import PATIENCE, ask, wait_for

OK = "say('ok')"


def results(traces):
    return {name: (it["reward"], [error["type"] for error in it["errors"]]) for name, it in traces.items()}


def networked(url, port):
    """A task whose network is public at first, only an allowlist for the agent, and public again for the tests."""
    reaches, allowed = f"timeout 1 wget -Y off -qO- {url}", f"wget -qO- http://127.0.0.2:{port}/"
    settings = f"""environment = {{ docker_image = '{IMAGE}', healthcheck = {{ command = '{reaches}' }} }}
        agent = {{ network_mode = 'allowlist', allowed_hosts = ['127.0.0.2'], user = 'guest' }}"""
    solution = f"{reaches} || {{ {allowed} && id -un > /tmp/who; }}"
    files = features.feature(settings, solution, "grep -x guest /tmp/who", reaches)
    return {path: text for path, text in files.items() if not path.startswith("environment/")}


def test_harbor_tasks_get_their_images_users_and_networks(cloud, project):
    serve(project, ["127.0.0.2"], port := free_port())
    serve(project, [HOST_ADDRESS], port, cloud.enter)
    tasks = {"networked": networked(f"http://{HOST_ADDRESS}:{port}/", port)}
    built = {name: features.ON_ANY_RUNTIME[name] for name in ("separate-verifier", "steps")}
    features.write(project, tasks | built | {"services": features.WITH_COMPOSE["services"]})
    taskset = {"allow_host": ["network"], "skip_unsupported": True}
    harbor.config(project, {"type": cloud.name}, harbor.ORACLE, taskset=taskset)
    with cloud.enforcing() if cloud.name == "kubernetes" else contextlib.nullcontext():
        said = project.run("run", "run.toml").output
    assert f"{cloud.name} runs no docker-compose.yaml" in said
    tasks |= {} if cloud.name == "kubernetes" else built
    assert results(project.traces()) == {f"{name}-0": (1, []) for name in tasks}, project.traces()


def test_each_rollout_has_one_result_after_refusals_cuts_a_lost_box_and_a_killed_worker(cloud, fleet, model):
    """Each agent waits in a model call, whose long answer must arrive whole over a stream that keeps dropping."""
    released, long = threading.Event(), "".join(map(str, range(100_000)))
    model.answer = lambda _: released.wait(3 * PATIENCE) and long
    prompt = "say('ok' if chat('go') == ''.join(map(str, range(100_000))) else 'damaged')"
    fleet.lease = 6
    fleet.config([prompt] * 4, agent=model.seat | {"runtime": cloud.runtime})
    doomed = fleet.worker("session", "--concurrency", 1)
    fleet.workers("scorer", "sink")
    fleet.run("submit", "run.toml")
    wait_for(lambda: len(model.requests) == 1, "the first agent")
    [abandoned] = cloud.boxes()
    cloud.set_quota(3)
    survivor = fleet.worker("session")
    wait_for(lambda: len(model.requests) == 3 and "Rollouts wait for room" in survivor.output, "a full quota")

    # Its helpers die too, as when its machine does.
    for process in [*psutil.Process(doomed.pid).children(recursive=True), doomed]:
        process.kill()
    cloud.destroy(next(box for box in cloud.boxes() if box != abandoned))
    survivor.wait_to_say("Removed 1 boxes that a dead worker had left")
    cloud.set_quota(None)
    wait_for(lambda: len(model.requests) == 6, "all four agents")

    cloud.wire.is_down, cloud.wire.delay = True, 0.02
    cloud.wire.cut()
    released.set()
    time.sleep(3)  # The length of the outage.
    cloud.wire.is_down = False
    for _ in range(4):
        time.sleep(0.4)
        cloud.wire.cut()
    traces = fleet.finished()
    assert sorted(results(traces).values()) == [(1, []), (1, []), (1, ["BoxError"]), (1, ["WorkerLost"])], traces
    assert len(model.requests) == 6


def test_a_wrong_key_stops_the_run_and_the_same_command_goes_on_and_the_key_reaches_nothing(cloud, project, model):
    model.answer = last_text
    search = "import glob; seen = [open(it, errors='replace').read() for it in glob.glob('/proc/[0-9]*/environ')"
    search += " if os.access(it, os.R_OK) and it.split('/')[2] in ('1', str(os.getpid()))]"
    runtime = cloud.runtime | {"cpu": 0.5, "memory": 1}
    project.config([f"{search}; chat(str(seen)); {OK}"], agent=model.seat | {"runtime": runtime})
    refused = project.run("run", "run.toml", code=1, **cloud.wrong_key)
    assert ("stopped" in refused.output, cloud.name in refused.output, project.traces()) == (True, True, {})
    said = project.run("run", "run.toml").output
    [trace] = project.traces().values()
    assert (trace["reward"], "PATH=" in last_text(model.requests[0])) == (1, True)
    assert cloud.key not in said + json.dumps(trace)
    assert "is-wrong" not in refused.output
    if cloud.name != "kubernetes":
        code = "from verifiers.v1 import WireTrace\nit = WireTrace.model_validate_json(open(sys.argv[1]).read())\n"
        code += "print(it.agent.runtime.model_dump_json())"
        loaded = ask("verifiers", code, project.path / "runs/run/traces.jsonl")
        assert [loaded[key] for key in ("type", "image", "cpu", "id")] == [
            cloud.name,
            IMAGE,
            0.5,
            [*cloud.machines][-1],
        ]


def test_the_commands_that_boot_list_and_remove_boxes(cloud, project, model):
    model.answer = lambda _: model.closing.wait() and ""
    project.config([{"id": "one", "prompt": "chat('go')", "answer": "ok"}], agent={"runtime": cloud.runtime})
    assert f"acp starts in a {cloud.name} box" in project.run("doctor", "run.toml").stdout
    assert "Reward: 1" in project.run("debug", "run.toml", "--task", "one", "--", "echo", "ok").output

    project.config(["chat('go')"] * 3, agent=model.seat | {"runtime": cloud.runtime})
    running = project.start("run", "run.toml")
    wait_for(lambda: len(model.requests) == 3, "the agents")
    (frozen := psutil.Process(running.pid)).suspend()
    listed = project.run("boxes", cloud.name).stdout.splitlines()[1:]
    assert sorted(line.split()[1:3] for line in listed) == [[box, "run"] for box in sorted(cloud.boxes())]
    assert "no box there" in project.run("boxes", "run.toml", "--run", "other", "--remove").output
    assert len(cloud.boxes()) == 3
    project.run("boxes", "run.toml", "--remove")
    assert not cloud.boxes()
    frozen.kill()


@only("prime", "modal")
def test_no_credit_stops_the_run_and_a_creation_whose_answer_is_lost_leaves_no_box(cloud, project):
    project.config([OK] * 3, agent={"runtime": cloud.runtime | {"gpu": "H100:2", "cpu": 2, "lifetime": 1200}})
    cloud.has_credit = False
    assert "billing" in project.run("run", "run.toml", code=1).output
    cloud.has_credit, cloud.loses_answers, before = True, 1, cloud.wire.uploaded
    project.run("run", "run.toml")
    assert sorted(results(project.traces()).values()) == [(1, []), (1, []), (1, ["BoxError"])]
    # The kit is some 30 MB. An earlier test may have left it at the provider.
    assert cloud.wire.uploaded - before < 50e6
    asked = list(cloud.machines.values())[-1].request
    if cloud.name == "prime":
        assert (asked.gpu_type, asked.gpu_count, asked.cpu_cores, asked.timeout_minutes) == ("H100", 2, 2, 20)
    else:
        given, gpu = asked.definition, asked.definition.resources.gpu_config
        assert (gpu.gpu_type, gpu.count, given.resources.milli_cpu_max, given.timeout_secs) == ("H100", 2, 2000, 1200)


@only("prime")
def test_a_lone_run_that_is_killed_leaves_no_box(cloud, project):
    project.config(["time.sleep(600)"], agent={"runtime": cloud.runtime})
    running = project.start("run", "run.toml")
    wait_for(cloud.boxes, "a box")
    running.kill()
    wait_for(lambda: not cloud.boxes(), "the box to be removed")


@only("kubernetes")
def test_pods_follow_their_image_and_config_and_what_a_cluster_cannot_do_is_refused(cloud, project):
    def error_with(name, **runtime):
        project.config([OK], name, agent={"runtime": cloud.runtime | runtime, "retries": {"max_retries": 0}})
        project.run("run", f"{name}.toml", code=1)
        return "{type}: {message}".format(**project.traces(name)["0-0"]["errors"][-1])

    assert "Unsupported: the box must have no network, and this cluster does not" in error_with("open", network=False)
    assert 'unknown field "spec.tolerance"' in error_with("misspelt", pod={"tolerance": []})
    assert "ErrImageNeverPull" in error_with("absent", image="localhost/none:1", container={"imagePullPolicy": "Never"})

    project.config([OK], "large", agent={"runtime": cloud.runtime | {"cpu": 999}})
    (waiting := project.start("run", "large.toml")).wait_to_say("wait for room at kubernetes: 0/1 nodes are available")
    waiting.terminate()
    waiting.finish()
    assert not cloud.boxes()

    (cloud.folder / "kits").mkdir()
    size = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    volume = size | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(cloud.folder / "kits")}}
    claim = size | {"resources": {"requests": {"storage": "1Gi"}}}
    for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim)):
        made = {"apiVersion": "v1", "kind": kind, "metadata": {"name": "kits"}, "spec": spec}
        cloud.kubectl("create", "-f", "-", input=json.dumps(made))
    runtime = cloud.runtime | {"image": f"{IMAGE}-guest", "kit_claim": "kits", "memory": 0.25}
    facts = "say([os.getuid(), os.getcwd(), os.access('/.rollstream/kit', os.W_OK), os.path.exists('/run/secrets')])"
    rows = [{"prompt": facts, "answer": "[1000, '/app', False, False]"}] * 2 + ["x = b'x' * 2**29"]
    project.config(rows, agent={"runtime": runtime, "retries": {"max_retries": 0}})
    before = cloud.wire.uploaded
    project.run("run", "run.toml", code=1)
    assert list(results(dict(sorted(project.traces().items()))).values()) == [(1, []), (1, []), (None, ["BoxLimitMet"])]
    assert 10e6 < cloud.wire.uploaded - before < 50e6


@pytest.mark.agents
def test_pi_does_a_harbor_task_in_an_image_with_no_python_or_node(cloud, project, model, preset_seat):
    Director(model)
    test = "grep -x none /app/found && echo 1 > /logs/verifier/reward.txt"
    instruction = "[[sh:ls /bin/python* /bin/node /usr/bin/python* /usr/bin/node > found 2>&- || echo none >> found]]"
    harbor.task(project, "one", test, instruction, f"environment = {{ docker_image = '{IMAGE}', workdir = '/app' }}")
    harbor.config(project, {"type": cloud.name}, env={"agent": preset_seat("pi", **model.seat)})
    project.run("run", "run.toml", patience=500)
    assert results(project.traces()) == {"one-0": (1, [])}, project.traces()
