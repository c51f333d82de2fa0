"""How a fleet shares itself between runs, and how soon it recovers."""

import time

from tests.support.world import wait_for

from . import rig
from .rig import report, until

SLEEP = {"harness": {"id": "command", "command": ["sh", "-c", 'read -r seconds; sleep "$seconds"; echo ok']}}


def sharing():
    """A run of 20 behind one of 100,000 tasks."""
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
        report("its rollouts that started among the small run's 20", others)


def recovery():
    """From SIGKILL of a worker to the second attempt, with the default lease of 30 s."""
    with rig.fleet() as fleet:
        fleet.config([fleet.gated()])
        fleet.run("submit", "run.toml")
        [doomed] = fleet.workers("session")
        wait_for(lambda: fleet.launches)
        rig.serving(fleet, "session")
        doomed.kill()
        started = time.monotonic()
        wait_for(lambda: fleet.launches == 2)
        report("attempt 2 started after", f"{time.monotonic() - started:.1f} s")
