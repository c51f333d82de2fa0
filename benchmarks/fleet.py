"""Measures how a fleet divides its capacity between runs, and how soon it recovers from a worker's death."""

import time

from tests.support.world import wait_for

from . import rig
from .rig import report, until

SLEEP = {"harness": {"id": "command", "command": ["sh", "-c", 'read -r seconds; sleep "$seconds"; echo ok']}}


def sharing():
    """How a run of 20 tasks is served when it is submitted after a run of 100,000."""
    with rig.fleet() as fleet:
        fleet.config(["0.5"] * 100_000, name="large", agent=SLEEP)
        fleet.config(["0.5"] * 20, name="small", agent=SLEEP)
        fleet.run("submit", "large.toml")
        rig.serving(fleet, concurrency=8)
        until(lambda: fleet.count("scored", "large") > 20)
        fleet.run("submit", "small.toml")
        starts = [trace["timing"]["start"] for trace in fleet.finished("small").values()]
        fleet.run("cancel", "large")
        started = time.monotonic()
        until(lambda: fleet.count("done", "large"))
        report("cancelling the large run, until every result is on disk", f"{time.monotonic() - started:.0f} s")
        others = sum(min(starts) <= it["timing"]["start"] <= max(starts) for it in fleet.traces("large").values())
        report("rollouts of the large run that started among the small run's 20", others)


def recovery():
    """Time from killing a worker with SIGKILL to the second attempt, with the default lease of 30 s."""
    with rig.fleet() as fleet:
        fleet.config([fleet.gated()])
        fleet.run("submit", "run.toml")
        [worker] = fleet.workers("session")
        wait_for(lambda: fleet.launches)
        rig.serving(fleet, "session")
        worker.kill()
        started = time.monotonic()
        wait_for(lambda: fleet.launches == 2)
        report("attempt 2 started after", f"{time.monotonic() - started:.1f} s")
