"""The cause of each kind of trouble, live and in a backtest."""

import json
import re
import threading
from concurrent.futures import Future
from contextlib import nullcontext

import pytest

from benchmarks import incidents as corpus
from tests.support.alerting import at
from tests.support.commands import command
from tests.support.events import attempt, rejection, snapshot
from tests.support.manual import RECEIVERS_PAGE
from tests.support.variants import long
from throttlewatch.alerts.evaluation import explaining
from throttlewatch.alerts.incidents.incident import incidents_of
from throttlewatch.analytics.engine.store import StoreError
from throttlewatch.events import Demand
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.limiter.reporting.versions import policy_report

API = {"policy": "api", "key_kind": "client", "limit": 60, "retry_after": 20.0}
WEB = API | {"policy": "web", "key_kind": "ip"}


def reported(service, minutes=-120, limit="60/minute", release="1", office=None):
    policies = {"api": {"limit": limit, "key": "client"}, "web": {"limit": "60/minute", "key": "ip"}}
    policies["api"]["networks"] = {"office": office} if office else {}
    networks = {"office": "198.51.100.0/24"} if office else {}
    config = LimiterConfig(service=service, release=release, policies=policies, networks=networks)
    return [policy_report(config, service, minutes + 1000, at(minutes).timestamp())]


def refused(service, client, count=120, minutes=0, every=1.0, **fields):
    fields = API | {"service": service, "client": client, "key": client, "ip": "192.0.2.1"} | fields
    return [rejection(ts=at(minutes, n * every), **fields) for n in range(count)]


def crowd(service, minutes=0, every=2):
    return [one for n in range(6) for one in refused(service, f"{service}-{n}", 110, minutes, every, ip=f"192.0.2.{n}")]


def traffic(service, before, after, rejected):
    """Requests a minute, until noon and since."""
    common = {"service": service, "policy": "api", "seconds": 60}
    counts = [(minute, before, 0) for minute in range(-70, 0, 2)] + [(minute, after, rejected) for minute in range(12)]
    return [
        snapshot(ts=at(minute), requests=total * (1 + (minute < 0)), rejected=n, **common)
        for minute, total, n in counts
    ]


def anonymous(service, ip, **fields):
    return refused(service, ip, 400, every=0.25, ip=ip, **WEB | fields)


def troubles():
    yield from reported("two") + refused("two", "first", 400, every=0.3) + refused("two", "second", 300, every=0.4)
    yield from traffic("two", 100, 400, 180)
    yield from reported("lowered") + reported("lowered", -1, "20/minute") + crowd("lowered")
    yield from refused("lowered", "runs-away", 900, minutes=2, every=0.1)
    yield from reported("raised") + reported("raised", -1, office="600/minute") + crowd("raised")
    yield from reported("released") + reported("released", -1, release="2") + crowd("released")
    yield from (
        reported("grown") + reported("grown", -50, release="2") + crowd("grown") + traffic("grown", 200, 1200, 180)
    )
    yield from reported("rolling") + reported("rolling", -1, release="2") + traffic("rolling", 200, 400, 30)
    yield from refused("rolling", "reached-first", 800, minutes=3, every=0.1) + crowd("rolling", minutes=7, every=0.5)
    yield from crowd("old") + traffic("old", 400, 400, 180)
    for n in range(120):
        yield rejection(
            ts=at(0, n), service="office", client=f"staff-{n % 30}", user=f"staff-{n % 30}", ip="198.51.100.1", **WEB
        )
    for n in range(3):
        yield from anonymous("scraped", f"203.0.113.{n}")
    for n in range(60):
        yield attempt(ts=at(0, n), service="logins", ip=f"198.18.0.{n % 4}", target=f"account-{n}")
    yield attempt(ts=at(2), service="logins", ip="198.18.0.1", target="ann", refunded=True)
    yield from refused("logged", "198.51.100.9", ip="198.51.100.9", key="", key_kind="", retry_after=None, limit=None)


def outline(incidents):
    return sorted((one.subject, one.cause, len(one.alerts), one.id) for one in incidents)


def test_each_trouble_is_one_incident_with_its_cause_live_and_in_a_backtest(watch):
    watch.write(list(troubles()))
    watch.run(12)
    live = {one.subject: one for one in watch.alert_api.incidents(watch.alert_api.firing()) if one.cause != "pipeline"}
    assert {subject.split(" on scraped")[-1]: one.cause for subject, one in live.items()} == {
        "first on two/api": "one-caller",
        "second on two/api": "one-caller",
        "lowered/api": "limit-changed",
        "runs-away on lowered/api": "one-caller",
        "raised/api": "unknown",
        "released/api": "release",
        "rolling/api": "release",
        "grown/api": "growth",
        "old/api": "unknown",
        "198.51.100.1 on office/web": "shared-address",
        "/web": "attack",
        "logins at logins": "attack",
        "198.51.100.9 on logged/api": "unknown",
    }
    assert outline(incidents_of(watch.alert_api.backtest(end=at(12), explained=True))) == outline(live.values())
    assert (
        "began with a change of its limits at 11:59 UTC (api: limit 60/minute to 20/minute)"
        in live["lowered/api"].summary
    )
    assert live["lowered/api"].offers[0].text == "policies:\n  api:\n    limit: 60/minute"
    assert live["released/api"].offers[0].title == "Roll back to the release 1"
    assert "the service does not report its policies" in live["old/api"].summary
    assert live["logins at logins"].summary == (
        "Logins at logins are under attack: 4 addresses failed on up to 15 accounts each; "
        "the attacker logged in to 1 account"
    )
    blocking = [one.cause for one in live.values() if any("action=block" in offer.link for offer in one.offers)]
    assert blocking == ["attack"] * 2


