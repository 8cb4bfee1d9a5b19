"""What the request path writes down for snapshots, demand and usage."""

from collections import Counter, defaultdict
from functools import partial

from throttlewatch.limiter.algorithms import SECOND_US
from throttlewatch.limiter.policies.policy import PolicyRate, Shortcut

REQUESTS, REJECTED, WOULD_REJECT = range(3)


def new_counts() -> list[int]:
    return [0, 0, 0]


def new_usage() -> tuple[Counter[str], Counter[str]]:
    """By key: the cost that was spent, and the requests that were refused."""
    return Counter(), Counter()


class Tally:
    """One clock second's requests. It is written by the recorder, and read once it is closed."""

    __slots__ = ("asked", "counts", "end_us", "keys", "refused", "second", "start_us", "usage")

    def __init__(self, now_us: int) -> None:
        self.second = now_us // SECOND_US
        self.start_us, self.end_us = self.second * SECOND_US, (self.second + 1) * SECOND_US
        self.counts: defaultdict[tuple[str, str], list[int]] = defaultdict(new_counts)
        """By policy and endpoint."""
        self.asked: defaultdict[PolicyRate, defaultdict[str, int]] = defaultdict(partial(defaultdict, int))
        """The cost by key; for concurrency, the peak."""
        self.keys: dict[Shortcut, list[str]] = {}
        """The key of each request that a shortcut decided. Those requests are in neither `counts` nor `asked`."""
        self.refused: defaultdict[Shortcut, list[str]] = defaultdict(list)
        """Those of them that it refused."""
        self.usage: defaultdict[tuple[PolicyRate, int], tuple[Counter[str], Counter[str]]] = defaultdict(new_usage)
        """Of quotas, by rate and second. What is given back belongs to the second of its charge."""

    def size(self) -> int:
        return sum(map(len, [*self.keys.values(), *self.asked.values()]))

    def close(self) -> None:
        """Cover no time, so that the next request opens another."""
        self.end_us = self.start_us

    def count_shortcuts(self) -> None:
        """Add them to `counts` and `usage`, once."""
        for shortcut, keys in self.keys.items():
            requests, rejected = len(keys), len(self.refused.get(shortcut, ()))
            for row in shortcut.rows:
                counts = self.counts[row]
                counts[REQUESTS] += requests
                counts[REJECTED] += rejected
            for rate, cost in shortcut.charges:
                if rate.is_quota:
                    (used, refused), its_refused = self.usage[rate, self.second], Counter(self.refused[shortcut])
                    refused.update(its_refused)
                    used.update({key: (n - its_refused.get(key, 0)) * cost for key, n in Counter(keys).items()})

    def forget_keys(self) -> None:
        """Give up demand, to save memory. The counts and usage stay exact."""
        self.count_shortcuts()
        self.keys.clear()
        self.asked.clear()
