"""Blocked requests raise no alert, and rules block by themselves."""

from ipaddress import ip_network

import pytest

from tests.support.alerting import also_on_postgresql, at, responder
from tests.support.events import attempt, snapshot
from tests.support.services import wait_for
from throttlewatch.alerts.erasure import forget_everywhere
from throttlewatch.alerts.rules.loading import rules_from
from throttlewatch.analytics.admin.person import ErasedAddress
from throttlewatch.analytics.queries.tuning import TuningQueries
from throttlewatch.config.yaml_file import ConfigError, parse_yaml
from throttlewatch.overrides.api import OverrideApi
from throttlewatch.overrides.requests import OverrideRequest

BLOCKING = "rules: {client-throttles: {above: 5, window: 2m, action: {block: 10m%s}}}"
THIEF, VICTIM = "203.0.113.7", "192.0.2.50"


def overrides(watch):
    return OverrideApi(watch.alert_api.state, watch.store, watch.settings, watch.clock)


def blocked(watch, past=False):
    return sorted(each.ip or each.client for each in overrides(watch).listed(past=past, limit=99)[0])


def flood(watch, ip, minutes=0, count=6, **fields):
    watch.refuse(count, minutes, **{"ip": ip, "client": ip, "client_kind": "ip", "key_kind": "ip"} | fields)


def test_blocked_requests_raise_only_a_rule_that_asks_for_them(watch):
    watch.start(
        """rules:
          client-throttles: {exclude: {client: monitor}}
          address-throttles: {where: {service: shop}}
          whole-service: {extends: sustained-429-rate, group_by: [service]}
          whole-endpoint: {extends: sustained-429-rate, group_by: [endpoint], where: {policy: "*"}}
          still-knocking: {kind: count, where: {policy: blocked}, above: 100, window: 1h}"""
    )
    watch.run(0, 0)
    watch.refuse(300, policy="blocked", ip=THIEF, target="account-{n}")
    with watch.one_insert():
        for minute in range(6):
            counts = [("*", 1000, 910), ("blocked", 900, 900)]
            watch.write([snapshot(ts=at(minute), seconds=60, policy=p, requests=n, rejected=r) for p, n, r in counts])
    assert watch.run(7, beat=True)
    assert watch.firing() == ["still-knocking"]
    assert TuningQueries(watch.store).unlimited_endpoints() == [("shop", "/login", 600, 1)]


@also_on_postgresql
def test_a_rule_blocks_once_says_so_and_blocks_again_only_for_a_new_breach(watch):
    watch.start(BLOCKING % "")
    flood(watch, THIEF)
    watch.run(0)
    [message] = watch.hook.messages("client-throttles")
    assert f"Blocked {THIEF} until 2026-06-01 12:10:05 UTC." in message["commonAnnotations"]["text"]
    watch.start()
    flood(watch, THIEF, 0.1)
    watch.run(1)
    [block], _ = overrides(watch).listed(past=None, limit=9)
    assert (block.rule, block.alert, block.expires_at) == (
        "client-throttles",
        watch.alert_api.firing()[0].id,
        at(10, 5),
    )
    watch.run(11)
    assert blocked(watch) == []
    flood(watch, THIEF, 12)
    watch.run(12)
    assert (blocked(watch), blocked(watch, past=True)) == ([THIEF], [THIEF])


@pytest.mark.long
@pytest.mark.parametrize(("option", "by_name"), [("", []), (", by: name", ["acme"])])
def test_no_choice_of_client_id_gets_a_victim_blocked(watch, option, by_name):
    watch.start(BLOCKING % option)
    with watch.one_insert():
        flood(watch, THIEF, client=VICTIM, client_kind="client")
        flood(watch, VICTIM, count=1)
        for ip in (VICTIM, "203.0.113.8"):  # Either may have spent the budget of the name.
            flood(watch, ip, client="acme", client_kind="client", key_kind="client")
        flood(watch, VICTIM, client="ann", client_kind="user", key_kind="target")
        flood(watch, "2001:db8::{n}", client="2001:db8::/64")
        flood(watch, "192.0.2.51", policy="application", key_kind="")  # Its limit may be one for all callers.
        flood(watch, "192.0.2.52", policy="nginx", key_kind="")  # So may a log's.
    watch.run(0)
    assert blocked(watch) == ["2001:db8::/64", THIEF, *by_name]
    [locked_out] = (alert for alert in watch.alert_api.firing() if alert.labels == {"client": "ann"})
    assert locked_out.blocks_in_words()[0].startswith("Did not block anyone: no one address")


