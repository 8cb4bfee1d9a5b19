"""What became of each notification, and why an alert has none."""

import pytest

from tests.support.alerting import at, responder
from tests.support.commands import command
from tests.support.postgres import on_both_databases
from tests.support.services import ROOT
from throttlewatch.alerts.erasure import forget_in_state
from throttlewatch.alerts.rules.loading import load_rules, rule_from_json
from throttlewatch.analytics.admin.person import Name

CLIENT = "client-throttles"
PAGERDUTY = {"pager": {"apprise": "pagerduty://integration@key"}}


def ledger(pager, client="acme"):
    [alert] = [alert for alert in pager.alerts(CLIENT) if alert.labels["client"] == client]
    return [(one.notice, one.status, one.attempts, one.error) for one in alert.deliveries]


def clients(hook):
    return [(one["status"], [alert["labels"]["client"] for alert in one["alerts"]]) for one in hook.messages(CLIENT)]


@on_both_databases
def test_a_later_success_does_not_hide_a_notification_that_never_came(pager, hook):
    hook.answers = [(400, {})] * 3
    pager.breach()
    for minute, seconds in ((1, 0), (1, 10), (1, 20), (70, 5)):
        pager.run(minute, seconds)
    assert ledger(pager) == [("firing", "failed", 3, "answered 400"), ("resolved", "delivered", 1, "")]
    alert = pager.alert_api.get(pager.alerts(CLIENT)[0].id)
    assert alert.delivery_statuses == {"soc": "failed"}
    assert [attempt.at for attempt in alert.deliveries[0].attempt_log] == [at(1, 0), at(1, 10), at(1, 20)]
    assert alert.deliveries[0].idempotency_key == hook.calls[0].headers["Idempotency-Key"]
    assert pager.alert_api.delivery_counts() == {"soc": (0, 0, 1)}
    pager.run(30 * 24 * 60)
    assert pager.alert_api.get(alert.id).deliveries[0].attempt_log == alert.deliveries[0].attempt_log


def test_a_notification_behind_one_that_is_being_retried_gives_the_cause(pager, hook):
    hook.answers = [(503, {})] * 2
    pager.breach()
    pager.run(1)
    pager.run(70)
    assert ledger(pager) == [
        ("firing", "retrying", 2, "answered 503"),
        ("resolved", "retrying", 0, "waiting behind an earlier notification: answered 503"),
    ]
    assert pager.alert_api.delivery_counts() == {"soc": (2, 1, 0)}


@on_both_databases
def test_a_silence_holds_a_notification_that_is_being_retried_and_no_other(pager, hook):
    hook.answers = [(503, {})]
    pager.breach()
    pager.run(1)
    pager.alert_api.silence({"client": "acme"}, "10m", "load test", responder())
    assert ledger(pager) == [("firing", "held", 1, "")]
    pager.breach(client="other")
    pager.run(2)
    pager.run(5)
    assert clients(hook) == [("firing", ["acme"]), ("firing", ["other"])]
    assert pager.firing() == [CLIENT] * 2
    pager.run(12)
    assert ledger(pager) == [("firing", "held", 1, ""), ("firing", "delivered", 1, "")]
    assert hook.calls[2].headers["Idempotency-Key"] == hook.calls[0].headers["Idempotency-Key"]


def test_a_silence_takes_its_alert_out_of_a_group_with_its_end(pager, hook):
    hook.answers = [(503, {})] * 2
    pager.breach(value=102)
    pager.breach(client="other")
    pager.run(1)
    pager.run(70)
    pager.alert_api.silence({"client": "acme"}, "10m", "load test", responder())
    hook.calls.clear()
    for minute in (71, 90):
        pager.run(minute)
    assert clients(hook) == [("firing", ["other"]), ("resolved", ["other"])]
    assert [message["truncatedAlerts"] for message in hook.messages(CLIENT)] == [0, 0]
    assert [entry[:2] for entry in ledger(pager)] == [("firing", "held"), ("resolved", "held")]


