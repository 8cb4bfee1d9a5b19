"""A caller's totals, and who else is at its addresses."""

from typing import Any, Literal

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.pages.narrowing import narrow
from throttlewatch.analytics.queries.pages.ranking import NOT_BY_GLOBAL_LIMIT
from throttlewatch.analytics.queries.pages.scope import DAY_SECONDS, Scope

Facet = Literal["policy", "endpoint", "client", "ip", "target", "user_agent"]

_BY_MODE = "sumIf(events, enforced) AS rejections, sumIf(events, NOT enforced) AS log_only"


def facet(store: EventStore, scope: Scope, column: Facet, limit: int) -> dict[str, Any]:
    """The commonest values of a column, and the `count` of all its values."""
    values = narrow(store, scope).rollup(
        "rejections", f"{column} AS name, enforced", "count() AS events", grain=DAY_SECONDS, also="name != ''"
    )
    rows = scope.query(
        store,
        f"SELECT name, {_BY_MODE}, count() OVER () AS names FROM {values} "
        f"GROUP BY name ORDER BY rejections DESC, log_only DESC, name LIMIT {limit:d}",
    )
    return {"count": max([0, *(row.pop("names") for row in rows)]), "rows": rows}


def profile(store: EventStore, scope: Scope) -> dict[str, Any]:
    scope = narrow(store, scope)
    sums = "count() AS events, min(ts) AS first, max(ts) AS last"
    [totals] = scope.query(
        store,
        f"SELECT {_BY_MODE}, sumIf(events, enforced AND NOT {NOT_BY_GLOBAL_LIMIT}) AS by_global_limits, "
        "sumIf(events, origin = 'replay') AS simulated, minOrNull(first) AS first_seen, maxOrNull(last) AS last_seen "
        f"FROM {scope.rollup('rejections', 'enforced, key_kind, origin', sums, grain=DAY_SECONDS)}",
    )
    return totals
