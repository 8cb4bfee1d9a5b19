"""What every algorithm does with its keys: keeping them, lending them to other limits, and sweeping them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from math import floor
from operator import attrgetter
from typing import Any, Generic, TypeVar

SECOND_US = 1_000_000
FIRST_SWEEP_KEYS = 32_768

_SWEEP_BATCH = 256

_period_of = attrgetter("period_us")

State = TypeVar("State")


def microseconds(seconds: float) -> int:
    return floor(seconds * 1e6 + 0.5)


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
        self._batches: list[list[str]] = []
        """The keys that the sweep under way has yet to look at. Each batch has keys of every age."""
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
        if not self._batches:
            keys, count = list(states), len(states) // _SWEEP_BATCH + 1
            self._batches = [keys[first::count] for first in range(count)]
        self.evict(self._batches.pop(), now, len(states) - self.max_keys + 1)
        sweep_at = len(states) + _SWEEP_BATCH // 4 if self._batches else max(2 * len(states), FIRST_SWEEP_KEYS)
        self._sweep_at = min(self.max_keys, sweep_at)
