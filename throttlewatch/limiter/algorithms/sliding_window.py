"""A count of the requests in the period that ends now."""

from bisect import bisect_left

from throttlewatch.limiter.algorithms.base import Algorithm, State

EXACT_SLIDING_LIMIT = 1000


class SlidingWindow(Algorithm):
    """The state is the period under which it was last asked, then `total, time, total, time, total...`, oldest first.

    Totals run on, so what is used is the last less the first. Above `EXACT_SLIDING_LIMIT`, times are rounded up to a
    hundredth of the period, which bounds the list.
    """

    blank = [0, 0, 0]  # noqa: RUF012

    def __init__(self, limit: int, period_us: int, burst: int) -> None:
        super().__init__(limit, period_us, burst)
        self._grain_us = period_us // 100 if limit > EXACT_SLIDING_LIMIT else 0
        self.script_terms = self._grain_us, 0

    def take(self, state: State, now: int, cost: int) -> int:
        state[1] = period = self.period_us
        if (size := len(state)) > 3 and now - state[3] >= period:
            del state[2 : _first_after(state, now - period) - 1]
            size = len(state)
        total = state[-1] + cost
        remaining = self.limit - total + state[2]
        if remaining >= 0:
            if size > 3 and now <= state[-2]:
                state[-1] = total
            else:
                state.extend((self._stamp(now) if self._grain_us else now, total))
            return remaining
        if cost > self.limit:
            return -period
        if state[-2] > now and state[-2] - now > period:  # The clock was set back.
            del state[3:-2]
            state[3], size = now, 5
        position, enough = 4, state[2] - remaining
        while state[position] < enough and position < size - 1:
            position += 2
        return now - state[position - 1] - period if now - state[position - 1] < period else -1

    def _stamp(self, now: int) -> int:
        return now + -now % self._grain_us if self._grain_us else now

    def give_back(self, state: State, taken_at: int, cost: int) -> None:
        position = _first_after(state, taken_at - 1)
        if position == len(state) or state[3] > self._stamp(taken_at):
            return
        charged, later = state[position + 1] - state[position - 1], state[position:]
        for index in range(1, len(later), 2):
            later[index] -= min(cost, charged)
        state[position:] = later if cost < charged else later[2:]

    def overdraw(self, state: State, now: int, cost: int) -> None:
        state[1] = self.period_us
        if len(state) > 3 and now <= state[-2]:
            state[-1] += cost
        else:
            state.extend((self._stamp(now), state[-1] + cost))

    def peek(self, state: State, now: int) -> tuple[int, int]:
        horizon = now - self.period_us
        if len(state) == 3 or state[-2] <= horizon:
            return self.limit, 0
        first = 3 if state[3] > horizon else _first_after(state, horizon)
        remaining = self.limit - state[-1] + state[first - 1]
        return (remaining if remaining > 0 else 0), state[first] - horizon

    def used(self, state: State, now: int) -> int:
        return state[-1] - state[2] if len(state) > 3 and now - state[-2] < state[1] else 0

    def adopt(self, state: State, now: int, used: int, reset_us: int) -> None:
        """The numbers give the total and the oldest time. What this list lacks of the total counts as spent now."""
        if used <= 0 or not reset_us:
            del state[3:]
            return
        oldest = now + reset_us - self.period_us
        first = _first_after(state, oldest)
        if first == 3 and len(state) > 3:  # Its oldest request is the one that the numbers date.
            first += 2 * (state[4] - state[2] == 1)
            base = state[2]
        else:
            base = state[first - 1] - 1
        new = state[:2]
        new.extend((base, oldest, base + 1))
        new += state[first:]
        if new[-1] < base + used and now > new[-2]:
            new.extend((self._stamp(now), base + used))
        while new[-3] >= base + used:
            del new[-2:]
        new[1], new[-1] = self.period_us, base + used
        state[:] = new


def _first_after(state: State, moment: int) -> int:
    """The position of the first time that is later, or the state's length."""
    if len(state) == 3 or state[3] > moment:
        return 3
    if len(state) == 5 or state[5] > moment:
        return 5
    return 3 + 2 * bisect_left(range(3, len(state), 2), moment + 1, key=state.__getitem__)
