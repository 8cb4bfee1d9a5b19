"""`GET /metrics`."""

import re
from datetime import UTC, datetime, timedelta

from fastapi import FastAPI
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from tests.support.events import rejection, snapshot
from tests.support.services import ROOT, free_port
from throttlewatch.alerts.api import AlertApi
from throttlewatch.alerts.service import AlertService
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.pipeline_health import HealthRecord, write_health
from throttlewatch.analytics.writing.probes import probe_line
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import Heartbeat, encode_lines
from throttlewatch.health.monitor import Monitor
from throttlewatch.health.readiness import Readiness
from throttlewatch.server import metrics


def scrape(store, alert_api=None):
    app, monitor = FastAPI(), Monitor(store, "test", ["ingest"], {})
    monitor.check_now()
    app.include_router(metrics.router(store, Readiness(monitor), alert_api))
    return {
        (sample.name.removeprefix("throttlewatch_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(TestClient(app).get("/metrics").text)
        for sample in family.samples
        if sample.name.startswith("throttlewatch_")
    }


def test_every_metric_has_its_exact_value_and_is_in_the_manual(store):
    now, policy = datetime.now(UTC), 'a"b\n'
    earlier = now - timedelta(seconds=10)
    events = [
        rejection(),
        snapshot(policy=policy, requests=100, rejected=30, would_reject=2),
        snapshot(policy=policy, requests=None, rejected=1),
        snapshot(policy="*", requests=120, rejected=31, would_reject=2),
        snapshot(policy="*", service="blog", requests=9, rejected=4),
        snapshot(policy=policy, requests=1000, source="import:log"),
        Heartbeat(1, "a", 1, earlier, "shop", now, dropped_rejections=3),
        Heartbeat(1, "a", 2, now, "shop", now, dropped_rejections=5, dropped_snapshots=1),
        Heartbeat(1, "b", 1, now, "shop", now, dropped_rejections=2, degraded=True),
    ]
    for _ in range(2):
        EventWriter(store).write_lines(encode_lines(events) + b"bad\n" + probe_line("http"), "live", "test")
    lag = [
        HealthRecord(earlier, "lag", "t/0", 99, 9),
        HealthRecord(now, "lag", "t/0", 4, 2),
        HealthRecord(now, "lag", "t/1", 6, 3),
    ]
    write_health(store, [*lag, HealthRecord(now, "gap", "t/0", 11), HealthRecord(now, "repair", "rejections", 12)])
    store.counters.kafka_lag = {("t/0",): 4}

    settings = AlertSettings(receivers={"soc": {"webhook": f"http://127.0.0.1:{free_port()}"}})
    scheduler = AlertService(store, settings)
    scheduler.evaluate()
    scheduler.deliver("soc")

    found = scrape(store, AlertApi(store, settings))
    scheduler.stop()

    manual = (ROOT / "docs/monitoring.md").read_text("utf-8").partition("## Metrics")[2].partition("\n## ")[0]
    listed = {name for cell in re.findall(r"^\| (`.*?`) \|", manual, re.MULTILINE) for name in cell.split("`")[1::2]}
    assert {name for name, *_ in found} == listed - {"throttlewatch_", "service"}
    assert found.pop(("kafka_lag_age_seconds",)) >= 0
    assert found.pop(("probe_age_seconds", "http")) >= 0
    assert found.pop(("disk_free_bytes", "data")) > 0
    assert found.pop(("disk_free_bytes", "temporary")) > 0
    found.pop(("faults", "disk-filling"), None)  # Of the machine that runs this.
    assert found == {
        ("ready",): 1,
        ("deliveries_pending", "soc"): 1,
        ("deliveries_retrying", "soc"): 1,
        ("deliveries_failed", "soc"): 0,
        ("faults", "dead-letters"): 1,
        ("alerts_firing", "events-dropped", "warning"): 2,
        ("limiters_degraded", "shop"): 1,
        ("requests_total", policy, "shop"): 100,
        ("rejections_total", policy, "shop"): 31,
        ("log_only_rejections_total", policy, "shop"): 2,
        ("requests_total", "", "blog"): 9,
        ("rejections_total", "", "blog"): 4,
        ("log_only_rejections_total", "", "blog"): 0,
        ("service_requests_total", "shop"): 120,
        ("service_rejections_total", "shop"): 31,
        ("service_log_only_rejections_total", "shop"): 2,
        ("service_requests_total", "blog"): 9,
        ("service_rejections_total", "blog"): 4,
        ("service_log_only_rejections_total", "blog"): 0,
        ("events_stored_total", "rejections"): 1,
        ("events_stored_total", "snapshots"): 5,
        ("events_stored_total", "heartbeats"): 3,
        ("duplicates_total",): 9,
        ("dead_letters_total",): 1,
        ("write_failures_total",): 0,
        ("worker_lag_records", "t/0"): 4,
        ("store_up",): 1,
        ("kafka_lag_records",): 10,
        ("kafka_lag_seconds",): 3,
        ("kafka_missed_records",): 11,
        ("repaired_events",): 12,
        ("dropped_events", "shop", "rejection"): 7,
        ("dropped_events", "shop", "snapshot"): 1,
        ("dropped_events", "shop", "attempt"): 0,
    }


def test_metrics_answer_while_clickhouse_is_unavailable(tmp_path):
    with EventStore(tmp_path, f"http://127.0.0.1:{free_port()}") as store:
        found = scrape(store)
    assert (found["store_up",], found["ready",], found["faults", "clickhouse-unreachable"]) == (0, 0, 1)
