"""The report of an incident, or of one of its alerts, in Markdown."""

import ipaddress
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import groupby
from typing import Any

from throttlewatch.alerts.api import AlertApi
from throttlewatch.alerts.incidents.incident import Incident
from throttlewatch.alerts.paging.messages import incident_link
from throttlewatch.alerts.reading import HISTORY_ORIGINS
from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.queries.incident import AlertRows, Breakdown, requests_of
from throttlewatch.state.database import Transaction
from throttlewatch.state.people_records import AuditEntry
from throttlewatch.state.tables import audit
from throttlewatch.text import printable

LISTED = 25
_NAMED_AT_ONCE = 3
_BAR = r"\|"
_AFTERMATH = timedelta(hours=1)
_CALLER_LABELS = ("client", "ip", "user", "target")
_SUMS = {
    "limited": "Limited",
    "blocked": "Blocked",
    "log_only": "Log-only",
    "failed": "Failed",
    "succeeded": "Succeeded",
}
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
    "Endpoints": [
        ("rejections", "endpoint", "Endpoint", "Refusals by endpoint"),
        ("attempts", "endpoint", "Endpoint", "Login attempts by endpoint"),
    ],
}

Moment = tuple[datetime, str]


@dataclass
class _Sections:
    blocks: list[str]
    moments: list[Moment]
    callers: set[str]


def incident_report(alert_api: AlertApi, store: EventStore, incident: Incident, public_url: str, now: datetime) -> str:
    """Whatever a caller or a user wrote is in a code span, where no Markdown, HTML, link or mention acts."""
    alerts = incident.alerts
    rules = {name: alert_api.rule_of(one) for name, one in {one.rule: one for one in alerts}.items()}
    windows = {name: timedelta(milliseconds=rule.reach if rule else 0) for name, rule in rules.items()}
    start = min(one.fired_at - windows[one.rule] for one in alerts)
    end = incident.resolved_at or max(now, alerts[-1].fired_at)
    found = _Sections([], [], set())
    try:
        found = found if incident.cause == "pipeline" else _sections(store, incident, start, end)
    except StoreError as error:
        found.blocks = ["## Callers", f"Callers and accounts are missing from this report: {_code(str(error))}"]
    found.callers |= {one.labels[name] for one in alerts for name in _CALLER_LABELS if name in one.labels}
    with alert_api.state.reading() as db:
        on_callers = _on_callers(db, found.callers, incident.started_at, end)
    actions = sorted(
        {one.id: one for one in [*alert_api.record_of(alerts)[1], *on_callers]}.values(), key=lambda one: one.at
    )
    facts = {
        "What happened": _prose(incident.summary),
        "Affected": incident.affected and _prose(incident.affected),
        "Severity": incident.severity,
        "Started": _time(incident.started_at),
        "Resolved": _time(incident.resolved_at) if incident.resolved_at else "not yet",
        "Incident": f"<{incident_link(incident.id, public_url)}>",
    }
    moments = [*found.moments, *_moments(incident), *_action_moments(actions)]
    listed = (
        [
            _time(one.fired_at),
            _prose(one.rule),
            _labels(one.labels),
            _prose(one.summary),
            _prose(rule.condition if (rule := rules[one.rule]) else ""),
        ]
        for one in alerts[:LISTED]
    )
    blocks = [
        f"# Incident report: {incident.cause}",
        "\n".join(f"- **{name}:** {value}" for name, value in facts.items() if value),
        f"Written {_time(now)}. Times are in UTC.",
        "## Timeline",
        _table(["Time", "What"], ([_time(at), what] for at, what in sorted(moments, key=_when))),
        "## Alerts",
        _table(["Fired", "Rule", "About", "Summary", "Condition"], listed),
        *[f"These are the first {LISTED} of {len(alerts):,}."] * (len(alerts) > LISTED),
        *found.blocks,
        "## Notifications",
        _notifications(incident),
        "## Who did what",
        _table(["Time", "What", "Role", "Known by"], map(_action_row, actions)) if actions else "Nothing is on record.",
    ]
    return "\n\n".join(blocks) + "\n"


