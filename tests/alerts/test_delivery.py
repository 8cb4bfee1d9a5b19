"""The outbox: retries, routes, reminders and silences."""

from tests.support.alerting import at, responder
from tests.support.postgres import on_both_databases

CLIENT = "client-throttles"


def deliver_at(pager, minutes, seconds):
    pager.now = at(minutes, seconds)
    pager.deliver()


@on_both_databases
def test_a_failure_is_retried_with_back_off_under_the_same_key(pager, hook):
    hook.answers = [(500, {}), (302, {"Location": "/elsewhere"}), (429, {"Retry-After": "30"})]
    pager.breach()
    pager.run(1, 0)
    calls = []
    for seconds in (1, 2, 5, 6, 35):
        deliver_at(pager, 1, seconds)
        calls.append(len(hook.calls))
    assert calls == [1, 2, 2, 3, 3]
    [delivery] = pager.alert_api.firing()[0].deliveries
    assert (delivery.status, delivery.attempts, delivery.error) == ("retrying", 3, "answered 429")
    pager.start()
    pager.run(1, 36)
    assert len(hook.calls) == 4
    assert len(set(hook.keys)) == len({call.body for call in hook.calls}) == 1
    [delivery] = pager.alert_api.firing()[0].deliveries
    assert (delivery.status, delivery.delivered_at, delivery.error) == ("delivered", at(1, 36), "")


def test_a_resolved_notification_never_overtakes_its_alert(pager, hook):
    hook.answers = [(503, {"Retry-After": "60"})]
    pager.breach()
    for seconds in (5, 10, 65):
        pager.run(70, seconds)
    assert [status for status, _ in hook.heard()] == ["firing", "firing", "resolved"]


def test_a_message_that_is_refused_for_good_does_not_block_the_next(pager, hook):
    hook.answers = [(400, {})] * 3
    pager.breach(client="first")
    pager.run(1, 0)
    pager.breach(client="second")
    pager.run(1, 10)
    deliver_at(pager, 1, 20)
    deliver_at(pager, 1, 21)
    statuses = {alert.labels["client"]: alert.deliveries[0].status for alert in pager.alert_api.firing()}
    assert statuses == {"first": "failed", "second": "delivered"}


def test_routes_choose_receivers_by_severity_and_label(pager, hook):
    pager.start(
        receivers={name: {"webhook": f"{hook.url}/{name}"} for name in ("pager", "chat")},
        routes=[{"match": {"client": "monitor"}, "to": []}, {"match": {"severity": "warning"}, "to": "chat"}],
    )
    pager.breach_of("sustained-429-rate", {"service": "shop", "policy": "login"}, 5, 5, 0.5)
    pager.breach()
    pager.breach(client="monitor")
    pager.run(5)
    sent = [(call.path, call.json["commonLabels"]["alertname"], len(call.json["alerts"])) for call in hook.calls]
    assert sorted(sent) == [
        ("/chat", CLIENT, 1),
        ("/chat", "sustained-429-rate", 1),
        ("/pager", "sustained-429-rate", 1),
    ]


@on_both_databases
def test_reminders_come_until_the_alert_is_acknowledged(pager, hook):
    pager.start(remind_every="10m")
    pager.breach()
    for minute in (1, 10, 11):
        pager.run(minute)
    assert [message["commonAnnotations"]["title"].split(" (")[0] for message in hook.messages()] == [
        "FIRING",
        "STILL FIRING",
    ]
    assert len(set(hook.keys)) == 2
    pager.alert_api.acknowledge(pager.alert_api.firing()[0].id, responder())
    pager.run(30)
    pager.run(70)
    assert [status for status, _ in hook.heard()] == ["firing", "firing", "resolved"]


@on_both_databases
def test_a_silence_holds_back_notifications_until_it_ends(pager, hook):
    pager.alert_api.silence({"client": "acme"}, "10m", "load test", responder())
    pager.alert_api.silence({"rule": "sustained-429-rate"}, "15m", "load test", responder())
    pager.breach_of("sustained-429-rate", {"service": "shop", "policy": "login"}, 5, 5, 0.5)
    pager.breach()
    pager.breach(client="other")
    pager.run(5)
    assert sum(alert.silenced for alert in pager.alert_api.firing()) == 2
    pager.run(10)
    pager.run(20)
    assert [message["commonLabels"].get("client") for message in hook.messages()] == ["other", "acme"]


def test_a_trickle_of_alerts_is_gathered_after_a_burst(pager, hook, monkeypatch):
    monkeypatch.setattr("throttlewatch.alerts.paging.planning.BURST", 2)
    for number, seconds in enumerate((5, 10, 15, 20, 70)):
        pager.breach(f"client-{number}", (seconds - 10) / 60)
        pager.run(0, seconds + 1)
    assert [len(message["alerts"]) for message in hook.messages()] == [1, 1, 3]


def test_resolved_notifications_can_be_turned_off(pager, hook):
    pager.start(receivers={"soc": {"webhook": hook.url, "send_resolved": False}})
    pager.breach()
    pager.run(70)
    pager.run(71)
    assert hook.heard() == [("firing", CLIENT)]


def test_alertmanager_is_never_led_to_resolve_what_still_fires(pager, hook):
    """It knows an alert by its labels alone, and ends one that is not sent again."""
    pager.start(receivers={"am": {"alertmanager": hook.url}})
    pager.breach()
    pager.run(1)
    pager.breach(minutes=-300)
    for minute in (2, 5, 8):
        pager.run(minute)
    assert [alert.state for alert in pager.alerts(CLIENT)] == ["resolved", "firing"]
    pager.alert_api.silence({"client": "acme"}, "2h", "known", responder())
    pager.run(11)
    ends = [alert["endsAt"] for call in hook.calls for alert in call.json]
    assert min(ends) > "2026-06-01T12:11"
    assert ends[-1] == "2026-06-01T12:21:05Z"
