"""The scheduler as a whole: its jobs, the watchdog, standby and crashes."""

import signal
import subprocess
import sys

import pytest

from tests.support.alerting import Hook, also_on_postgresql, at, responder
from tests.support.services import ROOT, wait_for
from throttlewatch.alerts.service import AlertService

CLIENT = "client-throttles"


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
    assert stuck.keys[0] == stuck.keys[1] != stuck.keys[2]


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


@also_on_postgresql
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


def test_rules_routes_and_silences_that_name_a_user_with_capitals_match_the_limiters_form(watch, hook):
    rules = "rules: {client-throttles: {exclude: {client: Ann@Example.org}}}"
    watch.start(rules, routes=[{"match": {"client": "Bob"}, "to": []}])
    watch.alert_api.silence({"client": "Cat"}, "1h", "known", responder())
    with watch.one_insert():
        for client in ("Ann@Example.org", "ann@example.org", "bob", "cat", "dan"):
            watch.refuse(101, client=client, client_kind="user")
    watch.run(1)
    assert sorted(alert.labels["client"] for alert in watch.alert_api.firing()) == ["bob", "cat", "dan"]
    assert [message["commonLabels"]["client"] for message in hook.messages()] == ["dan"]


@also_on_postgresql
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


@pytest.mark.long
@pytest.mark.parametrize(
    ("step", "calls"),
    [("notify.receivers.send", 2)]
    + [
        pytest.param(*one, marks=pytest.mark.long)
        for one in [
            ("alerts.evaluation.evaluator.Evaluation.read_arrivals", 1),
            ("alerts.evaluation.evaluator.Evaluation.evaluate_rules", 1),
            ("alerts.evaluation.evaluator.enqueue_alerts", 1),
            ("alerts.evaluation.evaluator.write_alerts", 1),
            ("notify.sender.decode_notification", 1),
            ("notify.sender.notifications.finish", 2),
            ("notify.sender.Sender.send_next", 1),
        ]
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
    assert len(set(hook.keys)) == len(watch.alert_api.firing()) == watch.store.value("SELECT count() FROM alerts") == 1


@also_on_postgresql
@pytest.mark.long
def test_a_receiver_that_recovers_can_be_reported_again(watch, hook):
    watch.start(
        receivers={"soc": {"webhook": hook.url}},
        routes=[{"match": {"rule": ["receiver-failing", "notification-failed"]}, "to": []}],
    )
    for start, client in ((0, "first"), (10, "second")):
        hook.answers = [(400, {})] * 3
        watch.refuse(101, minutes=start, client=client)
        for minute in (1, 2, 3, 5):
            watch.run(start + minute)
        assert "receiver-failing" in watch.firing()
        watch.refuse(101, minutes=start + 5, client=f"after {client}")
        for minute in (6, 8):
            watch.run(start + minute)
        assert "receiver-failing" not in watch.firing()
    assert len(watch.alerts("receiver-failing")) == 2
