"""What must no longer be sent, of a notification that waits in the outbox."""

from throttlewatch.notify.settings import Receiver
from throttlewatch.state.database import Transaction
from throttlewatch.state.records import LedgerEntry, StoredNotification
from throttlewatch.state.tables import alerts, notifications, silences
from throttlewatch.times import to_time


def to_hold(db: Transaction, queued: StoredNotification, receiver: Receiver, now_ms: int) -> list[str]:
    """The alerts that have been silenced since it was queued, and the ends of those held before."""
    if queued.kind == "resolved":
        carried = notifications.ledger(db, notifications.alert_ids(db, queued.id))
        return [alert_id for alert_id, entries in carried.items() if _start_was_held(entries, queued)]
    in_force = silences.in_force(db, to_time(now_ms))
    if not in_force or (receiver.alertmanager and queued.kind == "reminder"):
        return []
    episodes = (alert.episode for alert in alerts.with_ids(db, notifications.alert_ids(db, queued.id)))
    return [one.id for one in episodes if any(silence.covers(one) for silence in in_force)]


def skips_end(db: Transaction, queued: StoredNotification, receiver: Receiver) -> bool:
    """People hear of the last end in a thread. `forget` queues ends without knowing which receivers take them."""
    return queued.kind == "resolved" and (
        not receiver.send_resolved or (bool(queued.thread) and notifications.left_in_thread(db, queued))
    )


def _start_was_held(entries: list[LedgerEntry], end: StoredNotification) -> bool:
    earlier = [one for one in entries if one.notification.receiver == end.receiver and one.notification.id < end.id]
    heard = [one.notification.kind for one in earlier if not one.held]
    return any(one.held for one in earlier) and heard[-1:] in ([], ["resolved"])
