"""Measures how long the commands take."""

import json
import statistics
import subprocess
import time
import urllib.request

import psutil

from tests.support.browser import start_dashboard
from tests.support.world import ROLLSTREAM

from . import rig
from .rig import report


def _median_seconds(fleet, args, rounds):
    seconds = []
    for _ in range(rounds):
        started = time.monotonic()
        fleet.run(*args)
        seconds.append(time.monotonic() - started)
    return statistics.median(seconds)


def commands():
    """Time from a command's start to its exit; the median of 11 runs."""
    with rig.fleet() as fleet:
        report("run demo", f"{_median_seconds(fleet, ['run', 'demo', '--fresh'], 11):.2f} s")
        for args in (["--help"], ["status"], ["tail", "demo"]):
            seconds = _median_seconds(fleet, args, 11)
            report(args[0], f"{seconds:.2f} s", "under 0.5 s", seconds < 0.5)


def inflated_demo(fleet, count):
    """Write a run of `count` traces and return its folder.

    They are copies of the demo's, padded to about 20 KB, and each has its own task, which is the most expensive case.
    """
    fleet.run("run", "demo")
    traces = list(fleet.traces("demo").values())
    config = json.loads((fleet.path / "runs/demo/config.json").read_text())
    folder = fleet.write("large/demo/config.json", json.dumps(config | {"tasks": count, "rollouts": 1})).parent
    with (folder / "traces.jsonl").open("w") as file:
        for number in range(count):
            trace = traces[number % len(traces)]
            trace["rollout"]["id"], trace["task"]["key"] = f"{number}-0", str(number)
            trace["nodes"][0]["message"]["content"] = "word " * 3200
            file.write(json.dumps(trace) + "\n")
    return folder


def reports(count=100_000):
    """`report` and the dashboard on 100,000 traces of 20 KB, from the page cache."""
    with rig.fleet() as fleet:
        folder = inflated_demo(fleet, count)
        for what, more in {"report": [], "report --by": ["--by", "skill"], "report of two": [folder]}.items():
            argv = ["/usr/bin/time", "--format=%e %M", ROLLSTREAM, "report", folder, *more]
            seconds, peak = subprocess.run(argv, capture_output=True, text=True, check=True).stderr.split()
            report(what, f"{seconds} s, at most {int(peak) / 1024:.0f} MB")
        _browse(fleet, folder)


def _browse(fleet, folder):
    def load(query=""):
        started = time.monotonic()
        with urllib.request.urlopen(f"{url}runs/demo{query}") as response:
            return b"Still reading" not in response.read() and time.monotonic() - started

    url, started = start_dashboard(fleet, folder), time.monotonic()
    rig.until(load)
    size = psutil.Process(fleet.commands[-1].pid).memory_info().rss / 1e6
    report("dashboard, until it has read them all", f"{time.monotonic() - started:.1f} s, {size:.0f} MB")
    for query in ("", "?sort=task&page=900", "?sort=-reward&text=result", "/rollouts/77777-0"):
        report(f"page /runs/demo{query}", f"{statistics.median(load(query) for _ in range(5)) * 1000:.0f} ms")
