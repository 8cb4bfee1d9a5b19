"""A notification about alerts, and the forms in which receivers take it."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import quote, urlencode

import msgspec

from throttlewatch.alerts.paging import holding
from throttlewatch.alerts.paging.planning import worst_first
from throttlewatch.alerts.records import Alert, as_alert
from throttlewatch.health.checks import CHECKS
from throttlewatch.notify.markup import escape_markup
from throttlewatch.notify.notification import CefEvent, Message, Notification, Revision
from throttlewatch.notify.settings import Receiver
from throttlewatch.state.database import Transaction
from throttlewatch.state.records import NotificationKind, StoredAlert, StoredNotification
from throttlewatch.state.tables import alerts, notifications
from throttlewatch.times import iso, to_milliseconds

LISTED_ALERTS, LISTED_IN_TEXT = 50, 10
ALERTMANAGER_EXPIRY = timedelta(minutes=10)
_TOP_NAMES = {"client": "clients", "ip": "addresses", "endpoint": "endpoints", "target": "accounts"}
_CALLER_PAGES = {"client": "caller", "ip": "caller", "target": "events"}
_COUNTERS = ("service", "policy")
TIME = "%Y-%m-%d %H:%M:%S UTC"
_MARGIN = timedelta(minutes=15)
_NOT_ENDED = "0001-01-01T00:00:00Z"


class AlertNotification(Notification, tag="alerts", dict=True):
    """About one rule. `alerts` are the worst of `total`."""

    rule: str
    description: str
    kind: NotificationKind
    alerts: list[Alert]
    total: int
    thread: str = msgspec.field(name="incident")
    late: bool = False

    @property
    def status(self) -> str:
        return "resolved" if self.kind == "resolved" else "firing"

    @property
    def severity(self) -> str:
        return self.alerts[0].severity

    def stored(self, now_ms: int) -> StoredNotification:
        return StoredNotification(
            0, self.receiver, self.rule, self.kind, now_ms, self.key, self.thread, self.total, self.late
        )

    def revision(self, db: Transaction, queued: StoredNotification, receiver: Receiver, now_ms: int) -> Revision | None:
        if held := holding.to_hold(db, queued, receiver, now_ms):
            return lambda db: self._hold(db, queued, held, receiver, now_ms)
        if holding.skips_end(db, queued, receiver):
            return lambda db: notifications.finish(db, queued.id, "skipped", queued.attempts, now_ms)
        return None

    def _hold(
        self, db: Transaction, queued: StoredNotification, held: list[str], receiver: Receiver, now_ms: int
    ) -> None:
        """Planning takes these alerts for unsent, and queues them again if they outlast the silence."""
        notifications.hold(db, queued.id, held)
        if rest := worst_first(alerts.with_ids(db, notifications.alert_ids(db, queued.id))):
            self.alerts, self.total = listed(rest, receiver), len(rest)
            notifications.rewrite(db, queued.id, msgspec.json.encode(self))
        else:
            notifications.finish(db, queued.id, "held", queued.attempts, now_ms)

    def prepare(self, db: Transaction, queued: StoredNotification) -> None:
        """PagerDuty does not page again under a key that is acknowledged, so each page of a thread has its own."""
        pages = notifications.pages(db, queued) if self.thread else []
        keys = [self.thread, *(one.idempotency_key.replace("-", "")[:12] for one in pages if one.outcome != "held")]
        self.pagerduty_ids = list(dict.fromkeys(keys)) if self.kind == "resolved" else keys[-1:]

    def message(self, public_url: str) -> Message:
        return self._message(self._title(), self._text(public_url), self.severity)

    def _message(self, title: str, text: str, severity: str) -> Message:
        keys = [f"{self.rule}/{id}".rstrip("/") for id in vars(self).get("pagerduty_ids", [self.thread])]
        return Message(title, text, "resolved" if self.kind == "resolved" else severity, keys)

    @property
    def headline(self) -> str:
        return "STILL FIRING" if self.kind == "reminder" else self.kind.upper()

    def _title(self) -> str:
        what = subject(self.alerts[0]) if self.total == 1 else f"{self.total:,} alerts"
        return f"{self.headline} ({self.severity}) {self.rule}" + (f": {what}" if what else "")

    def _text(self, public_url: str) -> str:
        """For people. The links come early, because some services cut a long message short."""
        worst, *others = self.alerts[:LISTED_IN_TEXT]
        lines = [
            f"Worst: {subject(worst)}" if self.total > 1 else "",
            "This is over. It was:" if self.kind == "resolved" else "",
            self.description,
            f"{worst.summary}.",
            f"{_since(self, worst)}.",
            blocks(worst),
            f"Alert: {alert_link(worst, public_url)}",
            f"Runbook: {worst.runbook}" if worst.runbook else "",
            *(f"Top {name}: {values}" for name, values in tops(worst).items()),
            f"From: {locations}" if (locations := locations_of(worst)) else "",
            f"Counted by: {counters}" if (counters := _counters(worst)) else "",
            f"Dashboard: {moment_link(worst, public_url)}",
            *(f"Also {subject(alert)}: {alert.summary}. {blocks(alert)}".rstrip() for alert in others),
        ]
        if self.total > 1:
            lines.append(f"All {self.total:,}: {public_url.rstrip('/')}/alerts")
        if not worst.resolved_at:
            lines.append(f"Acknowledge or silence it on its page, or run: throttlewatch alerts acknowledge {worst.id}")
        return "\n".join(filter(None, lines))

    def webhook(self, public_url: str) -> dict[str, Any]:
        """Version 4 of Alertmanager's webhook payload."""
        entries = [
            {"status": self.status, **_entry(self, alert, public_url, _NOT_ENDED), "fingerprint": alert.id}
            for alert in self.alerts
        ]
        labels = [entry["labels"] for entry in entries]
        common = {name: value for name, value in labels[0].items() if all(one.get(name) == value for one in labels)}
        return {
            "version": "4",
            "groupKey": f'{{}}:{{alertname="{self.rule}"}}',
            "truncatedAlerts": self.total - len(entries),
            "status": self.status,
            "receiver": self.receiver,
            "groupLabels": {"alertname": self.rule},
            "commonLabels": common,
            "commonAnnotations": {
                "title": self._title(),
                "text": self._text(public_url),
                "total": str(self.total),
            },
            "externalURL": public_url,
            "alerts": entries,
        }

    def alertmanager(self, public_url: str, now: datetime) -> list[dict[str, Any]]:
        return [_entry(self, alert, public_url, iso(now + ALERTMANAGER_EXPIRY)) for alert in self.alerts]

    def cef(self, public_url: str) -> list[CefEvent]:
        events = []
        for alert in self.alerts:
            address = alert.labels.get("ip", "")
            custom = {"client": alert.labels.get("client"), "labels": subject(alert), "key": self.key}
            custom |= {f"top {name}": values for name, values in tops(alert).items()}
            fields = {
                "externalId": alert.id,
                "act": self.kind,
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
                "cat": alert.incident and alert.cause,
                "flexString1Label": alert.incident and "incident",
                "flexString1": alert.incident,
                "flexString2Label": alert.incident and "incident link",
                "flexString2": incident_link(alert.incident, public_url),
                "msg": f"{alert.summary}. {_since(self, alert)}. {blocks(alert)}".rstrip(),
            }
            for number, (name, value) in zip(range(1, 7), custom.items(), strict=False):  # CEF has six.
                fields |= {f"cs{number}Label": name, f"cs{number}": value} if value else {}
            events.append(CefEvent(self.rule, f"{self.rule} {self.status}", self.severity, fields))
        return events


