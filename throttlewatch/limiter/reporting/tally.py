"""What the request path writes down for snapshots and demand."""

from collections import defaultdict
from functools import partial

from throttlewatch.events import ALL_POLICIES
from throttlewatch.limiter.algorithms import SECOND_US
from throttlewatch.limiter.policies.policy import PolicyRate, Shortcut

REQUESTS, REJECTED, WOULD_REJECT = range(3)


def new_counts() -> list[int]:
    return [0, 0, 0]


class Tally:
    """One clock second's requests. It is written by the recorder, and read once it is closed."""

    __slots__ = ("asked", "counts", "end_us", "keys", "refused", "second", "start_us")

    def __init__(self, now_us: int) -> None:
        self.second = now_us // SECOND_US
        self.start_us, self.end_us = self.second * SECOND_US, (self.second + 1) * SECOND_US
        self.counts: defaultdict[tuple[str, str], list[int]] = defaultdict(new_counts)
        """By policy and endpoint."""
        self.asked: defaultdict[PolicyRate, defaultdict[str, int]] = defaultdict(partial(defaultdict, int))
        """The cost by key; for concurrency, the peak."""
        self.keys: dict[Shortcut, list[str]] = {}
        """The key of each request that a shortcut decided. Those requests are in neither `counts` nor `asked`."""
        self.refused: defaultdict[Shortcut, int] = defaultdict(int)
        """How many of them it refused."""

    def size(self) -> int:
        return sum(map(len, [*self.keys.values(), *self.asked.values()]))

    def close(self) -> None:
        """Cover no time, so that the next request opens another."""
        self.end_us = self.start_us

    def count_shortcuts(self) -> None:
        """Add them to `counts`, once."""
        for shortcut, keys in self.keys.items():
            names = ALL_POLICIES, shortcut.observed_as, *[rate.policy.name for rate, _ in shortcut.charges]
            for name in filter(None, names):
                counts = self.counts[name, shortcut.endpoint]
                counts[REQUESTS] += len(keys)
                counts[REJECTED] += self.refused[shortcut]

    def forget_keys(self) -> None:
        """Give up demand, to save memory. The counts stay exact."""
        self.count_shortcuts()
        self.keys.clear()
        self.asked.clear()
