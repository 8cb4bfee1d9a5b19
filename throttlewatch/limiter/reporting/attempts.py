"""Login attempts, which wait for their outcome before they are sent."""

import weakref
from typing import NamedTuple

from throttlewatch.events import Attempt
from throttlewatch.limiter.admission import Admission
from throttlewatch.limiter.holds import AttemptOutcome, Hold

LONGEST_WAIT_SECONDS = 60
MOST_WAITING = 100_000


class _Waiting(NamedTuple):
    event: Attempt
    outcome: AttemptOutcome
    hold: weakref.ref[Hold]
    request: Admission | None


class Attempts:
    """An attempt has failed once nobody will refund it: its request has ended, or its decision is gone.

    Every method is called with the recorder's lock held.
    """

    def __init__(self) -> None:
        self._waiting: list[_Waiting] = []
        self.ended: list[Attempt] = []
        self.dropped = 0

    def add(self, event: Attempt, outcome: AttemptOutcome, hold: Hold, admission: Admission) -> None:
        if len(self._waiting) >= MOST_WAITING:
            self.dropped += 1
        else:
            request = None if admission.header is None else admission.outer or admission
            self._waiting.append(_Waiting(event, outcome, weakref.ref(hold), request))

    def take(self, now: float, final: bool) -> list[Attempt]:
        """Those whose outcome is known, in the order in which they were made."""
        waiting, known, self._waiting, self.ended = self._waiting, self.ended, [], []
        for entry in waiting:
            event, outcome, hold, request = entry
            if outcome.cancelled:
                continue
            over = hold() is None or (request is not None and request.finished and not outcome.awaits_status)
            if final or over or outcome.refunded or abs(now - event.ts.timestamp()) >= LONGEST_WAIT_SECONDS:
                event.refunded = outcome.refunded
                known.append(event)
            else:
                self._waiting.append(entry)
        return known
