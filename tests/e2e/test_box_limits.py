"""A box's limits, and what a greedy agent can do to its neighbours. Every agent's greed has an end of its own."""

import contextlib
import os
import subprocess
import threading

import pytest

from ..support import harbor, harbor_features
from ..support.confinement import as_a_user, caps
from ..support.images import BASE, base_archive
from ..support.rollouts import Attempt
from ..support.world import PATIENCE, ROLLSTREAM, program, require, wait_for

BWRAP = {"type": "bwrap"}
SHELL = "import subprocess; subprocess.run({!r}, shell=True, stderr=subprocess.DEVNULL); "
GREED = {
    "disk": SHELL.format("head -c 400000000 /dev/zero > big"),
    "memory": SHELL.format("dd if=/dev/zero of=/dev/null bs=900M count=1"),
    "processes": SHELL.format("for n in $(seq 700); do sleep 300 >&- & done"),
}
WORK = SHELL.format(
    "head -c 1000000 /dev/zero | cat > work && dd if=/dev/zero of=/dev/null bs=4M count=1 && touch done"
)
VERIFIED = {"taskset": {"verify": {"command": "test -e done -a $(wc -c < work) = 1000000"}}}
NEIGHBOURS = 30


def needs_root():
    program("bwrap")
    require(os.getuid() == 0, "root, to set limits")


def run_with(before, project, *args, code=0):
    done = subprocess.run(
        [*before, *args], cwd=project.path, env=project.env, capture_output=True, text=True, check=False
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


class Crowd:
    """Has the neighbours work once the greedy have taken what they can, and the greedy keep it until released."""

    def __init__(self, fleet, model, kinds, runtime):
        self.released, taken = threading.Event(), threading.Barrier(NEIGHBOURS + len(kinds), timeout=3 * PATIENCE)
        started = threading.Barrier(taken.parties, timeout=3 * PATIENCE)

        def answer(request):
            said = request["messages"][-1]["content"]
            if not self.released.is_set():
                started.wait() if said == "started" else taken.wait()
            if said == "taken":
                self.released.wait(3 * PATIENCE)
            return "ok"

        model.answer = answer
        rows = [{"id": kind, "prompt": f"chat('started'); {GREED[kind]}chat('taken')"} for kind in kinds]
        rows += [{"id": f"n{it}", "prompt": f"chat('started'); chat('ready'); {WORK}"} for it in range(NEIGHBOURS)]
        agent = model.seat | {"runtime": runtime}
        fleet.config(rows, agent=agent, rewards={"correct": {"fn": "verify"}}, **VERIFIED)
        fleet.run("submit", "run.toml")
        fleet.workers("scorer", "sink")


@contextlib.contextmanager
def session_worker(fleet, before=()):
    argv = [*before, ROLLSTREAM, "worker", "session", "--concurrency", 64]
    worker = fleet.start(*argv[1:], program=argv[0])
    try:
        yield worker
    finally:
        worker.kill()
        worker.wait()


def check_crowd(fleet, crowd, kinds):
    wait_for(lambda: len(fleet.events("rollout.scored")) == NEIGHBOURS, "the neighbours", 4 * PATIENCE)
    crowd.released.set()
    traces = fleet.finished()
    assert [(it["reward"], it["errors"]) for name, it in traces.items() if name[0] == "n"] == [(1, [])] * NEIGHBOURS
    for kind in kinds:
        assert (traces[f"{kind}-0"]["reward"], traces[f"{kind}-0"]["info"]["box"]["limits_met"]) == (0, [kind])
    assert 0.95 < traces["memory-0"]["info"]["box"]["peak_memory"] / 2**27 <= 1


@pytest.mark.slow
def test_on_bwrap_30_neighbours_of_greedy_agents_score_right(fleet, model):
    crowd = Crowd(fleet, model, GREED, BWRAP | {"memory": 0.125, "disk": 0.02, "processes": 64})
    with caps(disk_mb=300, memory_mb=1500, processes=600) as before, session_worker(fleet, before):
        check_crowd(fleet, crowd, GREED)


@pytest.mark.slow
def test_in_containers_30_neighbours_of_greedy_agents_score_right(fleet, model, engine):
    kinds = ["memory", "processes"]
    crowd = Crowd(fleet, model, kinds, engine.runtime | {"memory": 0.125, "processes": 64})
    with session_worker(fleet):
        check_crowd(fleet, crowd, kinds)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["bwrap", "subprocess"])
