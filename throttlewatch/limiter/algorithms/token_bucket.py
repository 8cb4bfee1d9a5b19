"""A burst of tokens, which come back at a steady rate."""

from math import gcd
from typing import Any

from throttlewatch.limiter.algorithms.table import Table


class TokenBucket(Table[int]):
    """A key's state is one number: the tick at which its bucket will be full again.

    A tick is the fraction of a microsecond that makes a token's refill time whole, so no rounding builds up.
    """

    ticks_per_us = token_ticks = 1
    _scale = (1, 1, 0)

    def configure(self, limit: int, period_us: int, burst: int, max_keys: int, now: int) -> None:
        super().configure(limit, period_us, burst, max_keys, now)
        common = gcd(limit, period_us)
        self.ticks_per_us, self.token_ticks = limit // common, period_us // common
        self.full_ticks = burst * self.token_ticks
        self._least_spare = -self.full_ticks - period_us * self.ticks_per_us
        before, self._scale = self._scale, (self.ticks_per_us, self.token_ticks, burst)
        if before != self._scale:
            for key, full_at in self.states.items():
                self.states[key] = self._rescaled(full_at, before, now)

    def _rescaled(self, full_at: int, scale: tuple[int, int, int], now: int) -> int:
        """A state that was counted under another rate or burst, with as many tokens owed."""
        ticks_per_us, token_ticks, _ = scale
        owed = (full_at - now * ticks_per_us) * self.token_ticks // token_ticks
        return now * self.ticks_per_us + min(owed, self.full_ticks)

    def take(self, key: str, now: int, cost: int) -> int:
        tick = now * self.ticks_per_us
        full_at = self.states.get(key)
        if full_at is not None and full_at > tick:
            full_at += cost * self.token_ticks
            spare = tick - full_at + self.full_ticks
            if spare >= 0:
                self.states[key] = full_at
                return spare // self.token_ticks
            self.refused.add(key)
            if cost > self.capacity:
                return -self.period_us
            if spare < self._least_spare:  # The clock was set back.
                self.states[key], spare = tick + self.full_ticks, -cost * self.token_ticks
            return spare // self.ticks_per_us
        if cost > self.capacity:
            return -self.period_us
        if full_at is None:
            self._insert(key, tick + cost * self.token_ticks, now)
        else:
            self.states[key] = tick + cost * self.token_ticks
        return self.capacity - cost

    def give_back(self, key: str, taken_at: int, cost: int) -> None:
        if key in self.states:
            self.states[key] -= cost * self.token_ticks
            if self.states[key] <= taken_at * self.ticks_per_us:
                self.forget(key)

    def peek(self, key: str, now: int) -> tuple[int, int]:
        full_at = self.states.get(key)
        if full_at is None or (owed := full_at - now * self.ticks_per_us) <= 0:
            return self.capacity, 0
        spare = self.full_ticks - owed
        remaining = spare // self.token_ticks if spare > 0 else 0
        return remaining, -((spare - (remaining + 1) * self.token_ticks) // self.ticks_per_us)

    def _adopted(self, state: int | None, now: int, used: int, reset_us: int) -> int:
        next_token = (now + reset_us - 1) * self.ticks_per_us + 1  # `reset_us` was rounded up.
        return next_token + (used - 1) * self.token_ticks if used > 0 else 0

    def _new_view(self) -> Table[int]:
        return _BucketView(self)

    def end_view(self, name: str, now: int) -> None:
        view = self.views.pop(name)
        self.states.update({key: self.unpack(view.pack(state), now) for key, state in view.states.items()})

    def pack(self, state: int) -> object:
        return state, self._scale

    def unpack(self, packed: Any, now: int) -> int:
        full_at: int = packed[0]
        return full_at if packed[1] == self._scale else self._rescaled(full_at, packed[1], now)


class _BucketView(TokenBucket):
    """A bucket's state is in its own rate's ticks, so a view takes over each key's, and hands it back at its end."""

    def __init__(self, lender: TokenBucket) -> None:
        super().__init__()
        self._lender = lender

    def take(self, key: str, now: int, cost: int) -> int:
        self._take_over(key, now)
        return super().take(key, now, cost)

    def peek(self, key: str, now: int) -> tuple[int, int]:
        self._take_over(key, now)
        return super().peek(key, now)

    def _take_over(self, key: str, now: int) -> None:
        if key not in self.states and (state := self._lender.states.get(key)) is not None:
            self.states[key] = self.unpack(self._lender.pack(state), now)
            self._lender.forget(key)
