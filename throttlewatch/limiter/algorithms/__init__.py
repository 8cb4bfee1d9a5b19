"""The arithmetic of each algorithm. Times are whole microseconds, so it is exact.

Nothing here keeps a state, locks or reads a clock. `limits.lua` is the same for Redis, and one test suite holds both.
"""

from throttlewatch.limiter.algorithms.base import SECOND_US, Algorithm, State, microseconds
from throttlewatch.limiter.algorithms.concurrency import Concurrency
from throttlewatch.limiter.algorithms.fixed_window import CalendarMonth, FixedWindow
from throttlewatch.limiter.algorithms.sliding_window import SlidingWindow
from throttlewatch.limiter.algorithms.token_bucket import TokenBucket

__all__ = ["ALGORITHMS", "SECOND_US", "Algorithm", "State", "microseconds"]

ALGORITHMS: dict[str, type[Algorithm]] = {
    "fixed_window": FixedWindow,
    "sliding_window": SlidingWindow,
    "token_bucket": TokenBucket,
    "concurrency": Concurrency,
    "month": CalendarMonth,
}
"""In the order of `limits.lua`."""
