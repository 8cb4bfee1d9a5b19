"""The search for a customer, and their page."""

import html
import json
import re
from types import SimpleNamespace
from urllib.parse import parse_qsl

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from tests.dashboard.test_overrides import offered
from tests.dashboard.test_panels import HOSTILE, every_panel, valid_figures
from tests.support.attack import at
from tests.support.browser import settled
from tests.support.events import attempt, rejection, reported
from tests.support.limiter import Clock, Collector
from tests.support.variants import long
from throttlewatch.advice.explaining import rate_in_words
from throttlewatch.events import Demand
from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.limiter import Limiter, LimiterConfig
from throttlewatch.limiter.policies.keys import fingerprint
from throttlewatch.limiter.policies.values import Rate
from throttlewatch.replay.simulation import simulate


@pytest.fixture
def shop(site):
    """For five minutes from noon, ann asks twice a minute. In the second of them, acme asks eight times."""
    policies = {"api": {"key": "user", "limit": "5/minute", "algorithm": "fixed_window"}}
    visits = [(30 * n, "ann@acme.test") for n in range(10)] + [(60 + n, "acme") for n in range(8)] + [(200, HOSTILE)]
    entries = [
        Entry(at(second).timestamp(), "GET", "/orders", "192.0.2.1", user, 200) for second, user in sorted(visits)
    ]
    events = []
    sink = SimpleNamespace(send=events.extend, close=lambda: None)
    simulate([entries], LimiterConfig(service="shop", policies=policies), sink, "log")
    site.write(events, "replay")
    return site


def sentences(site, client, **query):
    return [row["sentence"] for row in site.panel("customer-refusals", client=client, **query)["rows"]]


def report(seq, keys, **fields):
    terms = ("sliding_window", 100, 60, 100, fields.pop("key_kind", "client"), True)
    return Demand(
        1, "web", seq, at(60 * seq), "shop", 60, "api", *terms, 900, keys, [7] * len(keys), [9] * len(keys), **fields
    )


def test_a_customer_who_was_never_refused_is_found_and_has_a_page(shop):
    assert shop.panel("customers", q=" ACME")["names"] == ["acme", "ann@acme.test"]
    assert sentences(shop, "Ann@Acme.test") == []
    [row] = shop.panel("customer-limits", client="Ann@Acme.test")["rows"]
    assert (row["limit"], row["sampled_minutes"], row["demand"]["requests"]) == ("5/minute", 0, 10)
    assert [peak for peak in row["demand"]["peaks"] if peak] == [2] * 5

    shown = "".join(every_panel(shop, [f"/customer?range=7d&client={HOSTILE}", "/customers?range=7d&q=img"]))
    assert "No request of theirs was refused" in shown
    assert "<img src=x" not in shown
    assert valid_figures(shown) == 1


@pytest.mark.parametrize("span", ["7d", *long("1h")])
def test_a_refusal_is_explained_in_the_pages_zone(shop, span):
    assert sentences(shop, "acme", range=span, tz="Europe/Paris") == [
        "At 14:01 CEST on 1 June 2026, 3 requests from you to /orders were refused because the limit of 5 requests "
        "per minute had been reached. The last one could be tried again after 53 seconds."
    ]


def test_an_override_is_their_limit_from_when_it_was_made(shop):
    request = {"action": "limit", "client": "acme", "policy": "api", "limit": "50/minute", "duration": "1h"}
    shop.admin.post("/api/overrides", json=request | {"reason": "migration"}).raise_for_status()
    [row] = shop.panel("customer-limits", client="acme")["rows"]
    assert (row["their_limit"], row["demand"]["peak"], row["demand"]["limits"][-2:]) == ("50/minute", 8, [5, 50])
    assert "the limit of 5 requests per minute" in sentences(shop, "acme")[0]
    assert "Change a limit" in shop.admin.get("/customer?client=acme").text
    assert "Change a limit" not in shop.viewer.get("/customer?client=acme").text


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"policy": "blocked", "status": 403}, "was refused because your access was blocked."),
        ({"enforced": False}, "That limit was only on trial, and refused nothing."),
        ({"key_kind": "ip", "limit": 9}, "9 requests for your IP address, which others may share, had been reached."),
        ({"client": "192.0.2.9", "target": "ann", "key_kind": "target"}, "1 request for your account"),
    ],
)
def test_each_cause_has_its_own_words(site, fields, words):
    site.write([rejection(**{"client": "ann"} | fields), rejection(client="joann")])
    [sentence] = sentences(site, "ann")
    assert words in sentence


