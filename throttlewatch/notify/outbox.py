"""Notifications stay in the state database until a sender has dealt with them."""

from collections.abc import Collection, Sequence

import msgspec

from throttlewatch.notify.notification import Notification
from throttlewatch.state.database import Transaction
from throttlewatch.state.tables import notifications
from throttlewatch.times import HOUR_MS


def add(db: Transaction, notification: Notification, now_ms: int, alert_ids: Sequence[str] = ()) -> None:
    """Queue it, in the transaction that stores its news. It is entered in the ledgers of these stored alerts."""
    notifications.add(db, notification.stored(now_ms), msgspec.json.encode(notification), alert_ids)


def give_up_on_removed(db: Transaction, receivers: Collection[str], now_ms: int) -> None:
    for queued in notifications.pending(db):
        if queued.receiver not in receivers:
            error = "the receiver was removed from the settings"
            notifications.finish(db, queued.id, "failed", queued.attempts, now_ms, error)


def failing_receivers(db: Transaction, now_ms: int) -> dict[str, str]:
    """The last error of each receiver that has a notification to retry, or that has taken none since it refused one."""
    given_up = {one.receiver: one for one in notifications.failed_since(db, now_ms - HOUR_MS) if one.attempts}
    unrecovered = [one for one in given_up.values() if not notifications.delivered_after(db, one)]
    return {one.receiver: one.error for one in unrecovered + notifications.pending(db) if one.error}
