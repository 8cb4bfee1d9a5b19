"""Advice from real limiters' events, through the store."""

import functools
import math
from contextlib import closing
from datetime import timedelta
from random import Random
from types import SimpleNamespace

import pytest

from tests.support.events import NOON, attempt, rejection
from tests.support.limiter import Clock, Collector
from tests.support.variants import long
from throttlewatch.advice.report import advise, limits_to_tune
from throttlewatch.alerts.api import AlertApi
from throttlewatch.analytics.queries.alerting.alert_history import write_alerts
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import Demand, Heartbeat, Rejection
from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.ingest.logs.reader import LogReader
from throttlewatch.limiter import LimiterConfig
from throttlewatch.limiter.core import SimulatedLimiter
from throttlewatch.replay.simulation import simulate
from throttlewatch.server.settings import Settings


def events_of(entries, workers=1, **policy):
    """The events of limiters that each see a share of the requests."""
    config = LimiterConfig.model_validate({"service": "shop", "policies": {"api": {"key": "ip", **policy}}})
    random, shares, events = Random(0), [[] for _ in range(workers)], []
    for entry in entries:
        random.choice(shares).append(entry)
    for worker, share in enumerate(shares):
        simulate([share], config, SimpleNamespace(send=events.extend, close=lambda: None), f"worker{worker}")
    return events


def report_of(store, entries, workers=1, **policy):
    EventWriter(store).write_events(events_of(entries, workers, **policy), "replay")
    return advise(store)


def request(second, ip, path="/", user=""):
    return Entry(NOON.timestamp() + second, "GET", path, ip, user, 200)


@pytest.fixture(scope="module")
def real_requests(access_log):
    return [entry for batch in LogReader(access_log).requests() for entry in batch]


@pytest.fixture(scope="module")
def refused_keys(real_requests):
    @functools.cache
    def replay(algorithm, limit):
        events = events_of(real_requests, **candidate(algorithm, limit))
        return len({event.key for event in events if isinstance(event, Rejection)})

    return replay


def candidate(algorithm, limit):
    return {
        "algorithm": algorithm,
        **({"limit": "20/minute", "burst": limit} if algorithm == "token_bucket" else {"limit": f"{limit}/minute"}),
    }


@pytest.mark.long
@pytest.mark.parametrize("algorithm", ["sliding_window", *long("fixed_window", "token_bucket")])
def test_with_one_worker_the_slider_equals_a_replay(store, real_requests, refused_keys, algorithm):
    [advice] = report_of(store, real_requests, **candidate(algorithm, 10)).policies
    assert (advice.keys, advice.coverage.requests) == (881, 4775)
    for limit in (1, 2, 5, 10, 20, 45, 100, 131):
        step = advice.touched(limit)
        assert step.at_least == step.at_most == refused_keys(algorithm, limit)


@pytest.mark.parametrize("algorithm", ["sliding_window", *long("fixed_window", "token_bucket")])
def test_with_four_workers_a_replay_lies_in_the_sliders_range(store, real_requests, refused_keys, algorithm):
    [advice] = report_of(store, real_requests, 4, **candidate(algorithm, 10)).policies
    assert advice.coverage.workers == 4
    slack = 2 * 20 if algorithm == "token_bucket" else 0  # Two minutes' refill.
    for limit in (1, 2, 5, 10, 20, 45, 100):
        step = advice.touched(limit)
        assert step.at_least <= refused_keys(algorithm, limit)
        assert step.at_most >= refused_keys(algorithm, limit + slack)


def test_with_more_keys_than_a_report_lists_light_ones_are_estimated(store):
    random = Random(3)
    peaks = [min(500, int(random.paretovariate(1.2))) for _ in range(5000)]
    entries = [request(0, f"2001:db8:{n:x}::1") for n, peak in enumerate(peaks) for _ in range(peak)]
    [advice] = report_of(store, entries, limit="10/minute").policies
    assert advice.coverage.floor > 4
    for limit in (0, 1, 2, 4, advice.coverage.floor, 100):
        exact = sum(peak > limit for peak in peaks)
        error = 0 if limit >= advice.coverage.floor else 3 * math.sqrt(exact * 2**advice.coverage.sample_bits)
        assert abs(advice.touched(limit).at_most - exact) <= error


def test_an_empty_store_has_no_advice(store):
    report = advise(store)
    assert (report.policies, report.findings) == ([], [])


