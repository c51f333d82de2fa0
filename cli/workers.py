"""`rollstream worker ...`"""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..configs.base import check_name
from ..pipeline.files.base import Location
from ..pipeline.files.local import LocalFiles
from ..pipeline.files.opening import open_files
from ..pipeline.redis.clients import ScorerClient, SessionClient, SinkClient
from ..pipeline.redis.store import RedisAway, Store, open_store
from ..workers.worker import Worker
from .exits import Exit
from .logs import set_up_logging
from .startup import run_with_children
from .terminal import say

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    url: str | None
    lease: float
    drain: float
    only: str | None
    log_format: str
    log_level: str
    metrics_port: int | None
    metrics_host: str
    supervised: bool


def session(concurrency: int, queue: str, max_recorded: int | None, **common: Any) -> int:
    from ..workers.runtimes.mounts import hide_socket
    from ..workers.session.worker import SessionWorker

    check_name(queue, "the name of a worker's single queue")
    options = Options(**common)
    hide_socket(options.url)
    most_bytes = max_recorded and max_recorded * 2**20
    return _serve(
        "session",
        options,
        lambda store: SessionWorker(SessionClient(store, queue, options.lease, options.only), concurrency, most_bytes),
    )


def scorer(concurrency: int, processes: int, **common: Any) -> int:
    from ..workers.scorer.worker import ScorerWorker

    options = Options(**common)
    return _serve(
        "scorer",
        options,
        lambda store: ScorerWorker(ScorerClient(store, options.lease, options.only), concurrency, processes),
    )


def sink(out: Location, **common: Any) -> int:
    from ..workers.sink.worker import SinkWorker

    options = Options(**common)
    files = open_files(out)
    try:
        files.prepare()
    except OSError as problem:
        if isinstance(files, LocalFiles):
            raise
        # Like Redis, a store may be away when a worker starts. A wrong bucket or key is a UsageError.
        say(f"Note: {problem}. The sink will keep trying.")
    return _serve("sink", options, lambda store: SinkWorker(SinkClient(store, options.lease, options.only), files))


def _serve(stage: str, options: Options, build: Callable[[Store], Worker[Any]]) -> int:
    async def serve() -> int:
        # `open_store` does not wait for a connection, since a worker may start before its Redis or during an outage.
        async with open_store(options.url) as store, contextlib.AsyncExitStack() as servers:
            worker = build(store)
            _stop_on_signals(worker, options)
            if options.metrics_port is not None:
                from ..workers.metrics import serving_metrics

                metrics = serving_metrics(worker, options.metrics_host, options.metrics_port)
                port = await servers.enter_async_context(metrics)
                log.info("Metrics at http://%s:%d/metrics", options.metrics_host, port)
            try:
                await worker.client.store.check_server()
            except RedisAway:
                return Exit.OK
            log.info("Worker %s is serving %s", worker.client.name, store.label)
            await worker.run()
        return Exit.OK

    set_up_logging(options.log_level, options.log_format, stage)
    return run_with_children(serve())


def _stop_on_signals(worker: Worker[Any], options: Options) -> None:
    loop, drains = asyncio.get_running_loop(), [options.drain]

    def on_signal() -> None:
        drain = drains.pop() if drains else 0
        if drain and worker.unfinished():
            log.info("Draining for up to %g s; a second signal hands the work back at once", drain)
        worker.stop(drain)

    def on_stdin() -> None:
        if not os.read(0, 4096):
            loop.remove_reader(0)
            worker.stop(0)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, on_signal)
    if options.supervised:
        loop.add_reader(0, on_stdin)
