"""Everything that removes rows: retention, repair and erasure. ClickHouse rebuilds the rollups with the rows."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from throttlewatch.analytics.engine.errors import NOTHING_TO_KILL
from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.writing.batch import TABLES
from throttlewatch.analytics.writing.identities import statement_sized, string_literal
from throttlewatch.analytics.writing.pipeline_health import HealthRecord, write_health

_RACE_SECONDS = 600
"""Two copies of an event are stored only by writers that overlap, so never further apart than this."""
_SEQS_AT_ONCE = 4000


def read_retention(store: EventStore) -> dict[str, int]:
    """For how many days after they were stored each table keeps its rows."""
    tables = store.query("SELECT name, engine_full FROM system.tables WHERE database = currentDatabase()")
    return {name: int(days[1]) for name, engine in tables if (days := re.search(r"toIntervalDay\((\d+)\)", engine))}


def set_retention(store: EventStore, days_by_table: Mapping[str, int]) -> None:
    for table, present in read_retention(store).items():
        if (days := days_by_table.get(table, present)) != present:
            if days < present:
                drop_expired_parts(store, {table: days})
            store.long_command(f"ALTER TABLE {table} MODIFY TTL toDateTime(stored_at) + INTERVAL {days:d} DAY")


def drop_expired_parts(store: EventStore, days_by_table: Mapping[str, int]) -> None:
    """ClickHouse needs room for a copy of a part before it applies a shorter retention to it. This needs none."""
    for table, days in days_by_table.items():
        expired = f"SELECT _part FROM {table} GROUP BY _part HAVING max(stored_at) < now() - INTERVAL {days:d} DAY"
        for (part,) in store.query(expired):
            with suppress(StoreError):  # It was merged meanwhile, or the account may not. Its rows then expire later.
                store.command(f"ALTER TABLE {table} DROP PART {string_literal(part)}")


def mutate(store: EventStore, table: str, change: str) -> None:
    """Run `ALTER TABLE table change` to its end. It rewrites the table, which can take many minutes."""
    try:
        store.long_command(f"ALTER TABLE {table} {change}")
    except StoreError as error:  # Before 26.10 it says this once the others are done. They catch up as they return.
        if "some replicas are inactive" not in str(error):
            raise


def kill_mutations(store: EventStore, condition: str) -> None:
    """End those that meet `condition`, if any do, and remove their statements from the disk."""
    try:
        store.command(f"KILL MUTATION WHERE database = currentDatabase() AND {condition}")
    except StoreError as error:
        if error.code != NOTHING_TO_KILL:
            raise


def delete_rows(store: EventStore, table: str, condition: str) -> int:
    """Returns how many rows met the condition."""
    if count := int(store.value(f"SELECT count() FROM {table} WHERE {condition}")):
        mutate(store, table, f"DELETE WHERE {condition}")
    return count


def delete_sources(store: EventStore, sources: Iterable[str]) -> int:
    """Delete every event of these sources, so that they can be written again. Returns how many there were."""
    conditions = list(map(_of_source, sources))
    for table in ("held_events", "matched_refusals"):
        _delete_any_of(store, table, conditions)
    return sum(_delete_any_of(store, table, conditions) for table in TABLES.values())


def delete_events(store: EventStore, table: str, source: str, seqs: Sequence[int], among: str = "true") -> None:
    _delete_any_of(store, table, (f"{among} AND {events}" for events in _of_events(source, seqs)))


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
        if removed := _delete_any_of(store, table, _later_copies(store, table, recent)):
            write_health(store, [HealthRecord(started, "repair", table, removed)])
            total += removed
    write_health(store, [HealthRecord(started, "checked")])
    return total


def _later_copies(store: EventStore, table: str, recent: str) -> Iterator[str]:
    """Conditions that spell the copies out, since a mutation's subquery finds no database in chdb-core 26.12."""
    doubled = f"SELECT source FROM {table} WHERE {recent} GROUP BY source HAVING count() > groupBitmap(seq)"
    for (source,) in store.query(doubled):
        inserts = store.query(
            f"""SELECT toUnixTimestamp64Micro(later), groupArray(seq) FROM (
                SELECT seq, arrayJoin(arraySlice(arraySort(groupUniqArray(write_by)), 2)) AS later
                FROM {table} WHERE {recent} AND {_of_source(source)} GROUP BY seq HAVING count() > 1
            ) GROUP BY later"""
        )
        for write_by, seqs in inserts:
            for events in _of_events(source, seqs):
                yield f"{events} AND toUnixTimestamp64Micro(write_by) = {write_by}"


def _of_source(source: str) -> str:
    return f"source = {string_literal(source)}"


def _of_events(source: str, seqs: Sequence[int]) -> Iterator[str]:
    for start in range(0, len(seqs), _SEQS_AT_ONCE):
        yield f"{_of_source(source)} AND seq IN ({','.join(map(str, seqs[start : start + _SEQS_AT_ONCE]))})"


def _delete_any_of(store: EventStore, table: str, conditions: Iterable[str]) -> int:
    """In as few mutations as hold the conditions, since each rewrites the parts that it touches."""
    return sum(delete_rows(store, table, " OR ".join(some)) for some in statement_sized(conditions, len))