def kinds(report):
    return [(finding.kind, finding.subject) for finding in report.findings]


def test_traffic_keyed_on_a_proxy_is_found(store):
    report = report_of(store, [request(n, "10.0.0.5", user=f"user{n % 9}") for n in range(600)], limit="10/minute")
    assert kinds(report) == [("proxy_address", "10.0.0.5")]
    assert 'add `"10.0.0.5"` to `trusted_proxies`' in report.findings[0].fix


def test_a_short_flood_from_one_address_is_no_proxy(store):
    entries = [request(0, "203.0.113.9")] * 2000 + [request(60 * n, f"192.0.2.{n}") for n in range(60)]
    assert kinds(report_of(store, entries, limit="10/minute")) == []


def test_an_office_and_an_unlimited_endpoint_are_found(store):
    entries = [
        entry
        for n in range(200)
        for entry in (
            request(n, "203.0.113.9", "/api", f"user{n % 9}"),
            request(n, f"192.0.2.{n}", "/api"),
            request(n, f"192.0.2.{n}", "/export"),
        )
    ]
    report = report_of(store, entries, limit="10/minute", match={"path": "/api"})
    assert kinds(report) == [("shared_address", "203.0.113.9"), ("unlimited_endpoint", "/export")]


@pytest.mark.parametrize(
    ("lives", "kind", "found"),
    [
        ([range(10)] * 4, "memory", True),
        ([range(6), range(5, 10)], "memory", False),
        *long(([range(10)] * 4, "redis", False)),
    ],
)
def test_workers_on_the_memory_store_are_found_but_a_restart_is_not(store, lives, kind, found):
    beats = [
        Heartbeat(1, f"beat{worker}", minute, (ts := NOON + timedelta(minutes=minute)), "shop", ts, store=kind)
        for worker, minutes in enumerate(lives)
        for minute in minutes
    ]
    EventWriter(store).write_events(beats, "live")
    report = report_of(store, [request(600, "192.0.2.1")], limit="10/minute")
    assert kinds(report) == [("multiplied_limit", "shop")] * found


@pytest.mark.parametrize(
    ("hosts", "kind", "problem"),
    [
        ("aabb", "host", "2 hosts each count by themselves, so callers get up to 2 times each limit."),
        *long(("abc", "memory", "3 hosts each count by themselves, so callers get up to 3 times each limit.")),
        *long(("aaaa", "host", None), ("abc", "redis", None)),
    ],
)
def test_several_hosts_with_no_redis_are_found(store, hosts, kind, problem):
    beats = [
        Heartbeat(
            1, f"beat{worker}", minute, (ts := NOON + timedelta(minutes=minute)), "shop", ts, store=kind, host=host
        )
        for worker, host in enumerate(hosts)
        for minute in range(10)
    ]
    EventWriter(store).write_events(beats, "live")
    report = report_of(store, [request(600, "192.0.2.1")], limit="10/minute")
    assert [finding.problem for finding in report.findings] == [problem] * bool(problem)


def test_a_monthly_quota_is_advised_from_whole_calendar_months_across_workers(store):
    """From 1 June, each of five callers asks twice a day for 65 days. July is the longest month."""
    entries = [request(day * 86_400 + n, f"192.0.2.{n % 5}") for day in range(65) for n in range(10)]
    (advice,) = report_of(store, entries, workers=3, limit="50/month").policies
    assert (advice.unit, advice.ordinary_peak, advice.verdict) == ("requests per month", 62, "too_tight")
    assert advice.changes == {"limit": "150/month"}
    assert (advice.touched(61).text, advice.touched(62).text) == ("5", "0")


