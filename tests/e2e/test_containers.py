"""What only containers have, on podman and on Docker."""

import json
import uuid

import psutil
import pytest

from ..support.rollouts import Attempt
from ..support.world import wait_for

pytestmark = pytest.mark.slow


def running(script):
    return f"import subprocess; say(subprocess.getoutput({script!r}))"


async def test_workdir_and_limits_hold_and_are_recorded(engine):
    runtime = engine.runtime | {"workdir": "/work/here", "cpu": 0.5, "memory": 0.125}
    script = "pwd; cd /sys/fs/cgroup; cat cpu.max memory.max cpu/cpu.cfs_quota_us memory/memory.limit_in_bytes 2>&-"
    attempt = await Attempt(running(f"{script}; command -v python3 node"), agent={"runtime": runtime})
    assert [word for word in attempt.replies[0].split() if word != "100000"] == ["/work/here", "50000", str(2**27)]
    box = attempt.trace.runtime.model_dump()
    assert box == runtime | {"allow": [], "id": box["id"], "borrowed": False}
    assert box["id"] not in engine("ps", "--all")


@pytest.mark.parametrize(("network", "interfaces"), [(False, "lo"), (True, "eth0\nlo")])
async def test_the_gateway_is_reachable_with_the_network_off_or_on(engine, model, network, interfaces):
    agent = model.seat | {"runtime": engine.runtime | {"network": network}}
    attempt = await Attempt("say(chat('reached'))", running("ls /sys/class/net | grep -x 'eth0\\|lo'"), agent=agent)
    assert attempt.replies == ["reached", interfaces]


def test_a_dockerfile_is_built_once_a_host_and_again_when_it_changes(fleet, engine):
    def build(text):
        fleet.write("image/data.txt", text)
        steps = "COPY data.txt /\nRUN cat /proc/sys/kernel/random/uuid > /stamp\nENV FROM_IMAGE=yes\nWORKDIR /srv"
        fleet.write("image/Dockerfile", f"FROM {engine.image}\n{steps}\nUSER guest\n")

    build(first := uuid.uuid4().hex)
    prompt = running('echo $(cat /data.txt /stamp) $FROM_IMAGE $PWD $(id -un); touch "$HOME/ok"')
    fleet.config([prompt] * 4, agent={"runtime": {"type": engine.name, "image": "./image/Dockerfile"}})
    fleet.run("submit", "run.toml")
    (fleet.path / "image").rename(fleet.path / "gone")
    for _ in range(2):
        fleet.worker("session", "--concurrency", 2)
    fleet.workers("scorer", "sink")
    traces = fleet.finished().values()
    [reply] = {trace["turns"][0]["reply"] for trace in traces}
    assert (reply.startswith(first), reply.endswith(" yes /srv guest")) == (True, True), reply
    assert sorted(trace["info"]["image_cached"] for trace in traces) == [False, True, True, True]
    build("edited")
    assert "env.agent.runtime.image" in fleet.run("submit", "run.toml", code=2).stderr


def test_a_build_that_fails_is_an_error_with_its_log(project, engine):
    project.write("Dockerfile", f"FROM {engine.image}\nRUN echo no such package; exit 7\n")
    project.config(["say('ok')"], agent={"runtime": {"type": engine.name, "image": "./Dockerfile"}})
    project.run("run", "run.toml", code=1)
    error = project.traces()["0-0"]["errors"][-1]
    assert (error["type"], "no such package" in error["message"]) == ("BoxError", True)


def test_a_tasks_image_goes_before_the_runtimes_and_one_is_required(project, engine):
    rows = [{"prompt": "say('ok')", "answer": "ok", "image": engine.image}, {"prompt": "say('ok')", "answer": "ok"}]
    project.config(rows, agent={"runtime": {"type": engine.name}})
    assert "task '1' has no image" in project.run("run", "run.toml", code=2).stderr
    project.run("run", "run.toml", "--taskset.limit", 1, "--env.agent.runtime.image", "localhost/not-this")
    assert project.traces()["0-0"]["agent"]["runtime"]["image"] == engine.image


@pytest.mark.parametrize("with_its_reaper", [False, True])
def test_the_containers_of_a_dead_worker_are_removed(fleet, engine, with_its_reaper):
    fleet.config(["say('up'); time.sleep(600)"] * 2, agent={"runtime": engine.runtime})
    fleet.run("submit", "run.toml")
    worker = fleet.worker("session")
    wait_for(lambda: len(fleet.events("update")) == 2)
    containers = engine("ps", "--quiet").split()
    # A paused container cannot exit by itself when its stdin closes.
    engine("pause", *containers)
    assert json.loads(engine("inspect", containers[0]))[0]["State"]["Paused"]
    if with_its_reaper:
        next(it for it in psutil.Process(worker.pid).children() if "reaper.py" in " ".join(it.cmdline())).kill()
    worker.kill()
    if with_its_reaper:
        worker.wait()
        fleet.run("run", "demo", "--taskset.limit", 1)
    wait_for(lambda: not engine.leftovers(), "the containers to go")


def test_an_images_shell_home_and_linked_workdir_are_kept(project, engine):
    steps = 'SHELL ["sh", "-c", "mkdir -p /srv/app /data; ln -s srv/app /app; touch /app/old"]\nRUN exit 1'
    project.write("Dockerfile", f"FROM {engine.image}\n{steps}\nENV HOME=/data\nWORKDIR /app\n")
    row = {"prompt": running("echo $HOME $(ls /app/)"), "answer": "/data new old", "files": {"new": ""}}
    project.config([row], agent={"runtime": {"type": engine.name, "image": "./Dockerfile"}})
    project.run("run", "run.toml", "--fail-under", 1)
