"""Workers that are killed, frozen or hindered."""

import resource
import shutil
import signal
import sys

import psutil
import pytest

from rollstream.workers.runtimes.namespace import unshare_command

from ..support.world import PUPPET, boxes_in, processes_of, require, wait_for

pytestmark = pytest.mark.usefixtures("short_leases")

OK = "say('ok')"
GATED_REWARD = """
import os, time
def f(trace):
    open("scoring", "w").close()
    while not os.path.exists("gate"):
        time.sleep(0.02)
    return 1
"""


def test_a_killed_workers_rollout_starts_again_whatever_its_timeout(fleet):
    fleet.config([fleet.gated()], agent={"timeout": {"rollout": 3600}})
    fleet.run("submit", "run.toml")
    [doomed] = fleet.workers("session")
    wait_for(lambda: fleet.launches == 1)
    fleet.workers()
    doomed.kill()
    wait_for(lambda: fleet.launches == 2)
    fleet.open_gate()
    trace = fleet.finished()["0-0"]
    assert (trace["reward"], trace["rollout"]["attempt"], trace["errors"][0]["type"]) == (1, 2, "WorkerLost")


def test_a_worker_that_wakes_after_its_lease_cannot_change_the_result(fleet):
    first = f"first = not os.path.exists({str(fleet.path / 'launches')!r})"
    fleet.config([f"{first}; " + fleet.gated("say('stale' if first else 'ok')")])
    fleet.run("submit", "run.toml")
    [frozen] = fleet.workers("session")
    wait_for(lambda: fleet.launches == 1)
    frozen.send_signal(signal.SIGSTOP)
    fleet.open_gate()
    fleet.workers()
    result = fleet.finished()
    frozen.send_signal(signal.SIGCONT)
    frozen.wait_to_say("Attempt 1: fenced")
    assert (result["0-0"]["reward"], fleet.traces(), len(fleet.redis.entries("run", "traces"))) == (1, result, 1)
    assert [event["attempt"] for event in fleet.events("turn.ended")] == ["2"]


