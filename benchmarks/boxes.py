"""Measures the time that each runtime adds to a rollout."""

import asyncio
import contextlib
import shutil
import statistics
import time

from rollstream.cli.startup import run_with_children
from rollstream.workers import make_agent
from tests.support.images import base_image

from .rig import report

SEAT = {"model": "scripted", "client": {"base_url": "builtin:scripted"}}
TASK = {"prompt": "How many lines does a.txt have?", "files": {"a.txt": "1\n2\n"}}


async def _medians(runtimes, rounds):
    seconds = {runtime["type"]: [] for runtime in runtimes}
    for _ in range(rounds):
        # Alternate between the runtimes, so that a change in the machine's load affects them equally.
        for runtime in runtimes:
            agent, started = make_agent(SEAT | {"runtime": runtime}), time.monotonic()
            trace = await agent.run_async(TASK)
            seconds[runtime["type"]].append(time.monotonic() - started)
            assert trace.last_reply == "The result is 2.", trace.errors
            await asyncio.sleep(0.05)
    return {name: statistics.median(taken) * 1000 for name, taken in seconds.items()}


def boxes(rounds=60):
    """Time per rollout in each runtime, one at a time: the bash agent, a file, a command, two scripted model calls."""
    with base_image() if shutil.which("podman") else contextlib.nullcontext() as image:
        runtimes = [{"type": "subprocess"}, {"type": "bwrap"}, *([{"type": "podman", "image": image}] if image else [])]
        medians = run_with_children(_medians(runtimes, rounds))
    for name, median in medians.items():
        added = median - medians["subprocess"]
        report(name, f"{median:.0f} ms, {added:+.0f} ms", "adds under 50 ms", added < 50 if name == "bwrap" else None)