def test_a_page_reads_as_the_manual_shows(watch, hook):
    others = [one for name in "ab" for one in refused("shop", name, 3, ip="192.0.2.2")]
    demand = Demand(1, "shop", 0, at(0), "shop", 60, "api", "fixed_window", 60, 60, 0, "client", True, 1, [], [], [])
    watch.write([*reported("shop"), demand, *refused("shop", "acme", 180, every=0.33), *others])
    watch.start(
        receivers={"chat": {"apprise": hook.url.replace("http", "json")}}, public_url="https://throttlewatch.example"
    )
    watch.run(1, 0)
    [page] = [f"{call.json['title']}\n{call.json['message']}" for call in hook.calls]
    assert f"```text\n{re.sub('[0-9a-f]{16}', 'ID', re.sub('[?].*', '?...', page))}\n```" in RECEIVERS_PAGE


@pytest.mark.long
def test_users_own_rules_join_the_incident_of_the_caller_that_they_name(watch):
    watch.start("""rules:
      by-agent: {kind: count, group_by: user_agent, above: 50, window: 10m}
      named: {kind: sql, sql: "SELECT client, count() AS value FROM rejections GROUP BY client", above: 50, window: 5m}
      nameless: {kind: sql, sql: "SELECT count() AS value FROM rejections", above: 50, window: 5m}""")
    watch.run(0, 0)
    watch.write(refused("shop", "acme", every=0.3, user_agent="curl"))
    watch.run(1, 20, beat=True)
    found = watch.alert_api.incidents(watch.alert_api.firing())
    assert {one.cause: sorted(alert.rule for alert in one.alerts) for one in found} == {
        "one-caller": ["by-agent", "client-throttles", "named"],
        "unknown": ["nameless"],
    }


@pytest.mark.parametrize("trouble", [*long("fails"), "hangs"])
def test_a_page_does_not_wait_for_a_cause_that_cannot_be_found(watch, hook, monkeypatch, trouble):
    find, released, over = explaining.find, threading.Event(), Future()

    def broken(*arguments):
        if trouble == "fails" and not released.is_set():
            raise StoreError("out of memory")
        released.wait()
        return find(*arguments)

    monkeypatch.setattr(explaining, "find", broken)
    monkeypatch.setattr(explaining, "PATIENCE_SECONDS", 0.01 if trouble == "hangs" else 60)
    watch.start(receivers={"chat": {"apprise": hook.url.replace("http", "json")}})
    watch.service._evaluator.scans.wake = lambda: over.done() or over.set_result(None)
    watch.write(refused("shop", "acme", every=0.1))
    try:
        watch.run(0, 20)
    finally:
        released.set()
    if trouble == "hangs":
        over.result(60)
    watch.run(1, 25)
    assert [call.json["title"] for call in hook.calls] == [
        "FIRING (warning) unknown: client-throttles client=acme",
        "FIRING (warning) one-caller: acme on shop/api",
    ]
    assert len({re.search(r"incidents/(\w+)", call.json["message"])[1] for call in hook.calls}) == 1


def test_the_command_line_gives_a_backtests_incidents(watch, monkeypatch):
    monkeypatch.setattr("throttlewatch.server.settings.Settings.open_store", lambda _: nullcontext(watch.store))
    watch.write(refused("shop", "acme"), "import")
    [incident] = json.loads(
        command("alerts", "backtest", "--incidents", "--format", "json", "--to", "2026-06-02").stdout
    )
    assert [*incident] == ["id", "cause", "summary", "started_at", "resolved_at", "alerts"]
    assert (incident["cause"], incident["alerts"][0]["labels"]) == ("one-caller", {"client": "acme"})
    assert watch.alert_api.incident(incident["id"]).history


@pytest.mark.long
def test_a_small_corpus_has_the_right_causes_and_offers_no_innocent_caller(store):
    total = sum(corpus.score(store, *corpus.label_worlds(store, 1, 9)).values(), corpus.Counter())
    assert total["right"] >= 0.85 * total["incidents"]
    assert total["incidents"] <= 1.2 * total["causes"]
    assert (total["offered"] > 0, total["innocent"]) == (True, 0)
