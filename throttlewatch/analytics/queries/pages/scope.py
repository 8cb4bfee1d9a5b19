"""What a page is looking at, and the SQL that selects it, from the rollups where they can answer."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from ipaddress import IPv6Network, ip_network
from typing import Any

from clickhouse_connect.driver.binding import format_str

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.pages.sharing import Answer, shared
from throttlewatch.analytics.queries.settings import LONGEST_QUERY_SECONDS
from throttlewatch.events import ALL_POLICIES

MINUTE_SECONDS, HOUR_SECONDS, DAY_SECONDS = 60, 3600, 86_400

NETWORK = "IPv6CIDRToRange(toIPv6OrDefault(ip), if(ip LIKE '%.%', 120, 48)).1"
"""The first address of a row's /24 or /48, or `::` where `ip` is no address."""

_SHARED_PREFIXES = ("2001:0:", "64:ff9b:1:")
ADDRESS_UNIT = f"""if(ip LIKE '%:%' AND ip NOT LIKE '%.%' AND isIPv6String(ip)
    AND NOT match(ip, '^({"|".join(_SHARED_PREFIXES)})'),
    concat(toString(IPv6CIDRToRange(toIPv6OrDefault(ip), 64).1), '/64'), ip)"""
"""What is ranked and blocked as one. Whoever has an IPv6 address has its /64, but for Teredo or a local NAT64."""


def unit_of(ip: str) -> str:
    """The `ADDRESS_UNIT` of a row with this `ip`."""
    with suppress(ValueError):
        if "." not in ip and not ip.startswith(_SHARED_PREFIXES):
            return str(IPv6Network((ip, 64), strict=False))
    return ip


def in_network(column: str, text: str) -> str | None:
    """The condition that the address in `column` is in the network `text`. None if that is no network."""
    with suppress(ValueError):
        network, prefix = ip_network(text, strict=False), "" if ":" in text else "::ffff:"
        ends = (f"toIPv6('{prefix}{str(end).partition('%')[0]}')" for end in (network[0], network[-1]))
        return f"toIPv6OrNull({column}) BETWEEN {' AND '.join(ends)}" if "/" in text else None
    return None


def any_of(conditions: Iterable[str]) -> str:
    return f"({' OR '.join(conditions)})"


_CALLER_NAMES, _IDS = ("client", "ip", "user", "target"), ("request_id", "trace_id")
SEARCHES = {
    "q": {
        column: f"positionCaseInsensitiveUTF8({column}, {{q:String}}) > 0"
        for column in (*_CALLER_NAMES, "path", "user_agent", *_IDS)
    },
    "exact": {column: f"lowerUTF8({column}) = lowerUTF8({{exact:String}})" for column in _CALLER_NAMES}
    | {column: f"{column} = {{exact:String}}" for column in _IDS},
}
"""The filters that any of several columns may satisfy, with the test of each column."""

CONDITIONS = {
    **{name: f"{name} = {{{name}:String}}" for name in ("service", "policy", "endpoint", *_CALLER_NAMES, "request_id")},
    "name": "(client = {name:String} OR user = lowerUTF8({name:String}))",
    "network": NETWORK + " = toIPv6OrDefault(substringIndex({network:String}, '/', 1))",
    "country": "country = {country:String}",
    "asn": "asn = toUInt32({asn:String})",
    "label": "labels[substringIndex({label:String}, '=', 1)] = extract({label:String}, '(?s)=(.*)')",
    "mode": "enforced = ({mode:String} = 'enforced')",
    **{name: any_of(tests.values()) for name, tests in SEARCHES.items()},
}
FILTERS = tuple(CONDITIONS)
CALLER_FILTERS = ("name", "ip", "network")
"""Those that have a caller's page."""
TRAFFIC_FILTERS = ("service", "policy", "endpoint")
"""The filters that snapshots can answer. The others apply to rejections and attempts."""
NO_ENDPOINT = "(none)"
"""What pages and URLs call the empty endpoint, since an empty parameter is no filter."""

_STEPS = (
    10,
    MINUTE_SECONDS,
    120,
    300,
    600,
    1800,
    HOUR_SECONDS,
    2 * HOUR_SECONDS,
    6 * HOUR_SECONDS,
    12 * HOUR_SECONDS,
    DAY_SECONDS,
)
_SETTINGS = {
    "max_execution_time": LONGEST_QUERY_SECONDS,
    "optimize_time_filter_with_preimage": 0,  # It would turn a condition on the month into one that no rollup has.
}
_ROLLUP_TIME = {HOUR_SECONDS: "toStartOfHour(ts)", DAY_SECONDS: "toStartOfDay(ts)"}
_CALLER_OF_TARGET = ", ".join(
    f"if(empty(target), {blank}, rejections.{column}) AS {column}"
    for column, blank in {"ip": "''", "client": "''", "country": "''", "asn": "0", "as_name": "''"}.items()
)
"""These columns as `by_target` defines them. In a row that has a target, each is the column itself."""


