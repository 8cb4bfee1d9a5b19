"""The incident report."""

import re

import pytest
from markdown_it import MarkdownIt

from tests.support.alerting import Hook, responder
from tests.support.attack import at, attack
from tests.support.commands import command
from tests.support.events import attempt, rejection
from tests.support.people import audited, script
from throttlewatch.state.people_records import AuditEntry
from throttlewatch.state.tables import audit
from throttlewatch.text import printable

MARKUP = [
    "`",
    "`` x ` ",
    "a|b",
    "a\\",
    "<img src=x>",
    "[x](http://example.org)",
    "\n# x",
    "@all *x*",
    "www.example.org",
]


@pytest.fixture
def hook():
    with Hook() as hook:
        yield hook


@pytest.fixture
def site_settings(hook):
    return {
        "receivers": {"soc": {"webhook": hook.url}},
        "routes": [{"match": {"rule": "client-throttles"}, "to": "soc"}, {"to": []}],
    }


def fired(site, events):
    site.write(events)
    site.evaluate()
    return next(alert for alert in site.alert_api.firing() if alert.rule == "client-throttles")


def section(report, heading):
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", report, re.DOTALL | re.MULTILINE)[1]


def test_it_tells_the_timeline_callers_accounts_notifications_and_who_did_what(site, hook):
    logins = [attempt(ts=at(9), client="guesser", ip="203.0.113.7", target="zoe", refunded=True)]
    logins += [attempt(ts=at(n), client="guesser", ip="203.0.113.7", target="account-0") for n in range(3)]
    alert = fired(site, [*attack(), *logins, attempt(ts=at(5), ip="192.0.2.1", target="bystander")])
    hook.answers = [(503, {})]
    for _ in range(2):
        site.deliver("soc")
        site.now += 5
    ann = script(site, "ann", "responder")
    ann.post(f"/api/alerts/{alert.id}/acknowledge", json={"note": "on it"})
    for client in ("guesser", "someone else"):
        ann.post("/api/silences", json={"matchers": {"client": client}, "duration": "1h", "reason": "known"})
    with site.alert_api.state.writing() as db:
        for subject, ip in ("one", "203.0.113.0/24"), ("other", "198.51.100.0/24"):
            audit.add(db, AuditEntry(at(620), responder("bob"), "block", "blocked", subject, labels={"ip": ip}))
        audit.add(db, AuditEntry(at(621), responder("bob"), "reset", "unlocked an account", "two", alert.id))
        audit.add(db, AuditEntry(at(9000), responder("cat"), "end", "ended the block", "one"))
    site.now += 60

    answer = ann.get(f"/api/alerts/{alert.id}/report.md")

    report, day = answer.text, f"{at(0):%F}"
    assert answer.headers["Content-Type"].startswith("text/markdown")
    assert f"| `guesser` | 300 | 0 | 0 | {day} 12:00:00 | {day} 12:09:58 |" in section(report, "Refusals by client")
    assert re.findall(r"`(.*)` \| (\d+) \| (\d+)", section(report, "Login attempts by account")) == [
        ("zoe", "0", "1"),
        ("account-0", "3", "0"),
    ]
    assert section(report, "Refusals by targeted account").count("| 100 | 0 | 0 |") == 3
    assert f"| `soc` | firing | delivered {day} 12:10:05 | 2 | `answered 503` |" in section(report, "Notifications")
    assert re.findall(r":\d\d \| (.*?) \| responder", section(report, "Who did what")) == [
        "`ann` acknowledged the alert: `on it`",
        f"`ann` silenced `client=guesser` until {day} 13:10:10: `known`",
        "`bob` blocked `ip=203.0.113.0/24`",
        "`bob` unlocked an account",
        "`cat` ended the block",
    ]
    timeline = section(report, "Timeline")
    assert (
        timeline.index("First refusal") < timeline.index("alert fired") < timeline.index("got the firing notification")
    )
    assert audited(site, "actor", "summary", "alert", action="export") == [
        ("ann", "exported the incident report", alert.id)
    ]
    assert site.viewer.get(f"/api/alerts/{alert.id}/report.md").status_code == 403
    environment = {"THROTTLEWATCH_CLICKHOUSE": site.store.url}
    printed = command("alerts", "report", alert.id, "--data", site.store.data, env=environment).stdout
    assert section(printed, "Notifications") == section(report, "Notifications")


def test_one_action_on_many_callers_is_one_line_of_the_timeline(site):
    alert = fired(site, attack())
    with site.alert_api.state.writing() as db:
        for name in "abcde":
            audit.add(db, AuditEntry(at(621), responder("bob"), "reset", "unlocked", name, alert.id, {"target": name}))
    report = site.admin.get(f"/api/alerts/{alert.id}/report.md").text
    assert re.findall(r"`bob` unlocked `target=\w`(.*) \|", section(report, "Timeline")) == [
        ", and the same for 4 more"
    ]
    assert section(report, "Who did what").count("`bob` unlocked") == 5


def test_callers_text_stays_text(site):
    client = "".join(MARKUP)
    events = [rejection(ts=at(n), client=client, target=MARKUP[n % len(MARKUP)], endpoint="a\\|b") for n in range(101)]
    alert = fired(site, events)
    site.admin.post(f"/api/alerts/{alert.id}/acknowledge", json={"by": client, "note": client})
    report = site.admin.get(f"/api/alerts/{alert.id}/report.md").text
    parsed = [child for token in MarkdownIt().enable("table").parse(report) for child in token.children or ()]
    code = {token.content for token in parsed if token.type == "code_inline"}
    assert {*map(printable, MARKUP), printable(client), r"a\x5c|b"} <= code
    assert not re.search(r"[`<*@]|example", "".join(token.content for token in parsed if token.type == "text"))
    assert [token.type for token in parsed if token.type in ("link_open", "html_inline", "image")] == ["link_open"]
