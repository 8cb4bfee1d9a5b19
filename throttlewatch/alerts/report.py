"""The incident report of an alert, in Markdown."""

import ipaddress
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from throttlewatch.alerts.api import HISTORY_ORIGINS, AlertApi
from throttlewatch.alerts.paging.messages import alert_link
from throttlewatch.alerts.records import Alert
from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.queries.incident import Breakdown, Evidence
from throttlewatch.state.database import Transaction
from throttlewatch.state.people_records import AuditEntry
from throttlewatch.state.tables import audit, silences
from throttlewatch.text import printable

LISTED = 25
_BAR = r"\|"
_AFTERMATH = timedelta(hours=1)
_CALLER_LABELS = ("client", "ip", "user", "target")
_SUMS = {"refused": "Refused", "log_only": "Log-only", "failed": "Failed", "succeeded": "Succeeded"}
_LISTS = {
    "Callers": [
        ("rejections", "client", "Client", "Refusals by client"),
        ("rejections", "ip", "Address", "Refusals by address"),
        ("attempts", "ip", "Address", "Login attempts by address"),
    ],
    "Accounts": [
        ("attempts", "target", "Account", "Login attempts by account"),
        ("rejections", "target", "Account", "Refusals by targeted account"),
        ("rejections", "user", "User", "Refusals by signed-in user"),
    ],
    "Endpoints": [("rejections", "endpoint", "Endpoint", "Refusals by endpoint")],
}

Moment = tuple[datetime, str]


@dataclass
class _Findings:
    blocks: list[str]
    moments: list[Moment]
    callers: set[str]


def incident_report(alert_api: AlertApi, store: EventStore, alert: Alert, public_url: str, now: datetime) -> str:
    """Whatever a caller or a user wrote is in a code span, where no Markdown, HTML, link or mention acts."""
    rule = alert_api.rule_of(alert)
    start = alert.fired_at - timedelta(milliseconds=rule.window if rule else 0)
    end = alert.resolved_at or max(now, alert.fired_at)
    found = _Findings([], [], set())
    try:
        found = found if rule and not rule.reads_events else _findings(store, alert, start, end)
    except StoreError as error:
        found.blocks = ["## Callers", f"Callers and accounts are missing from this report: {_code(str(error))}"]
    found.callers |= {alert.labels[name] for name in _CALLER_LABELS if name in alert.labels}
    with alert_api.state.reading() as db:
        actions = _actions(db, alert, found.callers, end)
    facts = {
        "About": _labels(alert.labels),
        "What happened": _prose(alert.summary),
        "Rule": rule and _prose(rule.condition),
        "Severity": alert.severity,
        "Fired": _time(alert.fired_at),
        "Resolved": _time(alert.resolved_at) if alert.resolved_at else "not yet",
        "Alert": f"<{alert_link(alert, public_url)}>",
    }
    moments = sorted([*found.moments, *_moments(alert), *((one.at, _sentence(one)) for one in actions)], key=_when)
    blocks = [
        f"# Incident report: {_prose(alert.rule)}",
        "\n".join(f"- **{name}:** {value}" for name, value in facts.items() if value),
        f"Written {_time(now)}. Times are in UTC.",
        "## Timeline",
        _table(["Time", "What"], ([_time(at), what] for at, what in moments)),
        *found.blocks,
        "## Notifications",
        _notifications(alert),
        "## Who did what",
        _table(["Time", "What", "Role", "Known by"], map(_action_row, actions)) if actions else "Nothing is on record.",
    ]
    return "\n\n".join(blocks) + "\n"


def _findings(store: EventStore, alert: Alert, start: datetime, end: datetime) -> _Findings:
    origins = HISTORY_ORIGINS if alert.history else ["live"]
    tables = {name: Evidence(store, name, alert.labels, origins, start, end) for name in ("rejections", "attempts")}
    # Attempts that cannot be narrowed to this alert's labels would be other people's.
    if set(tables["attempts"].ignored) - set(tables["rejections"].ignored):
        del tables["attempts"]
    totals = {name: total for name, evidence in tables.items() if (total := evidence.total())["rows"]}
    found = _Findings([], [], set())
    scope = f"These are the stored rows from {_time(start)} to {_time(end)} that have the alert's labels"
    if ignored := tables["rejections"].ignored:
        scope += f", apart from {', '.join(map(_code, ignored))}, which no column holds"
    found.blocks += ["## Totals", f"{scope}."]
    lines = []
    for name, total in totals.items():
        noun = "refusal" if name == "rejections" else "login attempt"
        found.moments += [(total["first"], f"First {noun}"), (total["last"], f"Last {noun}")]
        sums = ", ".join(f"{total[key]:,} {title.lower()}" for key, title in _SUMS.items() if key in total)
        lines.append(f"- {noun.capitalize()}s: {sums}")
    found.blocks.append("\n".join(lines) or "There are none.")
    for heading, lists in _LISTS.items():
        blocks = []
        for table, column, noun, title in lists:
            if table in totals and (breakdown := tables[table].by(column, LISTED)).rows:
                blocks += [f"### {title}", *_breakdown(breakdown, noun)]
                found.callers |= {row["name"] for row in breakdown.rows if column in _CALLER_LABELS}
        found.blocks += [f"## {heading}", *(blocks or ["No stored row names one."])]
    return found


