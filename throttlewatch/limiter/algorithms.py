"""The algorithms, each with the state of all its keys. Times are whole microseconds, so the arithmetic is exact.

Nothing here locks or reads a clock. `limits.lua` is the same arithmetic for Redis, and one test suite holds both.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable
from math import gcd
from operator import attrgetter
from typing import Any, Generic, TypeVar

from throttlewatch.config.durations import month_bounds

SECOND_US = 1_000_000
EXACT_SLIDING_LIMIT = 1000
FIRST_SWEEP_KEYS = 32_768

_SWEEP_BATCH = 256
_DAY_US = 86_400 * SECOND_US

_period_of = attrgetter("period_us")

State = TypeVar("State")


class Table(ABC, Generic[State]):
    """The counters of one policy, at most `max_keys` of them.

    New keys pay for a sweep in small batches, so there is no long pause. It drops spent state and, at the cap, the
    keys that have used the least. Keys that have been refused go last, so a flood of new ones frees nobody.
    """

    def __init__(self) -> None:
        self.states: dict[str, State] = {}
        self.refused: set[str] = set()
        self.versions: dict[str, int] = {}
        """Where states copy those of another store: that store's time of each."""
        self.limit = self.period_us = self.capacity = self.max_keys = self._sweep_at = 0
        self._sweeping: list[str] = []
        self._batches = self._next_batch = 0
        self.views: dict[str, Table[State]] = {}
        """By name, the same counters under another limit."""
        self._base = self

    def configure(self, limit: int, period_us: int, burst: int, max_keys: int, now: int) -> None:
        """Set or change the limit. What keys have used stays used."""
        self.limit, self.period_us, self.capacity, self.max_keys = limit, period_us, burst, max_keys
        self._sweep_at = min(max_keys, FIRST_SWEEP_KEYS)

    def add_view(self, name: str, limit: int, period_us: int, burst: int) -> "Table[State]":
        """For keys that have a limit of their own for a while. What they use under either limit counts under both."""
        view = self.views[name] = self._new_view()
        view.configure(limit, period_us, burst, self.max_keys, 0)
        return view

    def _new_view(self) -> "Table[State]":
        view = type(self)()
        view.states, view.refused, view.versions, view._base = self.states, self.refused, self.versions, self
        return view

    def end_view(self, name: str, now: int) -> None:
        del self.views[name]

    def reset(self, key: str) -> None:
        for table in (self, *self.views.values()):
            if key in table.states:
                table.forget(key)

    @abstractmethod
    def take(self, key: str, now: int, cost: int) -> int:
        """Charge `cost` and return what remains; or charge nothing and return minus the wait."""

    @abstractmethod
    def give_back(self, key: str, taken_at: int, cost: int) -> None:
        """Undo a `take`."""

    @abstractmethod
    def peek(self, key: str, now: int) -> tuple[int, int]:
        """What remains, and how long until that grows (0 if nothing is used)."""

    def adopt(self, key: str, now: int, remaining: int, reset_us: int) -> None:
        """Make `peek` give these numbers. A key with nothing used keeps a spent state, and with it its version."""
        if key in self.states:
            self.states[key] = self._adopted(self.states[key], now, self.capacity - remaining, reset_us)
        elif reset_us and remaining < self.capacity:
            self._insert(key, self._adopted(None, now, self.capacity - remaining, reset_us), now)

    def _adopted(self, state: State | None, now: int, used: int, reset_us: int) -> State:
        raise NotImplementedError

    def pack(self, state: State) -> Any:
        """A state as `marshal` can write it, for a process whose limit may be another by then."""
        return state

    def unpack(self, packed: Any, now: int) -> State:
        state: State = packed
        return state

    def _insert(self, key: str, state: State, now: int) -> None:
        while len(self.states) >= self._base._sweep_at:
            self._base._sweep(now)
        self.states[key] = state

    def forget(self, key: str) -> None:
        del self.states[key]
        self.refused.discard(key)
        self.versions.pop(key, None)

    def evict(self, keys: Iterable[str], now: int, excess: int) -> None:
        """Of these keys, drop the spent ones and, if they are fewer than `excess`, the third that matters least."""
        in_use, base = [], self._base
        # A key may be counted under a view, and is spent only once the longest period has passed.
        longest = max([base, *(view for view in base.views.values() if view._base is base)], key=_period_of)
        for key in keys:
            if key in self.states:
                remaining, reset_us = longest.peek(key, now)
                if reset_us:
                    in_use.append((key in self.refused, -remaining, reset_us, key))
                else:
                    self.forget(key)
                    excess -= 1
        if excess > 0:
            for *_, key in sorted(in_use)[: len(in_use) // 3 + 1]:
                self.forget(key)

    def _sweep(self, now: int) -> None:
        states = self.states
        if not self._sweeping:
            self._sweeping, self._batches, self._next_batch = list(states), len(states) // _SWEEP_BATCH + 1, 0
        self.evict(self._sweeping[self._next_batch :: self._batches], now, len(states) - self.max_keys + 1)
        self._next_batch += 1
        sweep_at = len(states) + _SWEEP_BATCH // 4
        if self._next_batch == self._batches:
            self._sweeping, sweep_at = [], max(2 * len(states), FIRST_SWEEP_KEYS)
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
                self.forget(key)

    def peek(self, key: str, now: int) -> tuple[int, int]:
        state = self.states.get(key)
        if state is None or (reset_us := state[0] + self.period_us - now) <= 0:
            return self.limit, 0
        return (self.limit - state[1] if state[1] < self.limit else 0), reset_us

    def _adopted(self, state: list[int] | None, now: int, used: int, reset_us: int) -> list[int]:
        return [now + reset_us - self.period_us, used] if used > 0 else [0, 0]


class CalendarMonth(FixedWindow):
    """A fixed window that opens for every key as a month begins, in UTC. `period_us` follows the month."""

    _start_us = _end_us = 0

    def configure(self, limit: int, period_us: int, burst: int, max_keys: int, now: int) -> None:
        super().configure(limit, period_us, burst, max_keys, now)
        self._end_us = 0

    def _turn_to(self, now: int) -> None:
        if not self._start_us <= now < self._end_us:
            self._start_us, self._end_us = (second * SECOND_US for second in month_bounds(now // SECOND_US))
            self.period_us = self._end_us - self._start_us

    def take(self, key: str, now: int, cost: int) -> int:
        self._turn_to(now)
        if key in self.states and self.states[key][0] != self._start_us:
            self.forget(key)
        remaining = super().take(key, now, cost)
        if remaining < 0:
            return now - self._end_us
        self.states[key][0] = self._start_us
        return remaining

    def peek(self, key: str, now: int) -> tuple[int, int]:
        self._turn_to(now)
        state = self.states.get(key)
        return super().peek(key, now) if state is not None and state[0] == self._start_us else (self.limit, 0)

    def _adopted(self, state: list[int] | None, now: int, used: int, reset_us: int) -> list[int]:
        self._turn_to(now)
        is_same_month = abs(now + reset_us - self._end_us) < _DAY_US  # Two clocks turn the month at two moments.
        return [self._start_us, used] if used > 0 and is_same_month else [0, 0]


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
        return array("q", state)

    def unpack(self, packed: Any, now: int) -> Any:
        return array("q", packed)  # It serves as a list does, and a long one is read by one copy.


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

    def _new_view(self) -> "Table[int]":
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

    def evict(self, keys: Iterable[str], now: int, excess: int) -> None:
        pass


TABLES: dict[str, type[Table[Any]]] = {
    "fixed_window": FixedWindow,
    "sliding_window": SlidingWindow,
    "token_bucket": TokenBucket,
    "concurrency": Concurrency,
}
