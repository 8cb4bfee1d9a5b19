"""What the request path writes down for snapshots and demand."""

from collections import defaultdict, deque
from collections.abc import MutableSequence
from typing import Any

_UNUSED: defaultdict[str, int] = defaultdict()


class Tally:
    """One policy's or plan's requests in a clock second. Written under the limiter's lock, and read once closed."""

    __slots__ = (
        "asked",
        "end",
        "forgotten_hits",
        "hits",
        "refused_hits",
        "rejected",
        "rejected_hits",
        "requests",
        "start",
        "would_reject",
    )

    def __init__(self, start: float, end: float, hits_only: bool = False) -> None:
        self.start, self.end = start, end
        self.hits: MutableSequence[str] = []
        """The key of each request that took a short way: a policy's plain `hit`, or a plan's lane."""
        self.refused_hits: list[Any] = []
        """The key, the wait and the time of each plain `hit` that was refused. They join `hits` when taken."""
        self.rejected_hits = self.forgotten_hits = 0
        self.requests = _UNUSED if hits_only else defaultdict(int)
        """All other requests by endpoint, as are `rejected` and `would_reject`."""
        self.rejected = _UNUSED if hits_only else defaultdict(int)
        self.would_reject = _UNUSED if hits_only else defaultdict(int)
        self.asked = _UNUSED if hits_only else defaultdict(int)
        """Their cost by key; for concurrency, the peak."""

    def take_refused_hits(self) -> list[Any]:
        taken, self.refused_hits = self.refused_hits, []
        self.hits += taken[::3]
        self.rejected_hits += len(taken) // 3
        return taken

    def forget_keys(self) -> None:
        """Give up demand, to save memory. The counts stay exact."""
        self.forgotten_hits += len(self.hits)
        self.hits.clear()
        self.asked.clear()


CLOSED = Tally(0.0, 0.0)
"""Covers no time, so the next request opens a new tally."""

DISCARD = Tally(float("-inf"), float("inf"))
"""Covers all time and keeps nothing, for a limiter that sends no events."""
DISCARD.hits = deque(maxlen=0)
