"""Who is refused most, and how they behave."""

from collections import Counter
from collections.abc import Sequence
from ipaddress import IPv6Address
from typing import Any, Literal

from throttlewatch.analytics.pages.scope import DAY, NETWORK, Scope
from throttlewatch.analytics.store import Store

Caller = Literal["client", "ip", "network"]
Facet = Literal["policy", "endpoint", "client", "ip", "target", "user_agent"]

OWN_DOING = "key_kind != 'global'"
"""A global limit refuses whoever comes next, so its rejections make nobody an offender."""

_FEWEST_WAITS_TO_JUDGE = 5
_BY_MODE = "sumIf(events, enforced) AS rejections, sumIf(events, NOT enforced) AS log_only"
_WORST_FIRST = "ORDER BY rejections DESC, log_only DESC, name"


def top(store: Store, scope: Scope, by: Caller, limit: int, *, trends: bool = True) -> dict[str, Any]:
    """The `limit` callers with the most rejections, each with a `trend` over `times`, and the `count` of all."""
    column, key, nobody = ("ip", NETWORK, "toIPv6('::')") if by == "network" else (by, by, "''")
    callers = scope.rollup("rejections", f"{column}, enforced", "count() AS events", grain=DAY, also=OWN_DOING)
    rows = scope.ask(
        store,
        f"SELECT {key} AS name, {_BY_MODE}, count() OVER () AS callers FROM {callers} "
        f"WHERE name != {nobody} GROUP BY name {_WORST_FIRST} LIMIT {limit:d}",
    )
    count = rows[0]["callers"] if rows else 0
    step = max(scope.step(36), DAY if scope.end - scope.start > 4 * DAY else 0)
    if rows and trends:
        listed = f"{OWN_DOING} AND {key} IN {{names:Array({'IPv6' if by == 'network' else 'String'})}}"
        cells = scope.rollup(
            "rejections", f"{key} AS name, enforced", "count() AS events", grain=DAY, step=step, also=listed
        )
        events: Counter[tuple[Any, bool, int]] = Counter()
        for cell in scope.ask(store, f"SELECT * FROM {cells}", names=[str(row["name"]) for row in rows]):
            events[cell["name"], cell["enforced"], cell["bucket"]] += cell["events"]
        for row in rows:
            row["trend"] = {
                series: [events[row["name"], enforced, bucket] for bucket in scope.buckets(step)]
                for series, enforced in (("rejections", True), ("log_only", False))
            }
    for row in rows:
        del row["callers"]
        if by == "network":
            row["name"] = _network_name(row["name"])
    return {"by": by, "step": step, "times": list(scope.buckets(step)), "count": count, "rows": rows}


def _network_name(first: IPv6Address) -> str:
    return f"{first.ipv4_mapped}/24" if first.ipv4_mapped else f"{first}/48"


def facet(store: Store, scope: Scope, column: Facet, limit: int) -> dict[str, Any]:
    """The commonest values of a column, and the `count` of all its values."""
    rows = scope.ask(
        store,
        f"SELECT {column} AS name, countIf(enforced) AS rejections, countIf(NOT enforced) AS log_only, "
        f"count() OVER () AS names FROM rejections WHERE {scope.where} AND name != '' "
        f"GROUP BY name {_WORST_FIRST} LIMIT {limit:d}",
    )
    return {"count": max([0, *(row.pop("names") for row in rows)]), "rows": rows}


def profile(store: Store, scope: Scope) -> dict[str, Any]:
    return scope.ask(
        store,
        "SELECT countIf(enforced) AS rejections, countIf(NOT enforced) AS log_only, "
        f"countIf(enforced AND NOT {OWN_DOING}) AS by_global_limits, countIf(origin = 'replay') AS simulated, "
        f"minOrNull(ts) AS first_seen, maxOrNull(ts) AS last_seen FROM rejections WHERE {scope.where}",
    )[0]


def patience(store: Store, scope: Scope) -> dict[str, Any]:
    """Of the `waits` that a caller was told to make, how many it cut short (`early`), and a `verdict`.

    A key's refusals within one clock second are one wait, since parallel requests leave before the first answer is
    back. Whoever returns early is refused again, so the rejections alone tell.
    """
    [found] = scope.ask(
        store,
        f"""
        SELECT count() AS waits, countIf(back_ms > 0 AND back_ms + 1 < until_ms) AS early
        FROM (
            SELECT until_ms, leadInFrame(first_ms) OVER (
                PARTITION BY service, policy, key, client ORDER BY second ROWS BETWEEN CURRENT ROW AND 1 FOLLOWING
            ) AS back_ms
            FROM (
                SELECT service, policy, key, client, toUInt32(ts) AS second,
                    min(toUnixTimestamp64Milli(ts)) AS first_ms,
                    max(toUnixTimestamp64Milli(ts) + toInt64(retry_after * 1000)) AS until_ms
                FROM rejections WHERE {scope.where} AND enforced AND retry_after > 0
                GROUP BY ALL
            )
        )""",
    )
    if found["waits"] < _FEWEST_WAITS_TO_JUDGE:
        return {**found, "verdict": "unknown"}
    share = found["early"] / found["waits"]
    return {**found, "verdict": "hammers" if share >= 0.5 else "honours" if share <= 0.2 else "mixed"}


def addresses_of(store: Store, scope: Scope, by: Caller, names: Sequence[str]) -> list[dict[str, Any]]:
    """The addresses behind the named callers' enforced rejections, with the signs that others share them.

    The signs are read from all of an address's rejections in the range, since a filter could hide them.
    """
    key, kind = (NETWORK, "IPv6") if by == "network" else (by, "String")
    everything = scope.only()
    chosen = " AND ".join([f"enforced AND {OWN_DOING} AND {key} IN {{names:Array({kind})}}", *scope.conditions])
    return scope.ask(
        store,
        f"""
        SELECT ip, countIf({chosen}) AS rejections, uniqExactIf(user, user != '') AS users,
            uniqExactIf(user_agent, user_agent != '') AS user_agents,
            uniqExactIf(forwarded_for, forwarded_for != '' AND position(forwarded_for, ip) = 0) AS forwarded
        FROM rejections
        WHERE {everything.where} AND ip != '' AND {NETWORK if by == "network" else "ip"} IN (
            SELECT {NETWORK if by == "network" else "ip"} FROM rejections WHERE {everything.where} AND {chosen}
        )
        GROUP BY ip ORDER BY rejections DESC, ip""",
        names=[name.partition("/")[0] if by == "network" else name for name in names],
    )
