"""What rules measure. Each query answers for a whole range of time, so a month costs one pass over its rows."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.selection import (
    Group,
    Selection,
    during_ms,
    grouped,
    key_of,
    of_origin,
    periods,
    text,
)
from throttlewatch.analytics.user_sql.guard import TABLES, QueryRefused, check_query, run_query

MAX_SQL_ROWS = 100_000
_MINUTE = "intDiv(toUnixTimestamp64Milli(ts), 60000) * 60000"
_SPAN_MS = 2**38  # Over eight years.
_TOP_FIELDS = ("client", "ip", "endpoint", "service", "policy")


@dataclass(frozen=True)
class Inhibition:
    """Another rule's alerts. A refusal stops counting as soon as its group is under one of them."""

    group_by: Sequence[str]
    periods: Sequence[tuple[Group, int, int]]


@dataclass(frozen=True)
class WindowCount:
    """At each moment: the selected refusals of the last `window`, or the `distinct` values of a field among them.

    A count rises only with a new row. So a caller who knows the groups that were `already_above` as a range begins
    spares the work on all others that have no row in it.
    """

    selection: Selection
    window: int
    distinct: str | None = None
    cover: Inhibition | None = None
    already_above: Sequence[Group] | None = None

    def above(self, store: EventStore, threshold: int, start: int, end: int) -> list[tuple[Group, int, int, int]]:
        """`(group, since, until, peak)` for each period of `[start, end)` in which the count is above `threshold`."""
        sql = f"""
            SELECT owner,
                arrayMap(edge -> {start} + intDiv(edge, 2), arrayFilter((edge, turn) -> turn, edges, turns)),
                arrayMap(part -> arrayMax(part), arraySplit((level, turn) -> turn, levels, turns))
            FROM (
                SELECT owner, edges, levels, arrayMap(
                    (level, before) -> (level > {threshold}) != (before > {threshold}),
                    levels, arrayShiftRight(levels, 1)) AS turns
                FROM ({self._levels(start, end, threshold)}))"""
        return [
            (group, *period)
            for group, turns, peaks in grouped(store, sql)
            for period in zip(turns[::2], turns[1::2], (peak for peak in peaks if peak > threshold), strict=True)
        ]

    def peaks(self, store: EventStore, start: int, end: int, step: int) -> list[int]:
        """The highest count in each `step` from `start`, for a selection of one group."""
        sql = f"""
            SELECT '', intDiv(at, {step}) AS position, min(at) = position * {step}, max(count), argMax(count, at)
            FROM (
                SELECT intDiv(edge, 2) AS at, argMax(level, number) AS count
                FROM ({self._levels(start, end)})
                ARRAY JOIN edges AS edge, levels AS level, arrayEnumerate(edges) AS number GROUP BY at)
            GROUP BY position"""
        steps = {position: rest for _, position, *rest in grouped(store, sql)}
        peaks, level = [], 0
        for position in range(len(range(start, end, step))):
            changes_at_once, highest, last = steps.get(position, (False, level, level))
            peaks.append(highest if changes_at_once else max(highest, level))
            level = last
        return peaks

    def _levels(self, start: int, end: int, more_than: int = 0) -> str:
        """For each group with `more_than` that many rows, its `edges` in order, and in `levels` the count after each.

        An edge is twice the time since `start`, plus 1 for an arrival, so that departures sort first. The rows that
        stay throughout, which in a short range are nearly all, are only counted.
        """
        groups = f"({self._stays(start, end)}) GROUP BY owner HAVING count() > {more_than}"
        if self.distinct:
            # With a value's number in the high bits, one sort lines up each value's stays. Those that overlap are one.
            moments = f"""
                SELECT owner, 0 AS throughout,
                    arrayMap(at -> toInt64(at % {_SPAN_MS}), arrayFilter(
                        (at, before) -> at > before, firsts, arrayShiftRight(lasts, 1))) AS arrivals,
                    arrayMap(at -> toInt64(at % {_SPAN_MS}), arrayFilter(
                        (at, after) -> after > at OR after = 0, lasts, arrayShiftLeft(firsts, 1))) AS departures
                FROM (
                    SELECT owner, arrayEnumerateDense(groupArray(item)) AS numbers,
                        arraySort(arrayMap((n, at) -> n * {_SPAN_MS} + at, numbers, groupArray(arrives))) AS firsts,
                        arraySort(arrayMap((n, at) -> n * {_SPAN_MS} + at, numbers, groupArray(leaves))) AS lasts
                    FROM {groups})"""
        else:
            moments = f"""
                WITH arrives > 0 OR leaves < {end - start} AS moving
                SELECT owner, countIf(NOT moving) AS throughout,
                    groupArrayIf(arrives, moving) AS arrivals, groupArrayIf(leaves, moving) AS departures
                FROM {groups}"""
        return f"""
            SELECT owner, arrayConcat([1], moves, [toInt64({2 * (end - start)})]) AS edges, arrayCumSum(
                arrayConcat([steady], arrayMap(edge -> bitAnd(edge, 1) * 2 - 1, moves), [-steady])) AS levels
            FROM (
                SELECT owner, toInt64(throughout) AS steady, arraySort(arrayConcat(
                    arrayMap(at -> at * 2 + 1, arrivals), arrayMap(at -> at * 2, departures))) AS moves
                FROM ({moments}))"""

    def _stays(self, start: int, end: int) -> str:
        """When each row `arrives` in the window and `leaves` it, counted from `start` and kept within the range."""
        rows = self.selection.rejections(*filter(None, [self.distinct]))
        if self.already_above is not None:
            known = periods([(group, start, end) for group in self.already_above], len(self.selection.group_by))
            rows += f""" AND {self.selection.group} IN (SELECT owner FROM {known}
                UNION ALL SELECT {self.selection.group} FROM rejections WHERE {during_ms(start, end)} AND {rows})"""
        leaves, join = f"time + {self.window}", ""
        if self.cover and self.cover.periods:
            leaves = f"if(covers.until > time, least({leaves}, covers.since), {leaves})"
            join = f"""ASOF LEFT JOIN {periods(self.cover.periods, len(self.cover.group_by))} AS covers
                ON refusals.covered_as = covers.owner AND refusals.time < covers.until"""
        return f"""
            SELECT refusals.owner AS owner, item, greatest(time - {start}, 0) AS arrives,
                least({leaves} - {start}, toInt64({end - start})) AS leaves
            FROM (
                SELECT {self.selection.group} AS owner, {text(self.distinct) if self.distinct else 0} AS item,
                    {key_of(self.cover.group_by if self.cover else ())} AS covered_as,
                    toUnixTimestamp64Milli(ts) AS time
                FROM rejections WHERE {during_ms(start - self.window + 1, end)} AND {rows}) AS refusals {join}
            WHERE leaves > arrives"""


