"""Counters in this process, and the steps that every store on this host takes with the policies' tables."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

from throttlewatch.limiter.algorithms import microseconds
from throttlewatch.limiter.policies.policy import Claim
from throttlewatch.limiter.stores.protocol import Action, Argument, GiveBack, Result


def _answer(claims: Sequence[Claim], now_us: int, charge: bool) -> int | None:
    """Fill in every claim, and charge all of them or none. Returns the time if it charged."""
    for claim in claims:
        remaining = claim.policy.table.take(claim.key, now_us, claim.cost)
        if remaining >= 0:
            claim.wait_us = 0
        else:
            claim.wait_us = -remaining
            charge = charge and not claim.policy.enforced
    for claim in claims:
        if not charge and not claim.wait_us:
            claim.policy.table.give_back(claim.key, now_us, claim.cost)
        claim.remaining, claim.reset_us = claim.policy.table.peek(claim.key, now_us)
    return now_us if charge else None


def undo(claims: Sequence[Claim], now_us: int, taken_at_us: int) -> None:
    for claim in claims:
        claim.policy.table.give_back(claim.key, taken_at_us, claim.cost)


class TableStore(ABC):
    """A `LocalStore`, but for where its tables' states are kept between decisions."""

    is_local = True

    @abstractmethod
    def update(self, action: Action[Argument, Result], argument: Argument, claims: Sequence[Claim]) -> Result: ...

    def take(self, claims: Sequence[Claim], charge: bool) -> GiveBack | None:
        taken_at_us = self.update(_answer, charge, claims)
        return None if taken_at_us is None else partial(self.update, undo, taken_at_us)

    async def atake(self, claims: Sequence[Claim], charge: bool) -> GiveBack | None:
        return self.take(claims, charge)


class MemoryStore(TableStore):
    name = "memory"
    poll_seconds = float("inf")
    lender = None

    def __init__(self, lock: threading.Lock, clock: Callable[[], float]) -> None:
        self._lock, self._clock = lock, clock

    def update(self, action: Action[Argument, Result], argument: Argument, claims: Sequence[Claim]) -> Result:
        self._lock.acquire()
        try:
            return action(claims, microseconds(self._clock()), argument)
        finally:
            self._lock.release()

    def was_degraded(self) -> bool:
        return False

    def after_fork(self) -> None:
        pass

    def close(self) -> None:
        pass
