"""What rules measure. Each query answers for a whole range of time, so a month costs one pass over its rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING

from throttlewatch.analytics.queries.alerting.selection import (
    Group,
    Selection,
    during_any,
    during_ms,
    grouped,
    of_origin,
    periods,
    time_literal,
)
from throttlewatch.analytics.queries.alerting.window_count import Series, sampled

if TYPE_CHECKING:
    from throttlewatch.analytics.engine.store import EventStore

AlertPeriod = tuple[Group, int, int]
"""An alert's group, and the milliseconds from which and until which its rows count."""

_MINUTE = "intDiv(toUnixTimestamp64Milli(ts), 60000) * 60000"
_TOP_FIELDS = ("client", "ip", "target", "endpoint", "service", "policy", "country", "asn")
_ASN_WITH_NAME = "if(asn = 0, '', trimRight(concat('AS', toString(asn), ' ', as_name)))"


def minute_shares(
    store: EventStore, selection: Selection, start: int, end: int, above: Fraction | None = None, min_requests: int = 1
) -> list[tuple[Group, list[tuple[int, float]]]]:
    """For each group, `(minute, share of requests refused)` in order. With `above`, only the minutes above that."""
    exceeds = "1" if above is None else f"toUInt128(refused) * {above.denominator} > total * {above.numerator}"
    sql = f"""
        SELECT owner, arraySort(groupArray((minute, refused / total)))
        FROM (
            SELECT {selection.group} AS owner, {_MINUTE} AS minute,
                toUInt128(greatest(sum(sign * toInt64(assumeNotNull(requests))), 0)) AS total,
                greatest(sum(sign * toInt64({"rejected" if selection.enforced else "would_reject"})), 0) AS refused
            FROM {selection.signed_snapshots} WHERE {during_ms(start, end)} AND {selection.snapshots()}
            GROUP BY owner, minute HAVING total >= {min_requests} AND {exceeds})
        GROUP BY owner"""
    return grouped(store, sql)


def top_values(
    store: EventStore, selection: Selection, alerts: Sequence[AlertPeriod], count: int
) -> dict[AlertPeriod, dict[str, list[tuple[str, int]]]]:
    """The leading values of the `_TOP_FIELDS` in each `(group, since, until)`."""
    cells = ", ".join(_ASN_WITH_NAME if name == "asn" else name for name in _TOP_FIELDS)
    columns = ", ".join([*_TOP_FIELDS, "as_name"])
    chosen = during_any(alert[1:] for alert in alerts), selection.among(alert[0] for alert in alerts)
    sql = f"""
        SELECT owner, since, until, field, value, sum(alike) AS total
        FROM (
            SELECT events.owner AS owner, since, until, {columns}, count() AS alike
            FROM {selection.rows(columns, *_extent(alerts), *chosen)} AS events
            JOIN {periods(list(set(alerts)), len(selection.group_by))} AS alerts ON events.owner = alerts.owner
            WHERE time >= since AND time < until GROUP BY ALL)
        ARRAY JOIN {list(_TOP_FIELDS)} AS field, [{cells}] AS value
        WHERE value != ''
        GROUP BY owner, since, until, field, value
        ORDER BY total DESC, value LIMIT {count} BY owner, since, until, field"""
    tops: dict[AlertPeriod, dict[str, list[tuple[str, int]]]] = defaultdict(dict)
    for group, since, until, name, value, total in grouped(store, sql):
        tops[group, since, until].setdefault(name, []).append((value, total))
    return tops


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


def with_events(store: EventStore, selection: Selection, alerts: Sequence[AlertPeriod]) -> set[AlertPeriod]:
    """The alerts that counted a selected row."""
    rows = selection.rows("1", *_extent(alerts), selection.among({alert[0] for alert in alerts}))
    return _with_rows(store, selection, rows, alerts)


def with_refusals_in_snapshots(
    store: EventStore, selection: Selection, alerts: Sequence[AlertPeriod]
) -> set[AlertPeriod]:
    rows = f"""(
        SELECT {selection.group} AS owner, toUnixTimestamp64Milli(ts) AS time FROM snapshots
        WHERE {during_ms(*_extent(alerts))} AND {selection.snapshots()}
            AND {"rejected" if selection.enforced else "would_reject"} > 0)"""
    return _with_rows(store, selection, rows, alerts)


def _extent(alerts: Sequence[AlertPeriod]) -> tuple[int, int]:
    return min(alert[1] for alert in alerts), max(alert[2] for alert in alerts)


def _with_rows(store: EventStore, selection: Selection, rows: str, alerts: Sequence[AlertPeriod]) -> set[AlertPeriod]:
    sql = f"""
        SELECT DISTINCT events.owner AS owner, since, until FROM {rows} AS events
        JOIN {periods(alerts, len(selection.group_by))} AS alerts ON events.owner = alerts.owner
        WHERE time >= since AND time < until"""
    return set(grouped(store, sql))
