"""`GET /metrics`, for Prometheus.

Counters are this process's own work, so they never fall and can be summed over processes. Gauges are read from the
store, and are the same from any process.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.registry import Collector

from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.writing.pipeline_health import read_health

_POLICY = ("service", "policy")
_COUNTERS = {
    "requests": ("requests", _POLICY, "Requests that a policy matched; policy * counts each request once."),
    "rejected": ("rejections", _POLICY, "Requests refused."),
    "would_reject": ("log_only_rejections", _POLICY, "Requests that a log-only policy would have refused."),
    "stored": ("events_stored", ("table",), "Events stored."),
    "duplicates": ("duplicates", (), "Events that came again and were skipped."),
    "dead_letters": ("dead_letters", (), "Lines set aside."),
    "failures": ("write_failures", (), "Batches that ClickHouse did not take."),
}
_DROPS = """
SELECT service, sum(rejections), sum(snapshots) FROM (
    SELECT service, max(dropped_rejections) AS rejections, max(dropped_snapshots) AS snapshots
    FROM heartbeats WHERE origin = 'live' AND ts > now() - INTERVAL 1 DAY GROUP BY service, source
) GROUP BY service
"""


class _Pipeline(Collector):
    def __init__(self, store: EventStore) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        for key, (name, labels, text) in _COUNTERS.items():
            totals = self._store.counters.read(key) or ({} if labels else {(): 0})
            yield _family(CounterMetricFamily, name, text, labels, totals)
        text = "Kafka records that this process has yet to store."
        yield _family(GaugeMetricFamily, "worker_lag_records", text, ["partition"], self._store.counters.kafka_lag)
        try:
            from_store = list(self._read_store())
        except StoreError:
            from_store = []
        yield _gauge("store_up", "Whether ClickHouse answered.", bool(from_store))
        yield from from_store

    def _read_store(self) -> Iterable[Metric]:
        now = datetime.now(UTC)
        health = read_health(self._store, now - timedelta(days=1))
        if lag := health.lag:
            yield _gauge("kafka_lag_records", "Kafka records not yet stored.", lag.records)
            yield _gauge("kafka_lag_seconds", "How long the oldest of them has waited.", lag.seconds)
            age = (now - lag.measured_at).total_seconds()
            yield _gauge("kafka_lag_age_seconds", "Since the lag of every partition was last measured.", age)
        missed, repaired = (sum(each.count for each in found) for found in (health.gaps, health.repairs))
        yield _gauge("kafka_missed_records", "Records that Kafka removed unread, in the last day.", missed)
        yield _gauge("repaired_events", "Extra copies removed, in the last day.", repaired)
        drops = {
            (service, kind): count
            for service, *counts in self._store.query(_DROPS)
            for kind, count in zip(("rejection", "snapshot"), counts, strict=True)
        }
        text = "Events dropped by the emitters heard from in the last day."
        yield _family(GaugeMetricFamily, "dropped_events", text, ("service", "type"), drops)


def _family(kind: Any, name: str, text: str, labels: Sequence[str], values: Mapping[Any, float]) -> Metric:
    family: Metric = kind(f"throttlewatch_{name}", text, labels=labels)
    for label_values, value in values.items():
        family.add_metric(label_values, value)  # type: ignore[attr-defined]
    return family


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"throttlewatch_{name}", text, value)


def router(store: EventStore) -> APIRouter:
    registry, routes = CollectorRegistry(), APIRouter()
    registry.register(_Pipeline(store))
    ProcessCollector(registry=registry)

    @routes.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return routes
