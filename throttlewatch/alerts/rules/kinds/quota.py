"""A customer has used more than a share of a quota. An alert marks that moment, once in the quota's period."""

from collections.abc import Collection, Iterator
from typing import Annotated, Literal

from pydantic import Field

from throttlewatch.alerts.ranges import Ranges, multiples
from throttlewatch.alerts.rules.fields import Share, Values
from throttlewatch.alerts.rules.rule import Breach, Rule, ScanContext
from throttlewatch.analytics.queries.alerting.selection import of_origin
from throttlewatch.analytics.queries.usage import Quota, UsageQueries, is_stored, period_start
from throttlewatch.config.fields import Duration
from throttlewatch.state.records import matched_forms
from throttlewatch.times import DAY_MS, MINUTE_MS, SECOND_MS

EVERY_MS = 5 * MINUTE_MS
_NAMING = ("client", "user", "auto", "target", "ip", "api_key")
QuotaField = Literal["service", "policy", "plan", "customer"]


class QuotaRule(Rule):
    own_cause = "quota"

    kind: Literal["quota"]
    where: dict[QuotaField, Values] = {}
    exclude: dict[QuotaField, Values] = {}
    above: Share
    window: Annotated[Duration, Field(le=0)] = 0
    resolve_after: Annotated[Duration, Field(le=0)] = 0

    @property
    def condition(self) -> str:
        return f"a customer has used more than {float(self.above * 100):g}% of a quota, once in its period"

    @property
    def tables(self) -> set[str]:
        return {"usage_entries"}

    @property
    def reach(self) -> int:
        return EVERY_MS

    @property
    def memory(self) -> int:
        return 32 * DAY_MS

    def possible_labels(self, asked: Collection[str]) -> Collection[str]:
        return "customer", "policy", "service"

    def batch(self, due: Ranges) -> tuple[Ranges, Ranges]:
        return [(start, end) for start, end in due if multiples(start, end, EVERY_MS)], []

    def scan(self, context: ScanContext, start: int, end: int) -> Iterator[Breach]:
        """It reads levels, so late events count at the next look. A long range is judged at its ends and midnights."""
        times, where = multiples(start, end, EVERY_MS), of_origin(context.origins)
        if not (times and is_stored(context.store, where)):
            return
        for time in sorted({times[0], *multiples(start, end, DAY_MS), times[-1]}):
            is_now = context.completeness is not None and time == times[-1]
            usage = UsageQueries(context.store, time // SECOND_MS - 1, where, to_day_end=is_now)
            quotas, _ = usage.quotas(usage.plans_and_periods()[1], f"share > {float(self.above)}")
            for quota in filter(self._is_watched, quotas):
                labels = ("customer", _customer(quota)), ("policy", quota.policy), ("service", quota.service)
                since = max(period_start(quota.period, usage.at) * SECOND_MS, time - self.memory)
                yield Breach(labels, time, time, time, quota.share or 0, _summary(quota), once_after_ms=since)

    def _is_watched(self, quota: Quota) -> bool:
        def is_among(field: QuotaField, values: list[str]) -> bool:
            if field in ("service", "policy"):
                return getattr(quota, field) in values
            return (quota.plan if field == "plan" else _customer(quota)) in matched_forms("customer", values)

        return all(is_among(*one) for one in self.where.items()) and not any(
            is_among(*one) for one in self.exclude.items()
        )


def _customer(quota: Quota) -> str:
    """Of a key with several parts, the first that names someone. So a search or `forget` finds the alert."""
    parts = zip(quota.key_kind.split("+"), quota.customer.split("|"), strict=False)
    return next((part for kind, part in parts if kind in _NAMING), quota.customer)


def _summary(quota: Quota) -> str:
    limit = quota.limit or 1
    outlook = f", and runs out on {quota.runs_out:%F}" if quota.runs_out and quota.used < limit else ""
    return f"used {quota.used:,} of {limit:,} ({100 * quota.used // limit}%){outlook}"
