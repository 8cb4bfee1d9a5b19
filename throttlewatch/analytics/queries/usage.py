"""How much of each quota each key has used. A month is the calendar's, and any other period ends at the time asked."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date, datetime
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from throttlewatch.analytics.queries.alerting.selection import list_literal
from throttlewatch.analytics.queries.settings import WITH_LONG_LISTS
from throttlewatch.config.durations import MONTH_SECONDS, month_bounds

if TYPE_CHECKING:
    from throttlewatch.analytics.engine.store import EventStore

DAY = 86_400
TREND_DAYS = 31
_PACE_DAYS = 7
CUSTOMER = "replaceRegexpAll(key, '(^|\\\\|)(?:user|client):', '\\\\1')"
"""A key without the marks that tell a name from an address."""


@dataclass
class Quota:
    """One key's standing. Its `plan` and `limit` are those of its last request."""

    customer: str
    service: str
    policy: str
    key: str
    key_kind: str
    plan: str
    unit: str
    period: float
    limit: int | None
    """None if unlimited."""
    used: int
    refused: int
    share: float | None
    per_day: float
    runs_out: datetime | None
    """At its recent pace, if that is within the period. The time asked about, if nothing is left."""
    last_seen: datetime
    trend: list[int] = field(default_factory=list)
    """What it used on each of the last `TREND_DAYS` days."""


class UsageDay(NamedTuple):
    service: str
    policy: str
    key: str
    day: date
    plan: str
    limit: int
    """0 if unlimited."""
    period: float
    used: int
    last_seen: datetime


def period_start(period: float, at: int) -> int:
    return month_bounds(at)[0] if period == MONTH_SECONDS else at - int(period)


