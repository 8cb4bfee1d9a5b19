"""What stored events say for and against blocking an address."""

import ipaddress
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.logins import PAIR
from throttlewatch.analytics.queries.impact import within
from throttlewatch.analytics.queries.pages.narrowing import by_addresses, can_narrow, narrow
from throttlewatch.analytics.queries.pages.ranking import NOT_BY_GLOBAL_LIMIT, Caller, among_callers
from throttlewatch.analytics.queries.pages.scope import DAY_SECONDS, Scope, during
from throttlewatch.analytics.queries.settings import WITH_LONG_LISTS
from throttlewatch.events import BLOCKED

SHARING_SECONDS = 30 * DAY_SECONDS
SHARED_FROM = 5
"""So many people, who were signed in or who logged in, make an address a shared one."""

NAMED_CLIENTS = 3

_FRESH = f"enforced AND policy != '{BLOCKED}'"


class AbuseEvidence(NamedTuple):
    accounts: int = 0
    """Those that it failed or was refused on, and did not log in to."""
    early_retries: int = 0
    """Its most refusals in two adjacent clock hours of its busiest day, in which it ignored `Retry-After`."""


class Sharing(NamedTuple):
    people: int
    since_ms: int
    """When it came to have `SHARED_FROM` of them."""


def _unit(whole_networks: bool) -> str:
    """What is denied as one. Whoever has an IPv6 address has its /64, except through Teredo or a local NAT64."""

    def network(version: int, length: int) -> str:
        return f"concat(toString(IPv{version}CIDRToRange(toIPv{version}OrDefault(ip), {length}).1), '/{length}')"

    return f"""multiIf(isIPv4String(ip), {network(4, 24) if whole_networks else "ip"},
        NOT isIPv6String(ip) OR startsWith(ip, '2001:0:') OR startsWith(ip, '64:ff9b:1:'), ip,
        {network(6, 48 if whole_networks else 64)})"""


def _among(units: Collection[str]) -> str:
    networks = []
    for unit in units:
        with suppress(ValueError):
            networks.append(str(ipaddress.ip_network(unit)))
    return f"({' OR '.join(within(networks)) or 'false'})"


def addresses_of(store: EventStore, scope: Scope, by: Caller, names: Sequence[str]) -> list[dict[str, Any]]:
    """Each `address` behind the named callers' enforced rejections, with how many and some of its `clients`."""
    names = [name.partition("/")[0] if by == "network" else name for name in names]
    theirs = among_callers(store, scope, by, names)
    return _rejections_by_address(store, scope, by == "network", theirs, **{f"{by}_names": names})


def guessing_addresses(
    store: EventStore, scope: Scope, whole_networks: bool, above: int, limit: int
) -> list[dict[str, Any]]:
    """As `addresses_of`, for those that failed on more than `above` accounts, refused or not. The worst come first."""
    sql = f"""
        SELECT {_unit(whole_networks)} AS address FROM attempts
        WHERE {scope.where} AND NOT refunded AND ip != '' AND {PAIR} NOT IN ({_logged_in(scope)})
        GROUP BY address HAVING uniqExact(target) > {above} ORDER BY uniqExact(target) DESC, address LIMIT {limit}"""
    units = [row["address"] for row in scope.query(store, sql)]
    refused = _rejections_by_address(store, scope, whole_networks, _among(units)) if units else []
    by_address = {row["address"]: row for row in refused}
    return [by_address.get(unit, {"address": unit, "rejections": 0, "clients": []}) for unit in units]


def _rejections_by_address(
    store: EventStore, scope: Scope, whole_networks: bool, condition: str, **parameters: Any
) -> list[dict[str, Any]]:
    chosen = f"{_FRESH} AND ip != '' AND {NOT_BY_GLOBAL_LIMIT} AND {condition}"
    parts = narrow(store, scope).rollup("rejections", "ip, client", "count() AS events", grain=DAY_SECONDS, also=chosen)
    sql = f"""
        SELECT {_unit(whole_networks)} AS address, sum(events) AS rejections,
            arraySort(groupUniqArrayIf({NAMED_CLIENTS})(client, NOT has(['', ip, address], client))) AS clients
        FROM {parts} GROUP BY address ORDER BY rejections DESC, address"""
    return scope.query(store, sql, **parameters)


def _logged_in(scope: Scope) -> str:
    """The query for each `PAIR` that logged in, in the range or the month before."""
    return f"SELECT {PAIR} FROM attempts WHERE {during(max(scope.start - SHARING_SECONDS, 0), scope.end)} AND refunded"


def evidence(
    store: EventStore, scope: Scope, units: Collection[str], whole_networks: bool, enough_accounts: int
) -> dict[str, AbuseEvidence]:
    """From all of their events in the range, whatever its filters. Past `enough_accounts`, retries are not counted."""
    tried = _accounts(store, scope.only(), units, _unit(whole_networks))
    others = [each for each in units if tried.get(each, 0) <= enough_accounts]
    refused = _early_retries(store, scope.only(), others, _unit(whole_networks)) if others else {}
    return {each: AbuseEvidence(tried.get(each, 0), refused.get(each, 0)) for each in units}


