"""What a rule needs to compare the present with earlier days: when data was kept, and how busy each service was."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from throttlewatch.analytics.queries.alerting.selection import Selection, during_ms, of_origin, time_literal
from throttlewatch.analytics.queries.alerting.window_count import Series, sampled

if TYPE_CHECKING:
    from throttlewatch.analytics.engine.store import EventStore


def recorded_hours(
    store: EventStore, origins: Sequence[str], table: str, start: int, end: int
) -> dict[str, tuple[set[int], set[int]]]:
    """By service, the hours that `table` accounts for, and those whose refusals snapshots count but it does not hold.

    Snapshots vouch for an hour with no refusal. Nothing vouches for one with no attempt.
    """
    hour = "toStartOfHour(ts)"
    rows = f"{hour} >= {time_literal(start)} AND {hour} < {time_literal(end)} AND {of_origin(origins)}"
    parts = [f"SELECT service, {hour} AS hour, count() AS held, 0 AS counted FROM {table} WHERE {rows} GROUP BY 1, 2"]
    if table == "rejections":
        parts.append(
            f"SELECT service, {hour}, 0, sum(rejected) + sum(would_reject) FROM snapshots WHERE {rows} GROUP BY 1, 2"
        )
    sql = f"""
        SELECT service, toInt64(hour) * 1000, sum(held) = 0 AND sum(counted) > 0
        FROM ({" UNION ALL ".join(parts)}) GROUP BY service, hour"""
    found: dict[str, tuple[set[int], set[int]]] = defaultdict(lambda: (set(), set()))
    for service, start_of_hour, is_missing in store.query(sql):
        found[service][is_missing].add(start_of_hour)
    return found


def admitted_requests(store: EventStore, selection: Selection, window: int, times: range) -> Series:
    """The requests that each group admitted in the `window` before each of `times`."""
    start, end = times[0] - 1, times[-1]
    spans = f"""
        WITH toUnixTimestamp64Milli(ts) - {start} AS time
        SELECT {selection.group} AS owner, greatest(time, 0) AS arrives, time + {window} AS leaves,
            greatest(toInt64(assumeNotNull(requests)) - toInt64(rejected), 0) AS admitted
        FROM snapshots WHERE {during_ms(start - window + 1, end)} AND {selection.snapshots()}"""
    return sampled(store, spans, times, "sum(admitted)")