@dataclass(frozen=True)
class UsageQueries:
    """At the second `at`, of the entries that pass `where`. With `to_day_end`, the rest of its day counts too."""

    store: EventStore
    at: int
    where: str = "true"
    to_day_end: bool = True

    @property
    def _end(self) -> int:
        return (self.at // DAY + 1) * DAY if self.to_day_end else self.at + 1

    def plans_and_periods(self) -> tuple[list[str], set[float]]:
        """Of the last `TREND_DAYS` days."""
        rows = self.store.query(
            f"SELECT plan, period, max(ts) FROM usage_entries WHERE {last_days(self.at)} AND {self.where} GROUP BY ALL",
            settings=WITH_LONG_LISTS,
        )
        return sorted({plan for plan, _, _ in rows} - {""}), {period for _, period, _ in rows}

    def days(self, count: int = TREND_DAYS) -> list[UsageDay]:
        """Of the last `count` whole days, with a row for each limit that held. The latest comes last."""
        sql = f"""SELECT service, policy, key, toDate(ts), plan, `limit`, period, sum(used), max(ts) AS last
            FROM usage_entries WHERE {last_days(self.at, count)} AND {self.where}
            GROUP BY ALL ORDER BY last, `limit`"""
        return [UsageDay(*row) for row in self.store.query(sql, settings=WITH_LONG_LISTS)]

    def quotas(
        self, periods: Collection[float], having: str = "true", limit: int = 2**31, offset: int = 0
    ) -> tuple[list[Quota], int]:
        """Those that pass `having`, by the share used, and how many do."""
        if not (parts := [part for period in periods if period >= DAY for part in self._parts(period)]):
            return [], 0
        sql = f"""
            WITH toFloat64({self.at}) AS at, terms.1 AS plan, terms.2 AS unit, terms.3 AS key_kind, terms.4 AS period,
                nullIf(toInt64(terms.5), 0) AS `limit`, terms.6 AS recent_from, period = {MONTH_SECONDS} AS is_month,
                greatest(if(is_month, of_month, of_any - of_month), 0) AS used, used / `limit` AS share,
                lately / greatest(at - greatest(recent_from, first_at), if(is_month, {DAY}, 3600)) AS pace,
                if(is_month, {month_bounds(self.at)[1]} - at, period - (at - recent_from)) AS horizon,
                pace - if(is_month, 0, (used - lately) / horizon) AS growth,
                multiIf(used >= `limit`, 0, growth > 0, (`limit` - used) / growth, NULL) AS lasts,
                if(lasts < horizon, toDateTime(toInt64(at + least(lasts, horizon)), 'UTC'), NULL) AS runs_out
            SELECT {CUSTOMER} AS customer, service, policy, key, key_kind, plan, unit, period, `limit`, used, refused,
                share, round(pace * {DAY}, 1), runs_out, last_seen, count() OVER ()
            FROM (
                SELECT service, policy, key, max(last) AS last_seen, toUInt32(min(first)) AS first_at,
                    argMax((plan, unit, key_kind, period, cap, recent), toInt64(last) * {2**30} + cap) AS terms,
                    sum(own * spent) AS of_any, sumIf(own * spent, period = {MONTH_SECONDS}) AS of_month,
                    sum(own * refusals) AS refused, sum(is_recent * spent) AS lately
                FROM ({" UNION ALL ".join(parts)}) GROUP BY service, policy, key)
            WHERE {having} ORDER BY share DESC, used DESC, key, service, policy LIMIT {limit:d} OFFSET {offset:d}"""
        rows = self.store.query(sql, settings=WITH_LONG_LISTS)
        return [Quota(*row[:-1]) for row in rows], rows[0][-1] if rows else 0

    def _parts(self, period: float) -> Iterator[str]:
        """Whole days come from the rollup. A part may lie before the period, and only tell the pace."""
        start = max(period_start(period, self.at), 0)
        recent = max(self.at // DAY - min(_PACE_DAYS - 1, int(period) // DAY // 2), 0) * DAY
        cuts = {start, -(-start // DAY) * DAY, recent, self._end // DAY * DAY, self._end}
        for since, until in pairwise(sorted(cut for cut in cuts if cut <= self._end)):
            time, cast = ("ts", "toDateTime") if since % DAY or until % DAY else ("toDate(ts)", "toDate")
            yield f"""
                SELECT service, policy, key, plan, unit, key_kind, period, `limit` AS cap, min(ts) AS first,
                    max(ts) AS last, sum(used) AS spent, sum(refused) AS refusals, {since >= start:d} AS own,
                    {since >= recent:d} AS is_recent, {recent} AS recent
                FROM usage_entries WHERE period = {period} AND {self.where}
                    AND {time} >= {cast}(toDateTime({since})) AND {time} < {cast}(toDateTime({until}))
                GROUP BY service, policy, key, plan, unit, key_kind, period, `limit`"""


def is_stored(store: EventStore, where: str) -> bool:
    return bool(store.query(f"SELECT 1 FROM usage_entries WHERE {where} LIMIT 1"))


def last_days(at: int, count: int = TREND_DAYS) -> str:
    return f"toDate(ts) BETWEEN toDate({max(at // DAY - count + 1, 0)}) AND toDate({at // DAY})"


def of_policy(names: Mapping[str, str]) -> str:
    """The condition for their `service` and `policy`, where they give one."""
    tests = [f"{field} IN {list_literal([names[field]])}" for field in ("service", "policy") if names.get(field)]
    return " AND ".join(tests) or "true"


def among_keys(keys: Iterable[str]) -> str:
    return f"key IN {list_literal(list(set(keys)))}"


def add_trends(quotas: Iterable[Quota], days: Iterable[UsageDay], at: int) -> None:
    trends = {}
    for quota in quotas:
        trends[quota.service, quota.policy, quota.key] = quota.trend = [0] * TREND_DAYS
    for each in days:
        if (trend := trends.get(each[:3])) and (age := at // DAY - int(each.last_seen.timestamp()) // DAY) < TREND_DAYS:
            trend[-1 - age] += each.used
