"""Rejections or login attempts one by one, newest first."""

import re
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_address
from typing import Any, Literal

from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.selection import time_literal
from throttlewatch.analytics.queries.pages.narrowing import narrow
from throttlewatch.analytics.queries.pages.scope import HOUR_SECONDS, Scope

Table = Literal["rejections", "attempts"]

_COLUMNS_FOR_SQL = {
    "rejections": "ts, service, policy, enforced, method, path, client, ip, user, status, retry_after, request_id",
    "attempts": "ts, service, policy, target, refunded, client, ip, user_agent",
}


def page(
    store: EventStore, scope: Scope, limit: int, before: str = "", table: Table = "rejections", is_empty: bool = False
) -> dict[str, Any]:
    """`older` is the `before` of the next page, or None. Events that arrive meanwhile do not shift the pages."""
    older, cursor, newest_ms = "true", {}, scope.end * 1000 - 1
    if before:
        if not (parts := re.fullmatch(r"([0-9]{1,13})\.([0-9]{1,19})\.(.+)", before, re.DOTALL)):
            raise ThrottlewatchError("`before` must be the `older` of an earlier answer")
        time, newest_ms = time_literal(int(parts[1])), min(newest_ms, int(parts[1]))
        older = f"ts <= {time} AND (ts, source, seq) < ({time}, {{source:String}}, {parts[2]})"
        cursor = {"source": parts[3]}
    where = _where_newest(store, scope, limit + 1, newest_ms) if table == "rejections" else scope.where
    sql = f"SELECT * FROM {table} WHERE {where} AND {older} ORDER BY ts DESC, source DESC, seq DESC LIMIT {limit + 1:d}"
    rows = [] if is_empty else scope.query(store, sql, **cursor)
    last = rows[limit - 1] if len(rows) > limit else None
    return {
        "table": table,
        "rows": rows[:limit],
        "older": last and f"{round(last['ts'].timestamp() * 1000)}.{last['seq']}.{last['source']}",
        "sql": scope.with_literals(
            f"SELECT {_COLUMNS_FOR_SQL[table]}\nFROM {table}\nWHERE {scope.where}\nORDER BY ts DESC"
        ),
    }


def _where_newest(store: EventStore, scope: Scope, rows: int, newest_ms: int) -> str:
    """The scope's condition, kept to the times at which its newest `rows` up to `newest_ms` can be.

    Only the table has every column, and without this a rare caller or text is looked for all through the range.
    """
    scope = narrow(store, scope)
    if scope.by_address:
        earlier = f"{scope.where} AND ts < {time_literal(newest_ms)}"
        found = scope.query(
            store,
            f"SELECT toUnixTimestamp64Milli(ts) AS ms FROM rejections WHERE {earlier} "
            f"ORDER BY ts DESC LIMIT {rows:d} SETTINGS optimize_read_in_order = 0",  # Or the table would be preferred.
        )
        return f"{scope.where} AND ts IN ({', '.join(map(time_literal, {newest_ms, *(row['ms'] for row in found)}))})"
    this_hour = newest_ms // 1000 // HOUR_SECONDS * HOUR_SECONDS
    if scope.by_hour and scope.start < this_hour:
        cells = replace(scope, end=this_hour).rollup("rejections", "enforced", "count()", step=HOUR_SECONDS)
        found = scope.query(store, f"SELECT DISTINCT bucket FROM {cells} ORDER BY bucket DESC LIMIT {rows:d}")
        hours = ", ".join(f"toDateTime({hour})" for hour in [this_hour, *(row["bucket"] for row in found)])
        return f"{scope.where} AND toStartOfHour(ts) IN ({hours})"
    return scope.where


def whole_name(store: EventStore, scope: Scope) -> str | None:
    """The text of `q`, if it is an IP or e-mail address, or the whole name or id of something in the range."""
    if not (text := scope.filters.get("q")):
        return None
    usual_form = text if re.fullmatch(r"[^@\s]+@[^@\s]+\.[^@\s.]{2,}", text) else None
    with suppress(ValueError):
        address = ip_address(text)
        usual_form = str(getattr(address, "ipv4_mapped", None) or address)
    if text == usual_form:
        return text
    exact = Scope(scope.start, scope.end, {"exact": text})
    tables = {"rejections": narrow(store, exact), "attempts": exact}
    is_found = any(
        exact.query(store, f"SELECT 1 FROM {name} WHERE {its.where} LIMIT 1") for name, its in tables.items()
    )
    return text if is_found else usual_form


def attempts(store: EventStore, scope: Scope, limit: int) -> dict[str, Any]:
    """The first page of them, with their totals."""
    [totals] = scope.query(
        store,
        "SELECT countIf(NOT refunded) AS failures, uniqExactIf(target, NOT refunded) AS failed_accounts, "
        "countIf(refunded) AS logins, uniqExactIf(target, refunded) AS logged_in_accounts "
        f"FROM attempts WHERE {scope.where}",
    )
    return totals | page(store, scope, limit, table="attempts", is_empty=not any(totals.values()))
