"""When evaluations happen, and how much of a backlog each takes."""

from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.alerting import at
from tests.support.events import attempt, rejection
from throttlewatch.alerts.evaluation import arrivals, backlog
from throttlewatch.alerts.evaluation.pacing import Pacer
from throttlewatch.alerts.ranges import merge_ranges
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.times import HOUR_MS


def test_an_evaluation_is_due_when_events_arrive_but_only_after_a_rest(store):
    clock = SimpleNamespace(now=0)
    pacer = Pacer(store, 5, lambda: clock.now)

    def evaluates(now, lasting=0.1):
        clock.now = now
        if due := pacer.is_due():
            with pacer.evaluating():
                clock.now += lasting
        return due

    assert [evaluates(now) for now in (0, 1, 2, 3)] == [True, True, False, False]
    EventWriter(store).write_events([rejection()], "live")
    assert evaluates(3.1, lasting=1)
    EventWriter(store).write_events([attempt()], "live")
    assert [evaluates(now) for now in (4.2, 5, 5.2, 7, 10.3)] == [False, False, True, False, True]
    pacer.wake()
    assert [evaluates(now) for now in (10.5, 10.7)] == [True, False]


@given(
    st.lists(st.tuples(st.integers(0, 50 * HOUR_MS), st.integers(1, 9 * HOUR_MS)), max_size=12),
    st.lists(st.integers(0, 2 * backlog.ROWS_PER_SLICE), min_size=60, max_size=60),
)
def test_slices_are_bounded_and_use_up_any_backlog(spans, rows):
    counts = backlog.RowCounts([(hour * HOUR_MS, count) for hour, count in enumerate(rows)])
    left = merge_ranges((start, start + length) for start, length in spans)
    while left:
        since = backlog.start_of_slice(left, counts) or 0
        taken = merge_ranges((max(start, since), end) for start, end in left)
        assert 1 <= len(taken) <= backlog.RANGES_PER_SLICE
        assert sum(counts.at_most(*one) for one in taken) < backlog.ROWS_PER_SLICE + max(rows)
        left = merge_ranges((start, min(end, since)) for start, end in left)


def test_a_slice_of_a_thin_month_is_short():
    counts = backlog.RowCounts([(hour * HOUR_MS, 1) for hour in range(720)])
    assert backlog.start_of_slice([(0, 720 * HOUR_MS)], counts) == 720 * HOUR_MS - backlog.LONGEST_SLICE_MS


def test_a_backlog_in_slices_comes_after_the_present_and_raises_what_a_backtest_does(watch, monkeypatch):
    """Each late hour is a slice, and `acme` breaches across the edge of one, at an address that must stay covered."""
    monkeypatch.setattr(backlog, "ROWS_PER_SLICE", 1)
    with watch.one_insert():
        watch.refuse(150, -181, every=1, client="acme", ip="192.0.2.1")
        watch.refuse(101, -300, client="id-{n}", ip="192.0.2.2")
        watch.refuse(101, 0, client="live")
    watch.run(1, beat=True)
    assert [message["commonLabels"]["client"] for message in watch.hook.messages()] == ["live"]
    for seconds in range(6, 18):
        watch.run(1, seconds)

    def listed(alerts):
        return sorted((alert.rule, *alert.labels.values(), alert.fired_at, alert.resolved_at) for alert in alerts)

    assert len(expected := watch.alert_api.backtest()) == 3
    assert listed(watch.alert_api.alerts(at(-1000), at(10))) == listed(expected)


def test_an_evaluation_with_nothing_new_costs_one_query(watch, monkeypatch):
    with watch.one_insert():
        watch.traffic([0] * 5)
        watch.refuse(500, client="id-{n}")
    watch.run(20, beat=True)
    monkeypatch.setattr(arrivals, "READ_ALL_EVERY_MS", HOUR_MS)
    with mock.patch.object(watch.store, "call", wraps=watch.store.call) as call:
        assert watch.run(20, 10)
    assert call.call_count == 1


def test_rows_that_arrive_as_others_expire_are_seen(watch, monkeypatch):
    watch.refuse(101, minutes=-300, client="id-{n}")
    watch.run(0)
    watch.store.command("TRUNCATE TABLE rejections")
    watch.refuse(101)
    monkeypatch.setattr(arrivals, "READ_ALL_EVERY_MS", 0)
    watch.run(1)
    assert watch.firing() == ["client-throttles"]


@pytest.mark.long
def test_lone_events_of_past_days_cost_one_query_between_them(watch, monkeypatch):
    monkeypatch.setattr(arrivals, "READ_ALL_EVERY_MS", HOUR_MS)

    def queries(minute, client):
        watch.refuse(101, minute, client=client)
        with mock.patch.object(watch.store, "query", wraps=watch.store.query) as query:
            watch.run(minute + 1)
        assert watch.hook.messages()[-1]["commonLabels"]["client"] == client
        return query.call_count

    queries(0, "first")
    alone = queries(1, "second")
    watch.write([rejection(ts=at(-day * 1440)) for day in range(1, 102)])
    assert queries(2, "third") == alone + 1
