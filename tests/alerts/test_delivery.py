"""The outbox and the scheduler: retries, routes, reminders, silences, standby and crashes."""

import signal
import subprocess
import sys

import pytest

from tests.support.alerting import Hook, at, responder
from tests.support.postgres import on_both_databases
from tests.support.services import ROOT, wait_for
from throttlewatch.alerts.service import AlertService

CLIENT = "client-throttles"


def keys(hook):
    return [call.headers["Idempotency-Key"] for call in hook.calls]


def deliver_at(watch, minutes, seconds):
    watch.now = at(minutes, seconds)
    watch.deliver()


@on_both_databases
def test_a_failure_is_retried_with_back_off_under_the_same_key(watch, hook):
    hook.answers = [(500, {}), (302, {"Location": "/elsewhere"}), (429, {"Retry-After": "30"})]
    watch.refuse(101)
    watch.run(1, 0)
    calls = []
    for seconds in (1, 2, 5, 6, 35):
        deliver_at(watch, 1, seconds)
        calls.append(len(hook.calls))
    assert calls == [1, 2, 2, 3, 3]
    [delivery] = watch.alert_api.firing()[0].deliveries
    assert (delivery.status, delivery.attempts, delivery.error) == ("retrying", 3, "answered 429")
    watch.start()
    watch.run(1, 36)
    assert len(hook.calls) == 4
    assert len(set(keys(hook))) == len({call.body for call in hook.calls}) == 1
    [delivery] = watch.alert_api.firing()[0].deliveries
    assert (delivery.status, delivery.delivered_at, delivery.error) == ("delivered", at(1, 36), "")


def test_a_resolved_notification_never_overtakes_its_alert(watch, hook):
    hook.answers = [(503, {"Retry-After": "60"})]
    watch.refuse(101)
    for seconds in (5, 10, 65):
        watch.run(70, seconds, beat=True)
    assert [status for status, _ in hook.heard()] == ["firing", "firing", "resolved"]


def test_a_message_that_is_refused_for_good_does_not_block_the_next(watch, hook):
    hook.answers = [(400, {})] * 3
    watch.refuse(101, client="first")
    watch.run(1, 0)
    watch.refuse(101, client="second")
    watch.run(1, 10)
    deliver_at(watch, 1, 20)
    deliver_at(watch, 1, 21)
    statuses = {alert.labels["client"]: alert.deliveries[0].status for alert in watch.alert_api.firing()}
    assert statuses == {"first": "failed", "second": "delivered"}


def test_a_receiver_that_hangs_holds_up_nothing_else(watch, hook):
    with Hook() as stuck, Hook() as watchdog:
        stuck.answers = ["hang"]
        receivers = {"a-stuck": {"webhook": stuck.url, "timeout": "5m"}, "soc": {"webhook": hook.url}}
        watch.start(receivers=receivers, evaluate_every="0.2s", watchdog=watchdog.url)
        watch.now = at(1)
        watch.refuse(101, client="first")
        watch.service.start()
        wait_for(lambda: stuck.calls and hook.calls and watchdog.calls)
        watch.refuse(101, client="second")
        wait_for(lambda: len(hook.calls) == 2)
        assert len(stuck.calls) == 1
        stuck.released.set()
        wait_for(
            lambda: (
                watch.alert_api.firing()[-1].deliveries[0].attempts + watch.alert_api.firing()[0].deliveries[0].attempts
            )
        )
        watch.now = at(1, 10)
        wait_for(lambda: len(stuck.calls) == 3)
        watch.service.stop()
    assert keys(stuck)[0] == keys(stuck)[1] != keys(stuck)[2]


def test_the_watchdog_is_pinged_only_after_a_good_evaluation(watch):
    with Hook() as watchdog:
        watch.start("rules:", watchdog=f"{watchdog.url}/ping")
        watch.run(0)
        watch.service.ping_watchdog()
        watch.service.ping_watchdog()
        watch.rules_file.write_text("rules: [")
        watch.run(1)
        watch.service.ping_watchdog()
        watch.run(2)
        watch.service.ping_watchdog()
    assert [call.path for call in watchdog.calls] == ["/ping", "/ping"]


