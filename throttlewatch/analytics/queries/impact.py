"""The stored requests of the callers that overrides name, matched as `limiter.policies.override_index` matches."""

import ipaddress
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.selection import during_ms, list_literal
from throttlewatch.analytics.queries.name_forms import folded_sql
from throttlewatch.analytics.queries.settings import WITH_LONG_LISTS
from throttlewatch.state.override_records import Override
from throttlewatch.text import fold
from throttlewatch.times import to_milliseconds

LISTED = 10
_FIELDS = ("outcome", "clients", "users", "addresses", "accounts")
# A `hit` outside a request puts its key into `client`, also where that is an account and no caller.
_CLIENT_IS_THE_CALLER = "NOT (ip = '' AND client = target)"
_ALIKE = re.compile(r"^(\d+\.\d+\.|[1-9]\d*|).*")  # No network is wider than its first two bytes.
_TABLES = {
    "rejections": "if(enforced, 'refusals', 'log_only')",
    "attempts": "if(refunded, 'logins', 'failed_logins')",
}


@dataclass
class Values:
    """How many there are, and the commonest with their numbers of events."""

    count: int = 0
    top: list[tuple[str, int]] = field(default_factory=list)


@dataclass
class Impact:
    """`users` were signed in, and `accounts` were logged in to with success."""

    refusals: int
    log_only: int
    failed_logins: int
    logins: int
    clients: Values
    users: Values
    addresses: Values
    accounts: Values


def impact(store: EventStore, overrides: Sequence[Override], start: datetime, end: datetime) -> Impact:
    """An event that several of the overrides match counts once."""
    during = during_ms(to_milliseconds(start), to_milliseconds(end) + 1)
    rows = " UNION ALL ".join(
        f"""SELECT {outcome} AS outcome, client AS clients, user AS users,
            ip AS addresses, if(outcome = 'logins', target, '') AS accounts, count() AS events
        FROM {table} WHERE {during} AND ({" OR ".join(_matches(overrides, table)) or "false"}) GROUP BY ALL"""
        for table, outcome in _TABLES.items()
    )
    sql = f"""
        SELECT field, value, sum(events) AS total, count() OVER (PARTITION BY field)
        FROM ({rows}) ARRAY JOIN {list(_FIELDS)} AS field, [{", ".join(_FIELDS)}] AS value
        WHERE value != '' GROUP BY field, value ORDER BY total DESC, value LIMIT {LISTED} BY field"""
    found = {name: Values() for name in _FIELDS}
    for name, value, total, count in store.query(sql, settings=WITH_LONG_LISTS):
        found[name].count = count
        found[name].top.append((value, total))
    totals = dict(found.pop("outcome").top)
    refusals, log_only, failed, logins = (
        totals.get(name, 0) for name in ("refusals", "log_only", "failed_logins", "logins")
    )
    return Impact(refusals, log_only, failed, logins, **found)


def _matches(overrides: Sequence[Override], table: str) -> Iterator[str]:
    alike: dict[tuple[str, str], list[Override]] = defaultdict(list)
    for override in overrides:
        alike[override.service, override.policy].append(override)
    for (service, policy), group in alike.items():
        subjects = [
            *_named({each.client for each in group if each.client}, table),
            *within({each.ip for each in group if each.ip}),
        ]
        if targets := [each.target for each in group if each.target]:
            subjects.append(_in_any_form("target", targets))
        scope = [
            f"{name} IN {list_literal([only])}" for name, only in (("service", service), ("policy", policy)) if only
        ]
        yield f"({' AND '.join([*scope, '(' + ' OR '.join(subjects) + ')'])})"


def _named(names: Collection[str], table: str) -> Iterator[str]:
    """A client id and an API key's fingerprint match as they are written, and a user in any form."""
    if names:
        exact = list_literal(list(names))
        yield f"(client IN {exact} AND {_CLIENT_IS_THE_CALLER})"
        yield _in_any_form("user", names)
        if table == "rejections":
            yield f"(key_kind = 'api_key' AND key IN {exact})"


def _in_any_form(column: str, names: Collection[str]) -> str:
    return f"({column} != '' AND {folded_sql(column)} IN {list_literal(list(map(fold, names)))})"


def within(networks: Collection[str]) -> Iterator[str]:
    """Conditions, one of which holds for a row whose `ip` is in any of these addresses and networks."""
    by_size: dict[tuple[int, int], list[str]] = defaultdict(list)
    for network in map(ipaddress.ip_network, networks):
        by_size[network.version, network.prefixlen].append(str(network.network_address))
    for (version, length), firsts in by_size.items():
        if (version, length) == (4, 32):
            yield f"ip IN {list_literal(firsts)}"
        else:
            first = f"IPv{version}CIDRToRange(toIPv{version}OrDefault(ip), {length}).1"
            # The text that they all begin with lets ClickHouse skip other addresses.
            starts = {_ALIKE.sub(r"\1", each) for each in firsts}
            narrowed = f"startsWith(ip, '{starts.pop() if len(starts) == 1 else ''}')"
            yield f"({narrowed} AND isIPv{version}String(ip) AND {first} IN ({', '.join(map(repr, firsts))}))"
