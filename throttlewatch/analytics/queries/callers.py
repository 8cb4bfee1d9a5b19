"""Finding the callers and the counters that are worth acting on."""

import ipaddress
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.logins import FAILURES_PER_LOGIN
from throttlewatch.analytics.queries.alerting.selection import SETTINGS, Outcome, Selection, list_literal
from throttlewatch.analytics.queries.impact import within
from throttlewatch.analytics.queries.pages.narrowing import narrow
from throttlewatch.analytics.queries.pages.ranking import NOT_BY_GLOBAL_LIMIT, Caller, among_callers
from throttlewatch.analytics.queries.pages.scope import ADDRESS_UNIT, DAY_SECONDS, Scope, any_of, unit_of
from throttlewatch.events import BLOCKED
from throttlewatch.text import fold

ENFORCED = f"enforced AND policy != '{BLOCKED}'"
SEVERAL_ACCOUNTS = 3
_MOST_COUNTERS = 50_000
_WAITS: dict[Outcome, str] = {"refusals": "ifNull(retry_after, 0)", "failures": "toFloat64(0)"}


def unit_sql(whole_networks: bool) -> str:
    """A row's `ADDRESS_UNIT`, or its /24 or /48."""
    if not whole_networks:
        return ADDRESS_UNIT
    return """multiIf(isIPv4String(ip), concat(toString(IPv4CIDRToRange(toIPv4OrDefault(ip), 24).1), '/24'),
        isIPv6String(ip), concat(toString(IPv6CIDRToRange(toIPv6OrDefault(ip), 48).1), '/48'), ip)"""


def among_units(units: Collection[str]) -> str:
    networks = []
    for unit in units:
        with suppress(ValueError):
            networks.append(str(ipaddress.ip_network(unit)))
    return f"({' OR '.join(within(networks)) or 'false'})"


def of_caller(field: str, name: str, as_account: bool) -> str:
    """The condition for a caller's events. `as_account` adds those aimed at an account of its name, by anyone."""
    if field in ("ip", "network"):
        return among_units([name])
    columns = ["target"] if field == "target" else ["user", "target"] if as_account else ["user"]
    tests = [f"{column} IN {list_literal([fold(name)])}" for column in columns]
    return any_of(tests + [f"client IN {list_literal([name])}"] * (field == "client"))


def addresses_of(store: EventStore, scope: Scope, by: Caller, names: Sequence[str], limit: int) -> list[str]:
    """Behind the named callers' enforced rejections, the most refused first. For networks, those themselves."""
    names = [name.partition("/")[0] if by == "network" else unit_of(name) if by == "ip" else name for name in names]
    chosen = f"{ENFORCED} AND ip != '' AND {NOT_BY_GLOBAL_LIMIT} AND {among_callers(store, scope, by, names)}"
    parts = narrow(store, scope).rollup("rejections", "ip", "count() AS events", grain=DAY_SECONDS, also=chosen)
    sql = f"""SELECT {unit_sql(by == "network")} AS address FROM {parts}
        GROUP BY address ORDER BY sum(events) DESC, address LIMIT {limit:d}"""
    return [row["address"] for row in scope.query(store, sql, **{f"{by}_names": names})]


def guessing_addresses(store: EventStore, scope: Scope, whole_networks: bool, limit: int) -> list[str]:
    """Those that fail on several accounts and log in to few, refused or not. The worst come first."""
    rows = f"SELECT {unit_sql(whole_networks)} AS address FROM attempts WHERE {scope.where} AND ip != ''"
    failing = f"{rows} AND NOT refunded GROUP BY address HAVING uniqExact(target) >= {SEVERAL_ACCOUNTS}"
    sql = f"""
        {rows} AND address IN ({failing}) GROUP BY address
        HAVING (uniqExactIf(target, NOT refunded) AS failed)
            >= greatest({SEVERAL_ACCOUNTS}, {FAILURES_PER_LOGIN} * uniqExactIf(target, refunded))
        ORDER BY failed DESC, address LIMIT {limit:d}"""
    return [row["address"] for row in scope.query(store, sql)]


class CounterUse(NamedTuple):
    """Refusals or failed logins of one caller under one policy. `target` is empty unless the policy counts by it."""

    service: str
    policy: str
    key_kind: str
    target: str
    client: str
    address: str
    events: int
    until_ms: int
    """When the last wait that it was given ends."""


def _union(selections: Sequence[Selection], columns: str, start_ms: int, end_ms: int) -> str:
    """An attempt has no wait."""
    parts = (
        replace(one, group_by=[], of=[outcome]).rows(f"{columns}, {wait} AS wait", start_ms, end_ms)
        for one in selections
        for outcome, wait in _WAITS.items()
    )
    return f"({' UNION ALL '.join(f'SELECT * FROM {part}' for part in parts)})"


def commonest_addresses(
    store: EventStore, selections: Sequence[Selection], start_ms: int, end_ms: int, limit: int
) -> list[str]:
    """Among the selected refusals and failed logins."""
    rows = _union(selections, f"{ADDRESS_UNIT} AS address", start_ms, end_ms)
    sql = (
        f"SELECT address FROM {rows} WHERE address != '' GROUP BY address ORDER BY count() DESC, address LIMIT {limit}"
    )
    return [address for (address,) in store.query(sql, settings=SETTINGS)]


def counters_used(store: EventStore, selections: Sequence[Selection], start_ms: int, end_ms: int) -> list[CounterUse]:
    """By the selected refusals and failed logins. Those that still refuse come first, and then the busiest."""
    columns = f"service, policy, key_kind, target, client, {ADDRESS_UNIT} AS address"
    sql = f"""
        WITH has(splitByChar('+', key_kind), 'target') AS is_lock
        SELECT service, policy, key_kind, if(is_lock, target, '') AS account, if(is_lock, '', client) AS caller,
            if(is_lock, '', address) AS place, count() AS events, maxIf(time + toInt64(wait * 1000), wait > 0) AS until
        FROM {_union(selections, columns, start_ms, end_ms)} GROUP BY service, policy, key_kind, account, caller, place
        ORDER BY until > {end_ms} DESC, events DESC, account, caller LIMIT {_MOST_COUNTERS}"""
    return [CounterUse(*row) for row in store.query(sql, settings=SETTINGS)]
