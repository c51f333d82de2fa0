"""A worker's Prometheus metrics."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ..configs.errors import UsageError
from ..pipeline.spend import Spend
from .worker import Worker


class _WorkerCollector(Collector):
    def __init__(self, worker: Worker[Any]) -> None:
        self._worker = worker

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


def serve_metrics(worker: Worker[Any], host: str, port: int) -> int:
    """Serve the metrics from a background thread. Return the port, which the system chooses if `port` is 0."""
    registry = CollectorRegistry()
    registry.register(_WorkerCollector(worker))
    ProcessCollector(registry=registry)
    try:
        return start_http_server(port, host, registry)[0].server_port
    except OSError as error:
        raise UsageError(f"cannot serve metrics on {host}:{port} ({error.strerror}); choose another port") from None
