"""Takes one receiver's notices from the outbox, sends them, and records how that went."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from throttlewatch.alerts.notify import receivers
from throttlewatch.alerts.notify.outbox import decode_notice
from throttlewatch.alerts.notify.receivers import DeliveryError
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.state.leadership import Term
from throttlewatch.state.records import StoredNotice
from throttlewatch.state.tables import notices
from throttlewatch.times import HOUR_MS, MINUTE_MS, SECOND_MS

LONGEST_BACK_OFF_MS = 5 * MINUTE_MS
ATTEMPTS_IF_REFUSED = 3

log = logging.getLogger(__name__)


class _Attempt(NamedTuple):
    term: Term
    notice: StoredNotice
    at_ms: int
    failure: DeliveryError | None


class Sender:
    """For one thread at a time. Each rule's notices go in order.

    Success is recorded only afterwards, so a crash in between sends the same notice, with the same key, again.
    """

    def __init__(self, name: str, settings: AlertSettings, clock_ms: Callable[[], int]) -> None:
        self._name, self._settings, self._clock_ms = name, settings, clock_ms
        self._unrecorded: _Attempt | None = None

    def send_next(self, term: Term) -> bool:
        """Try the next due notice, and return whether to go on. Raises `StateUnavailable` and `LeadershipLost`."""
        # While the state can be read but not written, a notice that was sent would be due again and again.
        if not (self._unrecorded and self._unrecorded.term is term):
            self._unrecorded = self._attempt(term)
        if not (attempt := self._unrecorded):
            return False
        _record(attempt)
        self._unrecorded = None
        return attempt.failure is None

    def _attempt(self, term: Term) -> _Attempt | None:
        with term.state.reading() as db:
            if not (queued := notices.next_due(db, self._name, self._clock_ms())):
                return None
            notice = decode_notice(notices.body(db, queued.id))
        if not term.is_current:
            return None
        try:
            receivers.send(self._settings.receivers[self._name], notice, self._settings.public_url, self._clock_ms())
        except DeliveryError as error:
            message = "the receiver %s did not take a notice of %s (attempt %d): %s"
            log.warning(message, self._name, queued.rule, queued.attempts + 1, error)
            return _Attempt(term, queued, self._clock_ms(), error)
        return _Attempt(term, queued, self._clock_ms(), None)


def _record(attempt: _Attempt) -> None:
    term, notice, at_ms, failure = attempt
    attempts = notice.attempts + 1
    with term.writing() as db:
        if failure is None or (failure.permanent and attempts >= ATTEMPTS_IF_REFUSED):
            notices.finish(db, notice.id, attempts, at_ms, str(failure or ""))
        else:
            back_off_ms = min(SECOND_MS * 2 ** min(attempts, 20), LONGEST_BACK_OFF_MS)
            wait_ms = max(back_off_ms, min(failure.retry_after_ms, HOUR_MS))
            notices.retry_at(db, notice.id, attempts, at_ms + wait_ms, str(failure))
