"""What Redis missed while it was unavailable: refunds, settlements, freed slots, resets and failures."""

from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from time import monotonic
from typing import Any

from throttlewatch.limiter.coroutines import run_blocking
from throttlewatch.limiter.policies.policy import Claim
from throttlewatch.limiter.stores.redis.store import RedisStore

MOST_CHARGES = 50_000


class Backlog:
    """Any thread may add while one sends. Every call has an idempotency key, so sending it twice does no harm."""

    def __init__(self, remote: RedisStore) -> None:
        self._remote = remote
        self._calls: deque[Callable[[], Coroutine[Any, Any, object]]] = deque()
        self._charges: dict[Claim, float] = {}
        """Those not yet sent, which a refund can still cancel here."""

    def is_full(self) -> bool:
        return len(self._charges) >= MOST_CHARGES

    def add_charges(self, claims: Sequence[Claim]) -> None:
        self._charges.update(dict.fromkeys(claims, monotonic()))

    def add_refunds(self, claims: Sequence[Claim]) -> None:
        if sent := [claim for claim in claims if self._charges.pop(claim, None) is None]:
            self._calls.append(partial(self._remote.give_back, sent, True))

    def add_reset(self, claims: Sequence[Claim], idempotency_key: bytes) -> None:
        self._calls.append(partial(self._remote.reset, claims, idempotency_key))

    def cancel_charges(self, claims: Sequence[Claim]) -> None:
        """Those on the same counters, which have been reset."""
        reset = {(claim.rate.counter, claim.key) for claim in claims}
        for charge in [each for each in self._charges.copy() if (each.rate.counter, each.key) in reset]:
            self._charges.pop(charge, None)

    def send(self) -> None:
        """Refunds go first, so that they leave room for the charges. Raises `RedisUnavailable`, and keeps the rest."""
        for _ in range(len(self._charges) + 1):
            while self._calls:
                run_blocking(self._calls[0]())
                self._calls.popleft()
            try:
                claim, charged_at = self._charges.popitem()
            except KeyError:
                return
            if monotonic() - charged_at < claim.rate.period:
                self._calls.append(partial(self._remote.take, [claim], True, True))
