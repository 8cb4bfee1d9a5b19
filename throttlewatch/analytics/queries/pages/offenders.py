"""How a caller behaves, and who else is at its addresses."""

from typing import Any, Literal

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.pages.narrowing import narrow
from throttlewatch.analytics.queries.pages.ranking import NOT_BY_GLOBAL_LIMIT
from throttlewatch.analytics.queries.pages.scope import DAY_SECONDS, Scope

Facet = Literal["policy", "endpoint", "client", "ip", "target", "user_agent"]

_FEWEST_WAITS_TO_JUDGE = 5
_BY_MODE = "sumIf(events, enforced) AS rejections, sumIf(events, NOT enforced) AS log_only"
_CHUNK_MS = 600_000
_WAIT_BITS = 53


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
    """Totals, and of the `waits` that `Retry-After` asked for, how many it cut short (`early`), with a `verdict`."""
    scope = narrow(store, scope)
    sums = "count() AS events, min(ts) AS first, max(ts) AS last"
    [totals] = scope.query(
        store,
        f"SELECT {_BY_MODE}, sumIf(events, enforced AND NOT {NOT_BY_GLOBAL_LIMIT}) AS by_global_limits, "
        "sumIf(events, origin = 'replay') AS simulated, minOrNull(first) AS first_seen, maxOrNull(last) AS last_seen "
        f"FROM {scope.rollup('rejections', 'enforced, key_kind, origin', sums, grain=DAY_SECONDS)}",
    )
    return totals | _retry_behaviour(store, scope)


def _retry_behaviour(store: EventStore, scope: Scope) -> dict[str, Any]:
    """A wait is in whole seconds, as the header gives it. A key's refusals within one clock second are one wait, since
    parallel requests leave before the first answer is back.
    Whoever returns early is refused again, so the rejections alone tell.

    A window over every row is slow, so each key's rows are taken ten minutes at a time, as two sorted arrays: when they
    came, and their second with the end of their wait in the low bits. The last of a second in the one is then its
    longest wait, and the next place in the other is when the caller was back. The window only joins the chunks.
    """
    [found] = scope.query(
        store,
        f"""
        SELECT sum(own_waits) AS waits, sum(own_early) + countIf(back_ms > 0 AND back_ms + 1 < until_ms) AS early
        FROM (
            SELECT own_waits, own_early, until_ms, leadInFrame(first_ms) OVER (
                PARTITION BY service, policy, key, client ORDER BY chunk_ms ROWS BETWEEN CURRENT ROW AND 1 FOLLOWING
            ) AS back_ms
            FROM (
                WITH toUnixTimestamp64Milli(ts) AS ms, ms - chunk_ms AS offset,
                    toInt64(least(ceil(retry_after), 1e12)) * 1000 AS wait,
                    arraySort(groupArray(offset)) AS came,
                    arraySort(groupArray(bitShiftLeft(intDiv(offset, 1000), {_WAIT_BITS}) + offset + wait)) AS packed,
                    arrayMap(both -> bitAnd(both, {2**_WAIT_BITS - 1}), packed) AS ends,
                    arrayPopFront(came) AS backs,
                    arrayMap((at, back) -> intDiv(at, 1000) != intDiv(back, 1000), arrayPopBack(came), backs) AS lasts
                SELECT service, policy, key, client, intDiv(ms, {_CHUNK_MS}) * {_CHUNK_MS} AS chunk_ms,
                    arraySum(lasts) + 1 AS own_waits,
                    arrayCount((last, back, end) -> last AND back + 1 < end, lasts, backs, arrayPopBack(ends))
                        AS own_early,
                    chunk_ms + came[1] AS first_ms, chunk_ms + toInt64(ends[-1]) AS until_ms
                FROM rejections WHERE {scope.where} AND enforced AND retry_after > 0
                GROUP BY service, policy, key, client, chunk_ms
            )
        )""",
    )
    if found["waits"] < _FEWEST_WAITS_TO_JUDGE:
        return {**found, "verdict": "unknown"}
    share = found["early"] / found["waits"]
    return {**found, "verdict": "hammers" if share >= 0.5 else "honours" if share <= 0.2 else "mixed"}
