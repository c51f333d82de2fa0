"""A worker's trouble with one thing does not stop its other work."""

import asyncio
import threading

from redis.exceptions import ResponseError

from rollstream.workers.sink.writer import RunWriter

from ..support.service import asking
from ..support.world import eventually


async def test_a_run_that_is_slow_to_write_does_not_hold_up_another(workers, monkeypatch):
    finish, is_merging, may_end = RunWriter.finish, threading.Event(), threading.Event()

    def slow_finish(writer, *more):
        if writer.name == "slow":
            is_merging.set()
            may_end.wait(60)
        finish(writer, *more)

    monkeypatch.setattr(RunWriter, "finish", slow_finish)
    await workers.submit([asking("a")], "slow")
    await eventually(is_merging.is_set)
    await workers.submit([asking("b")])
    assert (await workers.results(), (await workers.status("slow")).done) == ([(1, 1)], False)
    may_end.set()
    assert await workers.results("slow") == [(1, 1)]


async def test_events_go_on_after_one_batch_could_not_be_published(workers, service, monkeypatch, caplog):
    has_failed = asyncio.Event()

    def failing_once(publish):
        async def replacement(*arguments):
            if not has_failed.is_set():
                has_failed.set()
                raise ResponseError("WRONGTYPE")
            return await publish(*arguments)

        return replacement

    async def has_a_call_event():
        return any(it[b"type"] == b"model.call" for _, it in await workers.store.redis.xrange("rollstream:run:events"))

    for worker in workers.sessions:
        monkeypatch.setattr(worker.client, "publish", failing_once(worker.client.publish))
    # The rollout cannot end, and so send its events with its commit, until the test has seen them.
    service.fault = lambda text: service.open.clear() if text == "a 1" and not service.answered()[1:] else None
    await workers.submit([asking("a", calls=2)])
    await eventually(has_a_call_event)
    service.fault = lambda _: None
    service.open.set()
    assert (await workers.results(), "Cannot publish events" in caplog.text) == ([(1, 1)], True)
