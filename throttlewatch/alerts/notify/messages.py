"""A notification, and the forms in which receivers take it. No I/O."""

import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import cache
from importlib.metadata import version
from typing import Any
from urllib.parse import quote, urlencode

import msgspec

from throttlewatch.alerts.records import Alert
from throttlewatch.health.faults import NEXT_STEP
from throttlewatch.state.people_records import AuditEntry
from throttlewatch.state.records import NotificationKind
from throttlewatch.times import iso, to_milliseconds

LISTED_IN_TEXT = 10
_TOP_NAMES = {"client": "clients", "ip": "addresses", "endpoint": "endpoints", "target": "accounts"}
_CALLER_PAGES = {"client": "offender", "ip": "offender", "target": "events"}
_COUNTERS = ("service", "policy")
_TIME = "%Y-%m-%d %H:%M:%S UTC"
_MARGIN = timedelta(minutes=15)
_NOT_ENDED = "0001-01-01T00:00:00Z"
# Anything that could be read as markup, a mention, an emoji, a link or a mail header's encoded word.
_ACTIVE = re.compile(
    r"""[^\w .,;:/{}()|=+'%?@-]
      | (?<![A-Za-z0-9])@ | @(?=(?i:all|channel|everyone|here|room)) | @(?![\w-]+\.\w)  # An e-mail address stays.
      | (?<![^\W_])_ | _(?![^\W_])
      | :(?=//) | :(?=\w*[g-zG-Z_]\w*:) | (?<=www)\. | \|(?=\|) | =(?=\?)""",
    re.VERBOSE,
)


class Notification(msgspec.Struct):
    """One message to one receiver about one rule. `alerts` are the worst of `total`."""

    key: str
    receiver: str
    rule: str
    description: str
    kind: NotificationKind
    alerts: list[Alert]
    total: int
    incident: str = ""  # For PagerDuty. The notifications of 0.1.0 have none: theirs is the rule's one incident.
    audit: list[AuditEntry] = []  # A notification of the audit has these, and no alerts.

    @property
    def status(self) -> str:
        return "resolved" if self.kind == "resolved" else "firing"

    @property
    def severity(self) -> str:
        return self.alerts[0].severity


def escape_markup(text: str, length: int = 120) -> str:
    """A caller's text on one line, with whatever could act in a chat or a mail written as in a URL."""
    shown = text if len(text) <= length else text[:length]
    safe = _ACTIVE.sub(lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode(errors="replace")), shown)
    return safe if shown == text else f"{safe}..."


def subject(alert: Alert) -> str:
    return ", ".join(f"{name}={escape_markup(value)}" for name, value in alert.labels.items())


def title(notification: Notification) -> str:
    what = subject(notification.alerts[0]) if notification.total == 1 else f"{notification.total:,} alerts"
    state = "STILL FIRING" if notification.kind == "reminder" else notification.kind.upper()
    return f"{state} ({notification.severity}) {notification.rule}" + (f": {what}" if what else "")


def alert_link(alert: Alert, public_url: str) -> str:
    return f"{public_url.rstrip('/')}/alerts/{alert.id}"


def moment_link(alert: Alert, public_url: str) -> str:
    """The dashboard around the time of an alert, showing its offender, its account or its policy; or Health."""
    if NEXT_STEP in alert.summary:
        return f"{public_url.rstrip('/')}/health"
    start, end = (time.replace(microsecond=0) for time in (alert.fired_at, alert.resolved_at or alert.fired_at))
    period = {"from": iso(start - 4 * _MARGIN), "to": iso(end + _MARGIN)}
    named = {name: value for name, value in alert.labels.items() if value}
    caller = next(({name: named[name]} for name in _CALLER_PAGES if name in named), {})
    scope = {name: named[name] for name in ("service", "policy", "endpoint") if name in named}
    query = urlencode(period | (caller or scope), safe=":", quote_via=quote)
    return f"{public_url.rstrip('/')}/{_CALLER_PAGES[next(iter(caller))] if caller else ''}?{query}"


def _since(notification: Notification, alert: Alert) -> str:
    ended = f" until {alert.resolved_at:{_TIME}}" if alert.resolved_at else ""
    late = " (reported late)" if alert.late and notification.kind == "firing" else ""
    return f"{'From' if ended else 'Since'} {alert.fired_at:{_TIME}}{ended}{late}"


def _tops(alert: Alert) -> dict[str, str]:
    return {
        name: ", ".join(f"{escape_markup(value, 60)} ({count:,})" for value, count in alert.top[field])
        for field, name in _TOP_NAMES.items()
        if field in alert.top and field not in alert.labels
    }


def _locations(alert: Alert) -> str:
    """The countries and autonomous systems behind an alert. Empty without `geoip`."""
    tops = (alert.top[field][:3] for field in ("country", "asn") if alert.top.get(field))
    return "; ".join(", ".join(f"{escape_markup(value, 60)} ({count:,})" for value, count in top) for top in tops)


def _counters(alert: Alert) -> str:
    """The services and policies behind an alert whose labels do not say."""
    return "; ".join(
        f"{field} {', '.join(escape_markup(value, 60) for value, _ in alert.top[field])}"
        for field in _COUNTERS
        if alert.top.get(field) and field not in alert.labels
    )


def _blocks(alert: Alert) -> str:
    return " ".join(alert.blocks_in_words(escape_markup, 3))


