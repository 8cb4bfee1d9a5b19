"""Someone is alerted while the state database cannot be used, and nothing is lost or repeated."""

import sqlite3
from contextlib import contextmanager

import pytest

from tests.support.alerting import Hook, Watch, at
from tests.support.postgres import Postgres
from throttlewatch.alerts.evaluation import evaluator
from throttlewatch.alerts.paging.direct import DirectRule
from throttlewatch.state.tables import notifications

CLIENT, OUTAGE = "client-throttles", "state-unavailable"


@contextmanager
def unwritable(monkeypatch):
    """SQLite itself refuses each write, and reads go on, as on a full disk."""
    connect = sqlite3.connect

    def read_only(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute(f"PRAGMA query_only = {arguments[0] != ':memory:'}")
        return connection

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", read_only)
        yield


def test_a_state_that_cannot_be_written_is_reported_and_repeats_no_notification(watch, hook, monkeypatch):
    with Hook() as watchdog:
        watch.start(watchdog=watchdog.url)
        hook.answers = [(503, {})]
        watch.refuse(101)
        watch.run(1, beat=True)
        with unwritable(monkeypatch):
            for seconds in (10, 20, 45, 50):
                assert not watch.run(1, seconds)
                watch.service.ping_watchdog()
            [fault] = watch.service.faults()
            assert ("readonly database" in fault.detail, fault.next_step) == (True, "check the disk that holds `data`")
        assert watchdog.calls == []
    assert watch.run(2, beat=True)
    watch.run(3, beat=True)
    assert hook.heard() == [("firing", CLIENT), ("firing", CLIENT), ("firing", OUTAGE), ("resolved", OUTAGE)]
    assert watch.service.faults() == []


def test_outages_that_are_over_leave_no_growing_ledger_in_memory(watch, hook):
    direct, rule = watch.service.direct, DirectRule("test", "")
    for hour in range(3):
        watch.run(60 * hour)
        for summary in ("down", None, None):
            direct.report(rule, summary)
            watch.deliver()
        direct.archive(watch.service.state)
    assert hook.heard("test") == [("firing", "test"), ("resolved", "test")] * 3
    with direct._term.state.reading() as memory, watch.service.state.reading() as db:
        assert [len(notifications.created_between(each, 0, 2**42)) for each in (memory, db)] == [2, 6]


@pytest.mark.long
def test_postgresql_that_is_unavailable_is_reported_and_caught_up_on(store, hook):
    with Postgres() as server:
        watch = Watch(store, hook, server.new_url())
        watch.run(0, beat=True)
        server.shut_down()
        watch.refuse(101, minutes=0.5)
        for minute in (1, 2, 3):
            watch.service.campaign()
            assert not watch.run(minute, beat=True)
        [message] = hook.messages()
        assert (message["commonLabels"]["alertname"], message["commonLabels"]["severity"]) == (OUTAGE, "critical")
        assert "PostgreSQL at 127.0.0.1" in message["commonAnnotations"]["text"]
        assert b"s3cret" not in hook.calls[0].body
        server.start()
        watch.service.campaign()
        for minute in (4, 5):
            assert watch.run(minute, beat=True)
        watch.stop()
    assert hook.heard() == [("firing", OUTAGE), ("firing", CLIENT), ("resolved", OUTAGE)]


@pytest.mark.long
def test_a_copy_that_a_deposed_leader_wrote_late_is_put_right(store, hook, postgres_url, monkeypatch):
    paused, standby, write = Watch(store, hook, postgres_url), Watch(store, hook, postgres_url), evaluator.write_alerts

    def write_after_a_takeover(*arguments):
        monkeypatch.undo()
        paused.service.stop()
        standby.run(70, beat=True)
        write(*arguments)

    monkeypatch.setattr(evaluator, "write_alerts", write_after_a_takeover)
    paused.refuse(101)
    paused.now = at(1)
    assert not paused.service.evaluate()
    standby.run(71)
    assert store.query("SELECT state FROM alerts") == [("resolved",)]
    for watch in (paused, standby):
        watch.stop()
