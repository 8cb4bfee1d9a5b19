"""What every algorithm does with one key's state."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, MutableSequence
from math import floor
from types import MethodType
from typing import Any

SECOND_US = 1_000_000

State = MutableSequence[int]
"""One key's counter. Its first number is the store's, and the rest can be read under any rate."""


def microseconds(seconds: float) -> int:
    return floor(seconds * 1e6 + 0.5)


class Algorithm(ABC):
    """An algorithm at one rate.

    It changes a state in place, and each statement leaves it whole, since a signal handler may raise after any.
    """

    blank: list[Any]
    """The state of a key that has used nothing. Copy it."""
    script_terms = (0, 0)
    """What `limits.lua` needs besides the rate."""

    def __init__(self, limit: int, period_us: int, burst: int) -> None:
        self.limit, self.period_us, self.capacity = limit, period_us, burst
        self.decode: Callable[[Any], State] = MethodType(array, "q")
        """It also copies a state. An array serves as a list does, and a long one is read by one copy."""
        self.encode: Callable[[Any], bytes] = array.tobytes
        """For a state that `decode` has made."""

    @abstractmethod
    def take(self, state: State, now: int, cost: int) -> int:
        """Charge `cost` and return what remains; or charge nothing and return minus the wait."""

    @abstractmethod
    def give_back(self, state: State, taken_at: int, cost: int) -> None:
        """Undo a `take`, or part of one."""

    def overdraw(self, state: State, now: int, cost: int) -> None:
        """Charge `cost` whether or not there is room."""
        raise NotImplementedError

    @abstractmethod
    def peek(self, state: State, now: int) -> tuple[int, int]:
        """What remains, and how long until that grows (0 if nothing is used). It changes nothing."""

    @abstractmethod
    def used(self, state: State, now: int) -> int:
        """Roughly how much is in use, under the rate that last charged it. At 0 the state may be dropped."""

    def adopt(self, state: State, now: int, used: int, reset_us: int) -> None:
        """Make `peek` agree with these numbers, which another store gave."""
        raise NotImplementedError

    def clear(self, state: State) -> None:
        state[:] = self.blank if type(state) is list else self.decode(self.blank)

    def adjust(self, state: State, now: int, change: int) -> None:
        """Add to what is used, as far as there is room, or take off it, where the time of the charge is not known."""
        remaining, reset_us = self.peek(state, now)
        if change < 0:
            self.adopt(state, now, self.capacity - remaining + change, reset_us)
        elif change and remaining:
            self.take(state, now, min(change, remaining))

    def merge(self, state: State, before: State, after: State, now: int) -> None:
        """Add what a copy has counted between `before` and `after`."""
        self.adjust(state, now, self.peek(before, now)[0] - self.peek(after, now)[0])
