"""Runs the query of a SQL rule."""

import re
from collections.abc import Sequence

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.selection import during_ms, of_origin
from throttlewatch.analytics.user_sql.guard import TABLES, QueryRefused, check_query, run_query

MAX_SQL_ROWS = 100_000
MAX_SQL_SECONDS = 10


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
    tables += f", changes AS (SELECT * FROM changes WHERE {during_ms(start, end)})"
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
