"""Times every command, endpoint and page on a small and a large input: `python -m benchmarks.timings [small]`.

A command is a whole process, and a page is loaded in Chromium until every panel is drawn. Pages and endpoints cover
all the stored time. Each figure is the best of three, or the only run of what takes over three seconds or writes.
"""

import time
from collections.abc import Callable

Timing = tuple[str, float, float]
"""What was timed, its seconds, and the peak resident megabytes of the command or of `serve`."""
QUERY = "SELECT client, count() AS n FROM rejections GROUP BY client ORDER BY n DESC LIMIT 20"


def best(work: Callable[[], object], runs: int = 3) -> float:
    seconds: list[float] = []
    while len(seconds) < runs and sum(seconds) < 3:
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return min(seconds)
