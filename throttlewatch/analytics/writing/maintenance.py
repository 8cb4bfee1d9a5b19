"""Everything that removes rows: retention, repair and erasure. ClickHouse rebuilds the rollups with the rows."""

import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.batch import TABLES
from throttlewatch.analytics.writing.identities import string_literal
from throttlewatch.analytics.writing.pipeline_health import HealthRecord, write_health

_RACE_SECONDS = 600
"""Two copies of an event are stored only by writers that overlap, so never further apart than this."""
_SOURCES_AT_ONCE = 25  # The longest sources, each named twice, stay under ClickHouse's 256 KiB for a statement.


def read_retention(store: EventStore) -> dict[str, int]:
    """For how many days after they were stored each table keeps its rows."""
    tables = store.query("SELECT name, engine_full FROM system.tables WHERE database = currentDatabase()")
    return {name: int(days[1]) for name, engine in tables if (days := re.search(r"toIntervalDay\((\d+)\)", engine))}


def set_retention(store: EventStore, days_by_table: Mapping[str, int]) -> None:
    for table, present in read_retention(store).items():
        if (days := days_by_table.get(table, present)) != present:
            store.command(f"ALTER TABLE {table} MODIFY TTL toDateTime(stored_at) + INTERVAL {days:d} DAY")


def mutate(store: EventStore, table: str, change: str) -> None:
    """Run `ALTER TABLE table change` to its end."""
    store.command(f"ALTER TABLE {table} {change}", None, {"mutations_sync": 2, "allow_nondeterministic_mutations": 1})


def delete_rows(store: EventStore, table: str, condition: str) -> int:
    """Returns how many rows met the condition."""
    if count := int(store.value(f"SELECT count() FROM {table} WHERE {condition}")):
        mutate(store, table, f"DELETE WHERE {condition}")
    return count


def delete_sources(store: EventStore, sources: Iterable[str]) -> int:
    """Delete every event of these sources, so that they can be written afresh. Returns how many there were."""
    return sum(delete_rows(store, table, among) for among in _among(list(sources)) for table in TABLES.values())


def repair(store: EventStore, unless_within_seconds: float = 0) -> int:
    """Among rows stored since the last pass, keep only the first copy of each event. Returns how many went.

    Any number of processes may do this at once: all agree on which copy is first. With `unless_within_seconds`,
    one's pass serves for the others.
    """
    started = datetime.fromtimestamp(store.value("SELECT toUnixTimestamp(now())"), UTC)
    checked = store.value("SELECT toUnixTimestamp(max(ts)) FROM pipeline_health WHERE kind = 'checked'")
    if 0 <= started.timestamp() - checked < unless_within_seconds:
        return 0
    recent = f"stored_at >= toDateTime({max(0, checked - _RACE_SECONDS)})"
    total = 0
    for table in TABLES.values():
        doubled = store.query(
            f"SELECT source FROM {table} WHERE {recent} GROUP BY source HAVING count() > groupBitmap(seq)"
        )
        for among in _among([source for (source,) in doubled]):
            later_copies = f"""
                SELECT source, seq, arrayJoin(arraySlice(arraySort(groupUniqArray(write_by)), 2))
                FROM `{store.database}`.{table} WHERE {recent} AND {among} GROUP BY source, seq HAVING count() > 1
            """
            if removed := delete_rows(store, table, f"{among} AND (source, seq, write_by) IN ({later_copies})"):
                write_health(store, [HealthRecord(started, "repair", table, removed)])
                total += removed
    write_health(store, [HealthRecord(started, "checked")])
    return total


def _among(sources: list[str]) -> list[str]:
    return [
        f"source IN ({','.join(map(string_literal, sources[start : start + _SOURCES_AT_ONCE]))})"
        for start in range(0, len(sources), _SOURCES_AT_ONCE)
    ]
