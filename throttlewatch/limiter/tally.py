"""What the request path writes down for snapshots and demand."""

from collections import defaultdict, deque
from collections.abc import MutableSequence


class Tally:
    """One policy's requests in one clock second. Written under the limiter's lock, read once it is closed."""

    __slots__ = ("asked", "end", "hits", "refused", "refused_hits", "requests", "start")

    def __init__(self, start: float, end: float) -> None:
        self.start, self.end = start, end
        self.hits: MutableSequence[str] = []
        """The key of each plain `hit`, which is a request of its own and costs 1."""
        self.refused_hits = 0
        self.requests: defaultdict[str, int] = defaultdict(int)
        """All other requests, by endpoint."""
        self.refused: dict[tuple[str, bool], int] = {}
        """Their refusals, by endpoint and whether enforced."""
        self.asked: defaultdict[str, int] = defaultdict(int)
        """Their cost by key; for concurrency, the peak."""


CLOSED = Tally(0.0, 0.0)
"""Covers no time, so the next request opens a new tally."""

DISCARD = Tally(float("-inf"), float("inf"))
"""Covers all time and keeps nothing, for a limiter that sends no events."""
DISCARD.hits = deque(maxlen=0)
