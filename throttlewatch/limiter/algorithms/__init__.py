"""The algorithms, each with the state of all its keys. Times are whole microseconds, so the arithmetic is exact.

Nothing here locks or reads a clock. `limits.lua` is the same arithmetic for Redis, and one test suite holds both.
"""

from typing import Any

from throttlewatch.limiter.algorithms.concurrency import Concurrency
from throttlewatch.limiter.algorithms.fixed_window import CalendarMonth, FixedWindow
from throttlewatch.limiter.algorithms.sliding_window import SlidingWindow
from throttlewatch.limiter.algorithms.table import FIRST_SWEEP_KEYS, SECOND_US, Table, microseconds
from throttlewatch.limiter.algorithms.token_bucket import TokenBucket

__all__ = [
    "FIRST_SWEEP_KEYS",
    "SECOND_US",
    "TABLES",
    "CalendarMonth",
    "SlidingWindow",
    "Table",
    "TokenBucket",
    "microseconds",
]

TABLES: dict[str, type[Table[Any]]] = {
    "fixed_window": FixedWindow,
    "sliding_window": SlidingWindow,
    "token_bucket": TokenBucket,
    "concurrency": Concurrency,
}
