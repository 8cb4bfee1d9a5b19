"""Puts notifications into the state database, where they stay until a sender has dealt with them."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import msgspec

from throttlewatch.alerts.notify import planning
from throttlewatch.alerts.notify.messages import Notification
from throttlewatch.alerts.records import Alert, as_alert
from throttlewatch.alerts.settings import AlertSettings, Receiver
from throttlewatch.events import clip
from throttlewatch.state.database import Transaction
from throttlewatch.state.records import StoredAlert, StoredNotification
from throttlewatch.state.schema import in_batches
from throttlewatch.state.tables import alerts, audit, notifications, silences
from throttlewatch.times import HOUR_MS, to_time

LISTED_ALERTS = 50
AUDIT_QUEUE = "the audit"
"""In place of a rule's name, which has no space."""

_AUDIT_ENTRIES_A_PASS, _LONGEST_AUDIT_DETAIL = 5000, 4096

decode_notification = msgspec.json.Decoder(Notification).decode


class Described(Protocol):
    """What a notification takes from a rule."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...


def enqueue(db: Transaction, settings: AlertSettings, rules: Sequence[Described], now_ms: int) -> None:
    """Queue what is due, in the transaction that stores the news."""
    unsettled = alerts.unsettled(db)
    plan = planning.plan(
        unsettled,
        notifications.latest(db, (alert.episode.id for alert in unsettled)),
        notifications.created_between(db, now_ms - planning.BURST_PERIOD_MS, now_ms),
        silences.in_force(db, to_time(now_ms)),
        settings,
        now_ms,
    )
    alerts.mark_settled(db, plan.settled)
    alerts.mark_not_sent(db, plan.not_sent)
    descriptions = {rule.name: rule.description for rule in rules}
    for key, name, rule, kind, incident, late, group in plan.notifications:
        receiver, alert_ids = settings.receivers[name], [alert.episode.id for alert in group]
        if receiver.alertmanager and kind == "reminder":  # It is refreshed every few minutes.
            notifications.forget_reminders(db, name, alert_ids)
        notification = Notification(
            key, name, rule, descriptions.get(rule, ""), kind, listed(group, receiver), len(group), incident
        )
        add(db, notification, now_ms, alert_ids, late)
    _enqueue_audit(db, settings, now_ms)
    for queued in notifications.pending(db):
        if queued.receiver not in settings.receivers:
            notifications.finish(
                db, queued.id, "failed", queued.attempts, now_ms, "the receiver was removed from the settings"
            )


def _enqueue_audit(db: Transaction, settings: AlertSettings, now_ms: int) -> None:
    """Notifications stay small enough for any receiver, since one that is refused for its size is given up."""
    entries, route = audit.not_yet(db, "routed", _AUDIT_ENTRIES_A_PASS), settings.audit
    audit.mark(db, "routed", entries)
    wanted = [
        replace(entry, detail=clip(entry.detail, _LONGEST_AUDIT_DETAIL))
        for entry in entries
        if entry.action in route.actions or not route.actions
    ]
    for name in dict.fromkeys(route.to):
        for batch in in_batches(wanted, 5 if settings.receivers[name].apprise else 50):
            add(
                db,
                Notification(str(uuid.uuid4()), name, AUDIT_QUEUE, "", "firing", [], len(batch), audit=batch),
                now_ms,
            )


def add(
    db: Transaction, notification: Notification, now_ms: int, alert_ids: Sequence[str] = (), late: bool = False
) -> None:
    """Queue one notification. It is entered in the ledgers of these stored alerts."""
    stored = StoredNotification(
        0,
        notification.receiver,
        notification.rule,
        notification.kind,
        now_ms,
        notification.key,
        notification.incident,
        notification.total,
        late,
    )
    notifications.add(db, stored, msgspec.json.encode(notification), alert_ids)


def listed(group: Sequence[StoredAlert], receiver: Receiver) -> list[Alert]:
    """The first of the group, or all for a receiver that keeps alerts one by one."""
    return [as_alert(alert) for alert in (group if receiver.alertmanager or receiver.syslog else group[:LISTED_ALERTS])]


def failing_receivers(db: Transaction, now_ms: int) -> dict[str, str]:
    """The last error of each receiver that has a notification to retry, or that has taken none since it refused one."""
    given_up = {
        notification.receiver: notification
        for notification in notifications.failed_since(db, now_ms - HOUR_MS)
        if notification.attempts
    }
    unrecovered = [
        notification for notification in given_up.values() if not notifications.delivered_after(db, notification)
    ]
    return {
        notification.receiver: notification.error
        for notification in unrecovered + notifications.pending(db)
        if notification.error
    }
