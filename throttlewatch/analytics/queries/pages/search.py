"""Rejections or login attempts one by one, newest first."""

import re
from typing import Any, Literal

from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.pages.scope import Scope

Table = Literal["rejections", "attempts"]

_COLUMNS_FOR_SQL = {
    "rejections": "ts, service, policy, enforced, method, path, client, ip, status, retry_after",
    "attempts": "ts, service, policy, target, refunded, client, ip, user_agent",
}


def page(store: EventStore, scope: Scope, limit: int, before: str = "", table: Table = "rejections") -> dict[str, Any]:
    """`older` is the `before` of the next page, or None. Events that arrive meanwhile do not shift the pages."""
    older, cursor = "true", {}
    if before:
        if not (parts := re.fullmatch(r"([0-9]{1,13})\.([0-9]{1,19})\.(.+)", before, re.DOTALL)):
            raise ThrottlewatchError("`before` must be the `older` of an earlier answer")
        time = f"fromUnixTimestamp64Milli(toInt64({parts[1]}), 'UTC')"
        older = f"ts <= {time} AND (ts, source, seq) < ({time}, {{source:String}}, {parts[2]})"
        cursor = {"source": parts[3]}
    rows = scope.query(
        store,
        f"SELECT * FROM {table} WHERE {scope.where} AND {older} "
        f"ORDER BY ts DESC, source DESC, seq DESC LIMIT {limit + 1:d}",
        **cursor,
    )
    last = rows[limit - 1] if len(rows) > limit else None
    return {
        "table": table,
        "rows": rows[:limit],
        "older": last and f"{round(last['ts'].timestamp() * 1000)}.{last['seq']}.{last['source']}",
        "sql": scope.spelled_out(
            f"SELECT {_COLUMNS_FOR_SQL[table]}\nFROM {table}\nWHERE {scope.where}\nORDER BY ts DESC"
        ),
    }


def attempt_totals(store: EventStore, scope: Scope) -> dict[str, Any]:
    return scope.query(
        store,
        "SELECT countIf(NOT refunded) AS failures, uniqExactIf(target, NOT refunded) AS failed_accounts, "
        "countIf(refunded) AS logins, uniqExactIf(target, refunded) AS logged_in_accounts "
        f"FROM attempts WHERE {scope.where}",
    )[0]
