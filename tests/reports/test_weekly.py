"""The weekly summary and the commands, on two weeks of a limiter's events."""

import json
from contextlib import closing
from datetime import datetime, timedelta

import pytest

from tests.support.commands import command
from tests.support.events import rejection, usage
from tests.support.limiter import Clock, Collector
from tests.support.manual import blocks, page
from tests.support.pipeline import run
from throttlewatch.analytics.engine.store import StoreError
from throttlewatch.analytics.writing.changes import add_mark
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.config.durations import MONTH_SECONDS
from throttlewatch.limiter.core import SimulatedLimiter

WEEKLY = {"builtin": "weekly", "at": "0 9 * * mon", "timezone": "Europe/Paris"}
# Summer time ends on the 25th, so this week has 169 hours.
START, END = map(datetime.fromisoformat, ("2026-10-19T07:00Z", "2026-10-26T08:00Z"))
DAY, TICK = timedelta(days=1), timedelta(milliseconds=1)


def tables_of(report):
    return {table["title"]: table["rows"] for table in report["tables"]}


def test_it_compares_a_week_of_its_zone_with_the_one_before(scheduler, store, hook):
    sink, clock = Collector(), Clock()
    clock.advance((START + DAY).timestamp() - clock())
    config = {"service": "shop", "policies": {"api": {"key": "user", "limit": "3/minute"}}}
    with closing(SimulatedLimiter(config, clock=clock, sink=sink, source="web")) as limiter:
        for _ in range(35):
            for _ in range(4):
                limiter.hit("api", "dan")
            clock.advance(180)
    monthly = {"period": MONTH_SECONDS, "plan": "pro", "unit": "tokens"}
    events = [
        *(rejection(client="acme", ts=time) for time in (START - TICK, START, END - TICK, END)),
        usage({"ann": 85, "bob": 10}, ts=START - DAY, **monthly),
        usage({"ann": 20, "bob": 70, "cat": 79}, ts=END - TICK, **monthly),
        usage({"cat": 20}, ts=END, **monthly),
    ]
    EventWriter(store).write_events(sink.events + events, "live")
    EventWriter(store).write_events([rejection(client="bot", ts=START + DAY * 2) for _ in range(150)], "import")
    add_mark(store, "Deployed 1.2", START + DAY, "shop")
    scheduler.start("2026-10-25T12:00Z", WEEKLY)
    scheduler.run("2026-10-26T07:59Z", "2026-10-28T12:00Z")

    [report] = [call.json for call in hook.calls]
    tables = tables_of(report)
    assert (report["start"], report["end"]) == ("2026-10-19T09:00:00+02:00", "2026-10-26T09:00:00+01:00")
    assert tables["Totals"] == [
        ["Requests", 140, None, None],
        ["Rejections", 187, 1, 18_600],
        ["Incidents", 1, 0, None],
        ["Changes", 1, 0, None],
        ["Callers over a limit", 3, 1, 200],
        ["Customers near their quota", 2, 1, 100],
        ["Limits to tune", 1, 0, None],
    ]
    assert [("bot" in summary, started) for summary, _, _, started, _ in tables["Incidents"]] == [
        (True, "2026-10-21 09:00")
    ]
    assert tables["Changes"] == [["Deployed 1.2", "shop", "2026-10-20 09:00"]]
    assert tables["Most refused callers"] == [["bot", 150, 0, 0], ["dan", 35, 0, 0], ["acme", 2, 1, 0]]
    assert tables["Customers near their quota"] == [
        ["ann", "pro", "shop/quota", 105, 100, "tokens per month", 105, "used up", "no"],
        ["bob", "pro", "shop/quota", 80, 100, "tokens per month", 80, "2026-10-28", "yes"],
    ]
    [(policy, _, _, limit, recommended, _)] = tables["Limits to tune"]
    assert (policy, limit, recommended) == ("shop/api", "3 requests per minute", "10 requests per minute")


@pytest.mark.long
def test_it_names_those_whose_day_or_month_has_ended_since(scheduler, store, hook):
    friday = datetime.fromisoformat("2026-10-30T12:00Z")
    events = [
        usage({"ann": 85, "bob": 79, "cat": 90}, ts=friday - DAY),
        usage({"ann": 95, "bob": 79}, ts=friday),
        usage({"cat": 81}, ts=friday + 2 * DAY),
        usage({"dan": 120, "eve": 10}, ts=friday, policy="monthly", period=MONTH_SECONDS),
    ]
    EventWriter(store).write_events(events, "live")
    scheduler.start("2026-11-01T12:00Z", WEEKLY)
    scheduler.run("2026-11-02T08:00Z")
    tables = tables_of(hook.calls[0].json)
    assert [row[0] for row in tables["Customers near their quota"]] == ["cat"]
    assert [(row[0], *row[-2:]) for row in tables["Near their quota earlier in the week"]] == [
        ("dan", 120, "2026-10-31"),
        ("ann", 95, "2026-10-30"),
    ]


@pytest.mark.long
def test_a_part_that_fails_is_named_and_costs_no_other(scheduler, hook, monkeypatch):
    def too_slow(*_):
        raise StoreError("Timeout exceeded")

    monkeypatch.setattr("throttlewatch.reports.weekly.limits_to_tune", too_slow)
    scheduler.start("2026-10-25T12:00Z", WEEKLY)
    scheduler.run("2026-10-26T08:00Z")
    assert hook.calls[0].json["warnings"] == ["Limits to tune could not be read: Timeout exceeded"]
    assert len(tables_of(hook.calls[0].json)) == 5


@pytest.mark.long
def test_the_manual_s_reports_are_checked_previewed_and_sent(store, inbox, tmp_path):
    EventWriter(store).write_events([rejection(client="=1+1", ts=END - timedelta(hours=2))], "live")
    file = tmp_path / "throttlewatch.yaml"
    file.write_text(f"receivers: {{mail: {{apprise: '{inbox.url}'}}}}\n{blocks(page('reports.md'), 'yaml')[0]}")
    assert "report weekly next goes to mail on Mon" in run("check", file).stdout
    own = ["--config", file, "--data", store.data, "--at", END.isoformat()]
    if store.url:
        file.write_text(f"clickhouse: {store.url}\n{file.read_text()}")
    assert "=1+1" in command("reports", "preview", "weekly", *own).stdout
    assert command("reports", "preview", "refused", "--format", "csv", *own).stdout.split()[1:] == ['"\'=1+1",1']
    assert json.loads(command("reports", "preview", "weekly", "--format", "json", *own).stdout)["status"] == "ok"
    assert command("reports", "preview", "weekly", "--format", "html", *own).stdout.count("<h2") == 6
    assert "the settings have: weekly, refused" in command("reports", "preview", "daily", *own, status=1).output
    assert inbox == []
    command("reports", "send", "weekly", *own)
    assert [part.get_filename() for part in inbox[0][1].iter_attachments()] == [
        "weekly-2026-10-26-totals.csv",
        "weekly-2026-10-26-most-refused-callers.csv",
    ]
