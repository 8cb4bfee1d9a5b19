"""The pages for overrides, and the preview."""

import json
import random
import re
from datetime import timedelta
from types import SimpleNamespace

from msgspec import structs

from tests.support.attack import at, attack
from tests.support.events import NOON, attempt, rejection, reported
from throttlewatch.analytics.queries.impact import impact
from throttlewatch.events import Demand, Heartbeat
from throttlewatch.events.overrides import FeedReport
from throttlewatch.limiter import Limiter, LimiterConfig, Request
from throttlewatch.limiter.admission import Admission
from throttlewatch.limiter.policies.addresses import Addresses
from throttlewatch.limiter.policies.keys import fingerprint
from throttlewatch.limiter.policies.override_index import OverrideIndex
from throttlewatch.limiter.reporting.describing import describe_other
from throttlewatch.limiter.reporting.versions import policy_report
from throttlewatch.overrides import feed
from throttlewatch.overrides.links import form_link
from throttlewatch.overrides.requests import OverrideRequest, to_override

BLOCK = {"action": "block", "duration": "4h", "reason": "stuffing"}


def preview(site, *subjects):
    requests = [{"action": "block", **subject} for subject in subjects]
    return site.admin.post("/api/overrides/preview", json=requests).raise_for_status().json()


def offered(site, link="/overrides/new", **query):
    html = site.admin.get(link, params=query or None).raise_for_status().text
    boxes = re.findall(r"data-subject='(.*?)' (checked)?", html)
    return {" ".join(map("=".join, json.loads(subject).items())): bool(ticked) for subject, ticked in boxes}


def filled(site, link):
    """The service, the policy and the new limit."""
    html = site.admin.get(link).raise_for_status().text
    patterns = [
        'value="([^"]*)" selected>(?!Address|Client|Account)',
        'size="10" value="(.*?)"',
        'limit" value="(.*?)"',
    ]
    return tuple("".join(re.findall(pattern, html)) for pattern in patterns)


def test_the_preview_counts_a_month_of_clients_users_and_logins(site):
    site.write(
        [
            *attack(),
            rejection(ts=NOON - timedelta(days=29), ip="203.0.113.9", client="ann", user="ann"),
            rejection(ts=NOON - timedelta(days=31), ip="203.0.113.9", client="bob", user="bob"),
            attempt(ip="203.0.113.9", target="ann", refunded=True),
            attempt(ip="203.0.113.9", target="cat", service="admin"),
        ]
    )
    found = preview(site, {"ip": "203.0.113.0/24"}, {"client": "guesser"})
    assert [found[name] for name in ("refusals", "failed_logins", "logins", "refused")] == [301, 1, 1, []]
    assert found["users"] == found["accounts"] == {"count": 1, "top": [["ann", 1]]}
    assert (found["clients"]["count"], found["addresses"]["top"]) == (3, [["203.0.113.7", 300], ["203.0.113.9", 3]])
    assert preview(site, {"ip": "203.0.113.0/24", "service": "admin"})["addresses"]["top"] == [["203.0.113.9", 1]]
    wide, guarded = preview(site, {"ip": "203.0.0.0/8"}, {"ip": "198.51.100.200"})["refused"]
    assert ("too wide" in wide, "never_block" in guarded) == (True, True)
    assert site.viewer.get("/api/overrides").json() == []


def test_the_preview_matches_the_requests_that_the_limiter_would(site):
    dice, addresses = random.Random(1), Addresses(64)
    names = [None, None, "ann", "Ann", "\uff21NN", "é" * 300, "o'brien %s {x}", "203.0.113.7"]
    ips = [
        "203.0.113.7",
        "::ffff:203.0.113.200",
        "203.0.11.3",
        "203.1.0.1",
        "2001:db8::1",
        "2001:db8:0:1::1",
        "2a0f::1",
    ]
    requests = [
        Request("GET", "/", ip=dice.choice(ips), client=dice.choice(names), user=dice.choice(names), target=target)
        for target in dice.choices(names, k=400)
    ] + [Request("GET", "/", ip=ips[0], api_key="hunter2")]
    events = [describe_other("shop", Admission(one, addresses[one.ip], "/", []), "api", 429) for one in requests]
    for seq, event in enumerate(events):
        event.source, event.seq, event.ts = "limiter", seq, NOON
    site.write(events)
    networks = [*ips[:2], ips[4], "203.0.113.128/25", "203.0.0.0/16", "2001:db8::/64", "2001:db8::/32", "2a0f::/32"]
    subjects = [{"ip": each} for each in networks] + [{"target": "ANN"}, {"target": "é" * 300}]
    subjects += [{"client": each} for each in [*names[2:], fingerprint("hunter2")]]
    for chosen in [*([subject] for subject in subjects), subjects[3::2]]:
        index, drafts = OverrideIndex(), [to_override(OverrideRequest(**BLOCK, **one), "", NOON) for one in chosen]
        for draft in drafts:
            index.add(draft.entry())
        expected = sum(bool(index.find(one, addresses[one.ip])) for one in requests)
        assert impact(site.store, drafts, NOON, NOON).refusals == expected > 0, chosen


