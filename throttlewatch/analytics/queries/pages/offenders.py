"""Who is refused most, and how they behave."""

from collections import Counter
from collections.abc import Mapping, Sequence
from ipaddress import IPv6Address
from typing import Any, Literal, NamedTuple

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.pages.scope import DAY_SECONDS, NETWORK, Scope

Caller = Literal["client", "ip", "network"]
Facet = Literal["policy", "endpoint", "client", "ip", "target", "user_agent"]

NOT_BY_GLOBAL_LIMIT = "key_kind != 'global'"
"""A global limit refuses whoever comes next, so its rejections make nobody an offender."""

NAMED_CLIENTS = 3
"""How many of an address's clients a deny list names, so that its reader sees whom it would cut off."""

_FEWEST_WAITS_TO_JUDGE = 5
_BY_MODE = "sumIf(events, enforced) AS rejections, sumIf(events, NOT enforced) AS log_only"


class _Key(NamedTuple):
    sql: str
    type: str = "String"
    nobody: str = "''"


_KEYS = {"client": _Key("client"), "ip": _Key("ip"), "network": _Key(NETWORK, "IPv6", "toIPv6('::')")}


def top(store: EventStore, scope: Scope, by: Caller, limit: int, *, trends: bool = True) -> dict[str, Any]:
    """The `limit` callers with the most rejections, each with a `trend` over `times`, and the `count` of all."""
    return top_of_each(store, scope, [by], limit, trends=trends)[by]


def top_of_each(
    store: EventStore, scope: Scope, kinds: Sequence[Caller], limit: int, *, trends: bool = True
) -> dict[Caller, dict[str, Any]]:
    """`top` for clients, or for addresses and networks, which one reading of the addresses answers together."""
    column = "client" if "client" in kinds else "ip"
    callers = scope.rollup(
        "rejections", f"{column}, enforced", "count() AS events", grain=DAY_SECONDS, also=NOT_BY_GLOBAL_LIMIT
    )
    named = ", ".join(f"{_KEYS[by].sql} AS the_{by}" for by in kinds)
    # Each grouping set leaves the other's key at its default, which is also what nobody is called.
    is_named = [f"the_{by} != {_KEYS[by].nobody}" for by in kinds]
    rows = scope.query(
        store,
        f"""
        SELECT *, count() OVER (PARTITION BY is_last_kind) AS callers FROM (
            SELECT *, {is_named[-1]} AS is_last_kind FROM (
                SELECT {", ".join(f"the_{by}" for by in kinds)}, {_BY_MODE} FROM (SELECT *, {named} FROM {callers})
                GROUP BY GROUPING SETS ({", ".join(f"(the_{by})" for by in kinds)})
            ) WHERE {" OR ".join(is_named)}
        )
        ORDER BY rejections DESC, log_only DESC, {", ".join(f"the_{by}" for by in kinds)}
        LIMIT {limit:d} BY is_last_kind""",
    )
    found = {by: [row for row in rows if row["is_last_kind"] == (by == kinds[-1])] for by in kinds}
    step = max(scope.step(36), DAY_SECONDS if scope.end - scope.start > 4 * DAY_SECONDS else 0)
    names = {by: [str(row[f"the_{by}"]) for row in found[by]] for by in kinds}
    events = _events_over_time(store, scope, names, step) if rows and trends else Counter()

    def listed(row: dict[str, Any], by: Caller) -> dict[str, Any]:
        name = row[f"the_{by}"]
        return {
            "name": _network_name(name) if by == "network" else name,
            "rejections": row["rejections"],
            "log_only": row["log_only"],
            "trend": {
                series: [events[name, enforced, bucket] for bucket in scope.buckets(step) if trends]
                for series, enforced in (("rejections", True), ("log_only", False))
            },
        }

    return {
        by: {
            "by": by,
            "step": step,
            "times": list(scope.buckets(step)),
            "count": found[by][0]["callers"] if found[by] else 0,
            "rows": [listed(row, by) for row in found[by]],
        }
        for by in kinds
    }


