"""What rules measure. Each query answers for a whole range of time, so a month costs one pass over its rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING

from throttlewatch.analytics.queries.alerting.selection import Group, Selection, during_ms, grouped, periods

if TYPE_CHECKING:
    from throttlewatch.analytics.engine.store import EventStore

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
    store: EventStore, selection: Selection, alerts: Sequence[tuple[Group, int, int]], count: int
) -> dict[tuple[Group, int, int], dict[str, list[tuple[str, int]]]]:
    """The leading values of the `_TOP_FIELDS` in each `(group, since, until)`."""
    cells = ", ".join(_ASN_WITH_NAME if name == "asn" else name for name in _TOP_FIELDS)
    start, end = min(alert[1] for alert in alerts), max(alert[2] for alert in alerts)
    rows = selection.rows(f"[{cells}] AS cells", start, end, selection.among(alert[0] for alert in alerts))
    sql = f"""
        SELECT events.owner AS owner, since, until, field, value, count() AS total
        FROM {rows} AS events
        JOIN {periods(list(set(alerts)), len(selection.group_by))} AS alerts ON events.owner = alerts.owner
        ARRAY JOIN {list(_TOP_FIELDS)} AS field, cells AS value
        WHERE time >= since AND time < until AND value != ''
        GROUP BY owner, since, until, field, value
        ORDER BY total DESC, value LIMIT {count} BY owner, since, until, field"""
    tops: dict[tuple[Group, int, int], dict[str, list[tuple[str, int]]]] = defaultdict(dict)
    for group, since, until, name, value, total in grouped(store, sql):
        tops[group, since, until].setdefault(name, []).append((value, total))
    return tops
