"""Who is refused most, and how many are refused at all.

Over a long range the monthly rollup has far fewer rows than the daily ones. It tells who was refused in the range, and
how often at most. Only those who might lead are then counted exactly. Where it cannot tell, the days are added up.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from ipaddress import IPv6Address
from typing import Any, Literal, NamedTuple

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.pages.narrowing import by_addresses, can_narrow, has_caller_rollups, narrow
from throttlewatch.analytics.queries.pages.scope import (
    ADDRESS_UNIT,
    DAY_SECONDS,
    NETWORK,
    TRAFFIC_FILTERS,
    Scope,
    any_of,
    moment,
    utc_datetime,
)

Caller = Literal["client", "ip", "network"]

NOT_BY_GLOBAL_LIMIT = "key_kind != 'global'"
"""A global limit refuses whoever comes next, so its rejections make nobody an offender."""

RUNNERS_UP = 500
"""How many callers beyond a list's length may be counted exactly, before all are."""

_SHORTEST_BY_MONTH_SECONDS = 5 * DAY_SECONDS
_MONTHLY_FILTERS = {*TRAFFIC_FILTERS, "mode", "country", "asn"}


class _CallerColumn(NamedTuple):
    sql: str
    type: str = "String"
    nobody: str = "''"


_KEYS = {
    "client": _CallerColumn("client"),
    "ip": _CallerColumn(ADDRESS_UNIT),
    "network": _CallerColumn(NETWORK, "IPv6", "toIPv6('::')"),
}


class _Entry(NamedTuple):
    name: Any
    rejections: int
    log_only: int

    @property
    def place(self) -> tuple[int, int, Any]:
        """Sorts as ClickHouse does, the leader first."""
        return -self.rejections, -self.log_only, self.name


class _Ranking(NamedTuple):
    leaders: list[_Entry]
    callers: int
    unsure: int
    lone: Mapping[Any, str]
    """The address of each leading /64 in which only one was refused. It is listed under that."""


Trends = defaultdict[Any, Counter[tuple[bool, int]]]
"""Each caller's rejections by `enforced` and bucket."""


def throttled_clients(store: EventStore, scope: Scope) -> int:
    if months := _months(store, scope, "client", "enforced"):
        sql = f"SELECT uniqExactIf(client, seen) AS clients, countIf(unsure) AS unsure FROM {months}"
        [found] = scope.query(store, sql)
        if not found["unsure"]:
            return int(found["clients"])
    clients = narrow(store, scope).rollup("rejections", "client", None, grain=DAY_SECONDS, also="enforced")
    return int(scope.query(store, f"SELECT uniqExact(client) AS clients FROM {clients}")[0]["clients"])


def top(store: EventStore, scope: Scope, by: Caller, limit: int, *, trends: bool = True) -> dict[str, Any]:
    """The `limit` callers with the most rejections, each with a `trend` over `times`, and the `count` of all."""
    return top_of_each(store, scope, [by], limit, trends=trends)[by]


def top_of_each(
    store: EventStore, scope: Scope, kinds: Sequence[Caller], limit: int, *, trends: bool = True
) -> dict[Caller, dict[str, Any]]:
    """`top` for clients, or for addresses and networks, which one reading of the addresses answers together."""
    step = max(scope.step(36), DAY_SECONDS if scope.end - scope.start > 4 * DAY_SECONDS else 0)
    events: Trends = defaultdict(Counter)
    scope = narrow(store, scope)
    months = _months(store, scope, f"{_column(kinds)}, enforced", NOT_BY_GLOBAL_LIMIT)
    rankings = _by_months(store, scope, months, kinds, limit, step, events) if months else None
    if rankings is None:
        keys, sums = f"{_column(kinds)}, enforced", "count() AS events"
        days = scope.rollup("rejections", keys, sums, grain=DAY_SECONDS, also=NOT_BY_GLOBAL_LIMIT)
        rankings = _rank(store, scope, kinds, limit, f"(SELECT *, false AS unsure FROM {days})")
        if trends:
            _count_over_time(store, scope, {by: rankings[by].leaders for by in kinds}, step, events)

    def listed(entry: _Entry, by: Caller) -> dict[str, Any]:
        return {
            "name": _network_name(entry.name) if by == "network" else rankings[by].lone.get(entry.name, entry.name),
            "rejections": entry.rejections,
            "log_only": entry.log_only,
            "trend": {
                series: [events[entry.name][enforced, bucket] for bucket in scope.buckets(step) if trends]
                for series, enforced in (("rejections", True), ("log_only", False))
            },
        }

    return {
        by: {
            "by": by,
            "step": step,
            "times": list(scope.buckets(step)),
            "count": ranking.callers,
            "rows": [listed(entry, by) for entry in ranking.leaders],
        }
        for by, ranking in rankings.items()
    }


def among_callers(store: EventStore, scope: Scope, by: Caller, names: Sequence[str]) -> str:
    """The condition that a rejection is one of these callers'. Its query needs `names` as the parameter `BY_names`."""
    if by == "ip" and not any(name.endswith("/64") for name in names):
        return "ip IN {ip_names:Array(String)}"
    condition = f"{_KEYS[by].sql} IN {{{by}_names:Array({_KEYS[by].type})}}"
    if scope.by_target or not can_narrow(store, scope):
        return condition
    return by_addresses(store, scope.only(), by, condition, **{f"{by}_names": names}).sql


