"""Runs two session workers against a provider that goes down or limits them, at full length, and checks each figure.

    make provider-faults                     every case, one after another
    make provider-faults ARGS="outage rpm"   some of them

The shares of a limit are measured on the provider's clock, so they need an idle machine.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path

from .support.project import Fleet
from .support.provider import HttpError
from .support.redis_server import RedisServer
from .support.service import HEALTH_CHECK, LIMITED, OVERLOADED, FixedWindow, Service, SlidingWindow, TokenBucket, asking
from .support.world import wait_for


@contextlib.contextmanager
def running(service, tasks, concurrency, timeout=60, **client):
    """Submit the tasks to a new fleet, with no rollout retries, and yield the fleet."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="faults-")))
        server = stack.enter_context(contextlib.closing(RedisServer("redis-server")))
        fleet = stack.enter_context(contextlib.closing(Fleet(folder, server)))
        fleet.env |= service.env
        for _ in range(2):
            fleet.worker("session", "--concurrency", concurrency // 2).wait_to_say("is serving")
        fleet.workers("scorer", "sink")
        seat = service.seat(**client) | {"retries": {"max_retries": 0}, "timeout": {"rollout": timeout}}
        fleet.config(tasks, agent=seat)
        fleet.run("submit", "run.toml")
        yield fleet


def problems_of(fleet, *services):
    """Wait for the run, and return what shows a lost rollout, a restarted one, or a call that was paid for twice."""
    wait_for(lambda: fleet.count("done") or fleet.count("parked"), "the run", 900)
    traces, texts = fleet.traces().values(), [it.text for service in services for it in service.answered()]
    counts = {
        "rollouts have no reward of 1": fleet.count("total") - sum(trace["reward"] == 1 for trace in traces),
        "rollouts were restarted": sum(trace["rollout"]["attempt"] > 1 for trace in traces),
        "answered calls were repeated": len(texts) - len(set(texts)),
    }
    return [f"{count} {what}" for what, count in counts.items() if count]


def outage():
    with Service(seconds=0.2) as service:
        tasks = [asking(number, calls=3, stream=number % 2 == 0) for number in range(200)]
        with running(service, tasks, concurrency=100) as fleet:
            wait_for(lambda: len(service.answered()) >= 100)
            service.open.clear()
            wait_for(lambda: service.in_flight == 100, "100 calls in flight")
            service.fail_with(OVERLOADED)
            service.open.set()
            time.sleep(120)
            note, ended = fleet.status()["held_because"], time.monotonic()
            service.fail_with(None)
            problems = problems_of(fleet, service)
    after = [it.at - ended for it in service.answered() if it.at > ended]
    print(f"  {len(service.refused())} requests in the outage; the first answer came {after[0]:.1f} s after it,")
    print(f"  {sum(it < after[0] + 1 for it in after)} in the next second, and the 100th after {after[99]:.1f} s")
    return problems + ([] if "outage" in (note or "") else ["status did not name the outage"])


def share_used(service, limiter):
    """The share of the limit that was used. The first window is left out, since a burst may use it at once."""
    times = [it.at for it in service.answered()]
    start, windows = times[0] + limiter.seconds, (times[-1] - times[0]) // limiter.seconds - 1
    return sum(start <= it < start + windows * limiter.seconds for it in times) / (windows * limiter.limit)


def unknown_limit(limiter, calls, headers=None):
    with Service(seconds=0.1, limiter=limiter) as service:
        service.refusal = HttpError(LIMITED.kind, headers or {})
        tasks = [asking(number, calls=3) for number in range(calls // 3)]
        with running(service, tasks, concurrency=24) as fleet:
            problems = problems_of(fleet, service)
    share, checks = share_used(service, limiter), sum(it.text == HEALTH_CHECK for it in service.log)
    print(f"  {share:.1%} used; {len(service.refused())} answers of 429 and {checks} health checks for {calls} calls")
    return problems + ([] if share >= 0.8 else ["under 80% of the limit was used"])


def known_limit(rpm):
    with Service(seconds=0.1, limiter=SlidingWindow(rpm)) as service:
        tasks = [asking(number, calls=3) for number in range(rpm * 3 // 4)]
        with running(service, tasks, concurrency=48, rpm=rpm) as fleet:
            problems = problems_of(fleet, service)
    times = [it.at for it in service.answered()]
    share = (len(times) - 1) / (times[-1] - times[0]) * 60 / rpm
    print(f"  {share:.1%} used; {len(service.refused())} answers of 429; at most {service.most_in(60)} in 60 s")
    return problems + ([] if share >= 0.95 and not service.refused() else ["a 429, or under 95% used"])


def replica():
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as doomed:
        services = [it.enter_context(Service(seconds=0.2)) for it in (doomed, stack, stack)]
        for service in services:
            service.provider.key = services[0].provider.key
        tasks = [asking(number, calls=6, stream=number % 2 == 0) for number in range(150)]
        with running(services[0], tasks, concurrency=60, replicas=[it.url for it in services[1:]]) as fleet:
            wait_for(lambda: len(services[0].answered()) > 80 and services[0].in_flight > 5)
            services[0].open.clear()
            wait_for(lambda: services[0].in_flight > 15)
            time.sleep(0.5)
            in_flight, answered = services[0].in_flight, services[0].answered()
            doomed.close()
            wait_for(lambda: not services[0].in_flight)
            # What it went on to answer reached nobody.
            services[0].log = answered
            problems = problems_of(fleet, *services)
    print(f"  it died with {in_flight} calls in flight; calls answered: {[len(it.answered()) for it in services]}")
    return problems


CASES = {
    "outage": outage,
    "sliding": lambda: unknown_limit(SlidingWindow(30), 120),
    "sliding-600": lambda: unknown_limit(SlidingWindow(600), 2100),
    "refusals-count": lambda: unknown_limit(SlidingWindow(120, counts_refusals=True), 420),
    "fixed": lambda: unknown_limit(FixedWindow(50, 10), 450),
    "bucket": lambda: unknown_limit(TokenBucket(60), 210),
    "per-second": lambda: unknown_limit(SlidingWindow(10, 1), 450, {"Retry-After": "1"}),
    "no-burst": lambda: unknown_limit(TokenBucket(10, 1, burst=1), 450),
    "rpm": lambda: known_limit(600),
    "rpm-30": lambda: known_limit(30),
    "replica": replica,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"no case is named {min(unknown)}")
    failed = False
    for name in names:
        print(f"{name}:", flush=True)
        problems = CASES[name]()
        print("  FAILED: " + "; ".join(problems) if problems else "  No rollout was lost or restarted.", flush=True)
        failed |= bool(problems)
    sys.exit(failed)


if __name__ == "__main__":
    main()
