"""What became of each notification, and why an alert has none."""

import pytest

from tests.support.alerting import at, responder
from tests.support.commands import command
from tests.support.postgres import on_both_databases
from tests.support.services import ROOT
from throttlewatch.alerts.erasure import forget_everywhere
from throttlewatch.alerts.rules.loading import load_rules, rule_from_json
from throttlewatch.analytics.admin.person import Name

CLIENT = "client-throttles"
PAGERDUTY = {"pager": {"apprise": "pagerduty://integration@key"}}


def ledger(watch, client="acme"):
    [alert] = [alert for alert in watch.alerts(CLIENT) if alert.labels["client"] == client]
    return [(one.notice, one.status, one.attempts, one.error) for one in alert.deliveries]


def clients(hook):
    return [(one["status"], [alert["labels"]["client"] for alert in one["alerts"]]) for one in hook.messages(CLIENT)]


@on_both_databases
def test_a_later_success_does_not_hide_a_notification_that_never_came(watch, hook):
    hook.answers = [(400, {})] * 3
    watch.refuse(101)
    for minute, seconds in ((1, 0), (1, 10), (1, 20), (70, 5)):
        watch.run(minute, seconds, beat=True)
    assert ledger(watch) == [("firing", "failed", 3, "answered 400"), ("resolved", "delivered", 1, "")]
    alert = watch.alert_api.get(watch.alerts(CLIENT)[0].id)
    assert alert.delivery_statuses == {"soc": "failed"}
    assert [attempt.at for attempt in alert.deliveries[0].attempt_log] == [at(1, 0), at(1, 10), at(1, 20)]
    assert alert.deliveries[0].idempotency_key == hook.calls[0].headers["Idempotency-Key"]
    assert watch.alert_api.delivery_counts() == {"soc": (0, 0, 1)}
    watch.run(30 * 24 * 60, beat=True)
    assert watch.alert_api.get(alert.id).deliveries[0].attempt_log == alert.deliveries[0].attempt_log


def test_a_notification_behind_one_that_is_being_retried_gives_the_cause(watch, hook):
    hook.answers = [(503, {})] * 2
    watch.refuse(101)
    watch.run(1, beat=True)
    watch.run(70, beat=True)
    assert ledger(watch) == [
        ("firing", "retrying", 2, "answered 503"),
        ("resolved", "retrying", 0, "waiting behind an earlier notification: answered 503"),
    ]
    assert watch.alert_api.delivery_counts() == {"soc": (2, 1, 0)}


@on_both_databases
def test_a_silence_holds_a_notification_that_is_being_retried_and_no_other(watch, hook):
    hook.answers = [(503, {})]
    watch.refuse(101)
    watch.run(1, beat=True)
    watch.alert_api.silence({"client": "acme"}, "10m", "load test", responder())
    assert ledger(watch) == [("firing", "held", 1, "")]
    watch.refuse(101, client="other")
    watch.run(2, beat=True)
    watch.run(5, beat=True)
    assert clients(hook) == [("firing", ["acme"]), ("firing", ["other"])]
    assert watch.firing() == [CLIENT] * 2
    watch.run(12, beat=True)
    assert ledger(watch) == [("firing", "held", 1, ""), ("firing", "delivered", 1, "")]
    assert hook.calls[2].headers["Idempotency-Key"] == hook.calls[0].headers["Idempotency-Key"]


def test_a_silence_takes_its_alert_out_of_a_group_with_its_end(watch, hook):
    hook.answers = [(503, {})] * 2
    watch.refuse(102)
    watch.refuse(101, client="other")
    watch.run(1, beat=True)
    watch.run(70, beat=True)
    watch.alert_api.silence({"client": "acme"}, "10m", "load test", responder())
    hook.calls.clear()
    for minute in (71, 90):
        watch.run(minute, beat=True)
    assert clients(hook) == [("firing", ["other"]), ("resolved", ["other"])]
    assert [message["truncatedAlerts"] for message in hook.messages(CLIENT)] == [0, 0]
    assert [entry[:2] for entry in ledger(watch)] == [("firing", "held"), ("resolved", "held")]