def test_each_plan_is_advised_and_refusals_are_apart_from_those_on_trial(store):
    clock, sink = Clock(), Collector()
    clock.microseconds = int(NOON.timestamp()) * 10**6
    policies = {"api": {"limit": "5/minute", "plans": {"pro": "9/minute", "top": "unlimited"}, "unit": "calls"}}
    callers = [
        ("ann", None, None, 2),
        ("bob", "pro", None, 12),
        ("cat", "top", None, 5),
        ("dan", "pro", {"api": 99}, 50),
    ]
    with closing(
        SimulatedLimiter({"mode": "log_only", "policies": policies}, clock=clock, sink=sink, source="web")
    ) as limiter:
        for minute in range(50):
            if minute == 48:
                limiter.apply(LimiterConfig(policies=policies))
            for name, plan, limits, count in callers:
                for _ in range(count):
                    limiter.hit("api", name, plan=plan, limits=limits)
            clock.advance(61)
            limiter.flush()
    EventWriter(store).write_events(sink.events, "live")
    free, pro, top = advise(store).policies
    assert [(each.verdict, each.ordinary_peak) for each in (free, pro, top)] == [
        ("fits", 2),
        ("too_tight", 12),
        ("fits", 5),
    ]
    assert (pro.refused, pro.log_only, pro.unit) == (6, 144, "calls per minute")
    assert pro.one_line == "api: {unit: calls, limit: 5/minute, plans: {pro: 25/minute, top: unlimited}}"
    assert limits_to_tune(store, NOON, NOON + timedelta(hours=1)) == [pro]


def attack_on_a_login(store, **policy):
    """Thirty people log in twice, and six addresses try 150 times in a minute."""
    people = [request(120 * n, f"192.0.2.{n}", user=f"user{n}") for n in range(30) for _ in range(2)]
    attackers = [request(3600, f"203.0.113.{n}", user=f"bot{n}") for n in range(6) for _ in range(150)]
    EventWriter(store).write_events(events_of(people + attackers, limit="5/minute", **policy), "replay")


def alert_on(store, labels, resolved_at=None):
    alert = {"rule": "credential-stuffing", "fired_at": NOON - timedelta(days=30), "resolved_at": resolved_at}
    write_alerts(store, [alert | {"id": str(each), "labels": each} for each in labels])


@pytest.mark.parametrize("key", ["ip", *long("auto", ["user", "ip"])])
@pytest.mark.parametrize(("field", "name"), [("client", "bot{}"), *long(("ip", "203.0.113.{}"))])
def test_callers_with_an_alert_are_named_and_never_ordinary(store, key, field, name):
    attack_on_a_login(store, key=key)
    alert_on(store, [{field: name.format(n)} for n in range(6)])
    [advice] = advise(store).policies
    assert (advice.ordinary_peak, advice.recommended, advice.verdict) == (2, 5, "fits")
    assert [outlier.reason for outlier in advice.outliers] == ["has the alert credential-stuffing"] * 6
    assert [key.standing for key in advice.touched_by_name(5)] == ["alert"] * 6
    assert (advice.keys, advice.touched(5).text) == (36, "6")


def test_alerts_of_other_times_services_and_accounts_leave_a_caller_ordinary(store):
    attack_on_a_login(store, key="user")
    alert_on(store, [{"client": "bot0"}], resolved_at=NOON - timedelta(days=29))
    alert_on(store, [{"client": "bot1", "service": "other"}, {"target": "bot2"}])
    [advice] = advise(store).policies
    assert (advice.recommended, advice.outliers) == (300, [])
    assert [key.key for key in advice.touched_by_name(5)] == [f"bot{n}" for n in range(6)]


@pytest.mark.long
def test_what_the_rules_would_have_raised_on_a_replay_counts_too(store):
    attack_on_a_login(store)
    alert_api = AlertApi(store, Settings())
    [advice] = advise(store, alerts=alert_api.alerts).policies
    alert_api.state.close()
    assert advice.recommended == 5
    assert {outlier.key: outlier.alert for outlier in advice.outliers} == {
        f"203.0.113.{n}": "client-throttles" for n in range(6)
    }


def test_accounts_that_an_attacker_tried_are_not_ordinary_though_another_policy_refused_him(store):
    terms, accounts, peaks = ("fixed_window", 5, 60, 5, "target", True), ["ann", "bob", "cat"], [9, 8, 2]
    events = [
        Demand(1, "web", n, NOON + timedelta(hours=n), "shop", 60, "account", *terms, 99, accounts, peaks, peaks)
        for n in range(2)
    ]
    events += [rejection(ip="203.0.113.9", target="ann"), attempt(ip="203.0.113.9", target="bob", refunded=False)]
    EventWriter(store).write_events([*events, attempt(ip="192.0.2.1", target="cat", refunded=False)], "live")
    alert_on(store, [{"ip": "203.0.113.9"}])
    [advice] = advise(store).policies
    assert ([outlier.key for outlier in advice.outliers], advice.ordinary_peak) == (["ann", "bob"], 2)
