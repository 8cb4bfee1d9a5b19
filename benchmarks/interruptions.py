"""`python -m benchmarks.interruptions` interrupts, pauses and kills four workers that decide on one key.

The key is under a fixed window, a sliding window, a quota on disk and a concurrency limit, with no `store` and with
events on. An interruption is an exception that a `SIGALRM` handler raises inside the limiter. In the first run no
pause outlasts `store_timeout`, so the counts must be exact. In the second the pauses last up to 1.5 s, under the
default `store_timeout`, so workers count alone and add their counts afterwards.
"""

import os
import sys

from benchmarks.bench_limiter import surroundings
from tests.support.interruptions import disturb

RUNS = {
    "100 brief pauses and 100 kills": {"kills": 100, "pause_seconds": None, "store_timeout": 1, "seed": 1},
    "100 pauses of 0.2 to 1.5 s": {"kills": 0, "pause_seconds": (0.2, 1.5), "seed": 2},
}


def main() -> None:
    is_sound = True
    with surroundings():
        for name, options in RUNS.items():
            run = disturb(
                interruptions=10_000, pauses=100, events=os.environ["BENCH_INTAKE"], overrides="off", **options
            )
            print(f"{name}: {', '.join(f'{key} {value}' for key, value in vars(run).items())}")
            is_exact = run.was_degraded or not (run.spent_twice or run.refused)
            is_sound &= is_exact and not (run.lost or run.invented or run.held_slots) and run.longest_seconds < 1
    sys.exit(not is_sound)


if __name__ == "__main__":
    main()
