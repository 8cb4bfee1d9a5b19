"""Each kind of receiver, against a server on loopback."""

import hmac
import logging
import re
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.alerting import at, responder
from tests.support.services import Process, free_port, require, wait_for
from throttlewatch import ThrottlewatchError
from throttlewatch.alerts.paging import messages
from throttlewatch.alerts.paging.messages import AlertNotification
from throttlewatch.alerts.records import Alert
from throttlewatch.notify.markup import escape_error, escape_markup
from throttlewatch.notify.receivers import DeliveryError, check_receiver, send
from throttlewatch.notify.settings import Receiver

DASHBOARD = "https://throttlewatch.example"
UNRULY = "<!channel> @everyone <at>x</at> *a* [b](https://x.example)\r\nBcc: x@x.example|a=b\\"
ALERT = Alert(
    id="0123456789abcdef",
    rule="client-throttles",
    labels={"client": "acme"},
    severity="warning",
    state="firing",
    fired_at=at(0),
    resolved_at=None,
    summary="150 refusals in 1h; the threshold is 100",
    value=150,
    threshold=100,
    runbook="https://wiki.example/throttles",
    top={
        "client": [("acme", 150)],
        "endpoint": [("/token", 140), ("/users/{id}", 10)],
        "ip": [("2001:db8::1", 150)],
        "service": [("shop", 150)],
        "policy": [("token", 140), ("api", 10)],
    },
)


def notification(kind="firing", incident="", **fields):
    if kind == "resolved":
        fields = {"state": "resolved", "resolved_at": at(65), **fields}
    alert = replace(ALERT, **fields)
    return AlertNotification("key-1", "soc", alert.rule, "One client keeps being refused.", kind, [alert], 1, incident)


def deliver(message, **receiver):
    send(Receiver(**receiver), message, DASHBOARD, round(time.time() * 1000))


def test_a_webhooks_text_says_what_fired_and_when():
    title, text, *_ = notification().message(DASHBOARD)
    assert title == "FIRING (warning) client-throttles: client=acme"
    assert "Top endpoints: /token (140), /users/{id} (10)\nCounted by: service shop; policy token, api\n" in text
    assert "Since 2026-06-01 12:00:00 UTC (reported late)." in notification(late=True).message(DASHBOARD).text
    over = notification("resolved").message(DASHBOARD).text
    assert over.startswith("This is over")
    assert "From 2026-06-01 12:00:00 UTC until 2026-06-01 13:05:00 UTC." in over
    assert "acknowledge" not in over


@pytest.mark.parametrize("escape", [escape_markup, escape_error])
@given(text=st.text() | st.text("<>@&*_`~[]#:/w.|\n\\a=?"))
def test_inert_text_holds_nothing_that_acts(escape, text):
    assert escape(text).isprintable()
    assert not re.search(r"[<>&*`~\[\]#\\]|(?<![A-Za-z0-9])@|://|www\.|\|\||(^|\s)_|=\?", escape(text))


@pytest.mark.parametrize("text", ["@ann.lee", "é@ann.lee", "x@ann", "x@everyone.example", "x@Room.example"])
def test_only_an_email_address_keeps_its_at_sign(text):
    assert escape_markup(text) == text.replace("@", "%40")


@pytest.mark.parametrize(
    "text", ["acme", "ann@example.com", "build_bot-7", "203.0.113.7", "2001:db8:a:b::/64", "/v1/{id}", "Zoë", "顧客"]
)
def test_ordinary_names_are_left_alone(text):
    assert escape_markup(text) == text


def test_a_webhook_is_signed_and_has_its_headers(hook):
    url = hook.url.replace("//", "//ann:pass@")
    deliver(notification(labels={"client": UNRULY}), webhook=url, secret="shared", headers={"X-Team": "soc"})
    [call] = hook.calls
    stamp, digest = re.fullmatch(r"t=(\d+),v1=(\w+)", call.headers["X-Throttlewatch-Signature"]).groups()
    assert digest == hmac.new(b"shared", f"{stamp}.".encode() + call.body, "sha256").hexdigest()
    assert (call.headers["X-Team"], call.headers["Authorization"]) == ("soc", "Basic YW5uOnBhc3M=")
    assert call.json["alerts"][0]["labels"] == {
        "alertname": "client-throttles",
        "client": UNRULY,
        "severity": "warning",
    }
    assert "<" not in str(call.json["commonAnnotations"]) + str(call.json["alerts"][0]["annotations"])


