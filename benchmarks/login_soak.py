"""`python -m benchmarks.login_soak [ROUNDS]`: logins and guesses while Redis is paused, filled and failed over.

It fails if an attacked account gets other than its five guesses, or a customer with the right password is refused.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.support.redis_servers import cluster, sentinel_group
from tests.support.workers import GUNICORN, UVICORN, login_soak

SETUPS = {
    "gunicorn with threads, Redis Sentinel": (f"{GUNICORN} --threads 4", sentinel_group),
    "uvicorn, Redis Cluster": (UVICORN, partial(cluster, service="soak")),
    "uvicorn, Valkey Sentinel": (UVICORN, partial(sentinel_group, program="valkey-server")),
}


def main() -> None:
    rounds, failed = int(sys.argv[1]) if sys.argv[1:] else 3, False
    for name, (command, start) in SETUPS.items():
        with tempfile.TemporaryDirectory() as directory, start(directory) as group:
            statuses, log = login_soak(Path(directory, "app"), group, command, rounds=rounds)
        victims = [counts for account, counts in statuses.items() if account.startswith("victim")]
        customers = [counts for account, counts in statuses.items() if account.startswith("customer")]
        extra, locked_out = sum(abs(counts[401] - 5) for counts in victims), sum(counts[429] for counts in customers)
        print(
            f"{name}: {sum(counts.total() for counts in victims):,} guesses at {len(victims)} accounts, {extra} extra; "
            f"{sum(counts.total() for counts in customers):,} right passwords, {locked_out} refused; "
            f"workers fell back {log.count('Redis is unavailable')} times",
            flush=True,
        )
        failed |= bool(extra or locked_out)
    sys.exit(failed)


if __name__ == "__main__":
    main()