def test_an_alert_with_no_notification_says_why_even_when_it_is_over(watch, hook):
    watch.start(routes=[{"match": {"client": "monitor"}, "to": []}])
    watch.alert_api.silence({"client": "acme"}, "2h", "load test", responder())
    for client in ("acme", "monitor", "other"):
        watch.refuse(101, client=client)
    for minute in (1, 70, 200):
        watch.run(minute, beat=True)
    watch.start(receivers={})
    watch.refuse(101, minutes=200, client="unheard")
    watch.run(201, beat=True)
    assert {alert.labels["client"]: alert.why_not_sent for alert in watch.alerts(CLIENT)} == {
        "acme": "Not sent, because it was silenced.",
        "monitor": "Not sent, because the first of the routes that it matches names no receiver.",
        "other": "",
        "unheard": "Not sent, because the settings file names no receiver.",
    }


@pytest.mark.parametrize("second_breach", [70, -300], ids=["again", "late, and long before"])
def test_an_offender_who_is_firing_is_never_last_heard_of_as_resolved(watch, hook, second_breach):
    watch.refuse(101)
    watch.run(1)
    watch.refuse(101, minutes=second_breach)
    now = max(second_breach, 1)
    for minute in (now + 1, now + 2):
        watch.run(minute, beat=True)
    expected = ["firing", "resolved", "firing"] if second_breach > 0 else ["firing", "firing"]
    assert [status for status, _ in hook.heard(CLIENT)] == expected
    watch.run(200, beat=True)
    ended = [
        one["fingerprint"] for each in hook.messages(CLIENT) for one in each["alerts"] if one["status"] == "resolved"
    ]
    assert sorted(ended) == sorted(alert.id for alert in watch.alerts(CLIENT))


@on_both_databases
def test_a_receiver_that_recovers_can_be_reported_again(watch, hook):
    watch.start(receivers={"soc": {"webhook": hook.url}}, routes=[{"match": {"rule": "receiver-failing"}, "to": []}])
    for start, client in ((0, "first"), (10, "second")):
        hook.answers = [(400, {})] * 3
        watch.refuse(101, minutes=start, client=client)
        for minute in range(1, 6):
            watch.run(start + minute, beat=True)
        assert "receiver-failing" in watch.firing()
        watch.refuse(101, minutes=start + 5, client=f"after {client}")
        for minute in range(6, 9):
            watch.run(start + minute, beat=True)
        assert "receiver-failing" not in watch.firing()
    assert len(watch.alerts("receiver-failing")) == 2


def test_the_refreshes_of_an_alertmanager_do_not_fill_the_ledger(watch, hook):
    watch.start(receivers={"am": {"alertmanager": hook.url}})
    watch.refuse(101)
    for minute in (1, 4, 7, 10):
        watch.run(minute, beat=True)
    assert (len(hook.calls), [entry[0] for entry in ledger(watch)]) == (4, ["firing", "reminder"])


@on_both_databases
def test_each_new_offender_opens_a_pagerduty_incident_that_closes_with_its_last_alert(watch, chat):
    watch.start(receivers=PAGERDUTY)
    watch.refuse(101, client="first")
    watch.refuse(101, minutes=1, client="with the first")
    watch.run(1, 30, beat=True)
    watch.refuse(101, minutes=10, client="second")
    seen = []
    for minute in (11, 65, 68, 80):
        watch.run(minute, beat=True)
        seen.append([(call.json["event_action"], call.json["dedup_key"]) for call in chat.calls[1:]])
    first, second = (call.json["dedup_key"] for call in chat.calls[:2])
    assert first != second
    assert seen[0] == seen[1] == [("trigger", second)]
    assert seen[3] == [*seen[2], ("resolve", second)] == [("trigger", second), ("resolve", first), ("resolve", second)]
    assert [entry[:2] for entry in ledger(watch, "first")] == [("firing", "delivered"), ("resolved", "skipped")]


