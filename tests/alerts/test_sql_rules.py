"""Rules that are a query."""

import threading

import pytest

from tests.support.alerting import at
from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.engine.store import StoreUnavailable
from throttlewatch.analytics.queries.alerting import sql_rules

CLIENT = "client-throttles"
BUSY_PATHS = """
rules:
  busy-path:
    sql: SELECT path, count() AS value FROM rejections GROUP BY path; -- as pasted from the console
    window: 2m
    above: 5
    resolve_after: 1m
"""


def test_a_sql_rule_fires_resolves_and_catches_up(watch, hook):
    watch.start(BUSY_PATHS)
    watch.run(0)
    with watch.one_insert():
        watch.refuse(6, path="/a")
        watch.refuse(5, path="/b")
    watch.run(1, beat=True)
    assert [(alert.labels, alert.value) for alert in watch.alert_api.firing()] == [({"path": "/a"}, 6)]
    watch.run(4, beat=True)
    watch.refuse(1, minutes=1, path="/b")
    watch.run(4, 10)
    found = [(alert.labels["path"], alert.fired_at, alert.resolved_at) for alert in watch.alerts("busy-path")]
    assert found == [("/a", at(1), at(4)), ("/b", at(2), at(4))]
    assert found == [(alert.labels["path"], alert.fired_at, alert.resolved_at) for alert in watch.alert_api.backtest()]


@pytest.mark.long
def test_a_long_backlog_of_a_sql_rule_is_worked_off_in_parts(watch, monkeypatch):
    monkeypatch.setattr("throttlewatch.alerts.rules.kinds.sql.RUNS_AT_ONCE", 2)
    watch.start(BUSY_PATHS)
    watch.run(0)
    watch.refuse(24, every=10, path="/a")
    watch.beat(7)
    states = []
    for seconds in (5, 10, 15, 20):
        watch.run(7, seconds)
        states += [alert.state for alert in watch.alerts("busy-path")]
    assert states == ["firing", "firing", "firing", "resolved"]


@pytest.mark.long
def test_a_slow_query_holds_up_no_other_rule_and_misses_no_row_that_came_meanwhile(watch, monkeypatch):
    watch.start(BUSY_PATHS)
    watch.run(0, beat=True)
    ran, released, woken, sql_values = threading.Event(), threading.Event(), threading.Event(), sql_rules.sql_values

    def slow(*arguments):
        if values := sql_values(*arguments):
            ran.set()
            assert released.wait(120)
        return values

    monkeypatch.setattr(sql_rules, "sql_values", slow)
    scans = watch.service._evaluator.scans
    scans.wake = woken.set
    watch.refuse(6, path="/a", client="other")
    assert watch.run(1, beat=True)
    assert ran.wait(120)
    watch.refuse(101, path="/b")
    watch.run(1, 10)
    assert watch.firing() == [CLIENT]
    released.set()
    assert woken.wait(120)
    scans.wake = None
    for seconds, paths in ((15, {"/a"}), (20, {"/a", "/b"})):
        watch.run(1, seconds)
        assert {alert.labels["path"] for alert in watch.alerts("busy-path")} == paths


def test_a_query_that_cannot_be_prepared_stops_no_other_rule(watch, monkeypatch):
    def full_disk(*_):
        raise StoreUnavailable("no room")

    watch.start(BUSY_PATHS)
    watch.run(0, beat=True)
    monkeypatch.setattr(sql_rules, "sql_values", full_disk)
    watch.refuse(101)
    for minute in (1, 2):
        assert not watch.run(minute, beat=True)
    assert watch.firing() == [CLIENT, "rule-failing"]


@pytest.mark.long
def test_a_failing_query_resolves_nothing_and_one_alert_says_why(watch, hook):
    watch.start(BUSY_PATHS.replace("count()", "max(toUInt8(user)) + count()"))
    watch.run(0)
    watch.refuse(6, path="/a", user="1")
    assert watch.run(1, beat=True)
    with watch.one_insert():
        watch.refuse(1, minutes=1.5, user="not a number")
        watch.refuse(101, minutes=5, user="1")
    for minute in (6, 7):
        assert not watch.run(minute, beat=True)
    assert watch.firing() == ["busy-path", CLIENT, "rule-failing"]
    assert watch.alerts("rule-failing")[0].labels == {"failing_rule": "busy-path"}
    watch.rules_file.write_text(BUSY_PATHS)
    for minute in (8, 9, 10):
        watch.run(minute, beat=True)
    assert watch.firing() == [CLIENT]
    assert [alert.fired_at for alert in watch.alerts("busy-path")] == [at(1), at(6)]


def test_a_wrong_query_stops_the_start(watch):
    for sql, cause in [
        ("SELECT count() FROM rejections", "no column named `value`"),
        ("SELECT lower(client), count() AS value FROM rejections GROUP BY 1", "plain name"),
        ("SELECT client AS value FROM rejections", "must be a number"),
        ("SELECT 1 AS value, 2 AS severity", "cannot be named `severity`"),
        ("SELECT nonsense AS value FROM rejections", "nonsense"),
        ("SELECT count() AS value FROM system.tables", "system"),
        ("DROP TABLE rejections", ""),
        # With the database's name it would reach past its window.
        (f"SELECT count() AS value FROM {watch.store.database}.rejections", "write rejections without the database"),
    ]:
        watch.start(f"rules:\n  mine:\n    window: 5m\n    sql: {sql}")
        with pytest.raises(ThrottlewatchError, match=f"rules.yaml: rules.mine.sql: .*{cause}"):
            watch.service.start()
