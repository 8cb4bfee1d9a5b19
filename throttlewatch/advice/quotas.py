"""Which customers are near their quota."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.usage import (
    DAY,
    TREND_DAYS,
    Quota,
    UsageDay,
    UsageQueries,
    add_trends,
    among_keys,
    of_policy,
    period_start,
)
from throttlewatch.analytics.writing.identities import string_literal
from throttlewatch.config.durations import MONTH_SECONDS
from throttlewatch.limiter.policies.values import UNLIMITED, Rate, plan_name

NEAR = 0.8


@dataclass(frozen=True)
class QuotaList:
    """`count` rows passed the filters. `plans` are all that are in use, and None if no quota is."""

    rows: list[Quota]
    count: int
    plans: list[str] | None


def list_quotas(
    store: EventStore,
    at: datetime,
    *,
    is_now: bool = False,
    service: str = "",
    policy: str = "",
    plan: str = "",
    text: str = "",
    least_share: float | None = None,
    running_out: bool = False,
    limit: int = 2**31,
    offset: int = 0,
    trends: bool = False,
) -> QuotaList:
    """Each key of each quota as it stood `at` that time, the largest share first. `is_now` is quicker, if true."""
    usage = UsageQueries(store, int(at.timestamp()), of_policy({"service": service, "policy": policy}), is_now)
    plans, periods = usage.plans_and_periods()
    having = [f"plan = {string_literal(plan_name(plan))}"] * bool(plan) + ["runs_out IS NOT NULL"] * running_out
    having += [f"share >= {least_share}"] * (least_share is not None)
    if text:
        usage = replace(usage, where=f"{usage.where} AND positionCaseInsensitiveUTF8(key, {string_literal(text)}) > 0")
    rows, count = usage.quotas(periods, " AND ".join(having) or "true", limit, offset)
    if trends and rows:
        add_trends(rows, replace(usage, where=among_keys(row.key for row in rows)).days(), usage.at)
    return QuotaList(rows, count, plans if periods else None)


def period_in_words(period: float) -> str:
    return Rate(0, period).period_in_words


def held_to(quota: Quota, rate: Rate, at: datetime) -> Quota:
    """Under a limit that may have changed since their last request."""
    limit = rate.amount % UNLIMITED or None
    if limit == quota.limit or (limit and rate.period != quota.period):
        return quota
    share = limit and quota.used / limit
    return replace(quota, limit=limit, share=share, runs_out=at if (share or 0) >= 1 else None)


def daily_levels(quota: Quota, days: Iterable[UsageDay], at: datetime) -> dict[str, Any]:
    """A series of what had been used by the end of each day: in its month, or in the days that hold a period."""
    own = [day for day in days if day[:3] == (quota.service, quota.policy, quota.key)]
    today, is_monthly = int(at.timestamp()) // DAY * DAY, quota.period == MONTH_SECONDS
    times = list(range(today - (TREND_DAYS - 1) * DAY, today + 1, DAY))
    levels, limits = [], []
    for time in times:
        start = period_start(quota.period, time if is_monthly else time + DAY)
        so_far = [day for day in own if day.last_seen.timestamp() < time + DAY]
        alike = (day for day in so_far if (day.period == MONTH_SECONDS) == is_monthly)
        levels.append(sum(day.used for day in alike if day.last_seen.timestamp() >= start) or None)
        latest = (so_far or own)[-1 if so_far else 0]
        limits.append((latest.limit or None) if latest.period == quota.period else None)
    return {
        "unit": f"{quota.unit or 'requests'} per {period_in_words(quota.period)}",
        "requests": quota.used,
        "peak": max(filter(None, levels), default=0),
        "step": DAY,
        "times": times,
        "peaks": levels,
        "unlisted_at_most": [None] * len(times),
        "limits": [*limits[:-1], quota.limit],
    }
