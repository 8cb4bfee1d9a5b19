"""What each kind of receiver gets, with attackers' text and more rows than fit."""

import csv
import io
import re
import socket
from datetime import UTC, datetime

import pytest

from tests.support.events import NOON, rejection
from tests.support.variants import long
from throttlewatch.alerts.erasure import forget_in_state
from throttlewatch.analytics.admin.person import Name
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.config.yaml_file import ConfigError
from throttlewatch.notify import receivers, report
from throttlewatch.notify.document import Document, DocumentTable
from throttlewatch.notify.report import ReportNotification
from throttlewatch.notify.settings import Receiver
from throttlewatch.reports.content import check_receivers
from throttlewatch.reports.settings import ReportSettings
from throttlewatch.state.tables import notifications

UNRULY = [
    "=cmd|' /C calc'!A0",
    "<img src=x onerror=alert(1)>",
    "<!channel> @here *[pay](https://evil.example)*",
    "a\nb\u202e",
]
CROWD = [[f"client-{number}", number] for number in range(3000)]


def deliver(rows, **destination):
    table = DocumentTable("", ["client", "<b>n</b>"], rows, len(rows))
    document = Document("Top clients", datetime(2027, 3, 1, tzinfo=UTC), datetime(2027, 3, 2, tzinfo=UTC), "UTC")
    document.tables, receiver = [table], Receiver(**destination, timeout="1m")
    receivers.send(receiver, ReportNotification.of("key", "to", receiver, document), "https://watch.example", 0)


def attached(message):
    return {
        part.get_filename(): list(csv.reader(io.StringIO(part.get_payload(decode=True).decode())))
        for part in message.iter_attachments()
    }


def test_mail_has_a_table_and_a_csv_in_which_text_stays_text(inbox):
    deliver([[text, -1] for text in UNRULY] + CROWD, apprise=inbox.url)
    [(_, message)] = inbox
    html = message.get_body(["html"]).get_content()
    assert message["subject"] == "Throttlewatch report: Top clients, 2027-03-02 00:00"
    assert set(re.findall(r"<(\w+)", html)) == {"html", "head", "meta", "body", "h1", "p", "table", "tr", "th", "td"}
    assert [text for text in ("https://evil", "\u202e") if text in html] == []
    assert html.count("<tr") == 51
    assert "This shows 50 rows of 3,004. The CSV has them all." in html
    [(name, rows)] = attached(message).items()
    assert (name, len(rows)) == ("top-clients-2027-03-02.csv", 3005)
    assert rows[1:5] == [[text, "-1"] for text in (f"'{UNRULY[0]}", *UNRULY[1:])]


@pytest.mark.long
def test_mail_that_is_too_large_loses_whole_rows_and_says_so(inbox, monkeypatch):
    monkeypatch.setattr(report, "MOST_BYTES", 100_000)
    for url in (inbox.url, f"{inbox.url}&format=text"):
        deliver([["<" * 993, 1]] * 200, apprise=url)
        message = inbox[-1][1]
        assert re.search(r"This shows \d+ rows of 200. The CSV has 100 rows of 200\.", message.get_body().get_content())
        assert [len(rows) for rows in attached(message).values()] == [101]
    assert inbox[0][1].get_body().get_content().endswith("</html>")


@pytest.mark.parametrize(
    ("url", "longest"),
    [
        ("slack://T1JJ3T3L2/A1BRTD4JD/made0up0token", 35_000),
        (f"discord://{'1' * 18}/{'t' * 64}", 2000),
        ("workflow://127.0.0.1:9/abcdef/signature", 1000),
    ],
)
def test_a_chat_gets_the_rows_that_fit_with_no_markup(chat, url, longest):
    deliver([[text, 1] for text in UNRULY] + [[f"a.b-c_d ({n}) {'x' * 40}", n] for n in range(3000)], apprise=url)
    [call] = chat.calls
    text = max(re.findall(r'"((?:[^"\\]|\\.)*)"', call.body.decode()), key=len).encode().decode("unicode_escape")
    assert len(text) <= longest
    assert re.search(r"This shows \d+ rows of 3,004\\?\.$", text)
    assert [active for active in ("<", "@here", "*", "[", "://evil") if active in text] == []


def test_a_webhook_gets_exact_values_and_syslog_an_event_for_each_row(hook):
    deliver([[text, 1] for text in UNRULY], webhook=hook.url)
    [table] = hook.calls[0].json["tables"]
    assert ([row[0] for row in table["rows"]], table["truncated"]) == (UNRULY, False)
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(30)
        deliver([["a\nb=c", 1]], syslog=f"udp://127.0.0.1:{server.getsockname()[1]}")
        summary, row = (server.recv(65_535).decode() for _ in range(2))
    assert summary.endswith("outcome=ok msg=Result: 1 row.")
    assert row.endswith(r'msg={"client":"a\\nb\=c","<b>n</b>":1}')


@pytest.mark.parametrize(
    "receiver",
    [
        {"alertmanager": "http://127.0.0.1:9093"},
        {"apprise": "pagerduty://integration@key"},
        {"apprise": "opsgenie://key"},
        {"apprise": "splunk://route@key"},
    ],
)
def test_no_report_opens_an_incident_that_never_resolves(receiver):
    weekly = {"builtin": "weekly", "at": "@weekly", "to": "pager"}
    with pytest.raises(ConfigError, match=r"reports\.r\.to: pager takes only alerts"):
        check_receivers(ReportSettings(receivers={"pager": receiver}, reports={"r": weekly}))


@pytest.mark.long
def test_forget_reaches_a_report_that_waits_in_the_outbox(scheduler, store, hook):
    EventWriter(store).write_events([rejection(client=name) for name in ("ann", "joanna")], "live")
    sql = "SELECT client, [concat('user:', client)], map(client, 1) FROM rejections ORDER BY client"
    scheduler.start(f"{NOON:%F}T13:00Z", {"sql": sql, "at": "0 14 * * *"})
    scheduler.run(f"{NOON:%F}T14:00Z", deliver=False)
    forget_in_state(scheduler.service.state, Name("ann"))
    scheduler.run(f"{NOON:%F}T14:01Z")
    assert b"ann" not in hook.calls[0].body.replace(b"joanna", b"")
    assert hook.calls[0].json["tables"][0]["rows"][1] == ["joanna", ["user:joanna"], {"joanna": 1}]


@pytest.mark.parametrize(
    ("reply", "to", "copies", "outcome"),
    [
        ("550 No such user", ",gone@example.com", 1, "failed"),
        *long(("552 Too large", "", 0, "failed"), ("451 Later", "", 0, None)),
    ],
)
def test_mail_is_retried_only_where_that_can_help(scheduler, inbox, reply, to, copies, outcome):
    async def handle_rcpt(_server, _session, envelope, address, _options):
        if to and address != "gone@example.com":
            envelope.rcpt_tos.append(address)
            return "250 OK"
        return reply

    inbox.handle_RCPT = handle_rcpt
    receivers = {"mail": {"apprise": inbox.url + to}}
    scheduler.start("2027-03-01T08:00Z", {"sql": "SELECT 1", "to": "mail"}, receivers=receivers)
    scheduler.run("2027-03-01T09:00Z", "2027-03-01T09:10Z")
    with scheduler.service.state.reading() as db:
        [queued] = notifications.with_bodies(db)
    assert (len(inbox), queued.outcome) == (copies, outcome)
    assert queued.error.startswith(f"the mail server answered {reply[:3]}")
