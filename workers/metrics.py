"""A worker's Prometheus metrics, and the probes by which an orchestrator checks on it."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from ..configs.errors import UsageError
from ..pipeline.spend import Spend
from .worker import Worker


class _WorkerCollector(Collector):
    def __init__(self, worker: Worker[Any]) -> None:
        self._worker = worker
        self.backlog: int | None = None
        """None while Redis does not answer. The metric is then left out, so that no autoscaler takes it for 0."""

    def collect(self) -> Iterator[Metric]:
        stage = self._worker.client.stage
        busy = GaugeMetricFamily(
            "rollstream_busy", "Live sessions, traces being scored, or runs being written.", labels=["stage"]
        )
        busy.add_metric([stage], self._worker.busy)
        handled = CounterMetricFamily("rollstream_handled", "Finished work, by outcome.", labels=["stage", "outcome"])
        for outcome, count in dict(self._worker.handled).items():
            handled.add_metric([stage, outcome], count)
        outages = CounterMetricFamily("rollstream_redis_failures", "Redis calls that failed.", labels=["stage"])
        outages.add_metric([stage], self._worker.client.store.failures)
        yield from (busy, handled, outages)
        if self.backlog is not None:
            meaning = "Rollouts that wait for this stage, over the whole fleet."
            backlog = GaugeMetricFamily("rollstream_backlog", meaning, labels=["stage", "queue"])
            backlog.add_metric([stage, self._worker.client.queue or ""], self.backlog)
            yield backlog
        if stage != "sink":
            yield from self._of_model_calls(stage)

    def _of_model_calls(self, stage: str) -> Iterator[Metric]:
        calls = self._worker.model_calls
        spend, waiting = (calls.spend(), calls.waiting_calls()) if calls else (Spend(), 0)
        for kind, name, meaning, value in (
            (CounterMetricFamily, "cost_usd", "What the model calls with a known price have cost.", spend.usd),
            (CounterMetricFamily, "unpriced_calls", "Model calls with no known price.", spend.unpriced_calls),
            (GaugeMetricFamily, "waiting_calls", "Model calls that wait for a limit or an outage.", waiting),
        ):
            metric = kind(f"rollstream_{name}", meaning, labels=["stage"])
            metric.add_metric([stage], value)
            yield metric


@contextlib.asynccontextmanager
async def serving_metrics(worker: Worker[Any], host: str, port: int) -> AsyncIterator[int]:
    """Give the port, which the system chooses if `port` is 0.

    The worker's own event loop answers, so a worker that is stuck fails its probes.
    """
    registry, collector = CollectorRegistry(), _WorkerCollector(worker)
    registry.register(collector)
    ProcessCollector(registry=registry)

    async def metrics(request: web.Request) -> web.Response:
        collector.backlog = await worker.backlog()
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(registry), headers={"Content-Type": content_type})

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def ready(_: web.Request) -> web.Response:
        is_ready = await worker.backlog() is not None
        return web.Response(text="ok") if is_ready else web.Response(status=503, text="Redis does not answer")

    app = web.Application()
    app.add_routes([web.get("/healthz", alive), web.get("/readyz", ready), web.get("/{path:.*}", metrics)])
    await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=0.1)).setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise UsageError(f"cannot serve metrics on {host}:{port} ({error.strerror}); choose another port") from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