def _sections(store: EventStore, incident: Incident, start: datetime, end: datetime) -> _Sections:
    origins, labels = HISTORY_ORIGINS if incident.history else ["live"], [one.labels for one in incident.alerts]
    tables = {name: AlertRows(store, name, labels, origins, start, end) for name in ("rejections", "attempts")}
    # Attempts that cannot be narrowed to these labels would be other people's.
    if set(tables["attempts"].ignored) - set(tables["rejections"].ignored):
        del tables["attempts"]
    totals = {name: total for name, rows in tables.items() if (total := rows.total())["rows"]}
    found = _Sections([], [], set())
    scope = f"These are the stored rows from {_time(start)} to {_time(end)} that have the labels of one of these alerts"
    if ignored := tables["rejections"].ignored:
        scope += f", apart from {', '.join(map(_code, ignored))}, which no column holds"
    found.blocks += ["## Totals", f"{scope}."]
    requests = requests_of(store, labels, origins, start, end)
    lines = [f"- Requests to {_labels(own)}: {count:,}" for own, count in requests]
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


def _on_callers(db: Transaction, callers: set[str], start: datetime, end: datetime) -> list[AuditEntry]:
    """What was done about its callers meanwhile, from whichever page."""
    subjects = {
        entry.subject
        for entry in audit.in_effect(db, start, end + _AFTERMATH)
        if entry.action not in ("acknowledge", "unacknowledge", "send-again", "silence", "expire")
        and any(_is_among(entry.labels[name], callers) for name in _CALLER_LABELS if name in entry.labels)
    }
    return audit.of_subjects(db, subjects)


def _is_among(value: str, callers: set[str]) -> bool:
    """A network stands for its addresses."""
    for caller in callers:
        with suppress(ValueError):
            if caller == value or ipaddress.ip_network(caller).overlaps(ipaddress.ip_network(value)):
                return True
    return False


def _moments(incident: Incident) -> Iterator[Moment]:
    for alert in {one.rule: one for one in reversed(incident.alerts)}.values():
        late = " (reported late)" if alert.late else ""
        yield alert.fired_at, f"The first {_prose(alert.rule)} alert {'would have ' * alert.history}fired{late}"
    if incident.resolved_at:
        yield incident.resolved_at, "The last alert resolved"
    for sent in incident.deliveries:
        if sent.delivered_at and sent.notice != "reminder":
            yield sent.delivered_at, f"{_code(sent.receiver)} got the {sent.notice} notification"


def _action_moments(actions: Sequence[AuditEntry]) -> Iterator[Moment]:
    """One action on many callers is one moment."""
    for _, group in groupby(actions, lambda one: (_time(one.at), one.actor, one.summary, one.detail)):
        if len(alike := list(group)) > _NAMED_AT_ONCE:
            yield alike[0].at, f"{_sentence(alike[0])}, and the same for {len(alike) - 1:,} more"
        else:
            yield from ((one.at, _sentence(one)) for one in alike)


def _notifications(incident: Incident) -> str:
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
        for sent in sorted(incident.deliveries, key=lambda sent: sent.queued_at)
    ]
    if not rows:
        return incident.alerts[0].why_not_sent or "None was sent."
    return _table(["Queued", "Receiver", "Notification", "Outcome", "Attempts", "Last error"], rows)


def _action_row(entry: AuditEntry) -> list[str]:
    return [_time(entry.at), _sentence(entry), entry.actor.role or "", entry.actor.via]


def _sentence(entry: AuditEntry) -> str:
    claim = entry.actor.claimed_name and f"(as {_code(entry.actor.claimed_name)})"
    about = "" if entry.action.endswith("acknowledge") else _labels(entry.labels)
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
