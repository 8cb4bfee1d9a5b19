"""What rules measure. Each query answers for a whole range of time, so a month costs one pass over its rows."""

import re
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.selection import (
    Group,
    Selection,
    during_ms,
    grouped,
    of_origin,
    periods,
)
from throttlewatch.analytics.user_sql.guard import TABLES, QueryRefused, check_query, run_query

MAX_SQL_ROWS = 100_000
MAX_SQL_SECONDS = 10
_MINUTE = "intDiv(toUnixTimestamp64Milli(ts), 60000) * 60000"
_SPAN_MS = 2**38  # Over eight years.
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
        store, windowed, max_rows=MAX_SQL_ROWS, max_bytes=len(windowed.encode()), seconds=MAX_SQL_SECONDS, queued=False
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