def utc_datetime(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def moment(seconds: int) -> str:
    return f"'{utc_datetime(seconds):%F %T}'"


def during(start: int, end: int, time: str = "ts") -> str:
    return f"{time} >= {moment(start)} AND {time} < {moment(end)}"


@dataclass(frozen=True)
class Scope:
    """From `start` up to `end`, in epoch seconds, narrowed by `filters`, whose names are among `FILTERS`."""

    start: int
    end: int
    filters: Mapping[str, str] = field(default_factory=dict)
    rewritten: Mapping[str, str] = field(default_factory=dict)
    """Quicker conditions for some of the filters, from `narrowing.narrow`."""
    by_address: bool = False
    """Whether one of those lists the addresses."""
    by_hour: bool = False
    """Whether an hourly rollup can answer them all."""
    by_target: bool = False
    """Whether only rows with a target pass and no addresses are listed, so that the targets' rollup is the best."""
    _answers: dict[str, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    def once(self, question: str, ask: Callable[[], Answer]) -> Answer:
        """A scope lasts for one request, whose parts share the look-ups."""
        if question not in self._answers:
            self._answers[question] = ask()
        answer: Answer = self._answers[question]
        return answer

    @property
    def previous(self) -> "Scope":
        return Scope(2 * self.start - self.end, self.start, self.filters)

    @property
    def has_traffic(self) -> bool:
        """Whether snapshots can say how many requests there were."""
        return all(name in TRAFFIC_FILTERS for name in self.filters)

    def only(self, *names: str) -> "Scope":
        return Scope(self.start, self.end, {name: value for name, value in self.filters.items() if name in names})

    def step(self, most_buckets: int) -> int:
        """The shortest round interval that cuts the range into no more than `most_buckets`."""
        span = self.end - self.start
        return next(
            (step for step in _STEPS if span <= step * most_buckets),
            -(-span // (most_buckets * DAY_SECONDS)) * DAY_SECONDS,
        )

    def buckets(self, step: int) -> range:
        return range(self.start // step * step, self.end, step)

    @property
    def conditions(self) -> list[str]:
        return [self.rewritten.get(name) or self.condition(name) for name in self.filters]

    def condition(self, name: str) -> str:
        return (name == "ip" and in_network("ip", self.filters[name])) or CONDITIONS[name]

    @property
    def months(self) -> str:
        """The condition for the whole months that the range touches, as the monthly rollup defines it."""
        return f"toYYYYMM(ts) BETWEEN {utc_datetime(self.start):%Y%m} AND {utc_datetime(self.end - 1):%Y%m}"

    @property
    def where(self) -> str:
        return "\n  AND ".join([during(self.start, self.end), *self.conditions])

    @property
    def each_request_once(self) -> str:
        """The condition on snapshots under which no request is counted twice."""
        return "true" if "policy" in self.filters else f"policy = '{ALL_POLICIES}'"

    def with_literals(self, sql: str) -> str:
        """`sql` with the filters' values written in, for people to read and change."""
        text = re.sub(r"\{(\w+):String\}", lambda found: format_str(self.filters[found[1]]), sql)
        return text.replace("\r", "\\r")  # An editor would make it a line feed.

    def query_hours(self, store: EventStore, sql: str) -> list[dict[str, Any]]:
        """For keys that `by_hour` has. Where it has the filters too, ClickHouse need not weigh the other rollups."""
        fits = self.filters.keys() <= {*TRAFFIC_FILTERS, "mode"}
        return self._ask(store, sql, {}, {"preferred_optimize_projection_name": "by_hour"} if fits else {})

    def query(self, store: EventStore, sql: str, **parameters: Any) -> list[dict[str, Any]]:
        return self._ask(store, sql, parameters, {})

    def _ask(
        self, store: EventStore, sql: str, parameters: Mapping[str, Any], settings: dict[str, Any]
    ) -> list[dict[str, Any]]:
        # Given parameters and no placeholder, the driver would take each % for one.
        parameters = {name: value for name, value in {**self.filters, **parameters}.items() if f"{{{name}:" in sql}
        settings = _SETTINGS | settings
        if self.end - self.start <= HOUR_SECONDS and self.start % HOUR_SECONDS:
            settings["optimize_use_projections"] = 0  # None has a part of an hour, and weighing them takes time.
        rows = shared((store, sql, repr(parameters)), lambda: store.records(sql, parameters, settings))
        return [dict(row) for row in rows]

    def rollup(
        self,
        table: str,
        keys: str,
        sums: str | None,
        *,
        grain: int = HOUR_SECONDS,
        step: int | None = None,
        also: str = "true",
    ) -> str:
        """A subquery of `sums` by `keys`, and by `bucket` if there is a `step`. Add its rows up: a group may have two.

        With no `sums`, it may have any number.

        Whole hours or days are asked for as the projections define them, and the two ragged edges come from the table.
        Where no projection has the keys and filters, ClickHouse reads the table, so the answer is the same.
        """
        select = "SELECT"
        if self.by_target:
            select, grain = f"WITH {_CALLER_OF_TARGET} SELECT", HOUR_SECONDS

        def part(time: str, span: str) -> str:
            bucket = f"intDiv(toUInt32({time}), {step}) * {step} AS bucket, " if step else ""
            where = " AND ".join([f"({span})", also, *self.conditions])
            if sums is None:
                return f"{select} {'DISTINCT' * (time != 'ts')} {bucket}{keys} FROM {table} WHERE {where}"
            return f"{select} {bucket}{keys}, {sums} FROM {table} WHERE {where} GROUP BY ALL"

        first, last = -(-self.start // grain) * grain, self.end // grain * grain
        if first >= last or (step or grain) % grain:
            return f"({part('ts', during(self.start, self.end))})"
        whole = part(_ROLLUP_TIME[grain], during(first, last, _ROLLUP_TIME[grain]))
        edges = part("ts", f"({during(self.start, first)}) OR ({during(last, self.end)})")
        return f"({whole} UNION ALL {edges})"
