"""Notifications stay in the state database until a sender has dealt with them."""

from collections.abc import Collection, Mapping, Sequence

import msgspec

from throttlewatch.notify import report as _report  # noqa: F401  # Whoever reads the outbox must know every kind.
from throttlewatch.notify.notification import Notification, decode_notification
from throttlewatch.notify.settings import Receiver
from throttlewatch.state.database import Transaction
from throttlewatch.state.records import StoredNotification
from throttlewatch.state.tables import alerts, notifications
from throttlewatch.times import HOUR_MS, SECOND_MS, to_milliseconds

REFUSED_FOR_MS = HOUR_MS
"""For how long a notification that was given up counts as a fault."""
_STUCK_AFTER_MS = 30 * SECOND_MS  # Past the receiver's timeout.


def add(db: Transaction, notification: Notification, now_ms: int, alert_ids: Sequence[str] = ()) -> None:
    """Queue it, in the transaction that stores its news. It is entered in the ledgers of these stored alerts."""
    stored = notification.stored(now_ms)
    notifications.hurry(db, stored.receiver, now_ms, stored.queue)  # The receiver may have recovered meanwhile.
    notifications.add(db, stored, msgspec.json.encode(notification), alert_ids)


def send_again(db: Transaction, refused: StoredNotification, now_ms: int) -> None:
    """Queue a copy, under the same key. What has happened to its alerts since then is sent after it."""
    alert_ids = notifications.alert_ids(db, refused.id)
    add(db, decode_notification(notifications.body(db, refused.id)), now_ms, alert_ids)
    notifications.finish(db, refused.id, "resent", refused.attempts, refused.finished_at_ms or now_ms, refused.error)
    alerts.mark_settled(db, alert_ids, False)


def give_up_on_removed(db: Transaction, receivers: Collection[str], now_ms: int) -> None:
    for queued in notifications.pending(db):
        if queued.receiver not in receivers:
            error = "the receiver was removed from the settings"
            notifications.finish(db, queued.id, "failed", queued.attempts, now_ms, error)


def failing_receivers(db: Transaction, receivers: Mapping[str, Receiver], now_ms: int) -> dict[str, str]:
    """The error of each that has a notification to retry, has taken none since it refused one, or is not tried."""
    given_up = {one.receiver: one for one in notifications.failed_since(db, now_ms - REFUSED_FOR_MS) if one.attempts}
    unrecovered = [one for one in given_up.values() if not notifications.delivered_after(db, one)]
    pending = notifications.pending(db)
    errors = {one.receiver: one.error for one in unrecovered + pending if one.error}
    for name in {one.receiver for one in pending} & receivers.keys() - errors.keys():
        heads = {one.queue: one for one in reversed(pending) if one.receiver == name}
        due_ms = min(max(one.created_at_ms, one.next_attempt_at_ms) for one in heads.values())
        if due_ms < (overdue_ms := now_ms - receivers[name].timeout - _STUCK_AFTER_MS):
            tried_at = notifications.last_attempt_at(db, name)
            if not tried_at or to_milliseconds(tried_at) < overdue_ms:
                errors[name] = "its sender is stuck, and notifications wait for it"
    return errors
