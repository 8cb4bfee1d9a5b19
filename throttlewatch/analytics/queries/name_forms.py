"""One user's name in several forms, as limiters of 0.1.0 and other senders may have stored them."""

from typing import Any

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.pages.narrowing import by_addresses, can_narrow
from throttlewatch.analytics.queries.pages.scope import DAY_SECONDS, Scope

_LISTED = 10


def folded_sql(text: str) -> str:
    """`text.fold`, as ClickHouse computes it."""
    unicode = rf"replaceRegexpAll(caseFoldUTF8(normalizeUTF8NFKC({text})), '^[\\s\\pZ]+|[\\s\\pZ]+$', '')"
    return rf"if(isValidASCII({text}), lower(trimBoth({text}, ' \t\n\r\v\f')), {unicode})"


def other_forms(store: EventStore, scope: Scope) -> list[dict[str, Any]]:
    """Of the scope's client, each with its `name` and its `events` in the range."""
    if "client" not in scope.filters:
        return []
    alike = f"client != {{client:String}} AND {folded_sql('client')} = {folded_sql('{client:String}')}"
    if can_narrow(store, scope):
        # Folding is slow, and of a name in ASCII it only changes the case and trims the ends.
        likely = f"(NOT isValidASCII(client) OR positionCaseInsensitive(client, {folded_sql('{client:String}')}) > 0)"
        alike = by_addresses(store, scope, "any", f"{likely} AND {alike}").sql
    anyone = scope.only(*(name for name in scope.filters if name != "client"))
    rows = anyone.rollup("rejections", "client", "count() AS part", grain=DAY_SECONDS, also=alike)
    sql = f"SELECT client AS name, sum(part) AS events FROM {rows} GROUP BY name ORDER BY events DESC, name"
    return scope.query(store, f"{sql} LIMIT {_LISTED}")