def test_an_alert_with_no_notification_says_why_even_when_it_is_over(pager, hook):
    pager.start(routes=[{"match": {"client": "monitor"}, "to": []}])
    pager.alert_api.silence({"client": "acme"}, "2h", "load test", responder())
    for client in ("acme", "monitor", "other"):
        pager.breach(client=client)
    for minute in (1, 70, 200):
        pager.run(minute)
    pager.start(receivers={})
    pager.breach(minutes=200, client="unheard")
    pager.run(201)
    assert {alert.labels["client"]: alert.why_not_sent for alert in pager.alerts(CLIENT)} == {
        "acme": "Not sent, because it was silenced.",
        "monitor": "Not sent, because the first of the routes that it matches names no receiver.",
        "other": "",
        "unheard": "Not sent, because the settings file names no receiver.",
    }


@pytest.mark.parametrize("second_breach", [70, -300], ids=["again", "late, and long before"])
def test_an_offender_who_is_firing_is_never_last_heard_of_as_resolved(pager, hook, second_breach):
    pager.breach()
    pager.run(1)
    pager.breach(minutes=second_breach)
    now = max(second_breach, 1)
    for minute in (now + 1, now + 2):
        pager.run(minute)
    expected = ["firing", "resolved", "firing"] if second_breach > 0 else ["firing", "firing"]
    assert [status for status, _ in hook.heard(CLIENT)] == expected
    pager.run(200)
    ended = [
        one["fingerprint"] for each in hook.messages(CLIENT) for one in each["alerts"] if one["status"] == "resolved"
    ]
    assert sorted(ended) == sorted(alert.id for alert in pager.alerts(CLIENT))


def test_the_refreshes_of_an_alertmanager_do_not_fill_the_ledger(pager, hook):
    pager.start(receivers={"am": {"alertmanager": hook.url}})
    pager.breach()
    for minute in (1, 4, 7, 10):
        pager.run(minute)
    assert (len(hook.calls), [entry[0] for entry in ledger(pager)]) == (4, ["firing", "reminder"])


@pytest.mark.parametrize(
    ("send_resolved", "answers", "minutes", "ends"),
    [(True, [], [1], 1), (False, [], [1], 0), (True, [], [1, 70], 0), (True, [(200, {}), (503, {})], [1, 70], 1)],
    ids=["firing", "not wanted", "end was heard", "end was on its way"],
)
def test_a_receiver_hears_the_end_of_an_erased_alert_once(pager, hook, send_resolved, answers, minutes, ends):
    pager.start(receivers={"soc": {"webhook": hook.url, "send_resolved": send_resolved}})
    hook.answers = list(answers)
    pager.breach()
    for minute in minutes:
        pager.run(minute)
    fingerprint = hook.messages(CLIENT)[0]["alerts"][0]["fingerprint"]
    hook.calls.clear()
    forget_in_state(pager.alert_api.state, Name("acme"))
    pager.run(minutes[-1] + 1)
    assert clients(hook) == [("resolved", ["(erased)"])] * ends
    assert [one["alerts"][0]["fingerprint"] for one in hook.messages(CLIENT)] == [fingerprint] * ends
    assert not any(b"acme" in call.body for call in hook.calls)


def test_a_test_of_pagerduty_resolves_itself(chat, tmp_path):
    (tmp_path / "settings.yaml").write_text(f"receivers: {PAGERDUTY}")
    command("alerts", "send-test", "pager", "--config", tmp_path / "settings.yaml")
    assert [call.json["event_action"] for call in chat.calls] == ["trigger", "resolve"]
    assert len({call.json["dedup_key"] for call in chat.calls}) == 1


def test_every_shipped_and_example_rule_can_be_kept_with_its_alerts():
    rules = load_rules(ROOT / "examples" / "alerts" / "rules.yaml") + load_rules()
    assert [rule_from_json(rule.model_dump_json()) for rule in rules] == rules
