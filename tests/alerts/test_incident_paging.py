"""People are paged once for each incident, and again only when it gets worse. Programs get every alert."""

import sqlite3
from collections import Counter
from contextlib import closing
from random import Random

import msgspec
import pytest

from tests.support.alerting import Hook, also_on_postgresql, responder
from throttlewatch.alerts.erasure import forget_in_state
from throttlewatch.alerts.incidents.grouping import group
from throttlewatch.alerts.incidents.sentences import key_of
from throttlewatch.analytics.admin.person import Name
from throttlewatch.state.records import Finding
from throttlewatch.state.tables import alerts

PAGERDUTY = {"pager": {"apprise": "pagerduty://integration@key"}}
PLACE = {"service": "shop", "policy": "api"}
GROWTH = Finding("growth", "growth", "Callers send {service} more", "9 callers", PLACE)
LOGINS = Finding("attack", "logins", names={"service": "shop"})
TAKEOVER = msgspec.structs.replace(LOGINS, sign="takeover")


def runaway(client):
    return Finding("one-caller", key_of(client), "All come from {client}", "Nobody", PLACE | {"client": client})


@pytest.fixture
def people(pager, hook):
    """A chat that Apprise posts to. `pages()` gives the titles since it was last asked."""
    pager.people = {"chat": {"apprise": hook.url.replace("http", "json")}}
    pager.start(receivers=pager.people)

    def pages(*minutes):
        hook.calls.clear()
        for minute in minutes:
            pager.run(minute)
        return [call.json["title"] for call in hook.calls]

    pager.pages = pages
    return pager


def rate(pager, first, last, finding):
    pager.breach_of("sustained-429-rate", PLACE, first, last, 0.5, finding)


def take(pager, account, minute):
    pager.breach_of("login-after-attack", {"ip": "203.0.113.7", "target": account}, minute, minute + 60, 12, TAKEOVER)


def incidents(pager):
    return pager.alert_api.incidents(pager.alert_api.firing())


def events(chat):
    return [(call.json["event_action"], call.json["dedup_key"]) for call in chat.calls]


@also_on_postgresql
def test_one_page_and_one_end_through_restarts_while_a_webhook_gets_every_alert(people):
    with Hook() as soc:
        receivers = people.people | {"soc": {"webhook": soc.url}}
        heard = []
        for minute in (0, 10, 20):
            people.start(receivers=receivers)
            people.breach(f"client-{minute}", minute, finding=GROWTH)
            heard.append(people.pages(minute + 1))
        [incident] = incidents(people)
        assert heard == [["FIRING (warning) growth: shop/api"], [], []]
        assert [one.delivery_statuses["chat"] for one in incident.alerts] == ["delivered", "grouped", "grouped"]
        assert (people.pages(66, 76), people.pages(86, 90)) == ([], ["RESOLVED (warning) growth: shop/api"])
        sent = [alert for message in soc.messages() for alert in message["alerts"]]
    assert Counter(one["status"] for one in sent) == {"firing": 3, "resolved": 3}
    assert {tuple(one["annotations"][f"incident_{name}"] for name in ("id", "cause", "url")) for one in sent} == {
        (incident.id, "growth", f"http://127.0.0.1:8429/incidents/{incident.id}")
    }
    assert sent[0]["labels"].keys() == {"alertname", "client", "severity"}


def test_unrelated_causes_are_paged_apart_and_callers_text_stays_text(people, hook):
    for client in ("acme", "<!channel> {service}"):
        people.breach(client, finding=runaway(client))
    assert len(people.pages(1)) == 2
    assert any("All come from %3C%21channel%3E {service}." in call.json["message"] for call in hook.calls)
    assert not any(b"<!" in call.body for call in hook.calls)


def test_a_higher_severity_pages_once_even_if_it_flaps_and_needs_a_new_acknowledgement(people):
    people.breach(finding=GROWTH)
    people.pages(1)
    people.alert_api.acknowledge(incidents(people)[0].id, responder())
    people.breach("joins", 2, finding=GROWTH)
    assert (people.pages(3), incidents(people)[0].acknowledged) == ([], True)
    rate(people, 5, 6, GROWTH)
    assert (people.pages(5), incidents(people)[0].acknowledged) == (["FIRING (critical) growth: shop/api"], False)
    rate(people, 30, 31, GROWTH)
    assert people.pages(12, 13, 30, 40) == []


def test_each_taken_account_pages_through_an_acknowledgement_and_a_silence(people, hook):
    take(people, "ann", 0)
    people.pages(1)
    [incident] = incidents(people)
    people.alert_api.acknowledge(incident.id, responder())
    people.alert_api.silence(incident.matchers, "2h", "known", responder())
    rate(people, 2, 60, LOGINS)
    assert (people.pages(3), incidents(people)[0].silenced) == ([], True)
    take(people, "bob", 5)
    assert people.pages(6, 7) == ["FIRING (critical) attack: logins at shop"]
    assert hook.calls[0].json["message"].startswith("An account has been taken.")
    assert "reset the password of ann, bob" in hook.calls[0].json["message"]


