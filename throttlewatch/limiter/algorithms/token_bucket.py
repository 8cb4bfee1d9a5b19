"""A burst of tokens, which come back at a steady rate."""

from math import gcd
from struct import Struct
from typing import Any

from throttlewatch.limiter.algorithms.base import SECOND_US, Algorithm

_pack, _unpack_start = Struct("6q").pack, Struct("3q").unpack_from
_LONGEST_DEBT_US = 366 * 86_400 * SECOND_US


class TokenBucket(Algorithm):
    """The state is the tick at which the bucket will be full again, and the scale in which that is counted.

    A tick is the fraction of a microsecond that makes a token's refill time whole, so no rounding builds up. In debt,
    the scale has minus the tokens owed in place of the burst, which tells a debt from a clock that was set back.
    """

    def __init__(self, limit: int, period_us: int, burst: int) -> None:
        super().__init__(limit, period_us, burst)
        common = gcd(limit, period_us)
        self._ticks_per_us, self._token_ticks = self.script_terms = limit // common, period_us // common
        self._full_ticks = burst * self._token_ticks
        self._least_spare = -self._full_ticks - period_us * self._ticks_per_us
        self._scale = (self._ticks_per_us, self._token_ticks, burst)
        self._encoded_scale = _pack(0, 0, 0, *self._scale)[24:]
        self.blank, self.encode, self.decode = [0, 0, self._scale], self._encode, self._decode

    def _rescaled(self, state: Any, now: int) -> int:
        """The tick of a state that was counted under another rate or burst, with as many tokens owed."""
        ticks_per_us, token_ticks, burst = state[2]
        owed: int = (state[1] - now * ticks_per_us) * self._token_ticks // token_ticks
        return now * self._ticks_per_us + max(
            0, min(owed, self._full_ticks if burst > 0 else -burst * self._token_ticks)
        )

    def _owe(self, state: Any, now: int, full_at: int) -> bool:
        """Set the tick, and return whether that is a debt."""
        tick = now * self._ticks_per_us
        full_at = min(full_at, tick + self._full_ticks + _LONGEST_DEBT_US * self._ticks_per_us)
        is_debt = full_at - tick > self._full_ticks
        scale = (*self.script_terms, (tick - full_at) // self._token_ticks) if is_debt else self._scale
        state[1], state[2] = full_at, scale
        return is_debt

    def take(self, state: Any, now: int, cost: int) -> int:
        if state[2] is not self._scale and self._owe(state, now, self._rescaled(state, now)) and cost <= self.capacity:
            return int(now + (self._full_ticks - state[1] - cost * self._token_ticks) // self._ticks_per_us)
        tick, full_at = now * self._ticks_per_us, state[1]
        if full_at <= tick and cost <= self.capacity:
            state[1] = tick + cost * self._token_ticks
            return self.capacity - cost
        full_at += cost * self._token_ticks
        spare: int = tick - full_at + self._full_ticks
        if cost > self.capacity:
            return -self.period_us
        if spare >= 0:
            state[1] = full_at
            return spare // self._token_ticks
        if spare < self._least_spare:  # The clock was set back.
            state[1], spare = tick + self._full_ticks, -cost * self._token_ticks
        return spare // self._ticks_per_us

    def give_back(self, state: Any, taken_at: int, cost: int) -> None:
        state[1] -= cost * state[2][1]

    def overdraw(self, state: Any, now: int, cost: int) -> None:
        self._owe(state, now, self._rescaled(state, now) + cost * self._token_ticks)

    def peek(self, state: Any, now: int) -> tuple[int, int]:
        full_at = state[1] if state[2] is self._scale else self._rescaled(state, now)
        if (owed := full_at - now * self._ticks_per_us) <= 0:
            return self.capacity, 0
        spare = self._full_ticks - owed
        remaining = spare // self._token_ticks if spare > 0 else 0
        return remaining, -((spare - (remaining + 1) * self._token_ticks) // self._ticks_per_us)

    def used(self, state: Any, now: int) -> int:
        ticks_per_us, token_ticks, _ = state[2]
        return max(0, -int((now * ticks_per_us - state[1]) // token_ticks))

    def adopt(self, state: Any, now: int, used: int, reset_us: int) -> None:
        next_token = (now + reset_us - 1) * self._ticks_per_us + 1  # `reset_us` was rounded up.
        self._owe(state, now, next_token + (used - 1) * self._token_ticks if used > 0 else 0)

    def _encode(self, state: Any) -> bytes:
        flags, full_at, (ticks_per_us, token_ticks, burst) = state
        return _pack(flags, full_at >> 62, full_at & 2**62 - 1, ticks_per_us, token_ticks, burst)

    def _decode(self, encoded: Any) -> Any:
        if type(encoded) is list:
            return encoded[:]
        flags, high, low = _unpack_start(encoded)
        scale = self._scale if encoded[24:] == self._encoded_scale else _unpack_start(encoded, 24)
        return [flags, high << 62 | low if high else low, scale]
