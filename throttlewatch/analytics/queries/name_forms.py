"""One user's name in several forms, as limiters of 0.1.0 and other senders may have stored them."""

from collections.abc import Collection
from datetime import datetime
from typing import Any

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.selection import list_literal
from throttlewatch.analytics.queries.pages.narrowing import by_addresses, can_narrow
from throttlewatch.analytics.queries.pages.scope import DAY_SECONDS, Scope
from throttlewatch.analytics.queries.settings import WITH_LONG_LISTS

_LISTED = 10


def folded_sql(text: str) -> str:
    """`text.fold`, as ClickHouse computes it."""
    unicode = rf"replaceRegexpAll(caseFoldUTF8(normalizeUTF8NFKC({text})), '^[\\s\\pZ]+|[\\s\\pZ]+$', '')"
    return rf"if(isValidASCII({text}), lower(trimBoth({text}, ' \t\n\r\v\f')), {unicode})"


def other_forms(store: EventStore, scope: Scope) -> list[dict[str, Any]]:
    """Of the scope's `name` or `client`, each with its `name` and its `events` in the range."""
    if not (field := next((field for field in ("name", "client") if field in scope.filters), None)):
        return []
    folded = folded_sql(f"{{{field}:String}}")
    alike = f"NOT {scope.condition(field)} AND {folded_sql('client')} = {folded}"
    if can_narrow(store, scope):
        # Folding is slow, and of a name in ASCII it only changes the case and trims the ends.
        likely = f"(NOT isValidASCII(client) OR positionCaseInsensitive(client, {folded}) > 0)"
        alike = by_addresses(store, scope, "any", f"{likely} AND {alike}").sql
    anyone = scope.only(*(name for name in scope.filters if name != field))
    rows = anyone.rollup("rejections", "client", "count() AS part", grain=DAY_SECONDS, also=alike)
    sql = f"SELECT client AS name, sum(part) AS events FROM {rows} GROUP BY name ORDER BY events DESC, name"
    return scope.query(store, f"{sql} LIMIT {_LISTED}")


def clients_alike(store: EventStore, names: Collection[str], now: datetime) -> dict[str, dict[str, bool]]:
    """By each name in lower case, its forms among the past week's callers, and whether each form is a user's."""
    scope = Scope(max(int(now.timestamp()) - 7 * DAY_SECONDS, 0), int(now.timestamp()) + DAY_SECONDS)
    alike = f"lowerUTF8(name) IN {list_literal([name.lower() for name in names])}"
    sql = f"""
        SELECT name, max(is_user) FROM (
            SELECT client AS name, client = user AS is_user FROM (
                SELECT client, user, count() FROM rejections WHERE {scope.months} GROUP BY ALL)
            UNION ALL SELECT client, client = user FROM attempts WHERE {scope.where}
            UNION ALL
            SELECT replaceRegexpOne(arrayJoin(splitByChar('|', key)), '^client:', ''), key_kind IN ('auto', 'user')
            FROM (
                SELECT DISTINCT arrayJoin(keys) AS key, key_kind FROM demand
                WHERE {scope.where} AND match(key_kind, 'client|api_key|auto|user')))
        WHERE {alike} GROUP BY name"""
    found: dict[str, dict[str, bool]] = {}
    for name, is_user in store.query(sql, settings=WITH_LONG_LISTS):
        found.setdefault(name.lower(), {})[name] = bool(is_user)
    return found