def test_routes_choose_receivers_by_severity_and_label(watch, hook):
    watch.start(
        receivers={name: {"webhook": f"{hook.url}/{name}"} for name in ("pager", "chat")},
        routes=[{"match": {"client": "monitor"}, "to": []}, {"match": {"severity": "warning"}, "to": "chat"}],
    )
    watch.traffic([50] * 5)
    watch.refuse(101)
    watch.refuse(101, client="monitor")
    watch.run(5)
    sent = [(call.path, call.json["commonLabels"]["alertname"], len(call.json["alerts"])) for call in hook.calls]
    assert sorted(sent) == [
        ("/chat", CLIENT, 1),
        ("/chat", "sustained-429-rate", 1),
        ("/pager", "sustained-429-rate", 1),
    ]


@on_both_databases
def test_reminders_come_until_the_alert_is_acknowledged(watch, hook):
    watch.start(remind_every="10m")
    watch.refuse(101)
    for minute in (1, 10, 11):
        watch.run(minute, beat=True)
    assert [message["commonAnnotations"]["title"].split(" (")[0] for message in hook.messages()] == [
        "FIRING",
        "STILL FIRING",
    ]
    assert len(set(keys(hook))) == 2
    watch.alert_api.acknowledge(watch.alert_api.firing()[0].id, responder())
    watch.run(30, beat=True)
    watch.run(70, beat=True)
    assert [status for status, _ in hook.heard()] == ["firing", "firing", "resolved"]


@on_both_databases
def test_undoing_an_acknowledgement_brings_reminders_back(watch, hook):
    watch.start(remind_every="10m")
    watch.refuse(101)
    watch.run(1, beat=True)
    [alert] = watch.alert_api.firing()
    watch.alert_api.acknowledge(alert.id, responder())
    watch.run(20, beat=True)
    assert (len(hook.calls), watch.store.value("SELECT acknowledged_by FROM alerts")) == (1, "on call")
    watch.alert_api.unacknowledge(alert.id, responder())
    watch.run(21, beat=True)
    assert (len(hook.calls), watch.store.value("SELECT acknowledged_by FROM alerts")) == (2, "")


def test_rules_routes_and_silences_that_name_a_user_with_capitals_match_the_limiters_spelling(watch, hook):
    rules = "rules: {client-throttles: {exclude: {client: Ann@Example.org}}}"
    watch.start(rules, routes=[{"match": {"client": "Bob"}, "to": []}])
    watch.alert_api.silence({"client": "Cat"}, "1h", "known", responder())
    for client in ("Ann@Example.org", "ann@example.org", "bob", "cat", "dan"):
        watch.refuse(101, client=client, client_kind="user")
    watch.run(1, beat=True)
    assert sorted(alert.labels["client"] for alert in watch.alert_api.firing()) == ["bob", "cat", "dan"]
    assert [message["commonLabels"]["client"] for message in hook.messages()] == ["dan"]


@on_both_databases
def test_a_silence_holds_back_notifications_until_it_ends(watch, hook):
    watch.alert_api.silence({"client": "acme"}, "10m", "load test", responder())
    watch.alert_api.silence({"rule": "sustained-429-rate"}, "15m", "load test", responder())
    watch.traffic([50] * 5)
    watch.refuse(101)
    watch.refuse(101, client="other")
    watch.run(5, beat=True)
    assert sum(alert.silenced for alert in watch.alert_api.firing()) == 2
    watch.run(10, beat=True)
    watch.run(20, beat=True)
    assert [message["commonLabels"].get("client") for message in hook.messages()] == ["other", "acme"]


def test_a_trickle_of_alerts_is_gathered_after_a_burst(watch, hook, monkeypatch):
    monkeypatch.setattr("throttlewatch.alerts.paging.planning.BURST", 2)
    for number, seconds in enumerate((5, 10, 15, 20, 70)):
        watch.refuse(101, minutes=seconds / 60, every=0, client=f"client-{number}")
        watch.run(0, seconds + 1)
    assert [len(message["alerts"]) for message in hook.messages()] == [1, 1, 3]


