"""A count of the requests in the period that ends now."""

from array import array
from typing import Any

from throttlewatch.limiter.algorithms.table import Table

EXACT_SLIDING_LIMIT = 1000


class SlidingWindow(Table[list[int]]):
    """A key's state is `[used, time, cost, time, cost, ...]`, oldest first.

    Above `EXACT_SLIDING_LIMIT`, times are rounded up to a hundredth of the period, which bounds the list.
    """

    def configure(self, limit: int, period_us: int, burst: int, max_keys: int, now: int) -> None:
        super().configure(limit, period_us, burst, max_keys, now)
        self.grain_us = period_us // 100 if limit > EXACT_SLIDING_LIMIT else 0

    def take(self, key: str, now: int, cost: int) -> int:
        state = self.states.get(key)
        if state is None or (now - state[1] >= self.period_us and not self._expire(key, state, now)):
            if cost > self.limit:
                return -self.period_us
            self._insert(key, [cost, self._stamp(now), cost], now)
            return self.limit - cost
        used = state[0] + cost
        if used <= self.limit:
            state[0] = used
            if now <= state[-2]:
                state[-1] += cost
            else:
                state.extend((self._stamp(now) if self.grain_us else now, cost))
            return self.limit - used
        self.refused.add(key)
        if cost > self.limit:
            return -self.period_us
        if state[-2] > now and state[-2] - now > self.period_us:  # The clock was set back.
            del state[3:]
            state[1], state[2] = now, state[0]
        excess, position = used - self.limit - state[2], 1
        while excess > 0:
            position += 2
            excess -= state[position + 1]
        return now - state[position] - self.period_us

    def _stamp(self, now: int) -> int:
        return now + -now % self.grain_us if self.grain_us else now

    def _expire(self, key: str, state: list[int], now: int) -> bool:
        """Drop what is a period old, and say whether anything is left."""
        horizon = now - self.period_us
        if state[-2] <= horizon:
            self.forget(key)
            return False
        while state[1] <= horizon:
            state[0] -= state[2]
            del state[1:3]
        return True

    def give_back(self, key: str, taken_at: int, cost: int) -> None:
        state = self.states.get(key)
        if state is None or state[1] > self._stamp(taken_at) or state[-2] < taken_at:
            return
        position = len(state) - 2
        while position > 1 and state[position - 2] >= taken_at:
            position -= 2
        cost = min(cost, state[position + 1])
        state[0] -= cost
        state[position + 1] -= cost
        if not state[0]:
            self.forget(key)
        elif not state[position + 1]:
            del state[position : position + 2]

    def peek(self, key: str, now: int) -> tuple[int, int]:
        state = self.states.get(key)
        horizon = now - self.period_us
        if state is None or state[-2] <= horizon:
            return self.limit, 0
        if state[1] <= horizon:
            self._expire(key, state, now)
        return (self.limit - state[0] if state[0] < self.limit else 0), state[1] - horizon

    def _adopted(self, state: list[int] | None, now: int, used: int, reset_us: int) -> list[int]:
        """The numbers give the total and the oldest time. What this list lacks of the total counts as spent now."""
        if used <= 0 or not reset_us:
            return [0, 0, 0]
        oldest = now + reset_us - self.period_us
        state = state or [0]
        if len(state) > 1 and state[1] > oldest:
            state[0], state[2] = state[0] - 1, state[2] - 1
        while len(state) > 1 and (state[1] <= oldest or not state[2]):
            state[0] -= state[2]
            del state[1:3]
        state.insert(1, 1)
        state.insert(1, oldest)
        missing, state[0] = used - state[0] - 1, used
        if missing > 0 and now > state[-2]:
            state.extend((self._stamp(now), 0))
        while state[-1] + missing <= 0:
            missing += state[-1]
            del state[-2:]
        state[-1] += missing
        return state

    def pack(self, state: list[int]) -> object:
        return array("q", state) if type(state) is list else state

    def unpack(self, packed: Any, now: int) -> Any:
        return array("q", packed)  # It serves as a list does, and a long one is read by one copy.