def _breakdown(breakdown: Breakdown, noun: str) -> Iterator[str]:
    sums = [key for key in _SUMS if key in breakdown.rows[0]]

    def cells(row: dict[str, Any]) -> list[str]:
        return [_code(row["name"]), *(f"{row[key]:,}" for key in sums), _time(row["first"]), _time(row["last"])]

    yield _table([noun, *(_SUMS[key] for key in sums), "First", "Last"], map(cells, breakdown.rows))
    if breakdown.count > len(breakdown.rows):
        yield f"These are the first {len(breakdown.rows)} of {breakdown.count:,}."


def _actions(db: Transaction, alert: Alert, callers: set[str], end: datetime) -> list[AuditEntry]:
    """What was done from the alert, the silences that covered it, and what was done about its callers meanwhile."""
    covering = [
        silence.id
        for silence in silences.everything(db)
        if silence.covers(alert.all_labels) and silence.created_at <= end and silence.expires_at >= alert.fired_at
    ]
    about_callers = [
        entry.subject
        for entry in audit.in_effect(db, alert.fired_at, end + _AFTERMATH)
        if entry.action not in ("acknowledge", "unacknowledge", "send-again", "silence", "expire")
        and any(_is_among(entry.labels[name], callers) for name in _CALLER_LABELS if name in entry.labels)
    ]
    own = audit.of_alerts(db, [alert.id])
    subjects = {*covering, *about_callers, *(entry.subject for entry in own)} - {""}
    entries = {entry.id: entry for entry in [*audit.of_subjects(db, subjects), *own]}
    return sorted(entries.values(), key=lambda entry: entry.at)


def _is_among(value: str, callers: set[str]) -> bool:
    """A network stands for its addresses."""
    for caller in callers:
        with suppress(ValueError):
            if caller == value or ipaddress.ip_network(caller).overlaps(ipaddress.ip_network(value)):
                return True
    return False


def _moments(alert: Alert) -> Iterator[Moment]:
    late = " (reported late)" if alert.late else ""
    yield alert.fired_at, "The alert would have fired" if alert.history else f"The alert fired{late}"
    if alert.resolved_at:
        yield alert.resolved_at, "The alert resolved"
    for sent in alert.deliveries:
        if sent.delivered_at and sent.notice != "reminder":
            yield sent.delivered_at, f"{_code(sent.receiver)} got the {sent.notice} notification"


def _notifications(alert: Alert) -> str:
    rows = [
        [
            _time(sent.queued_at),
            _code(sent.receiver),
            sent.notice,
            f"delivered {_time(sent.delivered_at)}" if sent.delivered_at else sent.status,
            f"{sent.attempts:,}",
            _code(error)
            if (error := sent.error or next((a.error for a in sent.attempt_log[::-1] if a.error), ""))
            else "",
        ]
        for sent in sorted(alert.deliveries, key=lambda sent: sent.queued_at)
    ]
    if not rows:
        return alert.why_not_sent or "None was sent."
    return _table(["Queued", "Receiver", "Notification", "Outcome", "Attempts", "Last error"], rows)


def _action_row(entry: AuditEntry) -> list[str]:
    return [_time(entry.at), _sentence(entry), entry.actor.role or "", entry.actor.via]


def _sentence(entry: AuditEntry) -> str:
    claim = entry.actor.claimed_name and f"(as {_code(entry.actor.claimed_name)})"
    about = "" if entry.subject == entry.alert else _labels(entry.labels)
    until = f"until {_time(entry.until)}" if entry.until else ""
    words = [
        _code(entry.actor.name),
        claim,
        _prose(entry.summary),
        about,
        until,
    ]
    return " ".join(filter(None, words)) + (f": {_code(entry.detail)}" if entry.detail else "")


def _when(moment: Moment) -> datetime:
    return moment[0]


def _time(time: datetime) -> str:
    return f"{time:%F %T}"


def _labels(labels: dict[str, str]) -> str:
    return ", ".join(_code(f"{name}={value}") for name, value in labels.items())


def _code(text: str) -> str:
    """Its fence is longer than any run of backticks inside. Renderers disagree about a backslash before a bar."""
    text = re.sub(r"\\(?=\|)", r"\\x5c", printable(text))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if len(fence) > 1 or text != text.strip() or text.endswith("\\") else ""
    return f"{fence}{pad}{text}{pad}{fence}"


def _prose(text: str) -> str:
    """Our own sentences stay plain. One that quotes anything that could act is set as code."""
    return text if re.fullmatch(r"(?:[^\W_]|[ ,;%'()-]|[.:](?![^\d ]))*", text) else _code(text)


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["--:" if column in (*_SUMS.values(), "Attempts") else "---" for column in columns]
    return "\n".join(f"| {' | '.join(cell.replace('|', _BAR) for cell in row)} |" for row in (columns, rule, *rows))