def test_guards_the_cap_and_people_come_before_a_rule(watch):
    watch.start(BLOCKING % ", at_most: 2", never_block=["192.0.2.1"])
    api = overrides(watch)
    longer = OverrideRequest("block", "by hand", ip="192.0.2.2", duration="1d")
    raised = OverrideRequest("limit", "a migration", ip="192.0.2.3", policy="login", limit=99, duration="1d")
    theirs = [saved.override for saved in api.create([longer, raised], responder())]
    watch.write([attempt(ts=at(-9000), ip="192.0.2.4", target=f"user-{n}", refunded=True) for n in range(5)])
    with watch.one_insert():
        for n in range(1, 8):
            flood(watch, f"192.0.2.{n}")
    watch.run(0)

    def reasons():
        return {one.value[-1]: one.why_not for alert in watch.alerts("client-throttles") for one in alert.blocks}

    assert reasons() == {
        "1": "192.0.2.1/32 is in `never_block`",
        "2": "it is blocked already",
        "3": "a person has changed its limit or unlocked it",
        "4": "it seems innocent: it is shared by 5 users who signed in there",
        "5": "",
        "6": "",
        "7": "the cap of 2 blocks in force is reached",
    }
    api.end(api.listed(past=False, limit=1, ip="192.0.2.5")[0][0].id, responder())
    watch.run(1)
    assert blocked(watch) == [f"192.0.2.{n}" for n in (2, 3, 6, 7)]
    for minute in (4, 8, 12):
        flood(watch, "192.0.2.5", minute)
        watch.run(minute)
    assert api.listed(past=False, limit=9)[0] == theirs[::-1]


def test_a_backtest_shows_blocks_and_makes_none(watch):
    rules = "rules: {credential-stuffing: {action: {block: 1h}}}"
    watch.write([attempt(ts=at(0, n), ip=THIEF, target=f"account-{n}") for n in range(11)])
    watch.now = at(600)
    [alert] = watch.alert_api.backtest(at(-60), at(300), rules_from(parse_yaml(rules.encode(), "rules")))
    assert alert.blocks_in_words() == [f"Would have blocked {THIEF} until 2026-06-01 13:00:40 UTC."]
    assert blocked(watch, past=None) == []


@pytest.mark.long
def test_sql_and_takeover_rules_block_their_address(watch):
    watch.start(
        """rules:
          login-after-attack: {action: {block: 1h}}
          scanner:
            sql: SELECT ip, count() AS value FROM rejections GROUP BY ip
            window: 5m
            action: {block: 1h}"""
    )
    watch.run(0, 0)
    flood(watch, "2001:db8::7")
    failures = [attempt(ts=at(0, n), ip=THIEF, target=f"account-{n}") for n in range(12)]
    watch.write([*failures, attempt(ts=at(0, 50), ip=THIEF, refunded=True)])
    watch.beat(1, 30)
    wait_for(lambda: watch.run(1, 35) and len(blocked(watch)) == 2, "both rules")
    assert blocked(watch) == ["2001:db8::/64", THIEF]


def test_forget_takes_an_address_out_of_an_alerts_blocks(watch):
    watch.start(BLOCKING % "")
    flood(watch, THIEF, client="scraper", client_kind="client")
    watch.run(0)
    assert blocked(watch) == [THIEF]
    forget_everywhere(watch.store, watch.alert_api.state, ErasedAddress(ip_network(THIEF)))
    assert (blocked(watch), watch.alert_api.firing()[0].blocks) == ([], [])


@pytest.mark.long
def test_forget_leaves_the_block_of_a_wider_network(watch):
    networks = ["2001:db8::/48", "2001:db8::/64", "2001:db8::"]
    overrides(watch).create([OverrideRequest("block", "bots", ip=ip, duration="1h") for ip in networks], responder())
    forget_everywhere(watch.store, watch.alert_api.state, ErasedAddress(ip_network("2001:db8::")))
    assert blocked(watch) == networks[:1]


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("account-attack: {action: {block: 1h}}", "blocks a caller"),
        ("address-throttles: {action: {block: 1h, by: name}}", "needs client or user"),
        ("login-after-attack: {action: {block: 1h, by: name}}", "only a count rule"),
        ("sustained-429-rate: {action: {block: 1h}}", "action"),
        ("client-throttles: {action: {block: 60}}", "unit"),
    ],
)
def test_an_action_that_can_name_no_caller_is_refused(rule, cause):
    with pytest.raises(ConfigError, match=cause):
        rules_from(parse_yaml(f"rules: {{{rule}}}".encode(), "rules"))