@pytest.mark.parametrize("kind", ["webhook", "alertmanager", "apprise"])
@pytest.mark.parametrize("failure", ["refused", "error", "hang"])
def test_a_failure_gives_away_no_secret(hook, caplog, kind, failure):
    caplog.set_level(logging.DEBUG)
    hook.answers = ["hang" if failure == "hang" else (500, {})]
    port = free_port() if failure == "refused" else hook.server_port
    url = f"{'json' if kind == 'apprise' else 'http'}://user:s3cret@127.0.0.1:{port}/s3cret?token=s3cret"
    with pytest.raises(DeliveryError) as caught:
        deliver(notification(), timeout="0.3s" if failure == "hang" else "1m", **{kind: url})
    assert "s3cret" not in f"{caught.value!r} {caplog.text} {Receiver(**{kind: url})}"
    if kind != "apprise":
        causes = {"refused": "Connection refused", "error": "answered 500", "hang": "no answer in time"}
        assert str(caught.value) == causes[failure]


def test_a_bad_apprise_url_is_refused_without_being_shown(caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(ThrottlewatchError, match=r"^receivers.chat.apprise: Apprise does not accept this URL$"):
        check_receiver("chat", Receiver(apprise="slak://s3cret"))
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize("client", [UNRULY, "=?utf-8?q?=0D=0ABcc:x?="])
def test_email(inbox, client):
    deliver(notification(labels={"client": client}), apprise=inbox.url)
    [(recipients, mail)] = inbox
    assert (recipients, mail["Bcc"]) == (["soc@example.com"], None)
    assert mail["Subject"] == f"FIRING (warning) client-throttles: client={escape_markup(client)}"
    assert "150 refusals in 1h" in mail.get_content()


@pytest.mark.parametrize(
    "url", ["slack://T1JJ3T3L2/A1BRTD4JD/made0up0token", "workflow://127.0.0.1:9/abcdef/signature"]
)
def test_a_client_id_mentions_nobody_in_slack_or_teams(chat, url):
    deliver(notification(labels={"client": UNRULY}), apprise=url)
    assert b"150 refusals in 1h" in chat.calls[0].body
    assert not re.search(rb'<!|@everyone|<at>|"mention"|https://x.example', chat.calls[0].body)


@pytest.mark.parametrize(
    ("query", "incident", "key"),
    [
        ("", "1a2b", "throttlewatch/client-throttles/1a2b"),
        ("?dedup=prod", "1a2b", "prod/throttlewatch/client-throttles/1a2b"),
        ("?dedup=prod", "", "throttlewatch/client-throttles"),  # One that 0.1.0 opened.
    ],
)
def test_a_pagerduty_incident_is_opened_and_closed_under_one_key(chat, query, incident, key):
    for kind in ("firing", "resolved"):
        deliver(notification(kind, incident), apprise=f"pagerduty://integration@key{query}")
    assert [(call.json["event_action"], call.json["dedup_key"]) for call in chat.calls] == [
        ("trigger", key),
        ("resolve", key),
    ]


@pytest.mark.parametrize("url", ["pagerduty://integration@key", "slack://T1JJ3T3L2/A1BRTD4JD/made0up0token"])
def test_an_apprise_service_is_retried_when_it_says_and_given_up_when_it_objects(chat, url):
    for answer, expected in [((429, {"Retry-After": "90"}), (False, 90_000)), ((400, {}), (True, 0))]:
        chat.answers = [answer]
        with pytest.raises(DeliveryError, match=f"^answered {answer[0]}$") as caught:
            deliver(notification(), apprise=url)
        assert (caught.value.permanent, caught.value.retry_after_ms) == expected


@pytest.mark.parametrize(
    ("labels", "link"),
    [
        ({"target": "ann@example.org"}, "/events?{}&target=ann%40example.org"),
        ({"client": "", "policy": "p"}, "/?{}&policy=p"),
    ],
)
def test_the_dashboard_link_leads_to_what_the_alert_is_about(labels, link):
    period = "from=2026-06-01T11:00:00Z&to=2026-06-01T12:15:00Z"
    assert messages.moment_link(replace(ALERT, labels=labels), DASHBOARD) == DASHBOARD + link.format(period)


def test_a_health_alert_links_to_the_health_page():
    alert = replace(ALERT, rule="ingest-stalled", summary="Kafka fails. Next step: check the brokers")
    assert messages.moment_link(alert, DASHBOARD) == f"{DASHBOARD}/health"


def test_a_long_message_is_cut_to_fit_and_keeps_its_link(chat):
    many = notification(labels={"client": "x" * 250})
    many.alerts, many.total = many.alerts * 50, 50
    deliver(many, apprise="pagerduty://integration@key")
    [call] = chat.calls
    assert len(call.json["payload"]["summary"]) <= 1024
    assert f"{DASHBOARD}/alerts/{ALERT.id}" in call.json["payload"]["summary"]


def test_alertmanager_keeps_an_alert_and_forwards_it_in_the_format_of_our_webhook(watch, hook, tmp_path):
    port = free_port()
    (tmp_path / "alertmanager.yml").write_text(
        f"route: {{receiver: soc, group_wait: 0s, group_by: [alertname]}}\n"
        f"receivers: [{{name: soc, webhook_configs: [{{url: '{hook.url}'}}]}}]"
    )
    command = [
        require("prometheus-alertmanager"),
        f"--config.file={tmp_path}/alertmanager.yml",
        f"--storage.path={tmp_path}/alertmanager",
        f"--web.listen-address=127.0.0.1:{port}",
        "--cluster.listen-address=",
    ]
    url = f"http://127.0.0.1:{port}"

    def held():
        return httpx.get(f"{url}/api/v2/alerts", trust_env=False).json()

    now = (datetime.now(UTC) - at(0)).total_seconds() // 60  # Alertmanager has only the real clock.
    with Process(command, tmp_path / "alertmanager.log", port=port):
        watch.start("rules: {}", receivers={"am": {"alertmanager": url}})
        watch.refuse(101, minutes=now - 9, client=UNRULY)
        watch.run(now - 8, beat=True)
        [first] = held()
        assert first["labels"] == {"alertname": "client-throttles", "client": UNRULY, "severity": "warning"}
        theirs = wait_for(hook.messages)[0]
        ours = notification().webhook(DASHBOARD)
        assert (ours.keys(), ours["alerts"][0].keys()) == (theirs.keys(), theirs["alerts"][0].keys())
        assert (ours["version"], ours["groupKey"]) == (theirs["version"], theirs["groupKey"])

        watch.alert_api.acknowledge(watch.alert_api.firing()[0].id, responder())
        watch.run(now - 5, beat=True)
        assert held()[0]["endsAt"] > first["endsAt"]
        watch.start("rules: {client-throttles: {enabled: false}}", receivers={"am": {"alertmanager": url}})
        watch.run(now - 4, beat=True)
        assert held() == []


@pytest.mark.parametrize("scheme", ["udp", "tcp", "tls"])
def test_cef_over_syslog(scheme, certificate):
    def receive():
        if scheme == "udp":
            return server.recv(65_535)
        connection = server.accept()[0]
        if scheme == "tls":
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            connection = context.wrap_socket(connection, server_side=True)
        with connection, connection.makefile("rb") as stream:
            return stream.read()

    with socket.socket(type=socket.SOCK_DGRAM if scheme == "udp" else socket.SOCK_STREAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(30)
        if scheme != "udp":
            server.listen()
        with ThreadPoolExecutor() as pool:
            received = pool.submit(receive)
            labels = {"client": UNRULY, "ip": "203.0.113.7"}
            deliver(notification(labels=labels), syslog=f"{scheme}://127.0.0.1:{server.getsockname()[1]}")
    [line] = received.result().decode().splitlines()
    if scheme == "tls":
        length, line = line.split(" ", 1)
        assert int(length) == len(line)
    header = r"<132>1 \S+Z \S+ throttlewatch - - - CEF:0\|Throttlewatch\|Throttlewatch\|[^|]+\|client-throttles\|"
    assert re.match(header + r"client-throttles firing\|6\|externalId=0123456789abcdef act=firing ", line)
    assert " src=203.0.113.7 " in line
    assert r"(https://x.example)\r\nBcc: x@x.example|a\=b\\ cs2Label=" in line