def test_a_sentence_has_the_size_of_a_body_the_unit_and_the_date_of_a_renewal(site):
    policies = {
        "upload": {"limit": "3/day", "max_body": 1000, "status": 413},
        "ai": {"limit": "900/month", "unit": "tokens"},
    }
    site.write(
        [
            reported(at(-60), "web", policies=policies),
            rejection(policy="upload", limit=3, status=413, retry_after=None, ts=at(3)),
            rejection(policy="upload", limit=3, status=413, retry_after=600, ts=at(2)),
            rejection(policy="ai", limit=900, retry_after=708 * 3600 - 0.5, ts=at(1)),
        ]
    )
    assert [sentence.partition("because ")[2] for sentence in sentences(site, "acme", tz="Europe/Paris")] == [
        "its body was larger than the limit of 1,000 bytes.",
        "the limit of 3 requests per day had been reached. It could be tried again after 10 minutes.",
        "too little was left of the limit of 900 tokens per month. "
        "It could be tried again from 02:00 CEST on 1 July 2026.",
    ]


def test_plans_and_contracts_are_their_limits_at_each_time(site):
    clock, sink = Clock(), Collector()
    clock.microseconds = int(at(0).timestamp()) * 10**6
    policies = {
        "api": {"limit": "5/minute", "plans": {"pro": "50/minute"}},
        "idle": {"limit": "1/hour", "plans": {"pro": "unlimited"}},
        "ai": {"limit": "100/month", "plans": {"pro": "1000/month"}, "unit": "tokens"},
    }
    with Limiter({"service": "shop", "policies": policies}, clock=clock, sink=sink) as limiter:
        for plan in "free", "free", "Pro":
            for policy, cost in ("api", 3), ("ai", 45):
                limiter.hit(policy, "ann", cost, plan)
                limiter.hit(policy, "big", cost, "free", {"api": "70/minute", "ai": "500/month"})
            limiter.hit("api", "met", 8, limits={"api": "7/minute"})
            clock.advance(120)
            limiter.flush()
    site.write(sink.events)

    def limits(name):
        rows = site.panel("caller", name=name, range="12m")["limits"]["rows"]
        return {row["policy"]: (row["their_limit"], row["why"]) for row in rows}, rows

    found, (quota, api, _) = limits("ann")
    assert found == {
        "ai": ("1000/month", "the plan pro"),
        "api": ("50/minute", "the plan pro"),
        "idle": ("unlimited", "the plan pro"),
    }
    assert (quota["quotas"][0]["share"], quota["demand"]["peaks"][-1], api["demand"]["requests"]) == (0.135, 135, 9)
    assert api["demand"]["limits"][1:7] == [5, 5, 5, 5, 50, 50]
    found = limits("big")[0]
    assert (found["ai"], found["api"][0], found["idle"][0]) == (("500/month", "their contract"), "unknown", None)
    found, rows = limits("met")
    assert (found["api"][0], rows[1]["other_limits"]) == ("7/minute", ["1000/month on the plan pro"])
    override(site, "limit", client="ann", policy="ai", limit="150/month", force=True)
    shown = "".join(every_panel(site, ["/caller?name=ann"]))
    assert (">90%<" in shown, "Assessment" in shown, valid_figures(shown)) == (True, False, 2)


def test_old_addresses_lead_to_the_one_page(site):
    for old, new in {
        "/offender?client=acme&policy=api": {"name": "acme", "policy": "api", "range": "1h"},
        "/offender?network=192.0.2.0/24&range=6h": {"network": "192.0.2.0/24", "range": "6h"},
        "/customer?client=acme": {"name": "acme", "range": "7d"},
        "/customer?client=2001:DB8::01": {"ip": "2001:db8::1", "range": "7d"},
    }.items():
        url = site.viewer.get(old).url
        assert (url.path, dict(url.params)) == ("/caller", new)


def override(site, action, **fields):
    body = {"action": action, "duration": "1h", "reason": "a reason for staff"} | fields
    site.admin.post("/api/overrides", json=body).raise_for_status()


