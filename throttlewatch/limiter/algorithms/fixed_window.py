"""A count that starts again a period after a key's first request, or as a month begins."""

from throttlewatch.config.durations import month_bounds
from throttlewatch.limiter.algorithms.base import SECOND_US, Algorithm, State

_DAY_US = 86_400 * SECOND_US


class FixedWindow(Algorithm):
    """The state is when the window opened, what is used, and the period under which it was last asked."""

    blank = [0, 0, 0, 0]  # noqa: RUF012

    def take(self, state: State, now: int, cost: int) -> int:
        age, used, period = now - state[1], state[2] + cost, self.period_us
        if age < period and used > cost:
            state[3] = period
            if used <= self.limit:
                state[2] = used
                return self.limit - used
            if age < 0 and -age > period:  # The clock was set back.
                state[1], age = now, 0
            return age - period
        if cost > self.limit:
            return -period
        state[1], state[2], state[3] = now, cost, period
        return self.limit - cost

    def give_back(self, state: State, taken_at: int, cost: int) -> None:
        if state[1] <= taken_at:
            state[2] = max(0, state[2] - cost)

    def overdraw(self, state: State, now: int, cost: int) -> None:
        reset_us = self.peek(state, now)[1]
        self.adopt(state, now, cost + (state[2] if reset_us else 0), reset_us or self.period_us)

    def peek(self, state: State, now: int) -> tuple[int, int]:
        if not (used := state[2]) or (reset_us := state[1] + self.period_us - now) <= 0:
            return self.limit, 0
        return (self.limit - used if used < self.limit else 0), reset_us

    def used(self, state: State, now: int) -> int:
        return state[2] if now - state[1] < state[3] else 0

    def adopt(self, state: State, now: int, used: int, reset_us: int) -> None:
        state[1], state[2], state[3] = now + reset_us - self.period_us, max(0, used), self.period_us


class CalendarMonth(Algorithm):
    """A window that opens for every key as a month begins, in UTC. `period_us` follows the month.

    The state is the start and the use of two months, so a clock that steps back across their edge renews neither.
    """

    blank = [0, 0, 0, 0, 0]  # noqa: RUF012
    _start_us = _end_us = 0

    def _used_in_month(self, state: State, now: int) -> int:
        if not self._start_us <= now < self._end_us:
            start, end = (second * SECOND_US for second in month_bounds(now // SECOND_US))
            self._start_us, self._end_us, self.period_us = start, end, end - start
        return state[2] if state[1] == self._start_us else state[4] if state[3] == self._start_us else 0

    def _note(self, state: State, used: int) -> None:
        if state[1] == self._start_us:
            state[2] = used
        else:
            state[1], state[2], state[3], state[4] = self._start_us, used, state[1], state[2]

    def take(self, state: State, now: int, cost: int) -> int:
        if (used := self._used_in_month(state, now) + cost) > self.limit:
            return now - self._end_us
        self._note(state, used)
        return self.limit - used

    def give_back(self, state: State, taken_at: int, cost: int) -> None:
        if used := self._used_in_month(state, taken_at):
            self._note(state, max(0, used - cost))

    def overdraw(self, state: State, now: int, cost: int) -> None:
        self._note(state, self._used_in_month(state, now) + cost)

    def peek(self, state: State, now: int) -> tuple[int, int]:
        used = self._used_in_month(state, now)
        return (max(0, self.limit - used), self._end_us - now) if used else (self.limit, 0)

    def used(self, state: State, now: int) -> int:
        return sum(state[at + 1] for at in (1, 3) if now - state[at] < 32 * _DAY_US)

    def adopt(self, state: State, now: int, used: int, reset_us: int) -> None:
        self._used_in_month(state, now)
        is_same_month = abs(now + reset_us - self._end_us) < _DAY_US  # Two clocks turn the month at two moments.
        self._note(state, used if used > 0 and is_same_month else 0)
