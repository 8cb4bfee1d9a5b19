"""A caller's totals, and who else is at its addresses."""

from collections.abc import Sequence
from typing import Any, Literal

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.pages.narrowing import narrow
from throttlewatch.analytics.queries.pages.ranking import NOT_BY_GLOBAL_LIMIT
from throttlewatch.analytics.queries.pages.scope import DAY_SECONDS, Scope

Facet = Literal["policy", "endpoint", "client", "ip", "target", "user_agent"]

_BY_MODE = "sumIf(events, enforced) AS rejections, sumIf(events, NOT enforced) AS log_only"


def facets(store: EventStore, scope: Scope, columns: Sequence[Facet], limit: int) -> dict[str, dict[str, Any]]:
    """From one reading, each column's commonest values as `rows`, and the `count` of all its values."""
    keys, pairs = ", ".join(columns), ", ".join(f"('{column}', toString({column}))" for column in columns)
    values = narrow(store, scope).rollup("rejections", f"{keys}, enforced", "count() AS events", grain=DAY_SECONDS)
    rows = scope.query(
        store,
        f"""SELECT pair.1 AS field, pair.2 AS name, {_BY_MODE}, count() OVER (PARTITION BY field) AS names
        FROM {values} ARRAY JOIN [{pairs}] AS pair WHERE name != ''
        GROUP BY field, name ORDER BY rejections DESC, log_only DESC, name LIMIT {limit:d} BY field""",
    )
    found: dict[str, dict[str, Any]] = {column: {"by": column, "count": 0, "rows": []} for column in columns}
    for row in rows:
        own = found[row.pop("field")]
        own["count"] = row.pop("names")
        own["rows"].append(row)
    return found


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