def test_block_ticks_only_attackers_and_never_a_name_or_a_claimed_address(site):
    def flood(**fields):
        return (rejection(ts=at(n), retry_after=30.0, **fields) for n in range(101))

    site.write(
        [
            reported(at(-3600), policies={}),
            *attack(),
            *flood(client="192.0.2.50", client_kind="client", ip="2001:db8::5", key_kind="ip"),
            *flood(client="ann", ip="192.0.2.7", key_kind="target", target="ann"),
            *flood(client="sync-job", ip="192.0.2.8", key_kind="client"),
        ]
    )
    site.evaluate()
    alerts = {alert.labels.get("client"): alert.id for alert in site.alert_api.firing()}
    assert offered(site, alert=alerts["guesser"]) == {"ip=203.0.113.7": True, "client=guesser": False}
    assert offered(site, alert=alerts["192.0.2.50"]) == offered(site, client="192.0.2.50") == {"ip=2001:db8::/64": True}
    innocent = offered(site, form_link("block", alerts=[alerts["ann"], alerts["sync-job"]]))
    assert innocent == dict.fromkeys(["client=ann", "client=sync-job", "ip=192.0.2.7", "ip=192.0.2.8"], False)
    assert offered(site, ip="192.0.2.8") == {"ip=192.0.2.8": False}
    assert offered(site, ip="192.0.2.99") == {"ip=192.0.2.99": True}


def test_a_link_fills_in_the_form(site):
    link = form_link("limit", clients=["a,b%2C", "\n"], ips=["192.0.2.0/24"], service="s", policy="api", limit="9/hour")
    assert offered(site, link) == {"ip=192.0.2.0/24": True, "client=a,b%2C": True, "client=\n": True}
    assert filled(site, link) == ("s", "api", "9/hour")


def test_unlock_and_change_a_limit_offer_the_counters_that_refused(site):
    lock = {"policy": "account", "key_kind": "target", "ip": "203.0.113.7", "client": "203.0.113.7"}
    ann = {"client": "ann", "ip": "192.0.2.7", "key_kind": "client"}
    site.write(
        [
            *(rejection(ts=at(n), target=f"user-{n}", retry_after=900.0, **lock) for n in range(11)),
            *(attempt(ip="203.0.113.7", target="ann") for _ in range(5)),
            *(
                rejection(ts=at(n), target="ann", retry_after=900.0, **lock | ann | {"key_kind": "target"})
                for n in range(9)
            ),
            *(rejection(ts=at(n), policy="api", retry_after=9.0, **ann) for n in range(3)),
            rejection(policy="quota", retry_after=9e5, **ann),
        ]
    )
    site.evaluate()
    [alert] = (one.id for one in site.alert_api.firing() if one.rule == "credential-stuffing")
    assert [*offered(site, alert=alert, action="reset").values()] == [True] * 12
    own = {"policy=account service=shop target=ann": True, "client=ann policy=quota service=shop": False}
    assert offered(site, client="ann", action="reset") == offered(site, ip="192.0.2.7", action="reset") == own
    assert offered(site, client="ann", action="limit") == {"client=ann": True}
    assert filled(site, "/overrides/new?action=limit&client=ann") == ("shop", "api", "")
    assert filled(site, f"/overrides/new?action=limit&alert={alert}") == ("", "", "")


def test_an_override_that_would_not_do_what_is_meant_needs_force(site):
    kinds = {"api": "client", "account": "target", "pair": ["ip", "target"]}
    policies = {name: {"limit": "5/minute", "key": kind} for name, kind in kinds.items()}
    config = LimiterConfig(service="shop", policies=policies | {"old": {"limit": "1/day", "mode": "off"}})
    demand = Demand(1, "d", 0, NOON, "shop", 60, "api", "", 5, 60, 0, "client", True, 1, ["hooli"], [1], [1])
    site.write([policy_report(config, "web", 0, site.now - 9), demand, rejection(client="ann", user="ann")])
    limit, reset = {"action": "limit", "limit": 9, "policy": "api"}, {"action": "reset"}
    doubts = {
        "did you mean hooli": {"client": "Hooli"},
        "no service is named shpo; there are: shop": {"client": "hooli", "service": "shpo"},
        "no alert with the id": {"client": "hooli", "alert": "0" * 16},
        "the policy apo; there are: account, api, old, pair": limit | {"client": "hooli", "policy": "apo"},
        "is off": limit | {"client": "hooli", "policy": "old"},
        "locks accounts": limit | {"client": "hooli", "policy": "account"},
        "by target, so this would unlock nothing": reset | {"client": "ann", "policy": "account"},
        "by client, so this would unlock nothing": reset | {"target": "ann", "policy": "api"},
    }
    for words, fields in doubts.items():
        response = site.admin.post("/api/overrides", json=BLOCK | fields)
        assert (response.status_code, words in response.text) == (400, True), response.text
    sound = [{"client": "Ann"}, {"client": "new"}, reset | {"target": "ann", "policy": "pair"}]
    forced = [fields | {"force": True} for fields in doubts.values()]
    site.admin.post("/api/overrides", json=[BLOCK | fields for fields in sound + forced]).raise_for_status()
    assert preview(site, limit | {"client": "hooli"}, reset | {"client": "hooli"})["notes"] == [
        "It empties counters of shop/api, which allows 5/minute.",
        "It empties counters of shop/old, which allows 1/day.",
        "Until now, shop/api allows them 5/minute: the policy's own limit.",
    ]