def test_with_no_limits_a_full_disk_stops_new_work_and_the_neighbours_are_tried_again(fleet, model, runtime):
    crowd = Crowd(fleet, model, ["disk"], {"type": runtime})
    with caps(disk_mb=100, memory_mb=1500, processes=600) as before, session_worker(fleet, before) as worker:
        wait_for(lambda: len(fleet.events("rollout.retried")) == NEIGHBOURS, "the neighbours to fail")
        worker.wait_to_say("is nearly full, so no new rollout starts here")
        assert len(fleet.events("rollout.started")) == NEIGHBOURS + 1
        crowd.released.set()
        traces = fleet.finished()
    greedy = traces.pop("disk-0")
    assert (greedy["reward"], greedy["errors"], greedy["info"]["box"]["limits_met"]) == (0, [], ["disk"])
    assert [(it["reward"], it["errors"][0]["type"]) for it in traces.values()] == [(1, "BoxError")] * NEIGHBOURS


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["memory", "processes"])
def test_a_box_that_meets_the_hosts_limit_and_not_its_own_gets_no_score(project, kind):
    agent = {"runtime": BWRAP, "retries": {"max_retries": 0}}
    project.config([GREED[kind]], agent=agent, rewards={"correct": {"fn": "verify"}}, **VERIFIED)
    with caps(disk_mb=50, memory_mb=600, processes=300) as before:
        run_with(before, project, ROLLSTREAM, "run", "run.toml", code=1)
    [error] = project.traces()["0-0"]["errors"]
    assert (error["type"], f"the host ran out of {kind}" in error["message"]) == ("BoxError", True)


def test_a_tasks_limits_apply_and_its_tests_start_in_a_box_that_the_agent_has_filled(project):
    needs_root()
    settings = "environment = { cpus = 0.5, memory_mb = 128, storage_mb = 8 }"
    test = "df -k /dev/shm | awk 'NR == 2 { print $2 }'; echo 0.5 > /logs/verifier/reward.txt"
    greed = "head -c 99000000 /dev/zero > big; (for n in $(seq 99); do sleep 300 >&- 2>&- & done); true"
    harbor.task(project, "full", test, greed, settings)
    harbor.task(project, "crash", test, "exec dd if=/dev/zero of=/dev/null bs=300M count=1", settings)
    harbor.config(project, BWRAP | {"processes": 32})
    said = project.run("run", "run.toml", code=1).stdout
    full, crash = (project.traces()[f"{name}-0"] for name in ("full", "crash"))
    assert (full["reward"], full["info"]["verify"]["stdout"]) == (0.5, "65536\n")
    assert full["agent"]["runtime"].items() >= {"cpu": 0.5, "memory": 0.125, "disk": 2**-7, "processes": 32}.items()
    assert "in 1 scored rollouts the box met a limit, as in full-0: processes, disk" in said
    assert [(it["type"], it["message"][:31]) for it in crash["errors"]] == [
        ("BoxLimitMet", "the box met its limit on memory")
    ]


async def test_a_cpu_limit_holds():
    needs_root()
    spin = "import time; start = time.monotonic()\nwhile time.process_time() < 0.25: pass\n"
    attempt = await Attempt(f"{spin}say(str(time.monotonic() - start))", agent={"runtime": BWRAP | {"cpu": 0.2}})
    assert float(attempt.replies[0]) > 0.6


async def test_an_engine_sizes_shared_memory_and_a_limit_that_it_lacks_is_refused(project, engine):
    prompt = "size = os.statvfs('/dev/shm'); say(str(size.f_blocks * size.f_frsize))"
    for given, size in (({}, 2**30), ({"shared_memory": 0.25}, 2**28)):
        assert (await Attempt(prompt, agent={"runtime": engine.runtime | given})).replies == [str(size)]
    assert f"cannot enforce disk: {engine.name}'s storage has no quotas" in project.run("doctor").stdout
    project.config(["say('ok')"], agent={"runtime": engine.runtime | {"disk": 1}})
    assert "runtime.disk cannot be enforced on this host" in project.run("run", "run.toml", code=2).stderr
    harbor.task(project, "one", settings="environment.storage_mb = 100")
    harbor.config(project, engine.runtime)
    project.run("run", "run.toml")
    assert project.traces()["one-0"]["info"]["box"]["not_enforced"] == ["disk"]


