"""Measures the remote runtimes against the tests' stand-ins for Prime and Modal, and their Kubernetes cluster."""

import contextlib
import statistics
import threading

import psutil

from tests.support import clouds
from tests.support.model import Model

from . import rig
from .rig import report, serving, until

ROUND_TRIP = 0.05
TIMED_CALLS = """times = []
for _ in range(31):
    began = time.monotonic(); chat('go'); times.append(time.monotonic() - began); time.sleep(0.15)
say(sorted(times)[15])"""


@contextlib.contextmanager
def _fleet_at(name):
    with clouds.new_cloud(name) as cloud, rig.fleet() as fleet, contextlib.closing(Model()) as model:
        fleet.env |= cloud.env
        yield cloud, fleet, model


def _run(fleet, tasks, name, seat):
    fleet.config(tasks, name, agent=seat, rewards={"correct": None}, limits={"max_live": 1})
    fleet.run("submit", f"{name}.toml", "--wait")
    return list(fleet.traces(name).values())


def remote_delay(boxes=5):
    """What 50 ms to the provider adds to a model call, and to the start of a rollout with 1 file and with 2,000."""
    for name in clouds.NAMES:
        with _fleet_at(name) as (cloud, fleet, model):
            serving(fleet)
            seat, seconds = model.seat | {"runtime": cloud.runtime}, {}
            for delay in (0, ROUND_TRIP):
                cloud.wire.delay = delay / 2
                [trace] = _run(fleet, [TIMED_CALLS], f"calls-{delay * 1000:.0f}", seat)
                seconds.setdefault("a model call", []).append(float(trace["root_reply"]))
                for files in (1, 2000):
                    task = {"prompt": "pass", "files": {f"folder/{it}": "text" for it in range(files)}}
                    traces = _run(fleet, [task] * boxes, f"files-{files}-{delay * 1000:.0f}", seat)
                    for part in ("boot", "setup"):
                        spans = [it["timing"][part]["end"] - it["timing"][part]["start"] for it in traces]
                        seconds.setdefault(f"{part}, {files} files", []).append(statistics.median(spans))
        for what, (near, far) in seconds.items():
            trips = (far - near) / ROUND_TRIP
            figure = f"{near * 1000:.0f} ms, then {far * 1000:.0f} ms: {trips:.1f} round trips"
            report(f"{name}, {what}", figure, "at most 2", trips <= 2 if what == "a model call" else None)


def remote_sessions(prime=500, modal=500, kubernetes=100):
    """The worker's memory for each live remote session, which waits on a model call. The boxes take 30 MB each."""
    for name, count in zip(clouds.NAMES, (prime, modal, kubernetes), strict=True):
        if count:
            _hold(name, count)


def _hold(name, count):
    with _fleet_at(name) as (cloud, fleet, model):
        worker, *_ = serving(fleet, concurrency=count)
        # Two cores start few boxes a second.
        small = {"creates_per_second": 0.5, "container": {"resources": {"requests": {"cpu": "1m", "memory": "32Mi"}}}}
        seat = model.seat | {"runtime": cloud.runtime | (small if name == "kubernetes" else {"creates_per_second": 2})}
        _run(fleet, ["chat('go')"], "first", seat)
        idle, released = psutil.Process(worker.pid).memory_full_info().pss, threading.Event()
        model.answer = lambda _: released.wait() and "ok"
        fleet.config(["say(chat('go'))"] * count, agent=seat)
        fleet.run("submit", "run.toml")
        try:
            until(lambda: len(model.requests) > count)
            each = (psutil.Process(worker.pid).memory_full_info().pss - idle) / count / 1e6
        finally:
            released.set()
        report(f"{name}, {count} sessions", f"{each:.2f} MB each, beyond {idle / 1e6:.0f} MB", "under 1", each < 1)
        rig.wait_all_correct(fleet, count)
        until(lambda: not cloud.boxes())