def _months(store: EventStore, scope: Scope, keys: str, also: str) -> str | None:
    """A subquery of the `events` of the months in which `keys` were `seen` in the range, or in which that is `unsure`.

    It is unsure only for those refused both before and after the range. So it gives each month by itself if anything
    follows the range, and is then None for one that lies within a month.
    """
    is_long = scope.end - scope.start >= _SHORTEST_BY_MONTH_SECONDS
    if not (is_long and scope.filters.keys() <= _MONTHLY_FILTERS and has_caller_rollups(store)):
        return None
    if store.value("SELECT toUnixTimestamp(max(ts)) FROM rejections") < scope.end:
        month = "0"
    elif len({f"{utc_datetime(second):%Y%m}" for second in (scope.start, scope.end - 1)}) > 1:
        month = "toYYYYMM(ts)"
    else:
        return None
    start, end = moment(scope.start), moment(scope.end)
    return f"""(
        SELECT {keys}, events, first >= {start} OR last < {end} AS seen, NOT seen AS unsure FROM (
            SELECT {keys}, {month} AS month, count() AS events, min(ts) AS first, max(ts) AS last
            FROM rejections WHERE {" AND ".join([scope.months, also, *scope.conditions])} GROUP BY ALL
        ) WHERE last >= {start} AND first < {end})"""


def _by_months(
    store: EventStore, scope: Scope, months: str, kinds: Sequence[Caller], limit: int, step: int, events: Trends
) -> dict[Caller, _Ranking] | None:
    """None if the months cannot settle it."""
    at_most = _rank(store, scope, kinds, limit + RUNNERS_UP, months)
    if any(ranking.unsure for ranking in at_most.values()):
        return None

    def counted(entries: Mapping[Caller, list[_Entry]]) -> dict[Caller, list[_Entry]]:
        _count_over_time(store, scope, entries, step, events)
        exact = {by: [_total(entry.name, events) for entry in entries[by]] for by in kinds}
        return {by: sorted(exact[by], key=lambda entry: entry.place)[:limit] for by in kinds}

    likely = counted({by: at_most[by].leaders[:limit] for by in kinds})
    possible = {
        by: [entry for rank, entry in enumerate(bounds.leaders) if rank < limit or entry.place < likely[by][-1].place]
        for by, bounds in at_most.items()
    }
    if any(len(possible[by]) == limit + RUNNERS_UP < at_most[by].callers for by in kinds):
        return None
    return {by: at_most[by]._replace(leaders=leaders) for by, leaders in counted(possible).items()}


def _total(name: Any, events: Trends) -> _Entry:
    rejections = sum(count for (enforced, _), count in events[name].items() if enforced)
    return _Entry(name, rejections, events[name].total() - rejections)


def _column(kinds: Sequence[Caller]) -> str:
    return "client" if "client" in kinds else "ip"


def _rank(store: EventStore, scope: Scope, kinds: Sequence[Caller], limit: int, source: str) -> dict[Caller, _Ranking]:
    """`source` has the callers' column, `enforced`, `events` and `unsure`."""
    names = ", ".join(f"the_{by}" for by in kinds)
    # Each grouping set leaves the other's key at its default, which is also what nobody is called.
    is_named = [f"the_{by} != {_KEYS[by].nobody}" for by in kinds]
    lone = "ifNull(singleValueOrNullIf(ip, position(ip, ':') > 0), '')" if "ip" in kinds else "''"
    rows = scope.query(
        store,
        f"""
        SELECT {is_named[-1]} AS is_last_kind, count() AS callers, sum(doubts) AS unsure,
            groupArraySorted({limit:d})((-toInt64(rejections), -toInt64(log_only), {names}, lone)) AS leaders
        FROM (
            SELECT {names}, sumIf(events, enforced) AS rejections, sumIf(events, NOT enforced) AS log_only,
                countIf(unsure) AS doubts, {lone} AS lone
            FROM (SELECT *, {", ".join(f"{_KEYS[by].sql} AS the_{by}" for by in kinds)} FROM {source})
            GROUP BY GROUPING SETS ({", ".join(f"(the_{by})" for by in kinds)})
        ) WHERE {any_of(is_named)} GROUP BY is_last_kind""",
    )
    rankings = dict.fromkeys(kinds, _Ranking([], 0, 0, {}))
    for row in rows:
        place = len(kinds) - 1 if row["is_last_kind"] else 0
        leaders = [_Entry(named[place], -rejections, -log_only) for rejections, log_only, *named in row["leaders"]]
        alone = {named[place]: address for _, _, *named, address in row["leaders"] if address}
        rankings[kinds[place]] = _Ranking(leaders, row["callers"], row["unsure"], alone)
    return rankings


def _count_over_time(
    store: EventStore, scope: Scope, entries: Mapping[Caller, list[_Entry]], step: int, events: Trends
) -> None:
    """Add to `events` those of the callers that it lacks."""
    lacking = {by: [entry.name for entry in entries[by] if entry.name not in events] for by in entries}
    for by, wanted in lacking.items():
        if not wanted:
            continue
        names = list(map(str, wanted))
        chosen = f"{NOT_BY_GLOBAL_LIMIT} AND {among_callers(store, scope, by, names)}"
        keys = f"{_column([by])}, enforced"
        cells = scope.rollup("rejections", keys, "count() AS part", grain=DAY_SECONDS, step=step, also=chosen)
        sql = f"SELECT {_KEYS[by].sql} AS name, enforced, bucket, sum(part) AS events FROM {cells} GROUP BY ALL"
        for cell in scope.query(store, sql, **{f"{by}_names": names}):
            events[cell["name"]][cell["enforced"], cell["bucket"]] = cell["events"]


def _network_name(first: IPv6Address) -> str:
    return f"{first.ipv4_mapped}/24" if first.ipv4_mapped else f"{first}/48"
