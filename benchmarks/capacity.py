"""Measures how much of a Redis a large fleet takes, with simulated session workers and a real scorer and sink."""

import asyncio
import contextlib
import json
import multiprocessing
import signal
import statistics
import time

import redis

from rollstream.configs import load_config
from rollstream.pipeline.producer import Plan, submit
from rollstream.pipeline.redis.control import set_paused
from rollstream.pipeline.redis.store import connect

from . import rig
from .rig import configure, own_cpu, report, serving, sums
from .simulated import Load, SimulatedWorker
from .stages import sample_trace

ROLLOUT_SECONDS = 600


def _read_events(url, seconds, results):
    """Read all the events, as `tail` does. Give the entries a second, and some of the chunks' delays."""
    client, position, entries, delays = redis.Redis.from_url(url, protocol=2), "$", 0, []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for _, batch in client.xread({"rollstream:run:events": position}, count=2000, block=1000):
            position, entries, now = batch[-1][0], entries + len(batch), time.time()
            updates = (json.loads(event[b"data"]) for _, event in batch[::20] if event[b"type"] == b"update")
            delays += [now - float(sent) for update in updates for sent in update["content"]["text"].split()]
    results.put((entries / seconds, delays))


async def _simulate(fleet, trace, workers, load, seconds):
    async with contextlib.AsyncExitStack() as stack:
        stores = [await stack.enter_async_context(connect(fleet.redis.url)) for _ in range(workers)]
        simulated = [SimulatedWorker(store, trace, load) for store in stores]
        tasks = [asyncio.create_task(worker.run()) for worker in simulated]
        while sum(worker.busy for worker in simulated) < 0.99 * workers * load.sessions:
            assert not any(task.done() and task.result() for task in tasks)
            await asyncio.sleep(0.5)
        await asyncio.sleep(10)
        results = multiprocessing.Queue()
        reader = multiprocessing.Process(target=_read_events, args=(fleet.redis.url, seconds, results))

        def totals():
            done = sum(worker.handled["completed"] for worker in simulated)
            return time.monotonic(), own_cpu(fleet.redis.process), sum(worker.chunks for worker in simulated), done

        reader.start()
        before = totals()
        entries, delays = await asyncio.to_thread(results.get)
        elapsed, *used = (new - old for new, old in zip(totals(), before, strict=True))
        assert not any(task.done() or worker.handled["fenced"] for task, worker in zip(tasks, simulated, strict=True))
        live = sum(worker.busy for worker in simulated)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    return live, entries, delays, *(amount / elapsed for amount in used)


def _fleet(workers, load, seconds):
    with rig.model() as url, rig.fleet() as fleet:
        trace = sample_trace(fleet, url)
        configure(fleet, sums(workers * load.sessions // 8), url, rollouts=12)
        fleet.run("submit", "run.toml")
        serving(fleet, "scorer", "sink")
        live, entries, delays, cpu, chunks, done = asyncio.run(_simulate(fleet, trace, workers, load, seconds))
        memory = fleet.redis.client.info("memory")["used_memory"] / 1e6
        assert fleet.count("scored") > done * seconds / 2 and not fleet.count("errors")
    rates = f"{chunks:,.0f} chunks, {entries:,.0f} events and {done:.0f} rollouts a second; {memory:.0f} MB in Redis"
    report(f"{live:,} sessions on {workers} workers", rates)
    cuts = statistics.quantiles(delays, n=100)
    report("from a chunk to XREAD", f"p50 {cuts[49] * 1000:.0f} ms, p99 {cuts[98] * 1000:.0f} ms")
    report("Redis, with one reader of the events", f"{cpu:.1%} of a core", "at most 50%", cpu <= 0.5)


def streaming_fleet(workers=50, sessions=200, seconds=30):
    """Redis's CPU for sessions that stream 20 chunks a second, in turns of 10 s and rollouts of 10 minutes."""
    _fleet(workers, Load(sessions, chunks_a_turn=200, turn_seconds=10, rollout_seconds=ROLLOUT_SECONDS), seconds)


def waiting_fleet(workers=100, sessions=1000, seconds=30):
    """Redis's CPU for sessions that get one reply a minute, in rollouts of 10 minutes."""
    _fleet(workers, Load(sessions, chunks_a_turn=1, turn_seconds=60, rollout_seconds=ROLLOUT_SECONDS), seconds)


async def _submit_waiting(fleet, count):
    """Submit runs of which a third are paused, a third are for another queue, and a third share one full pool."""
    async with connect(fleet.redis.url) as store:
        for number in range(count):
            more = [{}, {"queue": "other"}, {"limits": {"max_live": 1, "pool": "full"}}][number % 3]
            path = fleet.config([fleet.gated()] * 20, f"run{number}", **more)
            await submit(store, Plan(load_config(path), path.parent), None, False)
            if not more:
                await set_paused(store, f"run{number}", True)


def _idle_cost(stage, runs, seconds):
    with rig.fleet() as fleet:
        asyncio.run(_submit_waiting(fleet, runs))
        [holder] = serving(fleet, "session", concurrency=1)
        rig.until(lambda: fleet.launches)
        holder.send_signal(signal.SIGSTOP)  # It keeps the pool full, for the 30 s of its lease.
        serving(fleet, stage)
        time.sleep(10)

        def used():
            cpu = fleet.redis.client.info("cpu")
            return cpu["used_cpu_sys"] + cpu["used_cpu_user"]

        before = used()
        time.sleep(seconds)
        return (used() - before) / seconds


def idle(seconds=10):
    """Redis's CPU for one idle worker of each stage, with 30 and with 600 runs that wait."""
    for stage in ("session", "scorer", "sink"):
        few, many = (_idle_cost(stage, runs, seconds) for runs in (30, 600))
        report(stage, f"{few:.2%} and {many:.2%} of a core: {many / few:.1f} x", "at most 3", many <= 3 * few)
