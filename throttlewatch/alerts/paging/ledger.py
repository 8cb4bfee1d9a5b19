"""What became of each notification, as people and metrics see it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from throttlewatch.alerts.records import Delivery, DeliveryStatus
from throttlewatch.notify.outbox import REFUSED_FOR_MS
from throttlewatch.state.database import Transaction
from throttlewatch.state.records import DeliveryAttempt, Episode, LedgerEntry, StoredNotification
from throttlewatch.state.tables import notifications
from throttlewatch.times import DAY_MS, to_time

NOTIFICATION_FAILED = "notification-failed"


class DeliveryCounts(NamedTuple):
    pending: int
    retrying: int
    given_up_last_day: int


def deliveries(
    db: Transaction, alert_ids: Iterable[str], silenced: Collection[str], with_attempts: bool
) -> dict[str, list[Delivery]]:
    """Each alert's notifications, by receiver and then oldest first. `silenced` are the alerts under a silence."""
    entries = notifications.ledger(db, alert_ids)
    attempts = notifications.attempts(
        db, {one.notification.id for own in entries.values() for one in own if with_attempts}
    )
    obstacles = {
        (notification.receiver, notification.queue): notification
        for notification in notifications.pending(db)
        if notification.error
    }
    found = defaultdict(list)
    for alert_id, own in entries.items():
        for entry in sorted(own, key=lambda entry: entry.notification.receiver):
            obstacle = obstacles.get((entry.notification.receiver, entry.notification.queue))
            found[alert_id].append(_delivery(entry, alert_id in silenced, obstacle, attempts[entry.notification.id]))
    return found


def _delivery(
    entry: LedgerEntry, silenced: bool, obstacle: StoredNotification | None, attempts: list[DeliveryAttempt]
) -> Delivery:
    notification, error = entry.notification, entry.notification.error
    status: DeliveryStatus
    if entry.held or (silenced and not notification.outcome and notification.kind == "firing"):
        status, error = "held", ""
    elif entry.joined and notification.outcome == "delivered":
        status = "grouped"
    elif notification.outcome:
        status = notification.outcome
    elif obstacle and not notification.attempts:
        status, error = "retrying", f"waiting behind an earlier notification: {obstacle.error}"
    else:
        status = "retrying" if notification.attempts else "queued"
    return Delivery(
        receiver=notification.receiver,
        notice=notification.kind,
        status=status,
        attempts=notification.attempts,
        delivered_at=to_time(notification.finished_at_ms or 0) if status == "delivered" else None,
        error=error,
        queued_at=to_time(notification.created_at_ms),
        next_attempt_at=to_time((obstacle or notification).next_attempt_at_ms) if status == "retrying" else None,
        idempotency_key=notification.idempotency_key,
        attempt_log=attempts,
    )


def lately_refused(db: Transaction, now_ms: int) -> list[StoredNotification]:
    """What `notification-failed` is about. Its own are left out, or a broken receiver would keep it firing for ever."""
    refused = notifications.refused(db, since_ms=now_ms - REFUSED_FOR_MS)
    return [one for one in refused if one.queue not in (NOTIFICATION_FAILED, "receiver-failing")]


def to_send_again(db: Transaction, episodes: Sequence[Episode], now_ms: int) -> list[StoredNotification]:
    """The alerts' own notifications that were given up; for `notification-failed`, those that it is about."""
    if all(one.rule != NOTIFICATION_FAILED for one in episodes):
        entries = notifications.ledger(db, (one.id for one in episodes)).values()
        carried = {one.notification.id for own in entries for one in own if not one.held}
        return [one for one in notifications.refused(db) if one.id in carried]
    receivers = {dict(one.labels).get("receiver") for one in episodes if not one.resolved}
    return [one for one in lately_refused(db, now_ms) if one.receiver in receivers]


def delivery_counts(db: Transaction, receivers: Iterable[str], now_ms: int) -> dict[str, DeliveryCounts]:
    """For these receivers, and for any other that has a count."""
    queued = notifications.pending(db)
    pending, retrying = Counter(one.receiver for one in queued), Counter(one.receiver for one in queued if one.error)
    given_up = Counter(one.receiver for one in notifications.failed_since(db, now_ms - DAY_MS))
    names = sorted({*receivers, *pending, *given_up})
    return {name: DeliveryCounts(pending[name], retrying[name], given_up[name]) for name in names}
