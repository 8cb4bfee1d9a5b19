"""From one policy's measured demand to a recommended limit. No I/O."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Literal

from throttlewatch.analytics.queries.demand.keys import DemandCoverage, KeyPeaks
from throttlewatch.analytics.queries.demand.reports import ReportedPolicy
from throttlewatch.limiter.policies.schema import PolicyConfig
from throttlewatch.limiter.policies.values import MAX_LIMIT, UNLIMITED, Rate
from throttlewatch.text import counted

HEADROOM = 2
LEAST_REQUESTS = 100
LEAST_SECONDS = 1800
OUTLIER_FACTOR = 4
MOST_OUTLIERS = 50
"""More keys than this, or than one in eight, are a class of customer and not outliers."""

Verdict = Literal["too_little_data", "too_tight", "little_headroom", "fits", "loose"]


@dataclass(frozen=True)
class Outlier:
    key: str
    peak: int
    requests: int
    minutes: int
    reason: str
    alert: str = ""
    """The rule of an alert about it."""


@dataclass(frozen=True)
class NamedKey:
    """Its peak over all workers lies from `low` to `high`."""

    key: str
    low: int
    high: int
    standing: Literal["ordinary", "outlier", "alert"]

    @property
    def peak_text(self) -> str:
        return _between(self.low, self.high)


@dataclass(frozen=True)
class LimitStep:
    """A limit from `limit` up to the next step's would touch between `at_least` and `at_most` keys."""

    limit: int
    at_least: int
    at_most: int

    @property
    def text(self) -> str:
        return _between(self.at_least, self.at_most)


@dataclass
class Advice:
    """`current`, `recommended` and peaks are in `unit`: for a token bucket, they are its burst."""

    terms: ReportedPolicy
    coverage: DemandCoverage
    unit: str
    current: int
    keys: int
    steps: list[LimitStep]
    refused: int = 0
    log_only: int = 0
    """Both are of the whole policy, under all plans."""
    verdict: Verdict = "too_little_data"
    summary: str = ""
    ordinary_peak: int | None = None
    recommended: int | None = None
    recommended_unit: str = ""
    """A bucket's rate may change with its burst."""
    counts: str = ""
    """The policy's `unit`."""
    safe_to_enforce: bool | None = None
    outliers: list[Outlier] = field(default_factory=list)
    heaviest: list[NamedKey] = field(default_factory=list)
    changes: dict[str, Any] = field(default_factory=dict)
    diff: str = ""
    replacement: str = ""
    one_line: str = ""
    """These three are an `Edit`, which has the changes of all the policy's plans."""
    notes: list[str] = field(default_factory=list)

    @property
    def headline(self) -> str:
        """What `recommended` is."""
        if self.verdict != "fits":
            return "Recommended"
        return "Keep it" if self.recommended == self.current else "Keep it, or go as low as"

    def touched(self, limit: int) -> LimitStep:
        """How many keys would have been refused at least once under this limit."""
        return next(step for step in reversed(self.steps) if step.limit <= limit)

    def touched_by_name(self, limit: int) -> list[NamedKey]:
        """The heaviest of those, in order."""
        return [key for key in self.heaviest if key.high > limit]

    def candidates(self) -> list[LimitStep]:
        """Round limits up to past the highest peak, with today's and the recommended one among them."""
        limits, limit = {self.current, self.recommended or 0} - {0} or {1}, 0
        while limit < min(MAX_LIMIT, max(self.steps[-1].limit, self.recommended or 0)):
            limits.add(limit := round_up(limit + 1))
        return [replace(self.touched(limit), limit=limit) for limit in sorted(limits)]


