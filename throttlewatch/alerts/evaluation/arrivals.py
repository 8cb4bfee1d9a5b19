"""Follows what is stored, and reads no table that has not changed."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting import arrivals
from throttlewatch.analytics.queries.alerting.activity import TABLES, Activity, read_activity
from throttlewatch.analytics.queries.health import recent_heartbeats
from throttlewatch.times import DAY_MS, MINUTE_MS, SECOND_MS

VISIBLE_WITHIN_MS = 2 * MINUTE_MS
"""A row is stamped when its insert begins, and can be read by this much later."""
FIRST_LOOKBACK_MS = DAY_MS
READ_ALL_EVERY_MS = 30 * SECOND_MS  # A table keeps its size if as many rows expire as arrive.
_RECOUNT_EVERY_MS = 10 * MINUTE_MS


class Arrived(NamedTuple):
    heartbeats: list[dict[str, Any]]
    rows: list[dict[str, Any]]


@dataclass(frozen=True)
class StoreCursor:
    """What is known of the store as of one look. Its times are on the store's clock."""

    at_ms: int = 0
    sizes: dict[str, int] = field(default_factory=dict)
    inserts: frozenset[tuple[str, int, int]] = frozenset()  # Those that the next look may find again.
    kafka_topics: list[tuple[str, int, int]] = field(default_factory=list)
    activity: Activity = field(default_factory=Activity)
    read_all_at_ms: int = 0
    recounted_at_ms: int = 0

    def advance(
        self, store: EventStore, looked_at_ms: int | None, active_from_ms: int
    ) -> tuple["StoreCursor", Arrived]:
        """Look again. The last look that was saved, by any scheduler, was at `looked_at_ms`."""
        at_ms, sizes = arrivals.table_sizes(store)
        since = min(looked_at_ms or at_ms - FIRST_LOOKBACK_MS, at_ms) - VISIBLE_WITHIN_MS
        is_stale = abs(at_ms - self.read_all_at_ms) >= READ_ALL_EVERY_MS

        def changed(table: str) -> bool:
            return sizes[table] != self.sizes.get(table, 0) or (is_stale and sizes[table] > 0)

        heartbeats = []
        if changed("heartbeats"):  # They vouch for what came before them, so they are read first.
            heartbeats = recent_heartbeats(store, since)
            sizes = arrivals.table_sizes(store)[1] | {"heartbeats": sizes["heartbeats"]}
        tables = list(filter(changed, TABLES))
        inserts = {one for one in self.inserts if one[0] not in tables} | arrivals.inserts(store, tables, since)
        rows = []
        if new := {(table, stored) for table, stored, _ in inserts - self.inserts}:
            found = arrivals.arrivals(store, {table for table, _ in new}, min(stored for _, stored in new))
            rows = [row for row in found if (row["kind"], row["stored"]) in new]
        cursor = replace(self, at_ms=at_ms, sizes=sizes, inserts=frozenset(inserts))
        if is_stale:
            cursor = replace(cursor, read_all_at_ms=at_ms)
        if changed("pipeline_health"):
            cursor = replace(cursor, kafka_topics=arrivals.kafka_health(store, since))
        if abs(at_ms - self.recounted_at_ms) < _RECOUNT_EVERY_MS:
            return replace(cursor, activity=self.activity.with_rows(rows)), Arrived(heartbeats, rows)
        filled = [table for table in TABLES if sizes[table]]
        activity = read_activity(store, ["live"], active_from_ms, tables=filled)
        return replace(cursor, activity=activity, recounted_at_ms=at_ms), Arrived(heartbeats, rows)
