"""From what processes report to the cause that is named. tests/faults/ has the same on real processes."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from throttlewatch.alerts.scheduler_health import SchedulerHealth
from throttlewatch.analytics.writing.pipeline_health import Lag
from throttlewatch.health import diagnosis
from throttlewatch.health.checks import Check
from throttlewatch.health.disks import Disk
from throttlewatch.health.status import PipelineStatus, ProcessReport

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
        (PipelineStatus([ingest()], kafka_lag=Lag(9000, 80, datetime.now(UTC))), "", "9,000 records waiting"),
    ],
)
def test_the_deepest_cause_of_a_stall_is_named(status, write_error, words):
    [fault] = diagnosis.stalls(status, ["kafka/0"], write_error)
    assert (fault.labels, fault.is_blinding) == ((("intake", "kafka"),), True)
    assert words in fault.what


def test_an_error_is_no_stall_while_probes_arrive():
    assert list(diagnosis.stalls(PipelineStatus([ingest(errors={"kafka": "rebalancing"})]), [], "")) == []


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
    assert [fault.rule for fault in diagnosis.warnings(status)] == ["disk-filling"] * is_low


def test_a_scheduler_whose_own_clock_is_behind_says_so():
    [fault] = diagnosis.warnings(PipelineStatus(own_clock_ahead_seconds=-600))
    assert (fault.rule, fault.cause) == ("clock-skew", "This process's clock is 10 min behind ClickHouse's")


def test_evaluations_that_keep_raising_count_as_none(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("throttlewatch.alerts.scheduler_health.time", SimpleNamespace(monotonic=lambda: clock.now))
    health = SchedulerHealth(SimpleNamespace(failure=lambda: None), None, 5, lambda: clock.now)
    for clock.now in (90, 100):
        with pytest.raises(KeyError), health.evaluating():
            raise KeyError("bug")
        assert [(fault.detail, since) for fault, since in health.faults()] == [("KeyError: 'bug'", 0)] * (
            clock.now > 95
        )
    with health.evaluating():
        pass
    assert health.faults() == []


def test_a_check_that_hangs_names_what_it_waits_for():
    errors = []
    check = Check("kafka://broker:9092/events", lambda: errors.append(check.error), 10, overdue_seconds=-1)
    check.run_once()
    assert (errors[0].startswith("no answer in"), errors[0].endswith("from kafka://broker:9092/events")) == (True, True)
    assert check.error == ""
