"""What the benchmarks share: the model, the tasks, a fleet, and ways to measure and to report."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.support.project import Fleet
from tests.support.redis_server import RedisServer

WORKLOAD = Path(__file__).parent / "workload"
PYTHON = [os.path.realpath(sys.executable), "-S", "-E"]
AGENT = [*PYTHON, str(WORKLOAD / "agent.py")]
STREAMING_AGENT = [*PYTHON, str(WORKLOAD / "streaming_agent.py")]
STRESS_AGENT = [*PYTHON, str(WORKLOAD / "stress_agent.py")]


def report(what, figure, target="", met=None):
    verdict = "" if met is None else f"  [{'met' if met else 'MISSED'}: {target}]"
    print(f"  {what}: {figure}{verdict}", flush=True)


def spread(values, form):
    """Format the values as "median (min to max)"."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


@contextlib.contextmanager
def model(delay=0):
    """Start the mock model server and yield its base URL."""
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


def sums(count, turns=1, padding=0, chunks=0, thinks=False):
    form = f" Pad with {padding} bytes." * bool(padding) + f" Stream {chunks} chunks." * bool(chunks)
    form += " Think first." * thinks

    def task(number):
        prompts = [f"Add {number} and {turn}.{form}" for turn in range(turns)]
        return {"prompt": prompts[0], "answer": number + turns - 1} | ({"followups": prompts[1:]} if turns > 1 else {})

    return [task(number) for number in range(count)]


def configure(project, tasks, url, command=AGENT, client=None, preset=None, **more):
    """Write run.jsonl and run.toml. `metadata.grace` is 0, since verifiers does not wait for late updates either."""
    harness = {"id": preset, "command": None} if preset else {"command": command}
    seat = {"model": "adder", "client": {"base_url": url, **(client or {})}, "harness": harness}
    project.config(tasks, agent=seat, **{"rewards": {"correct": {"fn": "numeric"}}} | more)


def serving(fleet, *stages, concurrency=32):
    """Start a worker for each stage (by default all three), wait until they are serving, and return them."""
    workers = [
        fleet.worker(stage, *(["--concurrency", concurrency] if stage == "session" else []))
        for stage in stages or ("session", "scorer", "sink")
    ]
    for worker in workers:
        worker.wait_to_say("is serving")
    return workers


def until(condition, seconds=900):
    """Wait until the condition holds. It is polled only every 0.1 s, so that polling does not skew the measurement."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)


def wait_all_correct(fleet, count):
    """Wait for the run to finish, assert that every rollout scored 1 on its first attempt, and return the traces."""
    until(lambda: fleet.count("done"))
    traces = list(fleet.traces().values())
    errors = [error["message"] for trace in traces for error in trace["errors"]]
    outcomes = Counter((trace["reward"], trace["rollout"]["attempt"]) for trace in traces)
    assert outcomes == {(1, 1): count}, (outcomes, errors[:5])
    return traces


def own_cpu(*processes):
    """Return the CPU seconds that the processes have used, not counting their children."""
    return sum(sum(psutil.Process(process.pid).cpu_times()[:2]) for process in processes)
