"""A count of the requests in flight."""

from collections.abc import Iterable

from throttlewatch.limiter.algorithms.table import SECOND_US, Table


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
