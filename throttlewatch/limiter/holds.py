"""What an admitted request has to give back: concurrency slots, and the reservations of failures-only policies."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Mapping, Sequence

from throttlewatch.limiter.policies.policy import Claim, PolicyRate
from throttlewatch.limiter.queues import Queues
from throttlewatch.limiter.stores.protocol import Store

Asked = Mapping[PolicyRate, dict[str, int]]
"""The demand that was recorded with a request, by rate and key."""


class AttemptOutcome:
    """What has become of a login attempt."""

    refunded = cancelled = False
    awaits_status = False
    """Whether a response's status will decide it, which may come after the handler has returned."""


class Hold:
    """Each claim is given back once at most, whichever threads ask. Results are those of `Store.give_back`."""

    def __init__(self, claims: list[Claim], store: Store, asked: Asked, queues: Queues, lock: threading.RLock) -> None:
        """`lock` guards `asked`. A log-only policy that had no room charged nothing, but its attempt has an outcome."""
        self._claims = [claim for claim in claims if not claim.wait_us and not claim.oversize]
        self._store, self._asked, self._queues, self._lock = store, asked, queues, lock
        self.outcomes = {claim: AttemptOutcome() for claim in claims if claim.rate.counts_attempts}

    def await_status(self) -> None:
        """Keep the attempts open until `refund` or `release`."""
        for outcome in self.outcomes.values():
            outcome.awaits_status = True

    def release(self) -> Awaitable[object] | None:
        for outcome in self.outcomes.values():
            outcome.awaits_status = False
        return self._undo([claim for claim in self._claims if claim.policy.concurrent])

    def refund(self, status: int | None = None) -> Awaitable[object] | None:
        """With a response's `status`, refund only the policies for which that is no failure."""
        for claim, outcome in self.outcomes.items():
            outcome.refunded |= not _failed(claim, status)
            outcome.awaits_status = False
        return self._undo([claim for claim in self._claims if claim.policy.refundable and not _failed(claim, status)])

    def cancel(self) -> Awaitable[object] | None:
        """Give everything back, for a request that was refused before it reached its handler."""
        for outcome in self.outcomes.values():
            outcome.cancelled = True
        return self._undo(self._claims)

    def _undo(self, claims: Sequence[Claim]) -> Awaitable[object] | None:
        if not claims:
            return None
        try:
            with self._lock:
                claims = [claim for claim in claims if claim in self._claims]
                self._claims = [claim for claim in self._claims if claim not in claims]
                for claim in claims:
                    if claim.policy.refundable and claim.key in (asked := self._asked.get(claim.rate.base, {})):
                        asked[claim.key] -= claim.cost
            pending = self._store.give_back(claims) if claims else None
        except BaseException:
            self._store.abandon([claim for claim in claims if claim.policy.concurrent])
            raise
        self._queues.wake(claims)
        return pending


def _failed(claim: Claim, status: int | None) -> bool:
    failures = claim.policy.config.failure_statuses
    return status is not None and (status in failures if failures else status >= 400)