@on_both_databases
def test_an_incident_closes_once_its_last_alert_is_erased(watch, chat):
    watch.start(receivers=PAGERDUTY)
    watch.refuse(101, client="goes-first")
    watch.refuse(101, client="goes-last")
    watch.run(1, beat=True)
    seen = []
    for minute, name in ((2, "goes-first"), (3, "goes-last")):
        forget_everywhere(watch.store, watch.alert_api.state, Name(name))
        watch.run(minute, beat=True)
        seen.append([call.json["event_action"] for call in chat.calls])
    assert seen == [["trigger"], ["trigger", "resolve"]]
    assert chat.calls[0].json["dedup_key"] == chat.calls[1].json["dedup_key"]
    assert b"goes-" not in chat.calls[1].body


@pytest.mark.parametrize(
    ("send_resolved", "answers", "minutes", "ends"),
    [(True, [], [1], 1), (False, [], [1], 0), (True, [], [1, 70], 0), (True, [(200, {}), (503, {})], [1, 70], 1)],
    ids=["firing", "not wanted", "end was heard", "end was on its way"],
)
def test_a_receiver_hears_the_end_of_an_erased_alert_once(watch, hook, send_resolved, answers, minutes, ends):
    watch.start(receivers={"soc": {"webhook": hook.url, "send_resolved": send_resolved}})
    hook.answers = list(answers)
    watch.refuse(101)
    for minute in minutes:
        watch.run(minute, beat=True)
    fingerprint = hook.messages(CLIENT)[0]["alerts"][0]["fingerprint"]
    hook.calls.clear()
    forget_everywhere(watch.store, watch.alert_api.state, Name("acme"))
    watch.run(minutes[-1] + 1, beat=True)
    assert clients(hook) == [("resolved", ["(erased)"])] * ends
    assert [one["alerts"][0]["fingerprint"] for one in hook.messages(CLIENT)] == [fingerprint] * ends
    assert not any(b"acme" in call.body for call in hook.calls)


def test_a_test_of_pagerduty_resolves_itself(chat, tmp_path):
    (tmp_path / "settings.yaml").write_text(f"receivers: {PAGERDUTY}")
    command("alerts", "send-test", "pager", "--config", tmp_path / "settings.yaml")
    assert [call.json["event_action"] for call in chat.calls] == ["trigger", "resolve"]
    assert len({call.json["dedup_key"] for call in chat.calls}) == 1


def test_an_alert_is_charted_by_the_rule_that_fired(watch):
    watch.start("rules: {mine: {extends: sustained-429-rate, above: 12.5%}}")
    watch.refuse(101)
    watch.traffic([20] * 5)
    watch.run(5, beat=True)
    before = {
        alert.id: (watch.alert_api.rule_of(alert), watch.alert_api.chart(alert)) for alert in watch.alert_api.firing()
    }
    assert [rule in watch.alert_api.rules() for rule, _ in before.values()] == [True, True]
    watch.start("rules: {client-throttles: {above: 5, window: 1m, group_by: [ip]}}")
    assert {
        alert.id: (watch.alert_api.rule_of(alert), watch.alert_api.chart(alert)) for alert in watch.alert_api.firing()
    } == before


@pytest.mark.parametrize(
    ("edit", "summary"),
    [
        ("above: 20", "150 refusals in 1h; the threshold is 100"),
        ("window: 2h", "101 refusals in 1h; the threshold is 100"),
    ],
)
def test_the_headline_of_a_firing_alert_stays_with_the_rule_that_fired(watch, edit, summary):
    watch.refuse(101)
    watch.run(1, beat=True)
    watch.start(f"rules: {{client-throttles: {{{edit}}}}}")
    watch.refuse(49, minutes=1.5)
    watch.run(2, beat=True)
    [alert] = watch.alerts(CLIENT)
    assert (alert.summary, watch.alert_api.chart(alert).threshold) == (summary, 100)


def test_every_shipped_and_example_rule_can_be_kept_with_its_alerts():
    rules = load_rules(ROOT / "examples" / "alerts" / "rules.yaml") + load_rules()
    assert [rule_from_json(rule.model_dump_json()) for rule in rules] == rules