def test_the_list_is_searched_and_paged(site):
    requests = [BLOCK | {"ip": f"203.0.113.{n}"} for n in range(120)]
    requests += [BLOCK | {"ip": "192.0.2.0/24", "reason": "100% bots"}, BLOCK | {"action": "reset", "client": "<b>"}]
    made = site.admin.post("/api/overrides", json=requests).raise_for_status().json()
    site.admin.delete(f"/api/overrides/{made[0]['id']}").raise_for_status()

    def found(**query):
        data = site.panel("overrides", **query)
        return data["count"], len(data["rows"])

    assert [found(), found(page=3), found(state="past"), found(state="all")] == [
        (121, 50),
        (121, 21),
        (1, 1),
        (122, 50),
    ]
    assert found(q="192.0.2.77") == found(q="%") == found(action="reset") == found(caller_name="192.0.2.1") == (1, 1)
    assert "&lt;b&gt;" in site.html("overrides", caller_name="<b>", brief=1)
    assert site.admin.post("/api/overrides", json=requests * 9).status_code == 400


def test_a_limiter_that_fetches_nothing_is_shown_with_the_line_to_add(site):
    api, now = site.app.state.override_api, at(600)
    site.write(Heartbeat(1, host, 0, now, "shop", now, host=host, pid=7, store="host") for host in ("web-1", "web-2"))
    site.write([Heartbeat(1, "nginx-log", 0, now, "edge", now)])
    site.admin.post("/api/overrides", json=BLOCK | {"client": "acme"}).raise_for_status()
    feed.note_report(api.state, FeedReport("web-1", "shop", "web-1", 7, feed.latest_cursor(api.state), []), now)
    [row] = site.panel("overrides")["rows"]
    assert [[each["host"] for each in row[name]] for name in ("applied_by", "not_fetching")] == [["web-1"], ["web-2"]]
    assert "1 of 2 limiters" in site.html("overrides")
    assert "overrides: http://127.0.0.1:8429" in site.html("limiters")
    site.now, later = at(680).timestamp(), at(680)
    site.write([Heartbeat(1, "web-1", 1, later, "shop", later, host="web-1", pid=7, store="host")])
    assert site.panel("limiters")["rows"] == [
        {"service": "shop", "fetching": [], "not_fetching": [{"host": "web-1", "pid": 7}]}
    ]


def test_a_limiter_that_only_watches_and_fetches_nothing_is_shown_too(site):
    events = []
    sink = SimpleNamespace(send=events.extend, close=lambda: None, dropped=lambda: (0, 0))
    with Limiter({"service": "blog", "policies": {}}, clock=lambda: site.now, sink=sink) as limiter:
        limiter.check(Request("GET", "/", "192.0.2.1"))
    site.write(structs.replace(one, final=False) for one in events if isinstance(one, Heartbeat))
    assert [(row["service"], len(row["not_fetching"])) for row in site.panel("limiters")["rows"]] == [("blog", 1)]


def test_a_list_counts_every_limiter_and_names_ten_and_one_override_names_all(site):
    api = site.app.state.override_api

    def report(pids, service="shop"):
        for pid in pids:
            seen = FeedReport(f"s{pid}", service, "web", pid, feed.latest_cursor(api.state), [])
            feed.note_report(api.state, seen, api.now())

    first = site.admin.post("/api/overrides", json=BLOCK | {"client": "first"}).json()["id"]
    report(range(12))
    site.admin.post("/api/overrides", json=BLOCK | {"client": "second", "service": "shop"}).raise_for_status()
    report(range(12, 27))
    report([99], "blog")
    figures = {
        row["client"]: (row["applied"], len(row["applied_by"]), row["not_yet_applied"], len(row["not_yet_applied_by"]))
        for row in site.viewer.get("/api/overrides").json()
    }
    assert figures == {"first": (28, 10, 0, 0), "second": (15, 10, 12, 10)}
    assert all(text in site.html("overrides") for text in ("15 of 27 limiters", "and 18 more", "and 2 more"))
    named = site.viewer.get(f"/api/overrides/{first}/limiters").json()
    assert {each["pid"] for each in named["applied_by"]} == {*range(27), 99}
    assert site.viewer.get("/api/overrides/none/limiters").status_code == 404


def test_a_viewer_is_refused(site):
    for path in ["/api/overrides", "/api/overrides/preview", "/panels/preview"]:
        assert site.viewer.post(path, json=BLOCK | {"client": "acme"}).status_code == 403
