"""Counters in this process."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from math import floor

from throttlewatch.limiter.policies.policy import Claim
from throttlewatch.limiter.stores.protocol import GiveBack


class MemoryStore:
    name = "memory"
    poll_seconds = float("inf")
    in_process = True

    def __init__(self, lock: threading.Lock, clock: Callable[[], float]) -> None:
        self._lock, self._clock = lock, clock

    def take(self, claims: Sequence[Claim], charge: bool) -> GiveBack | None:
        self._lock.acquire()
        try:
            now = floor(self._clock() * 1e6 + 0.5)
            for claim in claims:
                remaining = claim.policy.table.take(claim.key, now, claim.cost)
                if remaining >= 0:
                    claim.wait_us = 0
                else:
                    claim.wait_us = -remaining
                    charge = charge and not claim.policy.enforced
            for claim in claims:
                if not charge and not claim.wait_us:
                    claim.policy.table.give_back(claim.key, now, claim.cost)
                claim.remaining, claim.reset_us = claim.policy.table.peek(claim.key, now)
        finally:
            self._lock.release()
        return partial(give_back_to_tables, self._lock, now) if charge else None

    async def atake(self, claims: Sequence[Claim], charge: bool) -> GiveBack | None:
        return self.take(claims, charge)

    def was_degraded(self) -> bool:
        return False

    def after_fork(self) -> None:
        pass

    def close(self) -> None:
        pass


def give_back_to_tables(lock: threading.Lock, taken_at_us: int, claims: Sequence[Claim]) -> None:
    with lock:
        for claim in claims:
            claim.policy.table.give_back(claim.key, taken_at_us, claim.cost)
