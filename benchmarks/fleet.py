"""What a fleet costs, and how it shares and recovers. Usage, in the checkout: python -m benchmarks.fleet [NAME...]"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.project import Fleet
from tests.support.redis_server import RedisServer
from tests.support.world import wait_for

ECHO = {"harness": {"id": "command", "command": ["cat"]}}
SLEEP = {"harness": {"id": "command", "command": ["sh", "-c", 'read -r seconds; sleep "$seconds"; echo ok']}}


def megabytes(command):
    return psutil.Process(command.pid).memory_info().rss / 1e6


def redis_megabytes(fleet):
    return fleet.redis.client.info("memory")["used_memory"] / 1e6


def growth(fleet):
    """Memory and CPU over 10,000 short rollouts."""
    fleet.config(["ok"] * 10_000, agent=ECHO)
    workers = fleet.workers()
    fleet.run("submit", "run.toml")
    print("results  session  scorer  sink  redis (MB)")
    for mark in range(2000, 10_001, 2000):
        wait_for(lambda mark=mark: fleet.count("scored") >= mark, seconds=600)
        print(mark, *(f"{size:.0f}" for size in [*map(megabytes, workers), redis_megabytes(fleet)]), sep="  ")
    for name, process in zip(("session", "scorer", "sink", "redis"), (*workers, fleet.redis.process), strict=True):
        print(f"{name}: {sum(psutil.Process(process.pid).cpu_times()[:2]) / 10:.1f} ms of CPU a rollout")


def sharing(fleet):
    """A run of 20 behind one of 100,000 tasks."""
    fleet.config(["0.5"] * 100_000, name="large", agent=SLEEP)
    fleet.config(["0.5"] * 20, name="small", agent=SLEEP)
    started = time.monotonic()
    fleet.run("submit", "large.toml")
    print(f"submitted in {time.monotonic() - started:.0f} s; Redis holds {redis_megabytes(fleet):.0f} MB")
    fleet.worker("session", "--concurrency", 8)
    fleet.workers("scorer", "sink")
    wait_for(lambda: fleet.count("scored", "large") > 20)
    fleet.run("submit", "small.toml")
    starts = [trace["timing"]["start"] for trace in fleet.finished("small").values()]
    fleet.run("cancel", "large")
    started = time.monotonic()
    wait_for(lambda: fleet.count("done", "large"), seconds=600)
    cancelled_in = time.monotonic() - started
    others = sum(min(starts) <= trace["timing"]["start"] <= max(starts) for trace in fleet.traces("large").values())
    print(f"while the small run's 20 started, {others} of the large one's did; cancelling it took {cancelled_in:.0f} s")


def recovery(fleet):
    """From SIGKILL of a worker to the second attempt, with the default lease of 30 s."""
    fleet.config([fleet.gated()])
    fleet.run("submit", "run.toml")
    [doomed] = fleet.workers("session")
    wait_for(lambda: fleet.launches)
    fleet.worker("session").wait_to_say("is serving")
    doomed.kill()
    started = time.monotonic()
    wait_for(lambda: fleet.launches == 2, seconds=120)
    print(f"attempt 2 started after {time.monotonic() - started:.1f} s")


def live(fleet):
    """Memory of one worker with 500 live sessions."""
    fleet.config(["600"] * 500, agent=SLEEP)
    worker = fleet.worker("session", "--concurrency", 500)
    worker.wait_to_say("is serving")
    idle = megabytes(worker)
    fleet.run("submit", "run.toml")
    process = psutil.Process(worker.pid)
    wait_for(lambda: sum(child.name() == "sleep" for child in process.children(recursive=True)) == 500, seconds=120)
    wrappers = [child for child in process.children(recursive=True) if child.name() in ("unshare", "cat", "nsenter")]
    wrapped = sum(child.memory_full_info().pss for child in wrappers) / 1e6
    print(f"idle {idle:.0f} MB; a session: {(megabytes(worker) - idle) / 500:.2f} MB in the worker,", end=" ")
    print(f"{wrapped / 500:.2f} MB in its namespace's processes, {process.num_fds() / 500:.1f} descriptors")


def main():
    for benchmark in (growth, sharing, recovery, live):
        if benchmark.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            print(f"== {benchmark.__doc__}")
            with (
                tempfile.TemporaryDirectory() as folder,
                contextlib.closing(RedisServer("redis-server")) as server,
                contextlib.closing(Fleet(Path(folder), server)) as fleet,
            ):
                benchmark(fleet)


if __name__ == "__main__":
    main()
