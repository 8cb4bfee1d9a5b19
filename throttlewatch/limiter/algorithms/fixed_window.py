"""A count that starts again a period after a key's first request, or as a month begins."""

from throttlewatch.config.durations import month_bounds
from throttlewatch.limiter.algorithms.table import SECOND_US, Table

_DAY_US = 86_400 * SECOND_US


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
