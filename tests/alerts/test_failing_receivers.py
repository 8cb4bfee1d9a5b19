"""Receivers that trickle, recover or refuse, and a sender that is stuck."""

import ssl
from contextlib import nullcontext

import pytest

from tests.alerts.test_receivers import deliver, notification
from tests.support.alerting import Hook, at, responder
from tests.support.commands import command
from tests.support.postgres import on_both_databases
from tests.support.trickle import Trickler
from throttlewatch.alerts.api import AlertApiError
from throttlewatch.alerts.erasure import forget_in_state
from throttlewatch.analytics.admin.person import Name
from throttlewatch.notify import receivers

CLIENT = "client-throttles"
HEADERS, BODY = b"HTTP/1.1 200 OK\r\nX-Slow: ", b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n"


@pytest.mark.parametrize(
    ("kind", "url", "start"),
    [
        ("webhook", "http://{}", HEADERS),
        ("webhook", "https://{}", HEADERS),
        ("alertmanager", "http://{}", HEADERS),
        ("apprise", "json://{}", BODY),
        ("apprise", "mailto://{}?from=alerts@example.com&to=soc@example.com", b"220 "),
        ("syslog", "tls://{}", b"\x16\x03\x03\x30\x00"),  # The header of a long handshake record.
        ("watchdog", "http://{}", HEADERS),
    ],
)
def test_an_answer_that_comes_a_byte_at_a_time_ends_at_the_timeout(kind, url, start, monkeypatch, request):
    context = None
    if url.startswith("https"):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(pem := request.getfixturevalue("certificate"))
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(pem))
    for seconds in (0.2, 2, 20):  # On a busy machine the first may pass before there is a connection.
        monkeypatch.setattr(receivers, "PING_SECONDS", seconds)
        with Trickler(start, context) as server:
            address = url.format(f"127.0.0.1:{server.port}")
            with pytest.raises(receivers.DeliveryError, match=r"^no answer in time$"):
                receivers.ping(address) if kind == "watchdog" else deliver(
                    notification(), timeout=f"{seconds}s", **{kind: address}
                )
            if server.connected.is_set():
                assert server.hung_up.wait(60)
                return
    pytest.fail("it never connected")


def back_off(pager, hook, last_answer=(503, {})):
    """After these, the next attempt is due five minutes past 9:30."""
    hook.answers = [(503, {})] * 8 + [last_answer]
    pager.breach("old")
    for seconds in (0, 2, 6, 14, 30, 62, 126, 254, 510):
        pager.run(1, seconds)
    assert (hook.answers, pager.alert_api.firing()[0].deliveries[0].status) == ([], "retrying")
    hook.calls.clear()


def clients(hook):
    return [message["commonLabels"].get("client") for message in hook.messages()]


@on_both_databases
def test_a_receiver_that_has_recovered_gets_a_new_alert_at_once_and_in_order(pager, hook):
    back_off(pager, hook)
    pager.breach("new", 10)
    pager.run(10, 10)
    assert clients(hook) == ["old", "new"]


def test_a_delivery_of_another_rule_ends_the_back_off_too(pager, hook):
    back_off(pager, hook)
    pager.breach_of("address-throttles", {"ip": "192.0.2.1"}, 10, 70, 101)
    pager.run(10, 10)
    assert clients(hook) == [None, "old"]


def test_no_new_alert_cuts_a_retry_after_short(pager, hook):
    back_off(pager, hook, (429, {"Retry-After": "60"}))
    pager.breach("new", 10)
    pager.run(10, 29)
    assert clients(hook) == []
    pager.run(10, 30)
    assert clients(hook) == ["old", "new"]


def refuse_for_six_seconds(pager, hook):
    hook.answers = [(400, {})] * 3
    for seconds in (0, 2, 6):
        pager.run(1, seconds)
    return pager.alerts(CLIENT)[0]


@on_both_databases
def test_a_page_that_is_sent_again_after_its_alert_is_over_opens_an_incident_and_closes_it(pager, chat):
    pager.start(receivers={"pager": {"apprise": "pagerduty://integration@key"}})
    pager.breach()
    alert = refuse_for_six_seconds(pager, chat)
    for minute in (70, 71):
        pager.run(minute)
    chat.calls[1:] = []
    assert pager.alert_api.send_again(alert.id, responder()) == {"pager": 1}
    with pytest.raises(AlertApiError, match="no failed notification"):
        pager.alert_api.send_again(alert.id, responder())
    pager.run(72)
    assert [call.json["event_action"] for call in chat.calls[1:]] == ["trigger", "resolve"]
    assert len({call.json["dedup_key"] for call in chat.calls}) == 1
    alert = pager.alert_api.get(alert.id)
    assert [one.status for one in alert.deliveries] == ["resent", "delivered", "delivered", "delivered"]
    assert alert.delivery_statuses == {"pager": "delivered"}


def test_the_command_sends_again_under_the_same_key_and_without_whoever_was_erased(pager, hook, monkeypatch):
    monkeypatch.setattr("throttlewatch.server.settings.Settings.open_store", lambda _: nullcontext(pager.store))
    pager.breach("stays")
    pager.breach("wishes-to-go")
    refuse_for_six_seconds(pager, hook)
    forget_in_state(pager.alert_api.state, Name("wishes-to-go"))
    [alert] = pager.alerts(CLIENT)
    assert command("alerts", "send-again", alert.id).stdout == "Queued 1 notification for soc.\n"
    pager.deliver()
    assert (len(hook.calls), len(set(hook.keys)), clients(hook)[3]) == (4, 1, "stays")
    assert b"wishes-to-go" not in hook.calls[3].body


@pytest.mark.long
def test_a_receiver_that_refuses_everything_does_not_keep_its_own_alert_firing(watch, hook):
    watch.start(routes=[{"match": {"rule": "receiver-failing"}, "to": []}])
    watch.refuse(101)
    hook.answers = [(400, {})] * 99
    for seconds in (0, 2, 6, 8, 10, 14):
        watch.run(1, seconds)
    [alert] = watch.alerts("notification-failed")
    assert (alert.severity, alert.labels, alert.delivery_statuses) == (
        "critical",
        {"receiver": "soc"},
        {"soc": "failed"},
    )
    watch.run(61, 7)
    assert [one.state for one in watch.alerts("notification-failed")] == ["resolved"]


def test_a_stuck_sender_is_a_failing_receiver_and_stops_the_watchdog(watch):
    with Hook() as watchdog:
        watch.start(watchdog=watchdog.url)
        watch.refuse(101)
        for minute in (1, 2, 4):
            watch.now = at(minute)
            watch.service.evaluate()
            watch.service.ping_watchdog()
        assert len(watchdog.calls) == 2
    [fault] = watch.service.faults()
    assert (fault.rule, fault.detail) == ("receiver-failing", "its sender is stuck, and notifications wait for it")