def text(notification: Notification, public_url: str) -> str:
    """For people. The links come early, because some services cut a long message short."""
    worst, *others = notification.alerts[:LISTED_IN_TEXT]
    lines = [
        f"Worst: {subject(worst)}" if notification.total > 1 else "",
        "This is over. It was:" if notification.kind == "resolved" else "",
        notification.description,
        f"{worst.summary}.",
        f"{_since(notification, worst)}.",
        _blocks(worst),
        f"Alert: {alert_link(worst, public_url)}",
        f"Runbook: {worst.runbook}" if worst.runbook else "",
        *(f"Top {name}: {values}" for name, values in _tops(worst).items()),
        f"From: {locations}" if (locations := _locations(worst)) else "",
        f"Counted by: {counters}" if (counters := _counters(worst)) else "",
        f"Dashboard: {moment_link(worst, public_url)}",
        *(f"Also {subject(alert)}: {alert.summary}. {_blocks(alert)}".rstrip() for alert in others),
    ]
    if notification.total > 1:
        lines.append(f"All {notification.total:,}: {public_url.rstrip('/')}/alerts")
    if not worst.resolved_at:
        lines.append(f"Acknowledge or silence it on its page, or run: throttlewatch alerts acknowledge {worst.id}")
    return "\n".join(filter(None, lines))


def _entry(notification: Notification, alert: Alert, public_url: str, ends_at: str) -> dict[str, Any]:
    annotations = {
        "summary": alert.summary,
        "description": notification.description,
        "value": f"{alert.value:.12g}",
        "threshold": f"{alert.threshold:.12g}",
        "late": "true" if alert.late else "",
        "runbook_url": alert.runbook,
        "blocks": _blocks(alert),
        "locations": _locations(alert),
        "dashboard_url": moment_link(alert, public_url),
        **{f"top_{name}": values for name, values in _tops(alert).items()},
    }
    return {
        "labels": alert.labels | {"alertname": alert.rule, "severity": alert.severity},
        "annotations": {name: value for name, value in annotations.items() if value},
        "startsAt": iso(alert.fired_at),
        "endsAt": iso(alert.resolved_at) if notification.kind == "resolved" and alert.resolved_at else ends_at,
        "generatorURL": alert_link(alert, public_url),
    }


def webhook(notification: Notification, public_url: str) -> dict[str, Any]:
    """Version 4 of Alertmanager's webhook payload."""
    entries = [
        {"status": notification.status, **_entry(notification, alert, public_url, _NOT_ENDED), "fingerprint": alert.id}
        for alert in notification.alerts
    ]
    labels = [entry["labels"] for entry in entries]
    common = {name: value for name, value in labels[0].items() if all(one.get(name) == value for one in labels)}
    return {
        "version": "4",
        "groupKey": f'{{}}:{{alertname="{notification.rule}"}}',
        "truncatedAlerts": notification.total - len(entries),
        "status": notification.status,
        "receiver": notification.receiver,
        "groupLabels": {"alertname": notification.rule},
        "commonLabels": common,
        "commonAnnotations": {
            "title": title(notification),
            "text": text(notification, public_url),
            "total": str(notification.total),
        },
        "externalURL": public_url,
        "alerts": entries,
    }


def alertmanager(notification: Notification, public_url: str, expires_at: datetime) -> list[dict[str, Any]]:
    """The body of `POST /api/v2/alerts`."""
    return [_entry(notification, alert, public_url, iso(expires_at)) for alert in notification.alerts]


def cef(notification: Notification, public_url: str, host: str, now: datetime) -> list[str]:
    """An RFC 5424 syslog message for each alert, holding an event in ArcSight's Common Event Format."""
    lines = []
    for alert in notification.alerts:
        address = alert.labels.get("ip", "")
        custom = {"client": alert.labels.get("client"), "labels": subject(alert), "key": notification.key}
        custom |= {f"top {name}": values for name, values in _tops(alert).items()}
        fields = {
            "externalId": alert.id,
            "act": notification.kind,
            "start": to_milliseconds(alert.fired_at),
            "end": alert.resolved_at and to_milliseconds(alert.resolved_at),
            "c6a2" if ":" in address else "src": address,
            "suser": alert.labels.get("user"),
            "duser": alert.labels.get("target"),
            "cfp1Label": "value",
            "cfp1": f"{alert.value:.12g}",
            "cfp2Label": "threshold",
            "cfp2": f"{alert.threshold:.12g}",
            "request": alert_link(alert, public_url),
            "msg": f"{alert.summary}. {_since(notification, alert)}. {_blocks(alert)}".rstrip(),
        }
        for number, (name, value) in zip(range(1, 7), custom.items(), strict=False):  # CEF has six.
            fields |= {f"cs{number}Label": name, f"cs{number}": value} if value else {}
        lines.append(
            cef_line(
                notification.rule,
                f"{notification.rule} {notification.status}",
                notification.severity,
                fields,
                host,
                now,
            )
        )
    return lines


def cef_line(kind: str, name: str, severity: str, fields: Mapping[str, object], host: str, now: datetime) -> str:
    level, weight = {"info": (6, 3), "warning": (4, 6), "critical": (2, 9)}[severity]
    local0 = 16 * 8
    extension = " ".join(f"{field}={_cef_value(str(value))}" for field, value in fields.items() if value)
    return (
        f"<{local0 + level}>1 {iso(now)} {host} throttlewatch - - - "
        f"CEF:0|Throttlewatch|Throttlewatch|{_version()}|{kind}|{name}|{weight}|{extension}"
    )


@cache
def _version() -> str:
    return version("throttlewatch")


def _cef_value(value: str) -> str:
    escaped = value[:1000].translate({ord("\\"): r"\\", ord("="): r"\=", ord("\n"): r"\n", ord("\r"): r"\r"})
    return "".join(character if character.isprintable() else "?" for character in escaped)
