"""Each run is sent once, and a run that cannot be made is never silent."""

import pytest

from tests.reports.conftest import Scheduler
from tests.support.alerting import also_on_postgresql
from tests.support.variants import long
from throttlewatch.analytics.engine.store import StoreUnavailable
from throttlewatch.config.yaml_file import ConfigError
from throttlewatch.state.leadership import LeadershipLost
from throttlewatch.state.tables import checkpoints

SPAN = {"sql": "SELECT {start:DateTime} AS since, {end:DateTime} AS until"}


def sent(hook):
    """The day on which each report ends, and its status if that is not `ok`."""
    return [f"{call.json['end'][:10]} {call.json['status']}".removesuffix(" ok") for call in hook.calls]


@also_on_postgresql
def test_once_through_restarts_and_with_no_backlog(scheduler, hook):
    scheduler.start("2027-03-01T09:00:01Z", SPAN)
    scheduler.run("2027-03-01T12:00Z", "2027-03-02T08:59Z")
    assert sent(hook) == []
    scheduler.run("2027-03-02T09:00Z", deliver=False)
    scheduler.start("2027-03-02T09:01Z", SPAN)
    scheduler.start("2027-03-02T09:02Z", SPAN)
    assert sent(hook) == ["2027-03-02"]

    scheduler.start("2027-03-05T15:00Z", SPAN)
    assert sent(hook) == ["2027-03-02", "2027-03-05"]
    assert hook.calls[1].json["tables"][0]["rows"] == [["2027-03-02T09:00:00Z", "2027-03-05T09:00:00Z"]]

    scheduler.start("2027-03-05T16:00Z", SPAN | {"at": "0 10 * * *"})
    scheduler.start("2027-03-05T17:00Z")
    scheduler.start("2027-03-20T17:00Z", SPAN | {"at": "0 10 * * *"})
    assert len(hook.calls) == len(set(hook.keys)) == 2


def test_a_clock_that_steps_repeats_no_run_and_silences_none(scheduler, hook):
    scheduler.start("2027-03-01T08:00Z", SPAN)
    scheduler.run("2027-03-01T09:00Z", "2027-03-01T08:30Z", "2027-03-01T09:00Z")
    scheduler.run("2001-01-01T00:00Z", "2027-03-01T10:00Z")
    scheduler.run("2037-01-01T12:00Z", "2027-03-01T11:00Z", "2027-03-02T09:00Z")
    assert sent(hook) == ["2027-03-01", "2037-01-01", "2027-03-02"]


@pytest.mark.long
def test_a_leader_that_is_replaced_in_mid_run_queues_nothing(store, hook, postgres_url):
    old, new = (Scheduler(store, hook.url, postgres_url) for _ in range(2))
    old.start("2027-03-01T08:00Z", SPAN)
    new.start("2027-03-01T08:00Z", SPAN)
    new.run("2027-03-01T09:00Z")
    assert sent(hook) == []
    with old.service.state.reading() as db:
        [before] = db.execute(checkpoints.table.select()).all()

    def replaced():
        old.service._election.resign()
        new.run("2027-03-01T09:01Z")
        return True

    old.runner._is_complete = replaced
    with pytest.raises(LeadershipLost):
        old.run("2027-03-01T09:00Z")
    new.run("2027-03-01T09:02Z")
    assert sent(hook) == ["2027-03-01"]

    with new.service.state.writing() as db:  # A standby that lagged is promoted.
        db.execute(checkpoints.table.update().values(body=before.body))
    new.run("2027-03-01T09:03Z")
    assert hook.keys == hook.keys[:1] * 2
    old.stop()
    new.stop()


def test_a_query_that_fails_tells_the_receivers_why(scheduler, hook):
    scheduler.start(
        "2027-03-01T08:00Z", {"sql": "SELECT intDiv(6, toDayOfMonth({end:DateTime}) - number) FROM numbers(2)"}
    )
    scheduler.run("2027-03-01T09:00Z", "2027-03-01T10:00Z", "2027-03-02T09:00Z")
    assert sent(hook) == ["2027-03-01 failed", "2027-03-02"]
    assert "Division by zero" in hook.calls[0].json["warnings"][0]


def test_it_waits_for_clickhouse_and_says_so_once(scheduler, hook, monkeypatch):
    def unavailable(*_):
        raise StoreUnavailable("connection refused")

    scheduler.start("2027-03-01T08:00Z", SPAN)
    with monkeypatch.context() as patch:
        patch.setattr(scheduler.store, "call", unavailable)
        scheduler.run("2027-03-01T09:00Z", "2027-03-01T09:05Z")
        assert sent(hook) == []
        scheduler.run("2027-03-01T09:11Z")
        scheduler.start("2027-03-01T09:12Z", SPAN)
        scheduler.run("2027-03-01T09:30Z", "2027-03-01T10:00Z")
    scheduler.run("2027-03-01T10:01Z")
    assert sent(hook) == ["2027-03-01 delayed", "2027-03-01"]
    assert hook.calls[0].json["warnings"] == ["It will be sent once ClickHouse is available: connection refused"]


@pytest.mark.long
def test_it_waits_for_ingest_to_catch_up_and_then_warns(scheduler, hook):
    scheduler.start("2027-03-01T08:00Z", SPAN)
    scheduler.is_complete = False
    scheduler.run("2027-03-01T09:00Z", "2027-03-01T09:05Z")
    scheduler.is_complete = True
    scheduler.run("2027-03-01T09:06Z")
    scheduler.is_complete = False
    scheduler.run("2027-03-02T09:00Z", "2027-03-02T09:11Z")
    assert [(call.json["status"], len(call.json["warnings"])) for call in hook.calls] == [("ok", 0), ("ok", 1)]


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("DROP TABLE rejections", "reports.daily.sql: .*only"),
        *long(("SELECT * FROM audit", "audit"), ("SELECT clint FROM rejections", "clint")),
        *long(("SELECT {day:Date}", "there is no parameter day")),
    ],
)
def test_a_wrong_query_is_refused_at_the_start(scheduler, sql, cause):
    with pytest.raises(ConfigError, match=f"(?i){cause}"):
        scheduler.start("2027-03-01T08:00Z", {"sql": sql})