def listed(group: Sequence[StoredAlert], receiver: Receiver) -> list[Alert]:
    """The first of the group, or all for a receiver that keeps alerts one by one."""
    return [as_alert(alert) for alert in (group if receiver.alertmanager or receiver.syslog else group[:LISTED_ALERTS])]


def subject(alert: Alert) -> str:
    return ", ".join(f"{name}={escape_markup(value)}" for name, value in alert.labels.items())


def alert_link(alert: Alert, public_url: str) -> str:
    return f"{public_url.rstrip('/')}/alerts/{alert.id}"


def incident_link(incident_id: str, public_url: str) -> str:
    """Empty for an alert that an earlier release queued."""
    return incident_id and f"{public_url.rstrip('/')}/incidents/{incident_id}"


def moment_link(alert: Alert, public_url: str) -> str:
    """The dashboard around the time of an alert, showing its caller, its account or its policy; or Health."""
    if alert.rule in CHECKS:
        return f"{public_url.rstrip('/')}/health"
    start, end = (time.replace(microsecond=0) for time in (alert.fired_at, alert.resolved_at or alert.fired_at))
    period = {"from": iso(start - 4 * _MARGIN), "to": iso(end + _MARGIN)}
    named = {name: value for name, value in alert.labels.items() if value}
    caller = next(({name: named[name]} for name in _CALLER_PAGES if name in named), {})
    scope = {name: named[name] for name in ("service", "policy", "endpoint") if name in named}
    query = urlencode(period | (caller or scope), safe=":", quote_via=quote)
    return f"{public_url.rstrip('/')}/{_CALLER_PAGES[next(iter(caller))] if caller else ''}?{query}"