@pytest.mark.slow
def test_hosts_with_wrong_clocks_neither_lose_nor_take_healthy_work(fleet):
    skewed = (
        "import datetime, time\nreal, Real = time.time, datetime.datetime\n"
        "import os\ntime.time = lambda: real() + int(os.environ['SKEW'])\n"
        "now = classmethod(lambda _, tz=None: Real.fromtimestamp(time.time(), tz))\n"
        "datetime.datetime = type('datetime', (Real,), {'now': now})\n"
    )
    fleet.write("skewed/sitecustomize.py", skewed)
    fleet.config([fleet.gated()] * 2)
    fleet.run("submit", "run.toml")
    for skew in ("-86400", "86400"):
        fleet.worker("session", "--concurrency", 1, PYTHONPATH="skewed", SKEW=skew)
    fleet.workers("scorer", "sink")
    wait_for(lambda: fleet.launches == 2)
    two_leases_on = fleet.redis.client.time()[0] + 2 * fleet.lease
    wait_for(lambda: fleet.redis.client.time()[0] >= two_leases_on)
    fleet.open_gate()
    starts = sorted(trace["timing"]["start"] for trace in fleet.finished().values())
    assert (fleet.launches, round((starts[1] - starts[0]) / 86400)) == (2, 2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.slow
def test_a_scorer_stopped_mid_score_costs_no_second_launch(fleet, number):
    fleet.write("r.py", GATED_REWARD)
    fleet.config([fleet.counting()], rewards={"correct": {"fn": "r.py:f"}})
    fleet.run("submit", "run.toml")
    # Work that a stopping worker hands back starts again at once, without waiting for its lease to expire.
    lease = fleet.lease if number == signal.SIGKILL else 600
    doomed = fleet.worker("scorer", "--drain", 0, lease=lease)
    fleet.workers("session", "sink")
    wait_for((fleet.path / "scoring").exists)
    children = psutil.Process(doomed.pid).children()
    doomed.send_signal(number)
    wait_for(lambda: not set(children) & set(processes_of(fleet.path)), "the reward's process to end")
    fleet.open_gate()
    fleet.worker("scorer", lease=lease)
    assert (fleet.finished()["0-0"]["reward"], fleet.launches) == (1, 1)


@pytest.mark.slow
def test_the_scorer_stays_up_whatever_rewards_do(fleet):
    fleet.write("r.py", "import os, time\ndef f(trace):\n    exec(trace.last_reply)\n    return 1")
    deeds = ["1 / 0", "time.sleep(600)", "while True: pass", "os.kill(os.getpid(), 9)", *["pass"] * 6]
    fleet.config(
        [f"say({deed!r})" for deed in deeds], agent={"timeout": {"scoring": 2}}, rewards={"correct": {"fn": "r.py:f"}}
    )
    _, scorer, _ = fleet.workers()
    fleet.run("submit", "run.toml", "--wait", code=1)
    assert ([trace["reward"] for _, trace in sorted(fleet.traces().items())], scorer.poll()) == (
        [None] * 4 + [1] * 6,
        None,
    )


@pytest.mark.slow
def test_a_job_or_an_entry_that_cannot_be_read_ends_as_an_error(fleet):
    fleet.config([OK] * 3, agent={"retries": {"max_retries": 0}})
    fleet.run("submit", "run.toml")
    fleet.redis.client.hset("rollstream:run:tasks", "0", "{damaged")
    for stream in ("completed", "traces"):
        fleet.redis.client.xadd(f"rollstream:run:{stream}", {"stray": "entry"})
    deep = "nested = []\nfor _ in range(250): nested = [nested]\nmeta(nested)"
    fleet.config([deep], name="deep")
    fleet.run("submit", "deep.toml")
    for worker in fleet.workers():
        worker.may_crash = True
    assert [trace["reward"] for _, trace in sorted(fleet.finished().items())] == [None, 1, 1]
    assert fleet.finished("deep")["0-0"]["reward"] is None


DYING_SINK = """
import os, sys
from rollstream.cli.main import main
from rollstream.pipeline.results import tracefile

def write_and_die(file, data, real=tracefile._write_all):
    real(file, data[:len(data) - {missing}])
    os.kill(os.getpid(), 9)

tracefile._write_all = write_and_die
main()
"""


@pytest.mark.parametrize("missing", [0, 1, 200], ids=["before its acknowledgement", "before the newline", "mid-line"])
@pytest.mark.slow
def test_a_sink_killed_while_it_writes_leaves_each_rollout_once(fleet, missing):
    fleet.config([OK] * 4)
    fleet.run("submit", "run.toml")
    fleet.workers("session", "scorer")
    wait_for(lambda: fleet.count("scored") == 4)
    dying = fleet.start(
        "-P", "-c", DYING_SINK.format(missing=missing), "worker", "sink", "--lease", 1, program=sys.executable
    )
    assert dying.finish() == -9
    assert (fleet.path / "runs/run/traces.jsonl").stat().st_size
    fleet.workers("sink", "sink")
    assert len(fleet.finished()) == 4


@pytest.mark.slow
def test_a_run_is_never_split_over_hosts(fleet):
    fleet.config([OK, OK, fleet.gated()])
    fleet.run("submit", "run.toml")
    fleet.workers("session", "scorer")
    first = fleet.worker("sink", "--out", "host-a")
    wait_for(lambda: fleet.count("scored") == 2 and fleet.status()["backlog"]["sink"] == 0)
    first.kill()
    shutil.copytree(fleet.path / "host-a", fleet.path / "stale-copy")
    (fleet.path / "stale-copy/run/traces.jsonl").write_text("")
    fleet.open_gate()
    for out in ("host-b", "stale-copy"):
        fleet.worker("sink", "--out", out).wait_to_say("Standing by")
    wait_for(lambda: "no sink holds the run" in str(fleet.status()["notes"]))
    fleet.worker("sink", "--out", "host-a")
    assert (len(fleet.finished(out="host-a")), fleet.traces(out="host-b"), fleet.traces(out="stale-copy")) == (
        3,
        {},
        {},
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
@pytest.mark.slow
def test_a_disk_that_takes_no_more_stalls_the_sink_and_loses_nothing(fleet):
    fleet.config(["say('ok'); meta('x' * 10_000)"] * 6)
    _, _, sink = fleet.workers()
    sink.wait_to_say("is serving")
    resource.prlimit(sink.pid, resource.RLIMIT_FSIZE, (30_000, resource.RLIM_INFINITY))
    fleet.run("submit", "run.toml")
    sink.wait_to_say("File too large. Nothing is lost")
    assert not fleet.status()["done"]
    resource.prlimit(sink.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert len(fleet.finished()) == 6


@pytest.mark.parametrize("ending", ["finish", "cancel", "time out", "kill the worker"])
@pytest.mark.parametrize("namespace", [True, False], ids=["setsid in a namespace", "setsid without one"])
@pytest.mark.slow
def test_nothing_outlives_its_rollout(fleet, scratch, ending, namespace):
    if namespace:
        require(unshare_command(), "PID namespaces")
    stubborn = f"setsid sh -c 'trap \"\" TERM HUP; echo > {fleet.path}/up; while :; do sleep 1; done'"
    wrapper = f'mkdir -p locked/in; chmod 500 locked; {stubborn} & trap "" TERM; "$@"; wait'
    timeout = {"rollout": 3 if ending == "time out" else 600}
    fleet.config(
        [fleet.gated()], agent={"harness": {"command": ["sh", "-c", wrapper, "sh", *PUPPET]}, "timeout": timeout}
    )
    fleet.run("submit", "run.toml")
    session = fleet.worker("session", lease=600, ROLLSTREAM_PID_NAMESPACE=str(int(namespace)))
    wait_for(lambda: fleet.launches and (fleet.path / "up").exists())
    [box] = boxes_in(scratch)
    assert len(processes_of(box)) >= 3
    if ending == "kill the worker":
        session.kill()
        wait_for(lambda: not processes_of(box) and not box.parent.exists(), "the reaper")
        return
    if ending == "finish":
        fleet.open_gate()
    elif ending == "cancel":
        fleet.run("cancel", "run")
    wait_for(lambda: fleet.count("completed"))
    assert not box.exists()
    wait_for(lambda: not processes_of(box), seconds=5)
    assert ("no PID namespaces" in session.output) != namespace


@pytest.mark.slow
def test_what_a_worker_left_when_killed_with_its_reaper_is_removed_by_the_next(fleet, scratch):
    require(unshare_command(), "PID namespaces")
    fleet.config([fleet.gated()])
    fleet.run("submit", "run.toml")
    [session] = fleet.workers("session")
    wait_for(lambda: fleet.launches)
    [box] = boxes_in(scratch)
    [reaper] = [child for child in psutil.Process(session.pid).children() if "reaper.py" in " ".join(child.cmdline())]
    reaper.kill()
    session.kill()
    wait_for(lambda: not processes_of(box))
    fleet.open_gate()
    fleet.workers()
    fleet.finished()
    assert not box.parent.exists()
