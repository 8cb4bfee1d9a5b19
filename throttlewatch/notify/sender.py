"""Takes one receiver's notifications from the outbox, sends them, and records how that went."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from throttlewatch.notify import receivers
from throttlewatch.notify.notification import Notification, decode_notification
from throttlewatch.notify.receivers import DeliveryError
from throttlewatch.notify.settings import NotifySettings
from throttlewatch.state.leadership import Term
from throttlewatch.state.records import DeliveryAttempt, StoredNotification
from throttlewatch.state.tables import notifications
from throttlewatch.times import HOUR_MS, MINUTE_MS, SECOND_MS, to_time

SHORTEST_BACK_OFF_MS, LONGEST_BACK_OFF_MS = 2 * SECOND_MS, 5 * MINUTE_MS
ATTEMPTS_IF_REFUSED = 3

log = logging.getLogger(__name__)


class _Unrecorded(NamedTuple):
    term: Term
    notification: StoredNotification
    at_ms: int
    failure: DeliveryError | None


class Sender:
    """For one thread at a time. Each queue's notifications go in order.

    Success is recorded only afterwards, so a crash in between sends the same notification, with the same key, again.
    """

    def __init__(self, name: str, settings: NotifySettings, clock_ms: Callable[[], int]) -> None:
        self._name, self._receiver, self._public_url = name, settings.receivers[name], settings.public_url
        self._clock_ms = clock_ms
        self._unrecorded: _Unrecorded | None = None

    def send_next(self, term: Term) -> bool:
        """Deal with the next due one, and return whether to go on. Raises `StateUnavailable`, `LeadershipLost`."""
        # While the state can be read but not written, a notification that was sent would be due again and again.
        if not (self._unrecorded and self._unrecorded.term is term):
            with term.state.reading() as db:
                if not (queued := notifications.next_due(db, self._name, self._clock_ms())):
                    return False
                notification = decode_notification(notifications.body(db, queued.id))
                revise = notification.revision(db, queued, self._receiver, self._clock_ms())
                if not revise and self._receiver.is_for_people:
                    notification.prepare(db, queued)
            if revise:
                with term.writing() as db:
                    revise(db)
                return True
            if not term.is_current:
                return False
            failure = self._send(queued, notification)
            self._unrecorded = _Unrecorded(term, queued, self._clock_ms(), failure)
        _record(self._unrecorded)
        result, self._unrecorded = self._unrecorded, None
        return result.failure is None

    def _send(self, queued: StoredNotification, notification: Notification) -> DeliveryError | None:
        try:
            receivers.send(self._receiver, notification, self._public_url, self._clock_ms())
        except DeliveryError as error:
            message = "the receiver %s did not take a notification of %s (attempt %d): %s"
            log.warning(message, self._name, queued.queue, queued.attempts + 1, error)
            return error
        return None


def _record(result: _Unrecorded) -> None:
    term, notification, at_ms, failure = result
    attempts = notification.attempts + 1
    with term.writing() as db:
        notifications.add_attempts(db, notification.id, [DeliveryAttempt(to_time(at_ms), str(failure or ""))])
        if failure is None:
            notifications.finish(db, notification.id, "delivered", attempts, at_ms)
            notifications.hurry(db, notification.receiver, at_ms)
        elif failure.partial or (failure.permanent and attempts >= ATTEMPTS_IF_REFUSED):
            notifications.finish(db, notification.id, "failed", attempts, at_ms, str(failure), keep_body=True)
        else:
            back_off_ms = min(SHORTEST_BACK_OFF_MS * 2 ** min(attempts - 1, 20), LONGEST_BACK_OFF_MS)
            not_before_ms = at_ms + max(SHORTEST_BACK_OFF_MS, min(failure.retry_after_ms, HOUR_MS))
            next_ms = max(at_ms + back_off_ms, not_before_ms)
            notifications.retry_at(db, notification.id, attempts, next_ms, not_before_ms, str(failure))