def _since(notification: AlertNotification, alert: Alert) -> str:
    ended = f" until {alert.resolved_at:{TIME}}" if alert.resolved_at else ""
    late = " (reported late)" if alert.late and notification.kind == "firing" else ""
    return f"{'From' if ended else 'Since'} {alert.fired_at:{TIME}}{ended}{late}"


def tops(alert: Alert) -> dict[str, str]:
    return {
        name: ", ".join(f"{escape_markup(value, 60)} ({count:,})" for value, count in alert.top[field])
        for field, name in _TOP_NAMES.items()
        if field in alert.top and field not in alert.labels
    }


def locations_of(alert: Alert) -> str:
    """The countries and autonomous systems behind an alert. Empty without `geoip`."""
    places = (alert.top[field][:3] for field in ("country", "asn") if alert.top.get(field))
    return "; ".join(", ".join(f"{escape_markup(value, 60)} ({count:,})" for value, count in top) for top in places)


def _counters(alert: Alert) -> str:
    """The services and policies behind an alert whose labels do not say."""
    return "; ".join(
        f"{field} {', '.join(escape_markup(value, 60) for value, _ in alert.top[field])}"
        for field in _COUNTERS
        if alert.top.get(field) and field not in alert.labels
    )


def blocks(alert: Alert) -> str:
    return " ".join(alert.blocks_in_words(escape_markup, 3))


def _entry(notification: AlertNotification, alert: Alert, public_url: str, ends_at: str) -> dict[str, Any]:
    annotations = {
        "summary": alert.summary,
        "description": notification.description,
        "value": f"{alert.value:.12g}",
        "threshold": f"{alert.threshold:.12g}",
        "late": "true" if alert.late else "",
        "runbook_url": alert.runbook,
        "blocks": blocks(alert),
        "locations": locations_of(alert),
        "dashboard_url": moment_link(alert, public_url),
        "incident_id": alert.incident,
        "incident_cause": alert.incident and alert.cause,
        "incident_url": incident_link(alert.incident, public_url),
        **{f"top_{name}": values for name, values in tops(alert).items()},
    }
    return {
        "labels": alert.labels | {"alertname": alert.rule, "severity": alert.severity},
        "annotations": {name: value for name, value in annotations.items() if value},
        "startsAt": iso(alert.fired_at),
        "endsAt": iso(alert.resolved_at) if notification.kind == "resolved" and alert.resolved_at else ends_at,
        "generatorURL": alert_link(alert, public_url),
    }