def test_they_have_the_limits_that_the_limiter_holds_them_to_and_no_others(site):
    key, office = fingerprint("secret"), {"networks": {"office": "192.0.2.0/24"}, "exclude": {"users": "monitor"}}
    policies = {name: {"limit": "5/minute", "key": "client", "match": {"groups": name}} for name in ("api", "free")}
    policies["keyed"] = {"limit": "5/minute", "key": "api_key"}
    policies["wide"] = {"limit": "20/minute", "key": "ip", "networks": {"office": "200/minute"}}
    refused = {"ip": "192.0.2.7", "client_kind": "client", "ts": at(30)}
    site.write(
        [
            reported(at(-60), "web", policies=policies | {"removed": {"limit": "1/hour"}}, **office),
            reported(at(0), "web", policies=policies, **office),
            report(0, ["acme"]),
            rejection(policy="keyed", key=key, key_kind="api_key", limit=5, **refused),
            rejection(policy="wide", limit=200, **refused),
            rejection(service="legacy"),
        ]
    )
    override(site, "limit", client=key, policy="keyed", limit=40)
    override(site, "limit", client="acme", policy="api", limit="50/minute")
    override(site, "limit", ip="192.0.2.0/24", policy="api", limit="2/minute")
    found = site.panel("customer-limits", client="acme")
    assert {row["policy"]: (row["their_limit"], row["why"]) for row in found["rows"]} == {
        "api": ("50/minute", "an override for acme"),
        "keyed": ("40/minute", f"an override for {key}"),
        "wide": ("200/minute", "the network office"),
    }
    assert found["unreported"] == ["legacy"]
    assert any("200 requests per minute" in sentence for sentence in sentences(site, "acme"))
    assert "or <bdi>200/minute from the network office" in site.html("customer-limits", client="stranger")
    assert "so have no limit, in <bdi>shop" in site.html("customer-limits", client="Monitor")


def test_their_chart_has_the_limit_of_each_time(site):
    def bucket(limit):
        return {"api": {"limit": f"{limit}/minute", "key": "client", "algorithm": "token_bucket"}}

    events = []
    for minute, limit in (0, 100), (5, 6):
        demand = replace(report(minute, ["acme"]), algorithm="token_bucket", limit=limit, burst=limit)
        events += [reported(at(60 * minute), "web", policies=bucket(limit)), demand]
    site.write(events)
    found = site.panel("customer-limits", client="acme", range="12m")
    demand = found["rows"][0]["demand"]
    assert demand["limits"] == [None, *[100] * 5, *[6] * 6]
    assert [peak for peak in demand["peaks"] if peak] == [7, 7]
    assert [change["text"] for change in found["changes"]] == ["api: limit 100/minute → 6/minute"]


def test_a_user_who_is_caught_by_a_networks_block_is_shown_that_block(site):
    for network in "192.0.2.0/24", "203.0.113.0/24":
        override(site, "block", ip=network)
    site.write([rejection(client="ann", user="ann", ip="192.0.2.7", policy="blocked", status=403, ts=at(601))])
    [row] = site.panel("customer-refusals", client="ann")["rows"]
    assert [block["ip"] for block in row["blocks"]] == ["192.0.2.0/24"]
    assert row["sentence"].endswith("because access from your IP address was blocked.")
    assert [each["ip"] for each in site.panel("customer-overrides", client="ann")["rows"]] == ["192.0.2.0/24"]
    assert "End now" in site.admin.get("/panels/customer-overrides?client=ann&caller_name=ann&brief=1").text
    assert "block of <bdi>192.0.2.0/24</bdi></a>, in force" in site.html("customer-refusals", client="ann")


def test_the_forms_open_with_the_customer_ticked(site):
    site.write([rejection(client="192.0.2.9", target="ann", key_kind="target")])
    for path, link, subject in [
        ("/customer?client=acme", "Change a limit", "client=acme"),
        ("/customer?client=ann", "Unlock", "policy=login service=shop target=ann"),
        ("/customer?client=192.0.2.7", "Block", "ip=192.0.2.7"),
        ("/customer?client=192.0.2.0/24", "Change a limit", "ip=192.0.2.0/24"),
        ("/panels/customer-refusals?client=ann", "Unlock the account", "policy=login service=shop target=ann"),
    ]:
        [query] = re.findall(rf'href="/overrides/new\?([^"]*)">{link}<', site.admin.get(path).text)
        assert offered(site, **dict(parse_qsl(html.unescape(query))))[subject]


