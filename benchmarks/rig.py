"""What the benchmarks share: the model, the tasks, a fleet, and ways to measure and to report."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.project import Fleet
from tests.support.redis_server import RedisServer

WORKLOAD = Path(__file__).parent / "workload"
PYTHON = [os.path.realpath(sys.executable), "-S", "-E"]
AGENT = [*PYTHON, str(WORKLOAD / "agent.py")]
STRESS_AGENT = [*PYTHON, str(WORKLOAD / "stress_agent.py")]


def report(what, figure, target="", met=None):
    verdict = "" if met is None else f"  [{'met' if met else 'MISSED'}: {target}]"
    print(f"  {what}: {figure}{verdict}", flush=True)


def spread(values, form):
    """The median, then the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


@contextlib.contextmanager
def model(delay=0):
    """Gives its base URL."""
    with subprocess.Popen([sys.executable, WORKLOAD / "model.py", str(delay)], stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
        finally:
            server.kill()


@contextlib.contextmanager
def fleet():
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(RedisServer("redis-server")) as server,
        contextlib.closing(Fleet(Path(folder), server)) as fleet,
    ):
        yield fleet


def sums(count, turns=1, padding=0):
    def task(number):
        prompts = [f"Add {number} and {turn}." + f" Pad with {padding} bytes." * bool(padding) for turn in range(turns)]
        return {"prompt": prompts[0], "answer": number + turns - 1} | ({"followups": prompts[1:]} if turns > 1 else {})

    return [task(number) for number in range(count)]


def configure(project, tasks, url, command=AGENT, **more):
    """Writes run.jsonl and run.toml. `metadata.grace` is 0, since verifiers does not wait either."""
    seat = {"model": "adder", "client": {"base_url": url}, "harness": {"command": command}}
    project.config(tasks, agent=seat, **{"rewards": {"correct": {"fn": "numeric"}}} | more)


def serving(fleet, *stages, concurrency=32):
    """Workers that have finished starting."""
    workers = [
        fleet.worker(stage, *(["--concurrency", concurrency] if stage == "session" else []))
        for stage in stages or ("session", "scorer", "sink")
    ]
    for worker in workers:
        worker.wait_to_say("is serving")
    return workers


def until(condition, seconds=900):
    """It looks seldom, to stay out of the measurement."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)


def all_right(fleet, count):
    until(lambda: fleet.count("done"))
    traces = list(fleet.traces().values())
    assert [(trace["reward"], trace["rollout"]["attempt"]) for trace in traces] == [(1, 1)] * count
    return traces


def own_cpu(*processes):
    """Seconds, without their children's."""
    return sum(sum(psutil.Process(process.pid).cpu_times()[:2]) for process in processes)


class Cost(NamedTuple):
    seconds: float
    cpu: float
    output: str


def _cpu_of_newcomers(bystanders):
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq - own_cpu(*bystanders)


def cost_of(argv, **options):
    """Run a command. Its CPU is the whole machine's, less the model's and ours: `wait4` would miss what is orphaned."""
    bystanders = [psutil.Process(), *psutil.Process().children()]
    before, started = _cpu_of_newcomers(bystanders), time.monotonic()
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return Cost(time.monotonic() - started, _cpu_of_newcomers(bystanders) - before, done.stdout)