def _refused_among(store: EventStore, scope: Scope, units: Collection[str]) -> str:
    return by_addresses(store, scope, "network", _among(units)).sql if can_narrow(store, scope) else _among(units)


def _accounts(store: EventStore, scope: Scope, units: Collection[str], unit: str) -> dict[str, int]:
    in_range, theirs, refused_there = scope.where, _among(units), _refused_among(store, scope, units)
    accounts = f"""
        SELECT unit, uniqExact(target) FROM (
            SELECT {unit} AS unit, target, {PAIR} AS pair FROM rejections
            WHERE target != '' AND {in_range} AND {refused_there} AND {_FRESH}
            UNION ALL SELECT {unit} AS unit, target, {PAIR} AS pair FROM attempts
            WHERE {in_range} AND {theirs} AND NOT refunded)
        WHERE pair NOT IN ({_logged_in(scope)} AND {theirs}) GROUP BY unit"""
    return dict(store.query(accounts, settings=WITH_LONG_LISTS))


def _early_retries(store: EventStore, scope: Scope, units: Collection[str], unit: str) -> dict[str, int]:
    in_range, refused_there = scope.where, _refused_among(store, scope, units)
    own = f"{_FRESH} AND key_kind NOT IN ('global', 'target')"
    days = scope.rollup(
        "rejections", "ip", "count() AS events", grain=DAY_SECONDS, step=DAY_SECONDS, also=f"{own} AND {refused_there}"
    )
    busiest = f"""
        SELECT bucket, groupArray(unit) FROM (
            SELECT {unit} AS unit, bucket FROM {days} GROUP BY ALL ORDER BY sum(events) DESC, bucket LIMIT 1 BY unit
        ) GROUP BY bucket"""
    on_busiest_day = " OR ".join(
        f"({during(day, day + DAY_SECONDS)} AND {_among(some)})"
        for day, some in store.query(busiest, settings=WITH_LONG_LISTS)
    )
    # As on an offender's page, a key's refusals within one second are one wait. A proxy's log tells of no waits.
    early_retries = f"""
        SELECT unit, max(refusals) FROM (
            SELECT unit, intDiv(second, 3600) + arrayJoin([0, 1]) AS hours, sum(events) AS refusals FROM (
                SELECT unit, second, events, has_wait, until_ms, leadInFrame(first_ms) OVER (
                    PARTITION BY unit, service, policy, key ORDER BY second ROWS BETWEEN CURRENT ROW AND 1 FOLLOWING
                ) AS back_ms
                FROM (
                    SELECT {unit} AS unit, service, policy, key, toUInt32(ts) AS second, count() AS events,
                        max(ifNull(retry_after, 0) > 0) AS has_wait, min(toUnixTimestamp64Milli(ts)) AS first_ms,
                        max(toUnixTimestamp64Milli(ts) + toInt64(ceil(ifNull(retry_after, 0))) * 1000) AS until_ms
                    FROM rejections WHERE {in_range} AND {refused_there} AND {own} AND ({on_busiest_day or "false"})
                    GROUP BY unit, service, policy, key, second))
            GROUP BY unit, hours
            HAVING 2 * countIf(back_ms > 0 AND back_ms + 1 < until_ms) >= countIf(has_wait AND back_ms > 0))
        GROUP BY unit"""
    return dict(store.query(early_retries, settings=WITH_LONG_LISTS))


def sharing(
    store: EventStore, units: Collection[str], start: int, end: int, whole_networks: bool = False
) -> dict[str, Sharing]:
    """Those that are shared, from a month before `start` to `end`, in epoch seconds. No header can make one so."""
    first = max(start - SHARING_SECONDS, 0) // DAY_SECONDS * DAY_SECONDS
    rows = f"{during(first, end + 1, 'toStartOfDay(ts)')} AND {_among(units)}"
    sql = f"""
        SELECT unit, count() AS people, arraySort(groupArray(first_ms))[{SHARED_FROM}] FROM (
            SELECT {_unit(whole_networks)} AS unit, person, min(toUnixTimestamp64Milli(first)) AS first_ms FROM (
                SELECT ip, user AS person, min(ts) AS first FROM rejections WHERE user != '' AND {rows} GROUP BY ALL
                UNION ALL
                SELECT ip, if(refunded, target, user) AS person, min(ts) AS first FROM attempts
                WHERE person != '' AND {rows} GROUP BY ALL)
            GROUP BY unit, person)
        GROUP BY unit HAVING people >= {SHARED_FROM}"""
    return {name: Sharing(*rest) for name, *rest in store.query(sql, settings=WITH_LONG_LISTS)}
