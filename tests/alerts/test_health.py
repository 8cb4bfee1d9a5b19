"""A timeline for each health rule."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from tests.support.alerting import Watch, at
from tests.support.clickhouse import StandIn
from throttlewatch.alerts.service import AlertService
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.pipeline_health import HealthRecord, write_health
from throttlewatch.events import Heartbeat
from throttlewatch.health.status import PipelineStatus

ANSWERED_503 = (
    "Its last delivery failed: answered 503. "
    "Next step: check it under `receivers`, and try it with `throttlewatch alerts send-test`"
)


def stages(watch, rule):
    pending = ["pending" for one in watch.alert_api.pending() if one.rule == rule]
    return pending + [alert.state for alert in watch.alerts(rule)]


def test_source_silent(watch):
    watch.beat(0, source="crashed", host="web-1")
    watch.beat(0, source="stopped", final=True)
    watch.beat(0, source="of another service", service="blog", final=True)
    seen = []
    for minute in (0, 1, 2, 3, 15, 16):
        watch.run(minute, 6 if minute else 5, beat=minute == 16)
        seen.append(stages(watch, "source-silent"))
    assert seen == [[], [], ["pending"], ["firing"], ["firing"], ["resolved"]]
    summary = watch.alerts("source-silent")[0].summary
    assert summary.startswith("Nothing from 1 source on web-1")
    assert ". Next step: check that the application runs" in summary


def test_gate_down_however_it_stops_and_whatever_else_of_its_service_runs(watch):
    watch.beat(0, source="killed", service="killed", gate=True, host="edge-1")
    for service in ("shop", "restarted"):
        watch.beat(0, source=f"{service}-1", service=service, gate=True, final=True)
    for minute in (0, 1, 2, 3, 20):
        watch.beat(minute, source="restarted-2", service="restarted", gate=True)
        watch.run(minute, beat=True)
    assert watch.firing() == ["gate-down"] * 2
    summaries = {alert.labels["service"]: alert.summary for alert in watch.alerts("gate-down")}
    assert summaries["killed"].startswith("The gate on edge-1 has been silent since")
    assert "was stopped at" in summaries["shop"]
    for service in summaries:
        watch.beat(21, source=f"{service}-2", service=service, gate=True)
    watch.run(21, beat=True)
    assert watch.firing() == []


@pytest.mark.parametrize("other", ["carries on", "stops cleanly later"])
def test_one_replica_that_is_killed_pages_nobody(watch, hook, other):
    watch.beat(0, source="killed")
    for minute in range(15):
        if other == "carries on" or minute <= 1:
            watch.beat(minute, final=other != "carries on" and minute == 1)
        watch.run(minute)
    assert hook.heard() == []


@pytest.mark.long
def test_a_stall_of_ours_is_blamed_on_no_source_and_a_restart_does_not_resolve_it(watch, hook):
    monitor = SimpleNamespace(evidence=PipelineStatus, own_status=PipelineStatus, carry=bytes, probe_seconds=10)
    watch.service.stop()
    watch.service = AlertService(watch.store, watch.settings, watch.clock, monitor)
    watch.beat(0, source="killed earlier")
    for minute in range(3):
        watch.run(minute, beat=True)
    monitor.evidence = lambda: PipelineStatus(overdue_routes=["kafka/0"], is_proven=False)
    for minute in range(3, 7):
        watch.run(minute)
    monitor.evidence = lambda: PipelineStatus(is_proven=False)  # A new process has yet to find out.
    for minute in range(7, 10):
        watch.run(minute)
    assert hook.heard() == [("firing", "ingest-stalled")]
    monitor.evidence = PipelineStatus
    watch.beat(4)
    watch.run(10)
    for minute in range(11, 14):
        watch.run(minute, beat=True)
    assert hook.heard() == [("firing", "ingest-stalled"), ("resolved", "ingest-stalled")]


def test_our_own_downtime_is_not_blamed_on_the_sources(watch, hook):
    watch.run(0, beat=True)
    watch.run(30, 0)
    watch.run(30, 45)
    watch.run(31, beat=True)
    assert hook.heard() == []


def test_a_service_that_is_gone_for_good_can_be_left_out(watch):
    watch.start("rules: {source-silent: {exclude: {service: shop}}}")
    watch.run(0, beat=True)
    for minute in (1, 2, 3):
        watch.run(minute)
    assert stages(watch, "source-silent") == []


def test_ingest_lag(watch):
    seen = []
    for minute, behind in ((0, 0), (4, 3), (5, 3), (6, 3), (7, 0), (11, 0)):
        watch.beat(minute - behind)
        watch.run(minute)
        seen.append(stages(watch, "ingest-lag"))
    assert seen == [[], ["pending"], ["pending"], ["firing"], ["firing"], ["firing"]]
    watch.run(12, beat=True)
    assert stages(watch, "ingest-lag") == ["resolved"]


def test_events_dropped(watch):
    seen = []
    for minute, dropped in ((0, 0), (1, 7), (2, 9), (16, 9), (18, 9)):
        watch.beat(minute, dropped_rejections=dropped)
        watch.run(minute)
        seen.append(stages(watch, "events-dropped"))
    assert seen == [[], ["firing"], ["firing"], ["firing"], ["resolved"]]
    assert watch.alerts("events-dropped")[0].value == 9


def test_kafka_lag_and_gaps(watch):
    now = datetime.now(UTC)
    write_health(
        watch.store,
        [
            HealthRecord(now, "lag", "events/0", 900, 150),
            HealthRecord(now, "lag", "events/1"),
            HealthRecord(now, "gap", "events/1", 40),
        ],
    )
    watch.run(0)
    watch.run(2)
    assert [(alert.rule, alert.labels, alert.value) for alert in watch.alert_api.firing()] == [
        ("ingest-lag", {"topic": "events"}, 150),
        ("events-dropped", {"topic": "events"}, 40),
    ]
    write_health(watch.store, [HealthRecord(now + timedelta(seconds=1), "lag", "events/0")])
    watch.run(8)
    assert stages(watch, "ingest-lag") == ["resolved"]


def test_limiter_degraded(watch):
    seen = []
    for minute, degraded in ((0, False), (1, True), (2, True), (3, False), (8, False)):
        watch.beat(minute, degraded=degraded)
        watch.run(minute)
        seen.append(stages(watch, "limiter-degraded"))
    assert seen == [[], ["pending"], ["firing"], ["firing"], ["resolved"]]


def test_limit_multiplied(watch):
    services = {
        "hosts": [("host", "a"), ("host", "a"), ("host", "b")],
        "workers": [("memory", "a")] * 3,
        "one-host": [("host", "a")] * 3,
        "redis": [("redis", "a"), ("redis", "b")],
        "no-policies": [("", "a"), ("", "b")],
        "deployed": [("host", "old"), ("host", "new")],
    }
    for minute in (0, 3, 6, 9, 11):
        watch.write(
            [
                Heartbeat(1, f"{service}-{number}", minute, at(minute), service, at(minute), store=store, host=host)
                for service, sources in services.items()
                for number, (store, host) in enumerate(sources)
                if host != "old" or minute < 4
            ]
        )
        watch.run(minute)
    firing = {alert.labels["service"]: alert.summary for alert in watch.alerts("limit-multiplied")}
    assert {service: summary.partition(". Next step: set `store")[0] for service, summary in firing.items()} == {
        "hosts": "Callers get up to 2 times each limit, since 3 sources on a, b do not share one store",
        "workers": "Callers get up to 3 times each limit, since 3 sources on a do not share one store",
    }


@pytest.mark.parametrize(("kind", "next_host"), [("memory", "a"), ("host", "b")])
def test_a_lone_application_that_is_killed_and_restarted_multiplies_no_limit(watch, kind, next_host):
    watch.beat(0, source="killed", store=kind, host="a")
    for seconds in (3, 13):
        watch.beat(0, seconds, source="restarted", store=kind, host=next_host)
        watch.run(0, seconds + 1)
        assert stages(watch, "limit-multiplied") == []
    watch.beat(0, 20, source="killed", store=kind, host="a")  # It was alive after all.
    watch.run(0, 21)
    assert stages(watch, "limit-multiplied") == ["pending"]


def test_limiter_misconfigured(watch):
    line = 'add `trusted_proxies: [10.0.0.5, "fd00::5", cloudflare]`'
    reported, seen = [f"A proxy, @here. Next step: {line} <!channel> `[a](https://a.example)`"], []
    for minute, misconfigurations in ((0, []), (1, reported), (2, reported), (3, []), (8, [])):
        watch.beat(minute, misconfigurations=misconfigurations)
        watch.run(minute)
        seen.append(stages(watch, "limiter-misconfigured"))
    assert seen == [[], ["pending"], ["firing"], ["firing"], ["resolved"]]
    [alert] = watch.alerts("limiter-misconfigured")
    assert f"Next step: {line}" in alert.summary
    assert not any(markup in alert.summary for markup in ("@here", "<!", "[a]", "://"))


def test_rule_failing(watch):
    watch.start("rules: {mine: {sql: 'SELECT max(toUInt8(user)) AS value FROM rejections', window: 1m, above: 5}}")
    assert watch.run(0, beat=True)
    watch.refuse(1, user="not a number")
    seen = []
    for minute in (1, 2, 4):
        if minute == 4:
            watch.start("rules:")
        watch.run(minute, beat=True)
        seen.append(stages(watch, "rule-failing"))
    assert seen == [["pending"], ["firing"], ["resolved"]]


@pytest.mark.long
def test_receiver_failing(watch, hook):
    hook.answers = [(503, {})] * 3
    watch.refuse(101)
    seen = []
    for minute in (1, 2, 4, 5, 7):
        watch.run(minute, beat=True)
        seen.append(stages(watch, "receiver-failing"))
    assert seen == [[], ["pending"], ["firing"], ["firing"], ["resolved"]]
    [alert] = watch.alerts("receiver-failing")
    assert (alert.labels, alert.summary) == ({"receiver": "soc"}, ANSWERED_503)


@pytest.mark.long
def test_clickhouse_unreachable_is_the_only_news_while_it_lasts(tmp_path, hook):
    with StandIn(tmp_path / "server") as server, EventStore(tmp_path / "data", server.url) as store:
        watch = Watch(store, hook)
        watch.traffic([50] * 5)
        watch.run(5, beat=True)
        server.kill()
        assert not watch.run(6)
        assert stages(watch, "clickhouse-unreachable") == ["pending"]
        for minute in (7, 30):
            watch.run(minute)
        assert hook.heard() == [("firing", "sustained-429-rate"), ("firing", "clickhouse-unreachable")]
        assert b"for-tests" not in hook.calls[-1].body
        server.start()
        assert watch.run(32, beat=True)
        assert store.query("SELECT rule, state FROM alerts ORDER BY rule") == [
            ("clickhouse-unreachable", "resolved"),
            ("sustained-429-rate", "resolved"),
        ]
        watch.service.stop()


def test_limiter_degraded_gives_the_limiter_s_cause_and_next_step(watch):
    for minute in (0, 1):
        watch.beat(minute, degraded=True, store_faults=["The counters were damaged. Next step: keep cleaners away"])
        watch.run(minute)
    (alert,) = watch.alerts("limiter-degraded")
    assert alert.summary.startswith("The counters were damaged (1 source")
    assert alert.summary.endswith("Next step: keep cleaners away")


def test_quotas_lost(watch):
    def ms(minute):
        return round(at(minute).timestamp() * 1000)

    old = ms(-600)
    watch.beat(0, source="kept-1", service="kept", quotas_since=old, final=True)
    watch.beat(0, source="lost-1", service="lost", quotas_since=old, final=True)
    for minute in range(3):
        watch.beat(minute, source="wiped-1", service="wiped", quotas_since=old if minute < 2 else ms(2))
        watch.beat(minute, source="grown-1", service="grown", quotas_since=old)
        watch.beat(minute, source="rolled-1", service="rolled", quotas_since=old, final=minute == 2)
        for service in ("kept", "lost", "grown", "rolled", "first") if minute else ():
            watch.beat(minute, source=f"{service}-2", service=service, quotas_since=old if service == "kept" else ms(1))
        watch.run(minute)
    alerts = watch.alerts("quotas-lost")
    assert sorted(alert.labels["service"] for alert in alerts) == ["lost", "rolled", "wiped"]
    assert "`THROTTLEWATCH_SPOOL_DIR` on a volume" in alerts[0].summary
    for minute in (4, 20):
        watch.beat(minute, source="lost-2", service="lost", quotas_since=ms(1))
        watch.run(minute)
    assert stages(watch, "quotas-lost") == ["resolved"] * 3


def test_quotas_lost_after_a_long_stop(watch):
    watch.beat(0, source="before", quotas_since=1, final=True)
    for minute in (0, 60):
        watch.run(minute)
    watch.beat(61, source="after", quotas_since=round(at(61).timestamp() * 1000))
    watch.run(61)
    assert watch.firing() == ["quotas-lost"]
