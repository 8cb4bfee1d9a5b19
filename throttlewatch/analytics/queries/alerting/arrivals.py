"""What has been stored lately, from which sources, and for which times."""

from collections.abc import Collection, Sequence
from typing import Any

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.activity import activity_columns
from throttlewatch.analytics.queries.alerting.selection import SETTINGS, WITHOUT_PROJECTIONS, of_origin, time_literal

_TS = "toUnixTimestamp64Milli(ts)"
_ENDS = {
    "rejections": _TS,
    "attempts": _TS,
    "snapshots": f"{_TS} + toInt64(seconds) * 1000",
    "heartbeats": "toUnixTimestamp64Milli(complete_until)",
}
_PERIODS = {"rejections": "0", "attempts": "0", "snapshots": "max(seconds) * 1000"}


def table_sizes(store: EventStore) -> tuple[int, dict[str, int]]:
    """The clock that `stored_at` is read from, and the rows of each table, which ClickHouse need not read."""
    tables = [*_ENDS, "pipeline_health"]
    counts = ", ".join(f"(SELECT count() FROM {table})" for table in tables)
    [(now_ms, *sizes)] = store.query(f"SELECT toUnixTimestamp64Milli(now64(3)), {counts}")
    return now_ms, dict(zip(tables, sizes, strict=True))


def _live_since(stored_at: int) -> str:
    return f"stored_at >= {time_literal(stored_at)} AND origin = 'live'"


def inserts(store: EventStore, tables: Collection[str], stored_since: int) -> set[tuple[str, int, int]]:
    """The table, the time and the live rows so far of each insert since then. It reads far less than `arrivals`."""
    parts = (
        f"""SELECT '{table}', toUnixTimestamp64Milli(stored_at), count()
            FROM {table} WHERE {_live_since(stored_since)} GROUP BY stored_at"""
        for table in tables
    )
    return set(store.query(" UNION ALL ".join(parts), settings=WITHOUT_PROJECTIONS) if tables else ())


def arrivals(store: EventStore, tables: Collection[str], stored_since: int) -> list[dict[str, Any]]:
    """The live rows stored since then: a line of `activity_columns` for each source, hour of events and insert.

    A snapshot's `period` is its length, and `reach` is where it ends.
    """
    parts = (
        f"""SELECT {activity_columns(table)}, toUnixTimestamp64Milli(stored_at) AS stored, source, service,
                max({_ENDS[table]}) AS reach, toInt64({_PERIODS[table]}) AS period
            FROM {table} WHERE {_live_since(stored_since)} GROUP BY stored, source, service, hour"""
        for table in tables
    )
    return store.records(" UNION ALL ".join(parts), settings=WITHOUT_PROJECTIONS)


def kafka_health(store: EventStore, since: int) -> list[tuple[str, int, int]]:
    """For each topic that workers have reported on since then: its name, its present lag, and the records it lost."""
    return store.query(
        f"""SELECT splitByChar('/', place)[1] AS topic, toInt64(max(lag) * 1000), sum(lost)
            FROM (
                SELECT place, argMaxIf(seconds, ts, kind = 'lag') AS lag, sumIf(count, kind = 'gap') AS lost
                FROM pipeline_health WHERE kind IN ('lag', 'gap') AND ts >= {time_literal(since)} GROUP BY place)
            GROUP BY topic"""
    )


def event_count(store: EventStore) -> int:
    """Of rejections and attempts. ClickHouse knows it without reading a row."""
    return int(store.value("SELECT (SELECT count() FROM rejections) + (SELECT count() FROM attempts)"))


def stored_hours(
    store: EventStore, origins: Sequence[str], tables: Sequence[str] = tuple(_PERIODS)
) -> list[tuple[int, int]]:
    """`(hour, rows)` for each hour that has rows in these tables, in order. The hourly projections answer it."""
    parts = (
        f"SELECT toStartOfHour(ts) AS hour, count() AS rows FROM {table} WHERE {of_origin(origins)} GROUP BY hour"
        for table in tables
    )
    both = " UNION ALL ".join(parts)
    return store.query(
        f"SELECT toInt64(hour) * 1000 AS start, sum(rows) FROM ({both}) GROUP BY start ORDER BY start",
        settings=SETTINGS | {"preferred_optimize_projection_name": "by_hour"},  # Weighing the rest takes longer.
    )


def end_of_data(store: EventStore, origins: Sequence[str], since: int, grace: int) -> int:
    """The time up to which there are events or heartbeats, given that some are from `since` or later.

    The last attempt is given its `grace`.
    """
    after = {"rejections": 1, "attempts": grace + 1}
    parts = (
        f"SELECT max({end} + {after.get(table, 0)}) AS reach FROM {table} "
        f"WHERE ts >= {time_literal(since)} AND {of_origin(origins)}"
        for table, end in _ENDS.items()
    )
    return int(store.value(f"SELECT max(reach) FROM ({' UNION ALL '.join(parts)})"))