def recommend(
    terms: ReportedPolicy, coverage: DemandCoverage, keys: Sequence[KeyPeaks], config: PolicyConfig | None = None
) -> Advice:
    """`keys` come heaviest first. `config` is the whole policy, if it is reported."""
    current, unit = terms.allowance, config.unit if config else ""
    advice = Advice(terms, coverage, unit_of(terms, unit), current, sum(group.count for group in keys), _steps(keys))
    advice.counts, advice.recommended_unit = unit, advice.unit
    unalerted = [group for group in keys if not group.alert]
    least_seconds = max(LEAST_SECONDS, 2 * terms.period)
    has_enough = bool(keys) and coverage.requests >= LEAST_REQUESTS and coverage.span_seconds >= least_seconds
    outliers = _outliers(unalerted) if has_enough and unalerted else []
    ordinary = unalerted[len(outliers) :]
    advice.outliers = sorted([*outliers, *_alerted(keys)], key=lambda outlier: -outlier.peak)
    advice.heaviest = _heaviest(keys, {outlier.key for outlier in outliers})
    if not has_enough:
        advice.summary = (
            f"Too little data: {counted(coverage.requests, 'request')} in {_span(coverage.span_seconds)}. "
            f"Advice needs {LEAST_REQUESTS} requests and {_span(least_seconds)}."
        )
        return advice
    if not ordinary:
        advice.summary = "Too little data: every key has an alert, so none shows what ordinary demand is."
        return advice
    advice.ordinary_peak = peak = max(ordinary[0].high, coverage.floor)
    dearest = max(config.costs.values(), default=0) if config else 0
    advice.recommended = recommended = round_up(max(HEADROOM * peak, 10 if terms.period else 2, dearest))
    advice.safe_to_enforce = None if terms.enforced else peak <= (current or peak)
    # What customers have bought is not cut. Nor is a burst, where those of other rates follow it.
    is_tied = bool(config and (config.plans or (config.networks and terms.algorithm == "token_bucket")))
    advice.verdict, advice.summary = _judge(advice, peak, recommended, ordinary, may_lower=not is_tied)
    if advice.verdict != "fits":
        _change_limit(advice, recommended, ordinary, config if is_tied else None)
    else:
        advice.recommended = (current if is_tied else min(recommended, current)) or None
    advice.changes |= {} if terms.enforced else {"mode": "enforce"}
    advice.notes = [*_note_on_alerts(keys, advice.recommended or UNLIMITED), *_notes(coverage)]
    return advice


def round_up(number: float) -> int:
    """The next number that a person would choose."""
    scale = 10 ** max(0, math.floor(math.log10(max(number, 1))))
    rounder = (math.ceil(step * scale) for step in (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10))
    return min(MAX_LIMIT, next(candidate for candidate in rounder if candidate >= number))


def _steps(keys: Sequence[KeyPeaks]) -> list[LimitStep]:
    falls: dict[int, list[int]] = {0: [0, 0]}
    for group in keys:
        falls.setdefault(group.low, [0, 0])[0] += group.count
        falls.setdefault(group.high, [0, 0])[1] += group.count
    at_least = at_most = sum(group.count for group in keys)
    steps = []
    for limit, (certain, possible) in sorted(falls.items()):
        at_least, at_most = at_least - certain, at_most - possible
        steps.append(LimitStep(limit, at_least, at_most))
    return steps


