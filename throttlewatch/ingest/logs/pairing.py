"""Finding the same refusal in nginx's error log and in its access log.

nginx writes the error line as it refuses, and the access line when the request ends: nearly always in the same second,
and later by up to its `lingering_time` while it discards a body.
"""

import hashlib
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import lru_cache

from throttlewatch.analytics.writing.log_ledger import LoggedRefusal, LogLedger
from throttlewatch.ingest.logs.entries import Entry

NGINX_STATUSES = frozenset({429, 444, 503})
"""With which nginx may have refused, whatever the import was told."""

MAX_LAG_SECONDS = 30


@lru_cache(maxsize=4096)
def request_hash(ip: str, method: str, path: str) -> int:
    return int.from_bytes(hashlib.blake2b(f"{ip} {method} {path}".encode(), digest_size=8).digest(), signed=True)


def partners(ledger: LogLedger, logged_refusals: Sequence[LoggedRefusal]) -> list[LoggedRefusal | None]:
    """For each refusal in one log, the other log's that is not yet taken and is nearest in time. Sets `partner`."""
    found: list[LoggedRefusal | None] = [None] * len(logged_refusals)
    if not logged_refusals:
        return found
    in_error_log, seconds = logged_refusals[0].in_error_log, [logged.second for logged in logged_refusals]
    others = ledger.unpaired(
        not in_error_log, min(seconds) - MAX_LAG_SECONDS, max(seconds) + MAX_LAG_SECONDS, MAX_LAG_SECONDS
    )
    free: dict[tuple[int, int], deque[LoggedRefusal]] = defaultdict(deque)
    for other in sorted(others, key=lambda other: not other.counted):
        free[other.request, other.second].append(other)
    requests = {other.request for other in others}
    waiting = [at for at, logged in enumerate(logged_refusals) if logged.request in requests]
    waiting.sort(key=lambda at: not logged_refusals[at].counted)
    for lag in range(MAX_LAG_SECONDS + 1):
        for at in waiting:
            logged = logged_refusals[at]
            if queue := free.get((logged.request, logged.second + (lag if in_error_log else -lag))):
                found[at] = other = queue.popleft()
                logged.partner = other.line_id
        waiting = [at for at in waiting if found[at] is None]
    return found


def joined(error: LoggedRefusal, access: LoggedRefusal, method: str, path: str) -> Entry:
    """The error line's time and zone, and the access line's caller. nginx refuses before it checks a user's name."""
    return Entry(
        error.second,
        method,
        path,
        access.ip or error.ip,
        "",
        access.status,
        user_agent=access.user_agent,
        forwarded_for=access.forwarded_for,
        policy=error.policy,
        request_id=access.request_id,
    )
