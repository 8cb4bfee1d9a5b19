"""From what processes report to the cause that is named. tests/faults/ has the same on real processes."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.support.manual import page
from throttlewatch.alerts.rules.loading import load_rules
from throttlewatch.health.checks import CHECKS, blinding, diagnose, faults_in
from throttlewatch.health.disks import Disk
from throttlewatch.health.faults import Fault, HealthCheck
from throttlewatch.health.monitor import Monitor
from throttlewatch.health.readiness import Readiness
from throttlewatch.health.scheduler_watch import SchedulerWatch
from throttlewatch.health.status import PipelineStatus, ProcessReport
from throttlewatch.jobs import Jobs

GB = 10**9


def ingest(name="a:1", **fields):
    return ProcessReport(name, ["ingest"], 10, **{"uptime_seconds": 600, "routes": ["http", "kafka/0"], **fields})


@pytest.mark.parametrize(
    ("status", "write_error", "words"),
    [
        (
            PipelineStatus([ingest(errors={"kafka": "no"})], server_disks=[Disk("clickhouse", "/c", 0, GB)]),
            "",
            "/c has 0",
        ),
        (PipelineStatus([ingest(disks=[Disk("data", "/d", GB, GB, 0)])]), "", "0% of its inodes"),
        (PipelineStatus([ingest(age_seconds=50)]), "read-only", "ClickHouse takes no writes: read-only"),
        (
            PipelineStatus([ingest(age_seconds=50)]),
            "",
            "No ingest process reports that it takes them: the last was a:1",
        ),
        (PipelineStatus([ingest(errors={"kafka": "paused", "store": "full"})]), "", "ClickHouse refuses them"),
        (PipelineStatus([ingest(errors={"kafka": "no"}, disks=[Disk("temporary", "/t", 0, GB)])]), "", "Kafka fails"),
        (PipelineStatus([ingest()], kafka_lag=9000), "", "9,000 records waiting"),
    ],
)
def test_the_deepest_cause_of_a_stall_is_named(status, write_error, words):
    [fault] = blinding(faults_in(replace(status, overdue_routes=["kafka/0"], write_error=write_error)))
    assert (fault.rule, fault.labels) == ("ingest-stalled", (("intake", "kafka"),))
    assert words in fault.what


def test_an_error_is_no_stall_while_probes_arrive():
    assert diagnose(PipelineStatus([ingest(errors={"kafka": "rebalancing"})]))["ingest-stalled"] == []


@pytest.mark.parametrize(
    ("kafka_process", "other_uptime_seconds", "is_awaited"),
    [({"age_seconds": 100}, 600, True), ({"age_seconds": 100}, 50, False), ({"stopped": True}, 600, False)],
)
def test_the_routes_of_a_dead_process_are_awaited_until_a_newer_one_does_without_them(
    kafka_process, other_uptime_seconds, is_awaited
):
    status = PipelineStatus(
        [ingest(**kafka_process), ingest("b:1", routes=["http"], uptime_seconds=other_uptime_seconds)]
    )
    assert ("kafka/0" in status.routes) == is_awaited


@pytest.mark.parametrize(
    ("free", "total", "is_low"), [(11, 100, False), (9, 100, True), (50, 4000, False), (20, 4000, True)]
)
def test_a_disk_is_low_by_its_share_unless_that_is_still_plenty(free, total, is_low):
    status = PipelineStatus([ingest(disks=[Disk("data", "/d", free * GB, total * GB)])])
    assert [fault.rule for fault in faults_in(status)] == ["disk-filling"] * is_low


def test_a_scheduler_whose_own_clock_is_behind_says_so():
    [fault] = faults_in(PipelineStatus(own_clock_ahead_seconds=-600))
    assert (fault.rule, fault.cause) == ("clock-skew", "This process's clock is 10 min behind ClickHouse's")


def test_evaluations_that_keep_raising_count_as_none():
    clock = SimpleNamespace(now=0)
    watch = SchedulerWatch(SimpleNamespace(shared=False), None, 5, lambda: clock.now * 1000, lambda: clock.now)
    for clock.now in (90, 100):
        with pytest.raises(KeyError), watch.evaluating():
            raise KeyError("bug")
        assert [(fault.detail, fault.since_ms) for fault in watch.faults()] == [("KeyError: 'bug'", 0)] * (
            clock.now > 95
        )
    with watch.evaluating():
        pass
    assert watch.faults() == []


def test_a_probe_that_hangs_names_what_it_waits_for(store):
    def hang():
        clock.now = 46
        errors.append(monitor.own_status().processes[0].errors)

    clock, errors = SimpleNamespace(now=0), []
    prober = SimpleNamespace(address="kafka://broker:9092/events", routes=[], refusal="", send=hang)
    prober.intake_error, prober.refused_senders = str, list
    monitor = Monitor(store, "a:1", ["ingest"], {"kafka": prober}, jobs=Jobs(lambda: clock.now))
    monitor.check_now()
    assert errors == [{"kafka": "no answer in 46 s from kafka://broker:9092/events"}]
    assert monitor.own_status().processes[0].errors == {}


def test_one_function_makes_a_rule_and_a_reason_not_to_be_ready(store, monkeypatch):
    added = HealthCheck("on-fire", PipelineStatus, lambda _: [Fault("Smoke", "run")], "It burns.", is_blinding=True)
    monkeypatch.setitem(CHECKS, added.name, added)
    assert [rule.description for rule in load_rules() if rule.name == "on-fire"] == ["It burns."]
    [fault] = Readiness(Monitor(store, "a:1", ["ingest"], {})).obstacles()
    assert (fault.rule, fault.summary) == ("on-fire", "Smoke. Next step: run")


def test_the_manual_has_every_health_rule():
    assert [name for name in CHECKS if f"`{name}`" not in page("alerts.md")] == []
