"""Rejections one by one, newest first."""

import re
from typing import Any

from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.pages.scope import Scope


def page(store: EventStore, scope: Scope, limit: int, before: str = "") -> dict[str, Any]:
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
        f"SELECT * FROM rejections WHERE {scope.where} AND {older} "
        f"ORDER BY ts DESC, source DESC, seq DESC LIMIT {limit + 1:d}",
        **cursor,
    )
    last = rows[limit - 1] if len(rows) > limit else None
    return {
        "rows": rows[:limit],
        "older": last and f"{round(last['ts'].timestamp() * 1000)}.{last['seq']}.{last['source']}",
        "sql": scope.spelled_out(
            "SELECT ts, service, policy, enforced, method, path, client, ip, status, retry_after\n"
            f"FROM rejections\nWHERE {scope.where}\nORDER BY ts DESC"
        ),
    }
