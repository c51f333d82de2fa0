"""Our Lua writes RQ's keys itself. These tests hold it to what RQ's own code reads."""

import functools
import pickle
import sys
from pathlib import Path

import pytest
import redis
from rq import Queue, Worker
from rq.job import Job

from ..support.world import wait_for

RQ = str(Path(sys.executable).with_name("rq"))


@pytest.fixture
def queue(fleet):
    with redis.Redis.from_url(fleet.redis.url) as connection:
        yield Queue("rollouts", connection=connection, serializer="json")


def rq_info(fleet):
    command = fleet.start("info", "--raw", "--url", fleet.redis.url, program=RQ)
    assert command.finish() == 0
    return command.output


@pytest.mark.usefixtures("short_leases")
@pytest.mark.slow
def test_rq_info_shows_our_jobs_and_workers_truthfully(fleet, queue):
    fleet.config(["say('ok')", "os._exit(1)", *[fleet.gated()] * 5])
    fleet.run("submit", "run.toml")
    job = queue.jobs[0]
    assert (job.get_status(), job.description, job.args[0]["run"], job.func.__name__) == (
        "queued",
        "run 0-0",
        "run",
        "run_job",
    )
    session = fleet.worker("session", "--concurrency", 2)
    wait_for(lambda: fleet.launches == 2 and "busy rollouts" in rq_info(fleet))
    info = rq_info(fleet)
    assert "queue rollouts 3, 2 executing, 0 finished, 0 failed" in info
    assert f"{session.pid}) busy rollouts. jobs: 1 finished, 1 failed" in info
    [worker] = Worker.all(connection=queue.connection)
    running = Job.fetch_many(queue.started_job_registry.get_job_ids(), queue.connection, serializer="json")
    assert {(job.get_status(), job.worker_name) for job in running} == {("started", worker.name)}

    expiries = functools.partial(queue.connection.zrange, queue.started_job_registry.key, 0, -1, withscores=True)
    before = dict(expiries())
    wait_for(lambda: [expiry > before[job] for job, expiry in expiries()] == [True, True])

    session.kill()
    wait_for(lambda: "0 executing" in (text := rq_info(fleet)) and "worker " not in text)
    fleet.open_gate()
    fleet.workers()
    assert len(fleet.finished()) == 7
    assert "queue rollouts 0, 0 executing, 0 finished, 0 failed" in rq_info(fleet)


def test_rqs_own_clean_up_and_empty_lose_nothing(fleet, queue):
    fleet.config([fleet.gated()] * 3)
    fleet.run("submit", "run.toml")
    fleet.worker("session", "--concurrency", 1)
    wait_for(lambda: fleet.launches)
    queue.started_job_registry.cleanup(timestamp=10**11)  # As on a host whose clock is far ahead.
    queue.empty()
    fleet.open_gate()
    fleet.workers("scorer", "sink")
    assert (len(fleet.finished()), fleet.launches, queue.failed_job_registry.count) == (3, 3, 0)


def test_our_workers_run_no_other_function_and_never_unpickle(fleet, queue):
    class Marker:
        def __reduce__(self):
            return Path.touch, (fleet.path / "unpickled",)

    called = queue.enqueue("os.mkdir", str(fleet.path / "called"))
    pickled = queue.enqueue("os.getpid")
    queue.connection.hset(pickled.key, mapping=dict.fromkeys(["data", "meta"], pickle.dumps(Marker())))
    fleet.config(["say('ok')"])
    fleet.workers()
    fleet.run("submit", "run.toml", "--wait")
    assert set(queue.failed_job_registry.get_job_ids()) == {called.id, pickled.id}
    assert not {"called", "unpickled"} & {path.name for path in fleet.path.iterdir()}


@pytest.mark.slow
def test_a_stock_rq_worker_can_run_our_jobs(fleet):
    fleet.config(["say('ok')"] * 2)
    fleet.run("submit", "run.toml")
    stock = fleet.start("worker", "-S", "json", "--url", fleet.redis.url, "rollouts", program=RQ)
    wait_for(lambda: stock.output.count("Job OK") == 2 or "Traceback" in stock.output)
    fleet.workers("scorer", "sink")
    assert [trace["reward"] for trace in fleet.finished().values()] == [1, 1]
