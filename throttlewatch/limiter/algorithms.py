"""The four algorithms, each with the state of all its keys. Times are whole microseconds, so the arithmetic is exact.

Nothing here locks or reads a clock. `limits.lua` is the same arithmetic for Redis, and one test suite holds both.
"""

from abc import ABC, abstractmethod
from math import gcd
from typing import Any, Generic, TypeVar

SECOND_US = 1_000_000
EXACT_SLIDING_LIMIT = 1000

_SWEEP_BATCH = 256
_FIRST_SWEEP_KEYS = 32_768

State = TypeVar("State")


class Table(ABC, Generic[State]):
    """The counters of one policy, at most `max_keys` of them.

    New keys pay for a sweep in small batches, so there is no long pause. It drops spent state and, at the cap, the
    keys that have used the least. Keys that have been refused go last, so a flood of new ones frees nobody.
    """

    def __init__(self) -> None:
        self.states: dict[str, State] = {}
        self.refused: set[str] = set()
        self.limit = self.period_us = self.capacity = self.max_keys = self._sweep_at = 0
        self._sweeping: list[str] = []
        self._batches = self._next_batch = 0

    def configure(self, limit: int, period_us: int, burst: int, max_keys: int, now: int) -> None:
        """Set or change the limit. What keys have used stays used."""
        self.limit, self.period_us, self.capacity, self.max_keys = limit, period_us, burst, max_keys
        self._sweep_at = min(max_keys, _FIRST_SWEEP_KEYS)

    @abstractmethod
    def take(self, key: str, now: int, cost: int) -> int:
        """Charge `cost` and return what remains; or charge nothing and return minus the wait."""

    @abstractmethod
    def give_back(self, key: str, taken_at: int, cost: int) -> None:
        """Undo a `take`."""

    @abstractmethod
    def peek(self, key: str, now: int) -> tuple[int, int]:
        """What remains, and how long until that grows (0 if nothing is used)."""

    def _insert(self, key: str, state: State, now: int) -> None:
        while len(self.states) >= self._sweep_at:
            self._sweep(now)
        self.states[key] = state

    def _forget(self, key: str) -> None:
        del self.states[key]
        self.refused.discard(key)

    def _sweep(self, now: int) -> None:
        states = self.states
        if not self._sweeping:
            self._sweeping, self._batches, self._next_batch = list(states), len(states) // _SWEEP_BATCH + 1, 0
        in_use = []
        for key in self._sweeping[self._next_batch :: self._batches]:
            if key in states:
                remaining, reset_us = self.peek(key, now)
                if reset_us:
                    in_use.append((key in self.refused, -remaining, reset_us, key))
                else:
                    self._forget(key)
        if len(states) >= self.max_keys:
            for *_, key in sorted(in_use)[: len(in_use) // 3 + 1]:
                self._forget(key)
        self._next_batch += 1
        sweep_at = len(states) + _SWEEP_BATCH // 4
        if self._next_batch == self._batches:
            self._sweeping, sweep_at = [], max(2 * len(states), _FIRST_SWEEP_KEYS)
        self._sweep_at = min(self.max_keys, sweep_at)


class FixedWindow(Table[list[int]]):
    """A key's state is `[opened_at, used]`."""

    def take(self, key: str, now: int, cost: int) -> int:
        state = self.states.get(key)
        if state is not None and (age := now - state[0]) < self.period_us:
            used = state[1] + cost
            if used <= self.limit:
                state[1] = used
                return self.limit - used
            self.refused.add(key)
            if age < 0 and -age > self.period_us:  # The clock was set back.
                state[0], age = now, 0
            return age - self.period_us
        if cost > self.limit:
            return -self.period_us
        if state is None:
            self._insert(key, [now, cost], now)
        else:
            state[0], state[1] = now, cost
        return self.limit - cost

    def give_back(self, key: str, taken_at: int, cost: int) -> None:
        state = self.states.get(key)
        if state is not None and state[0] <= taken_at:
            state[1] -= cost
            if state[1] <= 0:
                self._forget(key)

    def peek(self, key: str, now: int) -> tuple[int, int]:
        state = self.states.get(key)
        if state is None or (reset_us := state[0] + self.period_us - now) <= 0:
            return self.limit, 0
        return (self.limit - state[1] if state[1] < self.limit else 0), reset_us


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
                state += (self._stamp(now) if self.grain_us else now, cost)
            return self.limit - used
        self.refused.add(key)
        if cost > self.limit:
            return -self.period_us
        if state[-2] > now and state[-2] - now > self.period_us:  # The clock was set back.
            state[1:] = now, state[0]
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
            self._forget(key)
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
            self._forget(key)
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


class TokenBucket(Table[int]):
    """A key's state is one number: the tick at which its bucket will be full again.

    A tick is the fraction of a microsecond that makes a token's refill time whole, so no rounding builds up.
    """

    ticks_per_us = token_ticks = 1

    def configure(self, limit: int, period_us: int, burst: int, max_keys: int, now: int) -> None:
        before = old_ticks_per_us, old_token_ticks, _ = self.ticks_per_us, self.token_ticks, self.capacity
        super().configure(limit, period_us, burst, max_keys, now)
        common = gcd(limit, period_us)
        self.ticks_per_us, self.token_ticks = limit // common, period_us // common
        self.full_ticks = burst * self.token_ticks
        self._least_spare = -self.full_ticks - period_us * self.ticks_per_us
        if before != (self.ticks_per_us, self.token_ticks, burst):
            old_tick, tick = now * old_ticks_per_us, now * self.ticks_per_us
            for key, full_at in self.states.items():
                self.states[key] = tick + min(
                    (full_at - old_tick) * self.token_ticks // old_token_ticks, self.full_ticks
                )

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
                self._forget(key)

    def peek(self, key: str, now: int) -> tuple[int, int]:
        full_at = self.states.get(key)
        if full_at is None or (owed := full_at - now * self.ticks_per_us) <= 0:
            return self.capacity, 0
        spare = self.full_ticks - owed
        remaining = spare // self.token_ticks if spare > 0 else 0
        return remaining, -((spare - (remaining + 1) * self.token_ticks) // self.ticks_per_us)


class Concurrency(Table[int]):
    """A key's state is its requests in flight. It goes with the last of them, so there is nothing to sweep.

    Nobody can tell when a slot will free up, so the wait is one second.
    """

    def take(self, key: str, now: int, cost: int) -> int:
        in_flight = self.states.get(key, 0) + 1
        if in_flight > self.limit:
            return -SECOND_US
        self.states[key] = in_flight
        return self.limit - in_flight

    def give_back(self, key: str, taken_at: int, cost: int) -> None:
        if (in_flight := self.states.pop(key, 0)) > 1:
            self.states[key] = in_flight - 1

    def peek(self, key: str, now: int) -> tuple[int, int]:
        return max(0, self.limit - self.states.get(key, 0)), 0


TABLES: dict[str, type[Table[Any]]] = {
    "fixed_window": FixedWindow,
    "sliding_window": SlidingWindow,
    "token_bucket": TokenBucket,
    "concurrency": Concurrency,
}
