"""`GET /metrics`, for Prometheus.

Counters are this process's own work, so they never fall and can be summed over processes. Gauges that are read
from the store or the state are the same from any process.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Response
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.registry import Collector

from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.writing.pipeline_health import read_health
from throttlewatch.events import ALL_POLICIES
from throttlewatch.health.readiness import Readiness
from throttlewatch.health.source_listing import dropped_by_type, present_sources
from throttlewatch.state import StateUnavailable

if TYPE_CHECKING:
    from throttlewatch.alerts.api import AlertApi

_TRAFFIC = {
    "requests": ("requests", "Requests"),
    "rejected": ("rejections", "Requests refused"),
    "would_reject": ("log_only_rejections", "Requests that a log-only policy would have refused"),
}
_COUNTERS = {
    "stored": ("events_stored", ("table",), "Events stored."),
    "duplicates": ("duplicates", (), "Events that came again and were skipped."),
    "dead_letters": ("dead_letters", (), "Lines set aside."),
    "failures": ("write_failures", (), "Batches that ClickHouse did not take."),
}
_DELIVERIES = {
    "deliveries_pending": "Notifications that wait to be delivered.",
    "deliveries_retrying": "Notifications whose last attempt failed, and that will be tried again.",
    "deliveries_failed": "Notifications that were given up, in the last day.",
}


class _Pipeline(Collector):
    def __init__(self, store: EventStore, readiness: Readiness, alert_api: "AlertApi | None") -> None:
        self._store, self._readiness, self._alert_api = store, readiness, alert_api

    def collect(self) -> Iterator[Metric]:
        yield from self._traffic()
        for key, (name, labels, text) in _COUNTERS.items():
            totals = self._store.counters.read(key) or ({} if labels else {(): 0})
            yield _family(CounterMetricFamily, name, text, labels, totals)
        text = "Kafka records that this process has yet to store."
        yield _family(GaugeMetricFamily, "worker_lag_records", text, ["partition"], self._store.counters.kafka_lag)
        yield from self._own_health()
        # A scrape must not wait for a database that is known to hang.
        if self._alert_api and all(fault.rule != "state-unavailable" for fault in self._readiness.known_faults()):
            with suppress(StateUnavailable):
                yield from list(_alerting(self._alert_api))
        try:
            from_store = [] if self._readiness.monitor.store_error else list(self._read_store())
        except StoreError:
            from_store = []
        yield _gauge("store_up", "Whether ClickHouse answered.", bool(from_store))
        yield from from_store

    def _traffic(self) -> Iterator[Metric]:
        """A service's total has a metric of its own, so that a sum over policies does not count it too."""
        for key, (name, text) in _TRAFFIC.items():
            totals = self._store.counters.read(key)
            whole = {(service,): count for (service, policy), count in totals.items() if policy == ALL_POLICIES}
            parts = {labels: count for labels, count in totals.items() if labels[1] != ALL_POLICIES}
            named = {service for service, _ in parts}
            parts |= {(service, ""): count for (service,), count in whole.items() if service not in named}
            yield _family(CounterMetricFamily, name, f"{text}, by policy.", ("service", "policy"), parts)
            yield _family(CounterMetricFamily, f"service_{name}", f"{text}, each counted once.", ["service"], whole)

    def _own_health(self) -> Iterator[Metric]:
        yield _gauge("ready", "Whether /readyz answers 200.", not self._readiness.obstacles())
        faults = Counter((fault.rule,) for fault in self._readiness.known_faults())
        yield _family(GaugeMetricFamily, "faults", "Faults that this process sees by itself.", ["rule"], faults)
        status = self._readiness.monitor.status()
        ages = {(intake,): age for intake, age in status.intake_ages_seconds.items() if age is not None}
        yield _family(GaugeMetricFamily, "probe_age_seconds", "Since a probe was last stored.", ["intake"], ages)
        free = {(disk.use,): disk.free_bytes for disk in status.processes[0].disks}
        yield _family(GaugeMetricFamily, "disk_free_bytes", "Free on this process's disks.", ["disk"], free)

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
        drops: Counter[tuple[str, str]] = Counter()
        degraded: Counter[tuple[str]] = Counter()
        for source in present_sources(self._store, now.timestamp()):
            degraded[source["service"],] += source["is_reporting"] and source["degraded"]
            if now - source["last_seen"] < timedelta(days=1):
                drops.update({(source["service"], kind): count for kind, count in dropped_by_type(source).items()})
        text = "Events dropped by the emitters heard from in the last day."
        yield _family(GaugeMetricFamily, "dropped_events", text, ("service", "type"), drops)
        text = "Limiters that cannot reach their shared store."
        yield _family(GaugeMetricFamily, "limiters_degraded", text, ["service"], degraded)


def _alerting(api: "AlertApi") -> Iterator[Metric]:
    yield _family(GaugeMetricFamily, "alerts_firing", "Alerts that fire.", ("rule", "severity"), api.firing_counts())
    counts = api.delivery_counts()
    for position, (name, text) in enumerate(_DELIVERIES.items()):
        by_receiver = {(receiver,): each[position] for receiver, each in counts.items()}
        yield _family(GaugeMetricFamily, name, text, ["receiver"], by_receiver)


def _family(kind: Any, name: str, text: str, labels: Sequence[str], values: Mapping[Any, float]) -> Metric:
    family: Metric = kind(f"throttlewatch_{name}", text, labels=labels)
    for label_values, value in values.items():
        family.add_metric(label_values, value)  # type: ignore[attr-defined]
    return family


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"throttlewatch_{name}", text, value)


def router(store: EventStore, readiness: Readiness, alert_api: "AlertApi | None" = None) -> APIRouter:
    registry, routes = CollectorRegistry(), APIRouter()
    registry.register(_Pipeline(store, readiness, alert_api))
    ProcessCollector(registry=registry)

    @routes.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return routes