@pytest.mark.slow
def test_a_user_who_is_not_root_gets_a_disk_limit_on_bwrap_and_is_refused_the_others(project):
    run = [ROLLSTREAM, "run", "run.toml"]
    project.config([f"{GREED['disk']}say(str(os.path.getsize('big')))"], agent={"runtime": BWRAP | {"disk": 0.02}})
    with as_a_user(project) as before:
        run_with(before, project, *run)
    trace = project.traces()["0-0"]
    assert (round(int(trace["root_reply"]) / 2**20), trace["info"]["box"]) == (20, {"limits_met": ["disk"]})
    with as_a_user(project) as before:
        said = run_with(before, project, *run, "--fresh", "--env.agent.runtime.memory", "1", code=2)
    assert "runtime.memory cannot be enforced on this host: this user can make no control group" in said


@pytest.mark.parametrize("engine", [pytest.param("docker", marks=pytest.mark.slow)], indirect=True)
def test_a_user_who_is_not_root_runs_harbor_tasks_on_docker_and_leaves_nothing(project, engine):
    tasks = harbor_features.WITH_COMPOSE | {"steps": harbor_features.ON_ANY_RUNTIME["steps"]}
    tasks["services"] = tasks["services"] | {
        "solution/solve.sh": tasks["services"]["solution/solve.sh"] + "mkdir /given/roots; touch /given/roots/file\n"
    }
    harbor_features.write(project, tasks)
    harbor.config(project, {"type": "docker"}, harbor.ORACLE)
    with as_a_user(project, groups=[0]) as before:
        run_with(before, project, "sh", "-ec", f'{ROLLSTREAM} run run.toml; ! ls -d "$TMPDIR"/rs-scratch-*')
    assert [(it["reward"], it["info"].get("teardown_errors")) for it in project.traces().values()] == [(1, None)] * 3


@pytest.mark.slow
def test_rootless_podman_runs_harbor_tasks_with_their_users(project):
    program("newuidmap")
    (project.path / "base.tar").write_bytes(base_archive())
    tasks = {name: harbor_features.ON_ANY_RUNTIME[name] for name in ("steps", "separate-verifier")}
    tasks["guest"] = harbor_features.feature("agent.user = 'guest'", "id -un > /tmp/who", "grep -x guest /tmp/who")
    harbor_features.write(project, tasks)
    harbor.config(project, {"type": "podman", "network": False}, harbor.ORACLE)
    # Rootless podman keeps a process alive between commands, which `system migrate` ends.
    script = f"trap 'podman system migrate' EXIT; podman import base.tar {BASE}; {ROLLSTREAM} run run.toml"
    with as_a_user(project) as before:
        run_with(before, project, "sh", "-ec", script)
    assert [it["reward"] for it in project.traces().values()] == [1] * 3


@pytest.mark.parametrize("engine", [pytest.param("docker", marks=pytest.mark.slow)], indirect=True)
def test_an_engine_that_cannot_see_the_workers_folder_is_found_before_the_run(project, engine):
    project.config(["say('ok')"], agent={"runtime": engine.runtime})
    images = set(engine("images", "--quiet").split())
    with caps(disk_mb=50, memory_mb=600, processes=300) as before:  # The daemon does not see that mount.
        said = run_with(before, project, ROLLSTREAM, "run", "run.toml", code=2)
    assert "docker cannot see /tmp/" in said
    assert "set TMPDIR to a folder that it can see" in said
    assert set(engine("images", "--quiet").split()) == images


def test_coming_images_are_built_ahead_and_a_command_removes_ours(fleet, engine):
    fleet.run("images", engine.name, "--remove")
    for number in range(4):
        dockerfile = {"environment/Dockerfile": f"FROM {BASE}\nENV NUMBER={number}\n"}
        harbor.task(
            fleet, number, instruction="until [ -e /go ]; do sleep 0.1; done" if not number else "true", **dockerfile
        )
    harbor.config(fleet, {"type": engine.name})
    fleet.run("submit", "run.toml")
    fleet.worker("session", "--concurrency", 1)
    fleet.workers("scorer", "sink")
    wait_for(lambda: len(engine("images", "--quiet", "localhost/rollstream").split()) == 4, "the images")
    wait_for(lambda: fleet.events("turn.started"), "the first agent")
    assert len(fleet.events("rollout.started")) == 1
    engine("exec", *engine("ps", "--quiet").split(), "touch", "/go")
    assert [it["info"]["image_cached"] for _, it in sorted(fleet.finished().items())] == [False, True, True, True]
    assert fleet.run("images", engine.name).stdout.count(f"{engine.name}  localhost/rollstream:") == 4
    fleet.run("images", engine.name, "--remove")
    assert "localhost/rollstream" not in engine("images", "--format", "{{.Repository}}").split()
    assert BASE in engine("images")
