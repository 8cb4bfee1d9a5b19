"""Takes one receiver's notifications from the outbox, sends them, and records how that went."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from throttlewatch.alerts.notify import receivers
from throttlewatch.alerts.notify.messages import Notification
from throttlewatch.alerts.notify.outbox import decode_notification, listed
from throttlewatch.alerts.notify.planning import worst_first
from throttlewatch.alerts.notify.receivers import DeliveryError
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.state.database import Transaction
from throttlewatch.state.leadership import Term
from throttlewatch.state.records import Attempt, LedgerEntry, StoredNotification
from throttlewatch.state.tables import alerts, notifications, silences
from throttlewatch.times import HOUR_MS, MINUTE_MS, SECOND_MS, to_time

LONGEST_BACK_OFF_MS = 5 * MINUTE_MS
ATTEMPTS_IF_REFUSED = 3

log = logging.getLogger(__name__)


class _Result(NamedTuple):
    term: Term
    notification: StoredNotification
    at_ms: int
    failure: DeliveryError | None


class Sender:
    """For one thread at a time. Each rule's notifications go in order.

    Success is recorded only afterwards, so a crash in between sends the same notification, with the same key, again.
    """

    def __init__(self, name: str, settings: AlertSettings, clock_ms: Callable[[], int]) -> None:
        self._name, self._receiver, self._public_url = name, settings.receivers[name], settings.public_url
        self._clock_ms = clock_ms
        self._unrecorded: _Result | None = None

    def send_next(self, term: Term) -> bool:
        """Deal with the next due one, and return whether to go on. Raises `StateUnavailable`, `LeadershipLost`."""
        # While the state can be read but not written, a notification that was sent would be due again and again.
        if not (self._unrecorded and self._unrecorded.term is term):
            with term.state.reading() as db:
                if not (queued := notifications.next_due(db, self._name, self._clock_ms())):
                    return False
                notification, to_hold = (
                    decode_notification(notifications.body(db, queued.id)),
                    self._to_hold(db, queued),
                )
                is_unwanted = queued.kind == "resolved" and self._skips_end(db, queued)
            if to_hold or is_unwanted:
                with term.writing() as db:
                    if to_hold:
                        self._hold(db, queued, notification, to_hold)
                    else:
                        notifications.finish(db, queued.id, "skipped", queued.attempts, self._clock_ms())
                return True
            if not term.is_current:
                return False
            failure = self._send(queued, notification)
            self._unrecorded = _Result(term, queued, self._clock_ms(), failure)
        _record(self._unrecorded)
        result, self._unrecorded = self._unrecorded, None
        return result.failure is None

    def _skips_end(self, db: Transaction, queued: StoredNotification) -> bool:
        """`forget` queues resolved notifications without knowing which receivers take them."""
        if not self._receiver.send_resolved:
            return True
        return self._receiver.is_pagerduty and notifications.left_in_incident(db, queued) > 0

    def _to_hold(self, db: Transaction, queued: StoredNotification) -> list[str]:
        """The alerts that have been silenced since the notification was queued, and the ends of those held before."""
        if queued.kind == "resolved":
            carried = notifications.ledger(db, notifications.alert_ids(db, queued.id))
            return [alert_id for alert_id, entries in carried.items() if _start_was_held(entries, queued)]
        in_force = silences.in_force(db, to_time(self._clock_ms()))
        if not in_force or (self._receiver.alertmanager and queued.kind == "reminder"):
            return []
        episodes = (alert.episode for alert in alerts.with_ids(db, notifications.alert_ids(db, queued.id)))
        return [one.id for one in episodes if any(silence.covers(one.all_labels) for silence in in_force)]

    def _hold(
        self, db: Transaction, queued: StoredNotification, notification: Notification, alert_ids: list[str]
    ) -> None:
        """Planning takes these alerts for unsent, and queues them again if they outlast the silence."""
        notifications.hold(db, queued.id, alert_ids)
        if rest := worst_first(alerts.with_ids(db, notifications.alert_ids(db, queued.id))):
            notification.alerts, notification.total = listed(rest, self._receiver), len(rest)
            notifications.rewrite(db, queued.id, msgspec.json.encode(notification))
        else:
            notifications.finish(db, queued.id, "held", queued.attempts, self._clock_ms())

    def _send(self, queued: StoredNotification, notification: Notification) -> DeliveryError | None:
        try:
            receivers.send(self._receiver, notification, self._public_url, self._clock_ms())
        except DeliveryError as error:
            message = "the receiver %s did not take a notification of %s (attempt %d): %s"
            log.warning(message, self._name, queued.rule, queued.attempts + 1, error)
            return error
        return None


def _start_was_held(entries: list[LedgerEntry], end: StoredNotification) -> bool:
    earlier = [one for one in entries if one.notification.receiver == end.receiver and one.notification.id < end.id]
    starts = [one for one in earlier if one.notification.kind == "firing"]
    return bool(starts) and starts[-1].held


def _record(result: _Result) -> None:
    term, notification, at_ms, failure = result
    attempts = notification.attempts + 1
    with term.writing() as db:
        notifications.add_attempts(db, notification.id, [Attempt(to_time(at_ms), str(failure or ""))])
        if failure is None:
            notifications.finish(db, notification.id, "delivered", attempts, at_ms)
        elif failure.permanent and attempts >= ATTEMPTS_IF_REFUSED:
            notifications.finish(db, notification.id, "failed", attempts, at_ms, str(failure))
        else:
            back_off_ms = min(SECOND_MS * 2 ** min(attempts, 20), LONGEST_BACK_OFF_MS)
            wait_ms = max(back_off_ms, min(failure.retry_after_ms, HOUR_MS))
            notifications.retry_at(db, notification.id, attempts, at_ms + wait_ms, str(failure))
