"""`python -m benchmarks.flood [LIMIT]`: wrk against four workers with no `store`, which are killed and recycled.

It fails unless exactly the limit is admitted. When kills come at any moment, each may catch one request between its
charge and its handler, so that run may fall short by as many, and no unit of the limit may be spent twice.
"""

import sys
import tempfile

from tests.support.workers import flood

KILLS = 12


def main() -> None:
    limit, failed = int(sys.argv[1]) if sys.argv[1:] else 24_000, False
    for options, at_any_moment in (("", False), ("--preload", False), ("--preload", True)):
        with tempfile.TemporaryDirectory() as directory:
            run = flood(directory, limit, kills=KILLS, at_any_moment=at_any_moment, options=options)
        print(
            f"gunicorn {options or '(no preload)'}, kills {'at any moment' if at_any_moment else 'in a handler'}: "
            f"{run.admitted:,} of {limit:,} admitted by {run.workers} workers, {run.spent_twice} spent twice; "
            f"{run.killed} killed, {run.recycled} recycled",
            flush=True,
        )
        failed |= bool(run.spent_twice) or not limit - at_any_moment * run.killed <= run.admitted <= limit
    sys.exit(failed)


if __name__ == "__main__":
    main()
