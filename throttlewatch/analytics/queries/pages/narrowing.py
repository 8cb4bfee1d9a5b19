"""Rewrites a scope's filters into conditions that select the same rejections and let ClickHouse skip the rest.

A small rollup says first which addresses a caller has, or which columns hold a text. With that the real query can be
answered from `in_address_order` or from another rollup, where the filter as written would read the whole range.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakSet

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.pages.scope import (
    CONDITIONS,
    DAY_SECONDS,
    HOUR_SECONDS,
    NETWORK,
    SEARCHES,
    TRAFFIC_FILTERS,
    Scope,
    any_of,
    during,
)
from throttlewatch.analytics.writing.identities import string_literal

SHORTEST_NARROWED_SECONDS = 3 * HOUR_SECONDS
"""A shorter range is read in less time than the look-ups take."""

_MOST_ADDRESSES, _MOST_SPANS = 1000, 100
_MOST_LIST_BYTES = 18_000  # A statement may hold six lists, each twice, and ClickHouse reads 256 KiB of it.
_CALLER_COLUMNS = ("client", "ip", "user")
_REQUEST_COLUMNS = ("target", "path", "user_agent")
_ID_COLUMNS = ("request_id", "trace_id")
_upgraded: WeakSet[EventStore] = WeakSet()


class Narrowed(NamedTuple):
    sql: str
    by_address: bool = False
    """Whether it lists the addresses."""
    by_hour: bool = False
    """Whether an hourly rollup has its columns."""
    by_target: bool = False
    """Whether it tests the target alone."""


_NOBODY = Narrowed("false")


def has_caller_rollups(store: EventStore) -> bool:
    """False while the rows of an older store are still being added to them. A look-up would then read the table."""
    lacking = """SELECT count() FROM system.parts
        WHERE database = currentDatabase() AND table = 'rejections' AND active AND rows > 0
            AND NOT has(projections, 'by_month')"""
    if store not in _upgraded and not store.value(lacking):
        _upgraded.add(store)
    return store in _upgraded


def can_narrow(store: EventStore, scope: Scope) -> bool:
    return scope.end - scope.start >= SHORTEST_NARROWED_SECONDS and has_caller_rollups(store)


def narrow(store: EventStore, scope: Scope) -> Scope:
    """The same rejections. The result holds for that table and this range alone."""
    if not scope.filters or not can_narrow(store, scope):
        return scope
    return scope.once("narrowed", lambda: _narrow(store, scope))


def _narrow(store: EventStore, scope: Scope) -> Scope:
    rewritten = {name: _rewrite(store, scope.only(name), name) for name in scope.filters}
    by_address = any(found.by_address for found in rewritten.values())
    return replace(
        scope,
        rewritten={name: found.sql for name, found in rewritten.items()},
        by_address=by_address,
        by_hour=all(found.by_hour for found in rewritten.values()),
        by_target=not by_address and any(found.by_target and scope.filters[name] for name, found in rewritten.items()),
    )


def _rewrite(store: EventStore, scope: Scope, name: str) -> Narrowed:
    if name in SEARCHES:
        return _search(store, scope, SEARCHES[name])
    if name in ("client", "name", "user", "network") or scope.condition(name) != CONDITIONS[name]:
        return by_addresses(store, scope, name, scope.condition(name))
    by_hour = name in (*TRAFFIC_FILTERS, "mode", "target")
    return Narrowed(CONDITIONS[name], by_address=name == "ip", by_hour=by_hour, by_target=name == "target")


def by_addresses(store: EventStore, scope: Scope, column: str, condition: str, **parameters: Any) -> Narrowed:
    """`condition` with the addresses at which it holds, or with a span for each of their networks if they are many.

    `column` is what it tests. A network's rows are all those of its addresses, so their list stands in for it.
    """
    # The daily rollup is in order of client. For anything else the monthly one has less to read.
    days = during(scope.start // DAY_SECONDS * DAY_SECONDS, scope.end, "toStartOfDay(ts)")
    networks = scope.query(
        store,
        f"SELECT groupArray({_MOST_ADDRESSES + 1})(ip) AS some, min(ip) AS first, max(ip) AS last FROM ("
        f"SELECT ip, count() FROM rejections WHERE {days if column == 'client' else scope.months} AND {condition} "
        f"GROUP BY ip) GROUP BY {NETWORK} ORDER BY first LIMIT {max(_MOST_ADDRESSES, _MOST_SPANS) + 1}",
        **parameters,
    )
    if not networks:
        return _NOBODY
    if listed := among_addresses([ip for network in networks for ip in network["some"]]):
        return Narrowed(listed if column == "network" else f"{listed} AND {condition}", by_address=True)
    spans = any_of(f"ip BETWEEN {string_literal(row['first'])} AND {string_literal(row['last'])}" for row in networks)
    if len(networks) <= _MOST_SPANS and len(spans) <= _MOST_LIST_BYTES:
        return Narrowed(f"{spans} AND {condition}", by_address=True)
    return Narrowed(condition)


def among_addresses(addresses: Collection[str]) -> str | None:
    """None if they are too many for a statement."""
    listed = ",".join(map(string_literal, sorted(addresses)))
    return f"ip IN ({listed})" if len(addresses) <= _MOST_ADDRESSES and len(listed) <= _MOST_LIST_BYTES else None


def _search(store: EventStore, scope: Scope, tests: dict[str, str]) -> Narrowed:
    """Leaves out the columns in which the text is nowhere in the range."""
    callers = by_addresses(store, scope, "any", any_of(tests[column] for column in _CALLER_COLUMNS))

    of_requests = [tests[column] for column in _REQUEST_COLUMNS if column in tests]
    hours = during(scope.start // HOUR_SECONDS * HOUR_SECONDS, scope.end, "toStartOfHour(ts)")
    matches = scope.query(
        store,
        f"SELECT [{', '.join(of_requests)}] AS passed, count() FROM rejections "
        f"WHERE {hours} AND {any_of(of_requests)} GROUP BY passed",
    )
    requests = [test for place, test in enumerate(of_requests) if any(row["passed"][place] for row in matches)]

    ids = [tests[column] for column in _ID_COLUMNS if _has_id(store, scope, column, tests[column])]
    if not requests and not ids:
        return callers
    if callers is _NOBODY:
        return Narrowed(any_of([*requests, *ids]), by_hour=not ids, by_target=[*requests, *ids] == [tests["target"]])
    return Narrowed(any_of([callers.sql, *requests, *ids]))


def _has_id(store: EventStore, scope: Scope, column: str, test: str) -> bool:
    """No rollup has ids. Many stores have none at all, which ClickHouse knows without reading the column."""
    if not scope.query(store, f"SELECT count() AS ids FROM rejections WHERE {column} != ''")[0]["ids"]:
        return False
    near_range = f"indexHint({during(scope.start, scope.end)})"
    return bool(scope.query(store, f"SELECT 1 FROM rejections WHERE {near_range} AND {test} LIMIT 1"))
