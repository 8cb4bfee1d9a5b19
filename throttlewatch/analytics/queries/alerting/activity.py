"""Upper bounds on the rows of any range of time, by which a rule can tell without a query that it has no breach."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple

from throttlewatch.analytics.queries.alerting.selection import WITHOUT_PROJECTIONS, during_ms, of_origin
from throttlewatch.times import HOUR_MS

if TYPE_CHECKING:
    from throttlewatch.analytics.engine.store import EventStore

_SORTS = {
    "rejections": {"refusals": "1"},
    "attempts": {"failures": "NOT refunded", "successes": "refunded"},
    "snapshots": {"rejected": "rejected > 0", "would_reject": "would_reject > 0"},
}
TABLES = tuple(_SORTS)
_OFTEN_MISSING = ("ip", "target")
_END_OF_TIME_MS = 2**42


class _HourOfTable(NamedTuple):
    first: int
    last: int
    counts: Counter[str]


class Activity:
    """By table and hour, from `known_from` on. With no arguments it knows nothing."""

    def __init__(self, known_from: float = inf, hours: Mapping[tuple[int, str], _HourOfTable] | None = None) -> None:
        self._known_from, self._hours = known_from, dict(hours or {})
        self._keys = sorted(self._hours)

    def with_rows(self, rows: Iterable[Mapping[str, Any]]) -> Activity:
        """Each has the `activity_columns`."""
        hours = dict(self._hours)
        for row in rows:
            first, last, counts = hours.get(key := (row["hour"], row["kind"]), (row["first"], row["last"], Counter()))
            hours[key] = _HourOfTable(min(first, row["first"]), max(last, row["last"]), counts + Counter(row["counts"]))
        return Activity(self._known_from, hours)

    def at_most(self, sorts: Collection[str], start: int, end: int, fields: Collection[str] = ()) -> float:
        """No more rows than this, of these sorts and with all of the `fields`, have a time in the range."""
        if start < self._known_from:
            return inf
        first, past = (bisect_left(self._keys, (hour,)) for hour in (start // HOUR_MS, end // HOUR_MS + 1))
        hours = [one for key in self._keys[first:past] if (one := self._hours[key]).last >= start and one.first < end]
        suffixes = ["", *(f" {name}" for name in _OFTEN_MISSING if name in fields)]
        return min(sum(one.counts[sort + suffix] for one in hours for sort in sorts) for suffix in suffixes)


def activity_columns(table: str) -> str:
    """Of a query on a table's rows that is grouped by `hour`, at least."""
    conditions = dict(_SORTS[table])
    for name in _OFTEN_MISSING if table != "snapshots" else ():
        conditions |= {f"{sort} {name}": f"{condition} AND {name} != ''" for sort, condition in _SORTS[table].items()}
    counts = ", ".join(f"'{sort}', countIf({condition})" for sort, condition in conditions.items())
    return f"""'{table}' AS kind, intDiv(toUnixTimestamp64Milli(ts), {HOUR_MS}) AS hour, map({counts}) AS counts,
        toUnixTimestamp64Milli(min(ts)) AS first, toUnixTimestamp64Milli(max(ts)) AS last"""


def read_activity(
    store: EventStore, origins: Sequence[str], start: int, end: int = _END_OF_TIME_MS, tables: Sequence[str] = TABLES
) -> Activity:
    """It must not be asked about any time from `end` on."""
    rows = f"{during_ms(max(start, 0), end)} AND {of_origin(origins)}"
    parts = [f"SELECT {activity_columns(table)} FROM {table} WHERE {rows} GROUP BY hour" for table in tables]
    return Activity(start).with_rows(
        store.records(" UNION ALL ".join(parts), settings=WITHOUT_PROJECTIONS) if parts else ()
    )