def minute_shares(
    store: EventStore, selection: Selection, start: int, end: int, above: Fraction | None = None, min_requests: int = 1
) -> list[tuple[Group, list[tuple[int, float]]]]:
    """For each group, `(minute, share of requests refused)` in order. With `above`, only the minutes above that."""
    exceeds = "1" if above is None else f"toUInt128(refused) * {above.denominator} > total * {above.numerator}"
    sql = f"""
        SELECT owner, arraySort(groupArray((minute, refused / total)))
        FROM (
            SELECT {selection.group} AS owner, {_MINUTE} AS minute, toUInt128(sum(assumeNotNull(requests))) AS total,
                sum({"rejected" if selection.enforced else "would_reject"}) AS refused
            FROM snapshots WHERE {during_ms(start, end)} AND {selection.snapshots()}
            GROUP BY owner, minute HAVING total >= {min_requests} AND {exceeds})
        GROUP BY owner"""
    return grouped(store, sql)


def sql_values(
    store: EventStore, sql: str, origins: Sequence[str], start: int, end: int
) -> list[tuple[dict[str, str], float]]:
    """`(labels, value)` for each row of a user's query, which sees only the events of `[start, end)`."""
    rows = f"{during_ms(start, end)} AND {of_origin(origins)}"
    tables = ", ".join(
        f"{table} AS (SELECT *, stored_at FROM {table} WHERE {rows})"
        for table in TABLES
        if table in ("rejections", "attempts", "snapshots", "heartbeats", "demand")
    )
    canonical, _ = check_query(store, sql)
    if named := re.search(rf"\b{re.escape(store.database)}`?\.({'|'.join(TABLES)})\b", canonical):
        raise QueryRefused(f"write {named[1]} without the database's name, so that it holds only the window's rows")
    windowed = f"WITH {tables}, traffic AS (SELECT * FROM snapshots WHERE policy = '*') SELECT * FROM ({canonical})"
    result = run_query(
        store, windowed, max_rows=MAX_SQL_ROWS, max_bytes=len(windowed.encode()), seconds=10, queued=False
    )
    if "value" not in result.columns:
        raise QueryRefused("the query has no column named `value`")
    if odd := [name for name in result.columns if not (name.isascii() and name.isidentifier())]:
        raise QueryRefused(f"the column {odd[0]} becomes a label: give it a plain name with AS")
    if taken := {"rule", "alertname", "severity"} & set(result.columns):
        raise QueryRefused(f"a column cannot be named `{min(taken)}`, which every alert has as a label already")
    kind = result.types[result.columns.index("value")]
    if not kind.removeprefix("Nullable(").startswith(("Int", "UInt", "Float", "Decimal", "Bool")):
        raise QueryRefused(f"`value` must be a number, not {kind}")
    if result.truncated:
        raise QueryRefused(f"the query gives more than {MAX_SQL_ROWS:,} rows; narrow it with HAVING")
    values = []
    for row in result.rows:
        cells = dict(zip(result.columns, row, strict=True))
        if (value := cells.pop("value")) is not None:
            values.append(({name: "" if cell is None else str(cell) for name, cell in cells.items()}, float(value)))
    return values


def most_refused(
    store: EventStore, selection: Selection, alerts: Sequence[tuple[Group, int, int]], count: int
) -> dict[tuple[Group, int], dict[str, list[tuple[str, int]]]]:
    """The leading values of the `_TOP_FIELDS` in each `(group, since, until)`, by `(group, since)`."""
    sql = f"""
        SELECT refusals.owner AS owner, since, field, value, count() AS total
        FROM (
            SELECT {selection.group} AS owner, toUnixTimestamp64Milli(ts) AS time, [{", ".join(_TOP_FIELDS)}] AS cells
            FROM rejections
            WHERE {during_ms(min(alert[1] for alert in alerts), max(alert[2] for alert in alerts))}
                AND {selection.rejections()}) AS refusals
        JOIN {periods(alerts, len(selection.group_by))} AS alerts ON refusals.owner = alerts.owner
        ARRAY JOIN {list(_TOP_FIELDS)} AS field, cells AS value
        WHERE time >= since AND time < until AND value != ''
        GROUP BY owner, since, field, value ORDER BY total DESC, value LIMIT {count} BY owner, since, field"""
    tops: dict[tuple[Group, int], dict[str, list[tuple[str, int]]]] = defaultdict(dict)
    for group, since, name, value, total in grouped(store, sql):
        tops[group, since].setdefault(name, []).append((value, total))
    return tops
