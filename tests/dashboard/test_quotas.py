"""Customers by the share of their quota that they have used."""

import csv
from datetime import timedelta
from random import Random

import pytest

from tests.dashboard.test_panels import HOSTILE, every_panel
from tests.support.events import NOON, usage
from throttlewatch.advice.quotas import list_quotas
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.config.durations import MONTH_SECONDS

MONTHLY = {"period": MONTH_SECONDS, "unit": "tokens", "limit": 1000}


@pytest.fixture
def site(site):
    """It is noon on 11 June. Since 25 May, steady uses 50 a day, and slow 10."""
    daily = {"steady": 50, "slow": 10}
    site.write(
        [
            *(usage(daily, ts=NOON + timedelta(day, hours=-6), plan="free", **MONTHLY) for day in range(-7, 11)),
            usage({"user:ann@a.b.test": 1000, "up": 900, HOSTILE: 1}, {"up": 3}, plan="free", **MONTHLY),
            usage({"up": 100}, ts=NOON + timedelta(1), plan="pro", **MONTHLY | {"limit": 5000}),
            usage({"=big": 9000}, plan="top", **MONTHLY | {"limit": 0}),
        ]
    )
    site.now = (NOON + timedelta(10)).timestamp()
    return site


def names(site, **query):
    return [row["customer"] for row in site.panel("quotas", **query)["rows"]]


def test_they_are_listed_by_share_with_their_plan_trend_and_day_of_running_out(site):
    found = site.panel("quotas")
    assert [(row["customer"], row["plan"], row["used"], row["share"], row["runs_out"]) for row in found["rows"]] == [
        ("ann@a.b.test", "free", 1000, 1, "2026-06-11T12:00:00Z"),
        ("steady", "free", 550, 0.55, "2026-06-19T20:34:17Z"),
        ("up", "pro", 1000, 0.2, None),
        ("slow", "free", 110, 0.11, None),
        (HOSTILE, "free", 1, 0.001, None),
        ("=big", "top", 9000, None, None),
    ]
    assert (found["plans"], found["rows"][1]["trend"]) == (["free", "pro", "top"], [0] * 13 + [50] * 18)
    assert names(site, show="near") == ["ann@a.b.test"]
    assert names(site, show="running-out", q="EAD") == ["steady"]
    assert names(site, plan="Pro") == names(site, limit=1, page=3) == ["up"]
    assert names(site, to="2026-06-01T13:00", range="1h")[:2] == ["ann@a.b.test", "up"]
    assert site.panel("customers", q="ann@", range="1h")["names"] == ["ann@a.b.test"]
    rows = list(csv.DictReader(site.viewer.get("/api/quotas.csv?plan=top").text.splitlines()))
    assert [(row["customer"], row["used"], row["limit"], row["period"]) for row in rows] == [
        ("'=big", "9000", "", "month")
    ]
    shown = "".join(every_panel(site, ["/customers"]))
    assert ("<img src=x" in shown, "Used up" in shown, "19 Jun" in shown) == (False, True, True)


def test_any_period_is_summed_exactly_at_any_time(store):
    random, periods = Random(1), {"day": 86_400.0, "week": 604_800.0, "month": MONTH_SECONDS}
    spent = [(NOON + timedelta(hours=random.randrange(-240, 72)), random.randint(1, 9)) for _ in range(150)]
    events = (usage({"ann": cost}, ts=ts, policy=name, period=periods[name]) for ts, cost in spent for name in periods)
    EventWriter(store).write_events(list(events), "live")
    for at in NOON - timedelta(hours=12), NOON + timedelta(hours=31):
        starts = {"day": at - timedelta(1), "week": at - timedelta(7), "month": at.replace(day=1, hour=0)}
        expected = {name: sum(cost for ts, cost in spent if start <= ts <= at) for name, start in starts.items()}
        assert {row.policy: row.used for row in list_quotas(store, at).rows} == expected