def _outliers(keys: Sequence[KeyPeaks]) -> list[Outlier]:
    """The heaviest few, if they stand far above all the others or far above the 99th percentile."""
    total = sum(group.count for group in keys)
    above = 0
    percentile = next(group.high for group in keys if (above := above + group.count) > total // 100)
    most = min(MOST_OUTLIERS, max(total // 8, total >= 4), len(keys) - 1)
    count, base, compared_with = 0, 0, ""
    for place, group in enumerate(keys[:most], 1):
        if group.name is None:
            break
        for level, name in ((percentile, "the 99th percentile"), (keys[place].high, "the heaviest ordinary key")):
            if group.low > OUTLIER_FACTOR * max(level, 2):
                count, base, compared_with = place, level, name
    return [
        Outlier(
            group.name or "",
            group.high,
            group.requests,
            group.minutes,
            f"{group.low / max(base, 1):,.0f} times {compared_with} ({base:,}), in {_span(60 * group.minutes)} of use",
        )
        for group in keys[:count]
    ]


def _alerted(keys: Sequence[KeyPeaks]) -> list[Outlier]:
    named = [group for group in keys if group.alert and group.name is not None]
    return [
        Outlier(
            group.name or "", group.high, group.requests, group.minutes, f"has the alert {group.alert}", group.alert
        )
        for group in named[:MOST_OUTLIERS]
    ]


def _heaviest(keys: Sequence[KeyPeaks], outliers: set[str]) -> list[NamedKey]:
    return [
        NamedKey(name, group.low, group.high, "alert" if group.alert else "outlier" if name in outliers else "ordinary")
        for group in keys
        if (name := group.name) is not None
    ]


def _judge(
    advice: Advice, peak: int, recommended: int, ordinary: Sequence[KeyPeaks], may_lower: bool
) -> tuple[Verdict, str]:
    if not (current := advice.current):
        return "fits", f"Unlimited: ordinary keys peak at {peak:,}."
    if peak > current:
        touched = sum(group.count for group in ordinary if group.high > current)
        some = counted(touched, "ordinary key") if touched else "ordinary keys"
        opening = "Too tight" if advice.terms.enforced else "Not safe to enforce"
        return "too_tight", f"{opening}: {some} asked for more than {current:,}, up to {peak:,}."
    opening = "" if advice.terms.enforced else "Safe to enforce. "
    facts = f"ordinary keys peak at {peak:,}, against a limit of {current:,}."
    if current < HEADROOM * peak:
        return "little_headroom", f"{opening}Little headroom: {facts}"
    lets_outliers_by = any(recommended < key.peak <= current for key in advice.outliers)
    if may_lower and (current > OUTLIER_FACTOR * recommended or lets_outliers_by):
        return "loose", f"{opening}Looser than it need be: {facts}"
    return "fits", f"{opening}The limit fits: {facts}"


def _change_limit(advice: Advice, allowance: int, ordinary: Sequence[KeyPeaks], tied: PolicyConfig | None) -> None:
    """The bursts of a `tied` policy's plans and networks are in proportion to its own, so that proportion stays."""
    terms, limit = advice.terms, allowance
    if terms.algorithm == "token_bucket":
        steady = HEADROOM * max(group.busiest_minute for group in ordinary) * min(1, terms.period / 60)
        limit = round_up(steady) if advice.verdict != "loose" and steady > terms.limit else terms.limit
        if tied:
            ratio = Fraction(tied.burst or tied.limit.amount, tied.limit.amount)
            step = 1 if terms.plan else ratio.denominator
            most = MAX_LIMIT // math.ceil(ratio) // step
            limit = min(math.ceil(max(Fraction(limit), allowance / ratio) / step), most) * step
            allowance = math.ceil(limit * ratio)
    rate = str(Rate(limit, terms.period)) if terms.period else limit
    if limit != terms.limit:
        advice.changes |= {"plans": {terms.plan: rate}} if terms.plan else {"limit": rate}
    if terms.algorithm == "token_bucket" and not terms.plan and not (tied and tied.burst is None):
        advice.changes["burst"] = allowance
    advice.recommended, advice.recommended_unit = allowance, unit_of(replace(terms, limit=limit), advice.counts)


def _note_on_alerts(keys: Sequence[KeyPeaks], recommended: int) -> list[str]:
    over = [group for group in keys if group.alert and group.high > recommended]
    if not over:
        return []
    return [
        f"This limit would refuse {counted(sum(group.count for group in over), 'key')} left out for an alert, "
        f"with peaks of up to {over[0].high:,}. Give any customer among them a limit of their own."
    ]


def _notes(coverage: DemandCoverage) -> list[str]:
    notes = []
    if coverage.span_seconds < 86_400:
        notes.append(f"This covers {_span(coverage.span_seconds)}, so it may miss the day's busiest time.")
    if coverage.workers > 1:
        notes.append(f"Traffic was spread over up to {coverage.workers} workers, whose peaks are added up.")
    if coverage.floor:
        notes.append(
            f"Peaks of {coverage.floor:,} or less come from a sample of one key in {2**coverage.sample_bits:,}."
        )
    return notes


def unit_of(terms: ReportedPolicy, unit: str = "") -> str:
    rate, unit = Rate(terms.limit or UNLIMITED, terms.period), unit or "requests"
    if terms.algorithm == "token_bucket":
        return f"burst, refilled at {rate}"
    return f"{unit} per {rate.period_in_words}" if terms.period else f"{unit} at once"


def _between(low: int, high: int) -> str:
    return f"{high:,}" if low == high else f"{low:,} to {high:,}"


def _span(seconds: float) -> str:
    length, unit = (86_400, "day") if seconds >= 2 * 86_400 else (3600, "hour") if seconds >= 7200 else (60, "minute")
    return counted(round(seconds / length), unit)