def test_resolved_notifications_can_be_turned_off(watch, hook):
    watch.start(receivers={"soc": {"webhook": hook.url, "send_resolved": False}})
    watch.refuse(101)
    watch.run(70, beat=True)
    watch.run(71, beat=True)
    assert hook.heard() == [("firing", CLIENT)]


@on_both_databases
def test_a_second_scheduler_stands_by_and_takes_over(watch, hook):
    second = AlertService(watch.store, watch.settings, watch.clock)
    watch.refuse(101, client="first")
    watch.now = at(1)
    assert watch.service.evaluate()
    assert not second.evaluate()
    second.deliver("soc")
    assert hook.calls == []
    watch.deliver()
    watch.service.stop()
    watch.refuse(101, client="second")
    assert second.evaluate()
    second.deliver("soc")
    second.stop()
    assert [message["commonLabels"]["client"] for message in hook.messages()] == ["first", "second"]


def test_a_standby_takes_over_with_the_rules_as_they_are_now(watch, hook):
    watch.start("rules:")
    second = AlertService(watch.store, watch.settings, watch.clock)
    watch.refuse(20)
    watch.rules_file.write_text("rules: {mine: {extends: client-throttles, above: 10}}")
    for seconds in (5, 10):
        watch.run(0, seconds, beat=True)
        second.evaluate()
    watch.service.stop()
    for _ in range(2):
        assert second.evaluate()
        second.deliver("soc")
    second.stop()
    assert hook.heard() == [("firing", "mine")]


def test_alertmanager_is_never_led_to_resolve_what_still_fires(watch, hook):
    """It knows an alert by its labels alone, and ends one that is not sent again."""
    watch.start(receivers={"am": {"alertmanager": hook.url}})
    watch.refuse(101)
    watch.run(1, beat=True)
    watch.refuse(101, minutes=-300)
    for minute in (2, 5, 8):
        watch.run(minute, beat=True)
    assert [alert.state for alert in watch.alerts(CLIENT)] == ["resolved", "firing"]
    watch.alert_api.silence({"client": "acme"}, "2h", "known", responder())
    watch.run(11, beat=True)
    ends = [alert["endsAt"] for call in hook.calls for alert in call.json]
    assert min(ends) > "2026-06-01T12:11"
    assert ends[-1] == "2026-06-01T12:21:05Z"


VICTIM = """
import os, pkgutil, signal, sys
from pathlib import Path
from throttlewatch.alerts.service import AlertService
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.analytics.engine.store import EventStore

data, url, hook, now, step = sys.argv[1:]
place, name = step.rsplit(".", 1)
owner = pkgutil.resolve_name(f"throttlewatch.{place}")
original = getattr(owner, name)

def then_die(*arguments, **options):
    original(*arguments, **options)
    os.kill(os.getpid(), signal.SIGKILL)

setattr(owner, name, then_die)
settings = AlertSettings(receivers={"soc": {"webhook": hook}})
service = AlertService(EventStore(Path(data), url or None), settings, lambda: float(now))
service.evaluate()
service.deliver("soc")
"""


@pytest.mark.parametrize(
    ("step", "calls"),
    [
        ("alerts.evaluation.evaluator.Evaluation.read_arrivals", 1),
        ("alerts.evaluation.evaluator.Evaluation.evaluate_rules", 1),
        ("alerts.evaluation.evaluator.enqueue_alerts", 1),
        ("alerts.evaluation.evaluator.write_alerts", 1),
        ("notify.sender.decode_notification", 1),
        ("notify.receivers.send", 2),
        ("notify.sender.notifications.finish", 2),
        ("notify.sender.Sender.send_next", 1),
    ],
)
def test_kill_9_after_any_step_loses_no_alert(watch, hook, step, calls):
    watch.refuse(101)
    watch.stop()
    arguments = [watch.store.data, watch.store.url or "", hook.url, at(1).timestamp(), step]
    assert subprocess.run([sys.executable, "-c", VICTIM, *map(str, arguments)], cwd=ROOT).returncode == -signal.SIGKILL
    watch.start()
    watch.run(1)
    assert hook.heard() == [("firing", CLIENT)] * calls
    assert len(set(keys(hook))) == len(watch.alert_api.firing()) == watch.store.value("SELECT count() FROM alerts") == 1
