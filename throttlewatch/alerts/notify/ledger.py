"""What became of each notice, as people and metrics see it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from throttlewatch.alerts.records import Delivery, DeliveryStatus
from throttlewatch.state.database import Transaction
from throttlewatch.state.records import Attempt, LedgerEntry, StoredNotice
from throttlewatch.state.tables import notices
from throttlewatch.times import DAY_MS, to_time


class DeliveryCounts(NamedTuple):
    pending: int
    retrying: int
    given_up_last_day: int


def deliveries(
    db: Transaction, alert_ids: Iterable[str], silenced: Collection[str], with_attempts: bool
) -> dict[str, list[Delivery]]:
    """Each alert's notices, by receiver and then oldest first. `silenced` are the alerts that a silence covers."""
    entries = notices.ledger(db, alert_ids)
    attempts = notices.attempts(db, (one.notice.id for own in entries.values() for one in own if with_attempts))
    obstacles = {(notice.receiver, notice.rule): notice for notice in notices.pending(db) if notice.error}
    found = defaultdict(list)
    for alert_id, own in entries.items():
        for entry in sorted(own, key=lambda entry: entry.notice.receiver):
            obstacle = obstacles.get((entry.notice.receiver, entry.notice.rule))
            found[alert_id].append(_delivery(entry, alert_id in silenced, obstacle, attempts[entry.notice.id]))
    return found


def _delivery(entry: LedgerEntry, silenced: bool, obstacle: StoredNotice | None, attempts: list[Attempt]) -> Delivery:
    notice, error = entry.notice, entry.notice.error
    status: DeliveryStatus
    if entry.held or (silenced and not notice.outcome and notice.kind == "firing"):
        status, error = "held", ""
    elif notice.outcome:
        status = notice.outcome
    elif obstacle and not notice.attempts:
        status, error = "retrying", f"waiting behind an earlier notice: {obstacle.error}"
    else:
        status = "retrying" if notice.attempts else "queued"
    return Delivery(
        receiver=notice.receiver,
        notice=notice.kind,
        status=status,
        attempts=notice.attempts,
        delivered_at=to_time(notice.finished_at_ms or 0) if status == "delivered" else None,
        error=error,
        queued_at=to_time(notice.created_at_ms),
        next_attempt_at=to_time((obstacle or notice).next_attempt_at_ms) if status == "retrying" else None,
        idempotency_key=notice.idempotency_key,
        attempt_log=attempts,
    )


def delivery_counts(db: Transaction, receivers: Iterable[str], now_ms: int) -> dict[str, DeliveryCounts]:
    """For these receivers, and for any other that has a count."""
    queued = notices.pending(db)
    pending, retrying = Counter(one.receiver for one in queued), Counter(one.receiver for one in queued if one.error)
    given_up = Counter(one.receiver for one in notices.failed_since(db, now_ms - DAY_MS))
    names = sorted({*receivers, *pending, *given_up})
    return {name: DeliveryCounts(pending[name], retrying[name], given_up[name]) for name in names}