def _events_over_time(
    store: EventStore, scope: Scope, names: Mapping[Caller, list[str]], step: int
) -> Counter[tuple[object, bool, int]]:
    """The named callers' rejections by name, `enforced` and bucket."""
    keys = ", ".join(f"if({_is_among(by)}, {_KEYS[by].sql}, {_KEYS[by].nobody}) AS the_{by}" for by in names)
    chosen = f"{NOT_BY_GLOBAL_LIMIT} AND ({' OR '.join(map(_is_among, names))})"
    cells = scope.rollup(
        "rejections", f"{keys}, enforced", "count() AS events", grain=DAY_SECONDS, step=step, also=chosen
    )
    events: Counter[tuple[object, bool, int]] = Counter()
    for cell in scope.query(store, f"SELECT * FROM {cells}", **{f"{by}_names": names[by] for by in names}):
        for by in names:
            events[cell[f"the_{by}"], cell["enforced"], cell["bucket"]] += cell["events"]
    return events


def _is_among(by: Caller) -> str:
    return f"{_KEYS[by].sql} IN {{{by}_names:Array({_KEYS[by].type})}}"


def _network_name(first: IPv6Address) -> str:
    return f"{first.ipv4_mapped}/24" if first.ipv4_mapped else f"{first}/48"


def facet(store: EventStore, scope: Scope, column: Facet, limit: int) -> dict[str, Any]:
    """The commonest values of a column, and the `count` of all its values."""
    rows = scope.query(
        store,
        f"SELECT {column} AS name, countIf(enforced) AS rejections, countIf(NOT enforced) AS log_only, "
        f"count() OVER () AS names FROM rejections WHERE {scope.where} AND name != '' "
        f"GROUP BY name ORDER BY rejections DESC, log_only DESC, name LIMIT {limit:d}",
    )
    return {"count": max([0, *(row.pop("names") for row in rows)]), "rows": rows}


def profile(store: EventStore, scope: Scope) -> dict[str, Any]:
    return scope.query(
        store,
        "SELECT countIf(enforced) AS rejections, countIf(NOT enforced) AS log_only, "
        f"countIf(enforced AND NOT {NOT_BY_GLOBAL_LIMIT}) AS by_global_limits, "
        "countIf(origin = 'replay') AS simulated, "
        f"minOrNull(ts) AS first_seen, maxOrNull(ts) AS last_seen FROM rejections WHERE {scope.where}",
    )[0]


def retry_behaviour(store: EventStore, scope: Scope) -> dict[str, Any]:
    """Of the `waits` that a caller was told to make, how many it cut short (`early`), and a `verdict`.

    A wait is in whole seconds, as the header gives it. A key's refusals within one clock second are one wait, since
    parallel requests leave before the first answer is back.
    Whoever returns early is refused again, so the rejections alone tell.
    """
    [found] = scope.query(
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
                    max(toUnixTimestamp64Milli(ts) + toInt64(ceil(retry_after)) * 1000) AS until_ms
                FROM rejections WHERE {scope.where} AND enforced AND retry_after > 0
                GROUP BY ALL
            )
        )""",
    )
    if found["waits"] < _FEWEST_WAITS_TO_JUDGE:
        return {**found, "verdict": "unknown"}
    share = found["early"] / found["waits"]
    return {**found, "verdict": "hammers" if share >= 0.5 else "honours" if share <= 0.2 else "mixed"}


def addresses_of(store: EventStore, scope: Scope, by: Caller, names: Sequence[str]) -> list[dict[str, Any]]:
    """The addresses behind the named callers' enforced rejections, with the signs that others share them.

    The signs are read from all of an address's rejections in the range, since a filter could hide them.
    """
    everything, denied = scope.only(), NETWORK if by == "network" else "ip"
    chosen = " AND ".join([f"enforced AND {NOT_BY_GLOBAL_LIMIT} AND {_is_among(by)}", *scope.conditions])
    return scope.query(
        store,
        f"""
        SELECT ip, countIf({chosen}) AS rejections, uniqExactIf(user, user != '') AS users,
            groupUniqArrayIf({NAMED_CLIENTS})(client, client != '' AND client != ip) AS clients,
            uniqExactIf(user_agent, user_agent != '') AS user_agents,
            uniqExactIf(forwarded_for, forwarded_for != '' AND position(forwarded_for, ip) = 0) AS forwarded
        FROM rejections
        WHERE {everything.where} AND ip != '' AND {denied} IN (
            SELECT {denied} FROM rejections WHERE {everything.where} AND {chosen}
        )
        GROUP BY ip ORDER BY rejections DESC, ip""",
        **{f"{by}_names": [name.partition("/")[0] if by == "network" else name for name in names]},
    )
