"""A count of the requests in flight."""

from throttlewatch.limiter.algorithms.base import SECOND_US, Algorithm, State


class Concurrency(Algorithm):
    """The state lists the slots in use. In place of a cost it takes the slot's id, so freeing one twice is harmless.

    Nobody can tell when a slot will free up, so the wait is one second.
    """

    blank = [0]  # noqa: RUF012

    def take(self, state: State, now: int, cost: int) -> int:
        if (remaining := self.limit - len(state)) < 0:
            return -SECOND_US
        state.append(cost)
        return remaining

    def give_back(self, state: State, taken_at: int, cost: int) -> None:
        if cost in state:
            state.remove(cost)

    def peek(self, state: State, now: int) -> tuple[int, int]:
        return (free if (free := self.limit - len(state) + 1) > 0 else 0), 0

    def used(self, state: State, now: int) -> int:
        return len(state) - 1

    def merge(self, state: State, before: State, after: State, now: int) -> None:
        for slot in set(before[1:]).difference(after):
            self.give_back(state, now, slot)
        state.extend(set(after[1:]).difference(before, state))
