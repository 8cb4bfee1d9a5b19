"""At the end of a minute, a count is above `factor` times what is usual in the same hours of earlier days."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from throttlewatch.alerts.ranges import Ranges, multiples
from throttlewatch.alerts.records import Alert
from throttlewatch.alerts.rules.baseline import Baseline
from throttlewatch.alerts.rules.fields import WRONG_UNLESS, number
from throttlewatch.alerts.rules.grouped import WindowRule, group_of
from throttlewatch.alerts.rules.rule import Breach, ChartSeries, Rule, ScanContext
from throttlewatch.analytics.queries.alerting.selection import Group, Selection
from throttlewatch.config.fields import Duration, Words
from throttlewatch.state.records import Episode
from throttlewatch.times import DAY_MS, HOUR_MS, MINUTE_MS

_LONGEST_PASS_MS = 4 * DAY_MS  # It gives a value for each group and minute.


class SurgeRule(WindowRule):
    is_periodic = True
    stage = 1
    beside_measure = Rule.beside_measure - {"above"}

    kind: Literal["surge"]
    factor: Annotated[float, Field(ge=1, le=10**6)] = 4
    history: Duration = 7 * DAY_MS
    min_history: Duration = 3 * DAY_MS
    scale_with_traffic: bool = False
    unless: Annotated[Words, BeforeValidator(lambda names: names or [])] = []

    @model_validator(mode="after")
    def _has_whole_days(self) -> Self:
        if self.window % MINUTE_MS or self.window > 12 * HOUR_MS:
            raise ValueError("a surge is judged by the minute: expected a `window` of whole minutes, up to 12h")
        if self.history % DAY_MS or not DAY_MS <= self.history <= 35 * DAY_MS:
            raise ValueError("expected a `history` of whole days, from 1d to 35d")
        if self.min_history > self.history:
            raise ValueError("`min_history` is longer than `history`, so the rule would never fire")
        return self

    @property
    def needs(self) -> list[str]:
        return self.unless

    def wrong_reference(self, rules: Mapping[str, Rule], written: Collection[str]) -> tuple[str, str] | None:
        return None if all(other and other.can_inhibit for other in map(rules.get, self.needs)) else WRONG_UNLESS

    @property
    def reach(self) -> int:
        return self.window + self.grace + MINUTE_MS

    @property
    def condition(self) -> str:
        return f"more than {self.above:,} {self.measure}, and over {self.factor:g} times the usual for those hours"

    def passes(self, context: ScanContext, start: int, end: int) -> Ranges:
        """One, since each day uses the peaks that were measured for the days before."""
        may_breach = multiples(start, end, MINUTE_MS) and self.most_rows(context, start - self.reach, end) > self.above
        return [(start, end)] if may_breach else []

    def scan(self, context: ScanContext, start: int, end: int) -> Iterator[Breach]:
        minutes = multiples(start, end, MINUTE_MS)
        while minutes:
            at_once = min(self.pass_length(context, minutes[0], end), _LONGEST_PASS_MS) // MINUTE_MS
            times, minutes = minutes[:at_once], minutes[at_once:]
            for group, time, value, usual, threshold in self._baseline(context, times).breaches(times):
                before = "no earlier day to compare with" if usual is None else f"a usual {usual:,} in these hours"
                summary = f"{number(value)} {self.measure}, with {before}; the threshold is {int(threshold):,}"
                yield Breach(self.labels_of(group), time, time + MINUTE_MS, time, value, summary, int(threshold))

    def _baseline(self, context: ScanContext, times: range) -> Baseline:
        count, pass_length = self.count(context, times[0], times[-1]), min(context.pass_length_ms, _LONGEST_PASS_MS)
        history = self.above, self.factor, self.history, self.min_history, self.scale_with_traffic
        return Baseline(context, self.name, count, pass_length, *history)

    def evidence(self, context: ScanContext, episodes: Sequence[Episode]) -> tuple[Selection, list[Group]]:
        return self.counted_evidence(context, episodes)

    def series(self, context: ScanContext, alert: Alert, start: int, end: int) -> ChartSeries:
        times = range(start, end, MINUTE_MS)
        values, thresholds = self._baseline(context, times).chart(group_of(self, alert.labels), times)
        return ChartSeries(self.measure.capitalize(), times, values, thresholds)
