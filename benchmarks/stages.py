"""Measures the producer, the scorer and the sink separately."""

import asyncio
import contextlib
import statistics
import subprocess
import time

from rollstream.pipeline.redis.clients import SessionClient
from rollstream.pipeline.redis.store import connect
from rollstream.schemas import WireTrace
from tests.support.s3_server import S3Server
from tests.support.task_files import parquet
from tests.support.world import ROLLSTREAM, wait_for

from . import rig
from .rig import configure, report, serving, spread, sums, wait_all_correct

TURNS, PADDING = 8, 800


async def _complete_all(url, trace):
    """Do the session workers' part: complete every rollout with the same real trace."""
    async with connect(url) as store:
        client = SessionClient(store, "rollouts")
        while jobs := (await client.take(100))[0]:
            for job in jobs:
                trace.rollout.id, trace.rollout.run_uid = job.rollout, job.uid
                await client.commit(job, [], [trace], None)


def _rate(count, progress):
    """Return the items done per second, measured from 10% of `count` to the end."""
    first = wait_for(lambda: (done := progress()) >= count / 10 and (done, time.monotonic()))
    wait_for(lambda: progress() == count)
    return (count - first[0]) / (time.monotonic() - first[1])


def _scorers_rate(fleet, run, count, trace):
    fleet.run("submit", f"{run}.toml")
    asyncio.run(_complete_all(fleet.redis.url, trace))
    serving(fleet, "scorer")
    return _rate(count, lambda: fleet.count("scored", run))


def sample_trace(fleet, url):
    """Return a real trace of about 20 KB."""
    configure(fleet, sums(1, TURNS, PADDING), url, name="sample")
    fleet.run("run", "sample.toml")
    return WireTrace.model_validate(fleet.traces("sample")["0-0"])


def _sample(fleet, url, count):
    """Return a real trace, and configure a run of `count` rollouts that may all wait for a stage at once."""
    configure(fleet, sums(count), url, limits={"lag_bytes": 2**40})
    return sample_trace(fleet, url)


def _rates(count):
    """Return the rates of the scorer, the sink, and the scorer with a reward from a file, then a trace's size."""
    with rig.model() as url, rig.fleet() as fleet:
        trace = _sample(fleet, url, count)
        scorer = _scorers_rate(fleet, "run", count, trace)
        serving(fleet, "sink")
        sink = _rate(count, lambda: count - fleet.redis.client.hlen("rollstream:run:unwritten"))
        wait_all_correct(fleet, count)
        fleet.close()
        fleet.write("own.py", "def f(trace): return trace.last_reply.endswith('7')")
        own = {"limits": {"lag_bytes": 2**40}, "rewards": {"correct": {"fn": "own.py:f"}}}
        configure(fleet, sums(count // 2), url, name="own", **own)
        return scorer, sink, _scorers_rate(fleet, "own", count // 2, trace), len(trace.to_json())


def throughput(count=10_000, rounds=5):
    """Traces per second through the scorer, then the sink, on a backlog of real traces."""
    scorer, sink, own, sizes = zip(*(_rates(count) for _ in range(rounds)), strict=True)
    for what, rates in {f"scorer, {sizes[0] / 1000:.1f} KB traces of {TURNS} turns": scorer, "sink": sink}.items():
        report(what, f"{spread(rates, ',.0f')} a second", "3,000/s", statistics.median(rates) >= 3000)
    report("scorer, with a reward from a file", f"{spread(own, ',.0f')} a second")


def _store_rates(count, store):
    """Return the traces a second until they are acknowledged and until the run is done, the requests, and the size."""
    with rig.model() as url, rig.fleet() as fleet:
        _scorers_rate(fleet, "run", count, trace := _sample(fleet, url, count))
        fleet.env |= store.env
        store.relay.requests, out = 0, store.new_folder()
        fleet.worker("sink", "--out", out).wait_to_say("is serving")
        started = time.monotonic()
        wait_for(lambda: not fleet.redis.client.hlen("rollstream:run:unwritten"))
        stored = time.monotonic() - started
        wait_for(lambda: fleet.count("done"))
        done = time.monotonic() - started
        assert len(store.traces(f"{out}/run")) == count
        return count / stored, count / done, store.relay.requests, len(trace.to_json())


def object_store(count=10_000, rounds=3):
    """Traces per second through a sink into SeaweedFS on the same machine, on a backlog of real traces."""
    with contextlib.closing(S3Server()) as store:
        stored, done, requests, sizes = zip(*(_store_rates(count, store) for _ in range(rounds)), strict=True)
    for what, rates in {f"{sizes[0] / 1000:.1f} KB traces, stored": stored, "with the merge": done}.items():
        report(what, f"{spread(rates, ',.0f')} a second", "500/s", statistics.median(rates) >= 500)
    report(f"requests for {count:,} traces", spread(requests, ",.0f"))


def _submit(count, as_parquet):
    """Return the seconds that submitting took, the producer's peak megabytes, and all the figures as text."""
    with rig.fleet() as fleet:
        configure(fleet, sums(1 if as_parquet else count), "http://127.0.0.1:1/v1")
        # Measure with GNU time: a child's peak memory starts at its parent's, and this process holds all the tasks.
        argv = ["/usr/bin/time", "--format=%M", ROLLSTREAM, "submit", "run.toml"]
        if as_parquet:
            (fleet.path / "run.parquet").write_bytes(parquet(list(sums(count)), row_group_size=count))
            argv += ["--taskset.path", "run.parquet"]
        started = time.monotonic()
        done = subprocess.run(argv, cwd=fleet.path, env=fleet.env, capture_output=True, check=True)
        seconds, peak = time.monotonic() - started, int(done.stderr.split()[-1]) / 1024
        assert fleet.count("queued") == count
        held = fleet.redis.client.info("memory")["used_memory"] / 1e6
    return seconds, peak, f"{seconds:.1f} s, at most {peak:.0f} MB in the producer, {held:.0f} MB in Redis"


def submit():
    """Time and memory needed to submit many small tasks."""
    first = None
    for count in (10_000, 100_000):
        seconds, peak, figure = _submit(count, as_parquet=False)
        first = first or peak
        report(f"{count:,} tasks", figure, "under 60 s, in flat memory", seconds < 60 and peak < 1.2 * first)


def submit_parquet():
    """The same from a Parquet file that is one row group."""
    first = None
    for count in (100_000, 1_000_000):
        _, peak, figure = _submit(count, as_parquet=True)
        first = first or peak
        report(f"{count:,} tasks", figure, "flat memory", peak < 1.2 * first)
