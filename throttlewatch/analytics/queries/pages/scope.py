"""What a page is looking at, and the SQL that selects it, from the rollups where they can answer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Self

from clickhouse_connect.driver.binding import format_str

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.events import ALL_POLICIES

MINUTE_SECONDS, HOUR_SECONDS, DAY_SECONDS = 60, 3600, 86_400
LONGEST_QUERY_SECONDS = 60

NETWORK = "IPv6CIDRToRange(toIPv6OrDefault(ip), if(ip LIKE '%.%', 120, 48)).1"
"""The first address of a row's /24 or /48, or `::` where `ip` is no address."""

_SEARCHED = ("client", "ip", "user", "target", "path", "user_agent", "request_id", "trace_id")
_CONDITIONS = {
    **{name: f"{name} = {{{name}:String}}" for name in ("service", "policy", "endpoint", "client", "ip", "target")},
    "network": NETWORK + " = toIPv6OrNull(substringIndex({network:String}, '/', 1))",
    "country": "country = {country:String}",
    "asn": "asn = toUInt32({asn:String})",
    "label": "labels[substringIndex({label:String}, '=', 1)] = extract({label:String}, '(?s)=(.*)')",
    "mode": "enforced = ({mode:String} = 'enforced')",
    "q": f"positionCaseInsensitiveUTF8(concatWithSeparator('\\n', {', '.join(_SEARCHED)}), {{q:String}}) > 0",
}
FILTERS = tuple(_CONDITIONS)
TRAFFIC_FILTERS = ("service", "policy", "endpoint")
"""The filters that snapshots can answer. The others apply to rejections and attempts."""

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
_ROLLUP_TIME = {HOUR_SECONDS: "toStartOfHour(ts)", DAY_SECONDS: "toStartOfDay(ts)"}


def utc_datetime(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def during(start: int, end: int, time: str = "ts") -> str:
    return f"{time} >= '{utc_datetime(start):%F %T}' AND {time} < '{utc_datetime(end):%F %T}'"


@dataclass(frozen=True)
class Scope:
    """From `start` up to `end`, in epoch seconds, narrowed by `filters`, whose names are among `FILTERS`."""

    start: int
    end: int
    filters: Mapping[str, str] = field(default_factory=dict)

    @property
    def previous(self) -> Self:
        return replace(self, start=2 * self.start - self.end, end=self.start)

    @property
    def has_traffic(self) -> bool:
        """Whether snapshots can say how many requests there were."""
        return all(name in TRAFFIC_FILTERS for name in self.filters)

    def only(self, *names: str) -> Self:
        return replace(self, filters={name: value for name, value in self.filters.items() if name in names})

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
        return [_CONDITIONS[name] for name in self.filters]

    @property
    def where(self) -> str:
        return "\n  AND ".join([during(self.start, self.end), *self.conditions])

    @property
    def each_request_once(self) -> str:
        """The condition on snapshots under which no request is counted twice."""
        return "true" if "policy" in self.filters else f"policy = '{ALL_POLICIES}'"

    def spelled_out(self, sql: str) -> str:
        """`sql` with the filters' values written in, for people to read and change."""
        text = re.sub(r"\{(\w+):String\}", lambda found: format_str(self.filters[found[1]]), sql)
        return text.replace("\r", "\\r")  # An editor would make it a line feed.

    def query(self, store: EventStore, sql: str, **parameters: Any) -> list[dict[str, Any]]:
        return store.records(sql, {**self.filters, **parameters}, {"max_execution_time": LONGEST_QUERY_SECONDS})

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

        Whole hours or days are asked for as the projections spell them, and the two ragged edges come from the table.
        Where no projection has the keys and filters, ClickHouse reads the table, so the answer is the same.
        """

        def part(time: str, span: str) -> str:
            bucket = f"intDiv(toUInt32({time}), {step}) * {step} AS bucket, " if step else ""
            where = " AND ".join([f"({span})", also, *self.conditions])
            if sums is None:
                return f"SELECT DISTINCT {bucket}{keys} FROM {table} WHERE {where}"
            return f"SELECT {bucket}{keys}, {sums} FROM {table} WHERE {where} GROUP BY ALL"

        first, last = -(-self.start // grain) * grain, self.end // grain * grain
        if first >= last or (step or grain) % grain:
            return f"({part('ts', during(self.start, self.end))})"
        whole = part(_ROLLUP_TIME[grain], during(first, last, _ROLLUP_TIME[grain]))
        edges = part("ts", f"({during(self.start, first)}) OR ({during(last, self.end)})")
        return f"({whole} UNION ALL {edges})"
