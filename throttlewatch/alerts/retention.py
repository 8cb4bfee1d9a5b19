"""How long the state keeps alerts and what goes with them."""

from throttlewatch.state.database import Transaction
from throttlewatch.state.tables import alerts, audit, notifications, overrides, silences
from throttlewatch.times import DAY_MS, to_time

RETENTION_MS = 400 * DAY_MS


def prune(db: Transaction, now_ms: int) -> None:
    alerts.prune(db, now_ms - RETENTION_MS)
    notifications.prune(db, now_ms - DAY_MS)
    silences.prune(db, to_time(now_ms - RETENTION_MS))
    audit.prune(db, to_time(now_ms - RETENTION_MS))
    overrides.prune(db, to_time(now_ms - RETENTION_MS), to_time(now_ms - 7 * DAY_MS))
