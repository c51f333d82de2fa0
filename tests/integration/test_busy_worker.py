"""A worker with many streams reads them in batches, and chatty agents cannot make it hold more and more."""

import asyncio
import contextlib
import socket

import aiohttp
import pytest
from aiohttp import web

from rollstream.pipeline.redis.clients import SessionClient
from rollstream.pipeline.redis.store import Store
from rollstream.workers.gateway import pacing
from rollstream.workers.gateway.apis.chat import Completion
from rollstream.workers.redaction import Redactor
from rollstream.workers.session import events
from rollstream.workers.session.worker import SessionWorker

from ..support.pipeline import Pipeline
from ..support.world import eventually, require


@pytest.mark.parametrize("busy_at", [1, 2])
async def test_a_stream_is_kept_until_the_tick_only_on_a_busy_worker(monkeypatch, busy_at):
    require(pacing.CAN_PACE, "Linux 4.18")
    for name, value in {"BUSY_STREAMS": busy_at, "UNPACED_SECONDS": -1}.items():
        monkeypatch.setattr(pacing, name, value)
    for name in ("SECONDS_A_STREAM", "LONGEST_TICK_SECONDS"):
        monkeypatch.setattr(pacing, name, 600)
    pacer, answer, read, to_send = pacing.StreamPacer(), Completion(), [], asyncio.Queue()

    async def stream(request):
        await (response := web.StreamResponse()).prepare(request)
        while data := await to_send.get():
            await response.write(data)
        return response

    async def read_all(response):
        async for chunk in pacer.paced(response.content.iter_any(), response, answer):
            answer.text.append("some")
            read.append(chunk)

    await (runner := web.ServerRunner(web.Server(stream))).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    async with aiohttp.ClientSession() as http, http.get(f"http://127.0.0.1:{runner.addresses[0][1]}") as response:
        connection, reading = (
            response.connection.transport.get_extra_info("socket"),
            asyncio.create_task(read_all(response)),
        )
        to_send.put_nowait(b"first")
        await eventually(lambda: read)
        to_send.put_nowait(b"second")
        if busy_at == 1:
            with connection.dup() as copy:
                await eventually(lambda: b"second" in peek(copy))
            assert read == [b"first"]
            pacer._tick.cancel()
            pacer._release()
        await eventually(lambda: read == [b"first", b"second"])
        pacer._release()
        to_send.put_nowait(b"")
        await reading
        assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT) == 1
    await runner.cleanup()


def peek(connection):
    with contextlib.suppress(BlockingIOError):
        return connection.recv(1000, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    return b""


@pytest.mark.parametrize("flood", ["say('x' * 100_000)", "raw(b'x' * 100_000)"], ids=["updates", "one endless line"])
async def test_past_the_workers_limit_the_chatty_rollout_is_retried_and_the_quiet_one_goes_on(
    start_redis, project, flood
):
    async with Store.from_url(start_redis().url) as store:
        pipe, worker = Pipeline(store, project), SessionWorker(SessionClient(store, "rollouts"), 2, 2**20)
        await pipe.submit([project.gated(), f"[{flood} for _ in range(20)]"], agent={"retries": {"max_retries": 1}})
        running = asyncio.create_task(worker.run())
        await eventually(lambda: worker.handled == {"retried": 1, "completed": 1})
        project.open_gate()
        await eventually(lambda: worker.handled["completed"] == 2)
        worker.stop(0)
        await running
        await pipe.score()
        chatty, quiet = await pipe.store_all()
    assert ([error["type"] for error in chatty["errors"]], chatty["reward"]) == (["WorkerFull"] * 2, None)
    assert (quiet["errors"], quiet["turns"][0]["reply"], worker._memory.used) == ([], "ok", 0)


def test_unpublished_events_are_bounded_over_the_worker_and_a_quiet_attempt_loses_none(monkeypatch):
    monkeypatch.setattr(events, "MAX_WORKERS_PENDING_BYTES", 3 * 2**20)
    total = events.Pending()
    *chatty, quiet = (events.EventBuffer(Redactor(), lambda: None, total) for _ in range(11))
    for buffer in chatty * 100 + [quiet]:
        buffer.emit("meta", {"value": "x" * 20_000})
    assert (3 * 2**20 < total.bytes < 4 * 2**20, len(quiet.pending())) == (True, 1)
    for buffer in (*chatty, quiet):
        buffer.close()
    assert total.bytes == 0