@pytest.mark.parametrize("span", ["7d", *long("1h")])
def test_a_locked_account_a_login_and_a_network_are_found(site, span):
    site.write(
        [
            rejection(client="x", ip="192.0.2.9", target="cat@example.org", key_kind="target"),
            attempt(target="dog", ip="192.0.2.77"),
        ]
    )
    assert site.panel("customers", q="Cat@", range=span)["names"] == ["cat@example.org"]
    assert site.panel("customers", q="DO", range=span)["names"] == ["dog"]
    assert site.panel("customers", q="192.0.2.1/24", range=span)["names"] == ["192.0.2.0/24", "192.0.2.9", "192.0.2.77"]
    assert site.panel("activity", name="Dog", range=span)["attempts"]["failures"] == 1
    for text, count in ("192.0.2.0/28", 1), ("192.0.2.64/28", 0):
        query = dict(site.viewer.get("/events", params={"q": text, "range": span}).url.params)
        assert len(site.panel("events", **query)["rows"]) == site.panel("profile", **query)["rejections"] == count


def test_their_overrides_include_those_of_their_account(site):
    block = {"action": "block", "target": "ann", "duration": "1h", "reason": "stolen"}
    site.admin.post("/api/overrides", json=block).raise_for_status()
    assert [site.panel("overrides", caller_name=name)["count"] for name in ("Ann", "joann")] == [1, 0]


def test_the_bar_that_has_just_begun_is_drawn_whole(shop):
    figure = json.loads(
        html.unescape(
            re.search(r"data-figure=(['\"])(.*?)\1", shop.html("customer-limits", client="acme", range="7d"))[2]
        )
    )
    assert figure["layout"]["meta"]["step"] == 3600
    assert figure["data"][0]["x"][-1].endswith("12:00:00")
    assert figure["layout"]["xaxis"]["range"][1].endswith("13:00:00")


def test_demand_that_was_only_sampled_says_so(site):
    site.write([report(0, ["acme"]), report(1, ["big"], cutoff=4, sample_bits=3)])
    [listed], [unlisted] = (site.panel("customer-limits", client=name)["rows"] for name in ("acme", "tiny"))
    assert (listed["sampled_minutes"], listed["unlisted_at_most"], listed["demand"]["requests"]) == (1, 4, 9)
    assert (unlisted["sampled_minutes"], unlisted["demand"]) == (1, None)
    assert "At least 9 requests" in site.html("customer-limits", client="acme")
    assert "Only sampled" not in site.html("customer-limits", client="big")


def test_the_demand_of_their_api_keys_is_theirs(site):
    theirs, other = fingerprint("secret"), fingerprint("another")
    site.write(
        [rejection(client="acme", key=theirs, key_kind="api_key"), report(0, [theirs, other], key_kind="api_key")]
    )
    assert [(row["fingerprint"], row["refusals"]) for row in site.panel("customer-keys", client="acme")["rows"]] == [
        (theirs, 1)
    ]
    assert site.panel("customer-limits", client="acme")["rows"][0]["demand"]["requests"] == 9


def test_from_the_slider_and_the_search_to_a_sentence_on_the_clipboard(shop, opened):
    with opened("/tuning", "viewer") as page:
        touched = settled(page).locator(".touched a:visible")
        expect(touched).to_have_text(["acme"])
        page.get_by_role("slider").press("Home")
        expect(touched).to_have_text(["acme", "ann@acme.test"])

        page.goto("/customers")
        page.get_by_role("searchbox").fill("acme")
        page.get_by_role("searchbox").press("Enter")
        page.get_by_role("link", name="acme", exact=True).click()
        page.get_by_role("button", name="Copy").click()
        expect(page.get_by_role("button", name="Copied")).to_be_visible()
        assert [page.evaluate("navigator.clipboard.readText()")] == sentences(shop, "acme")


@pytest.mark.parametrize(
    ("period", "words"),
    [
        (1, "second"),
        (0.5, "0.5 seconds"),
        (90, "90 seconds"),
        (900, "15 minutes"),
        (7200, "2 hours"),
        (604_800, "7 days"),
    ],
)
def test_a_period_is_given_in_its_largest_whole_unit(period, words):
    assert rate_in_words(Rate(5, period)) == f"5 requests per {words}"