def test_a_changed_cause_pages_and_escapes_a_silence_but_a_lost_one_does_not_page(people, hook):
    people.breach(finding=runaway("acme"))
    people.pages(1)
    [before] = incidents(people)
    people.alert_api.silence(before.matchers, "2h", "load test", responder())
    people.breach("other", 2, finding=msgspec.structs.replace(GROWTH, related=[key_of("acme")]))
    assert people.pages(3, 4) == ["FIRING (warning) growth: shop/api"]
    assert [(one.id, len(one.alerts)) for one in incidents(people)] == [(before.id, 2)]
    with people.service.state.writing() as db:
        old = [one.episode for one in alerts.everything(db)]
        group(new := [msgspec.structs.replace(one) for one in old], {one.id: Finding("unknown", "?") for one in old})
        alerts.update(db, zip(old, new, strict=True))
    assert (people.pages(5), incidents(people)[0].cause) == ([], "unknown")


def test_one_reminder_for_the_incident_until_it_is_acknowledged(people):
    people.start(receivers=people.people, remind_every="10m")
    people.breach(finding=GROWTH)
    people.breach("joins", 4, finding=GROWTH)
    assert [len(people.pages(minute)) for minute in (1, 5, 10)] == [1, 0, 0]
    assert people.pages(12, 16) == ["STILL FIRING (warning) growth: shop/api"]
    people.alert_api.acknowledge(incidents(people)[0].id, responder())
    assert people.pages(30) == []


def test_routes_decide_who_hears_of_which_alerts(people):
    routes = [{"match": {"client": "monitor"}, "to": []}, {"match": {"cause": "one-caller"}, "to": []}]
    people.start(receivers=people.people, routes=routes)
    people.breach("monitor", finding=GROWTH)
    people.breach("acme", finding=runaway("acme"))
    people.breach("customer", 5, finding=GROWTH)
    assert [len(people.pages(minute)) for minute in (1, 6)] == [0, 1]


def test_an_alert_does_not_hide_behind_a_page_that_was_refused_or_silenced(people, hook):
    hook.answers = [(400, {})] * 3
    people.breach(finding=GROWTH)
    people.pages(1, 2, 3)
    hook.answers = [(503, {})]
    people.breach("second", 4, finding=GROWTH)
    assert len(people.pages(5)) == 1
    people.alert_api.silence({"client": "second"}, "3h", "known", responder())
    people.breach("third", 5, finding=GROWTH)
    assert people.pages(6, 7) == ["FIRING (warning) growth: shop/api"]
    assert "client=third" in hook.calls[0].json["message"]


@pytest.mark.long
def test_erasing_a_caller_leaves_no_name_and_closes_pagerduty_with_the_last_alert(pager, chat):
    pager.start(receivers=PAGERDUTY)
    pager.breach("goes", finding=runaway("goes"))
    rate(pager, 2, 30, runaway("goes"))
    for minute in (1, 3):
        pager.run(minute)
    forget_in_state(pager.alert_api.state, Name("goes"))
    pager.run(4)
    [incident] = incidents(pager)
    assert (incident.summary, b"goes" in pager.alert_api.state.path.read_bytes()) == ("All come from (erased)", False)
    keys = [key for _, key in events(chat)]
    pager.run(40)
    assert events(chat) == [(action, key) for action in ("trigger", "resolve") for key in keys]
    assert len(set(keys)) == 2
    assert not any(b"goes" in call.body for call in chat.calls[2:])


def test_an_alert_that_an_earlier_release_paged_ends_under_its_key_and_is_not_paged_again(pager, chat):
    pager.start(receivers=PAGERDUTY)
    pager.breach(finding=GROWTH)
    pager.run(1)
    with closing(sqlite3.connect(pager.alert_api.state.path)) as connection, connection:
        connection.execute("UPDATE notices SET cause = '', severity = '', incident = 'old', idempotency_key = 'old'")
    chat.calls.clear()
    pager.breach("new", 10, finding=GROWTH)
    for minute in (2, 11, 66, 80):
        pager.run(minute)
    new = events(chat)[0][1]
    assert events(chat) == [("trigger", new), ("resolve", "throttlewatch/client-throttles/old"), ("resolve", new)]


@pytest.mark.long
@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.long) for n in range(2, 12))])
def test_whatever_happens_each_firing_alert_is_under_an_open_page_and_all_close(pager, chat, seed):
    random, minute = Random(seed), 0
    pager.start(receivers=PAGERDUTY, remind_every="1h")
    absorbing = msgspec.structs.replace(GROWTH, related=[key_of("a"), key_of("b")])
    for number in range(14):
        minute += random.choice([1, 16, 16, 45])
        finding = random.choice([GROWTH, absorbing, LOGINS, runaway("a"), runaway("b")])
        rule = random.choice(["client-throttles", "client-throttles", "credential-stuffing"])
        pager.breach_of(rule, {"client": str(number)}, minute, minute + random.choice([1, 30, 90]), 1, finding)
        if random.random() < 0.2:
            pager.start(receivers=PAGERDUTY, remind_every="1h")
        pager.run(minute)
        still_open = {
            key for key, action in {key: action for action, key in events(chat)}.items() if action == "trigger"
        }
        for alert in pager.alert_api.firing():
            assert alert.not_sent == "grouping" or (alert.deliveries and still_open)
    for later in (20, 200, 202):
        pager.run(minute + later)
    assert set({key: action for action, key in events(chat)}.values()) == {"resolve"}
    with pager.service.state.reading() as db:
        assert alerts.unsettled(db) == []
        assert not any(one.not_sent for one in alerts.everything(db))
