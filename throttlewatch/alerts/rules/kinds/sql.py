"""A query over a window's rows gives a `value` above a threshold. Its other columns are the labels."""

from collections.abc import Collection, Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from throttlewatch import ThrottlewatchError
from throttlewatch.alerts.ranges import Ranges, floor, multiples
from throttlewatch.alerts.records import Alert
from throttlewatch.alerts.rules.fields import AddressAction, and_then, number
from throttlewatch.alerts.rules.rule import Breach, ChartSeries, Rule, ScanContext, chart_times
from throttlewatch.config.durations import format_duration
from throttlewatch.config.fields import Duration
from throttlewatch.times import MINUTE_MS, SECOND_MS, to_milliseconds

RUNS_AT_ONCE, MOST_RUNS = 60, 50_000
_CHART_POINTS = 40  # Each is a query.


class SqlRule(Rule):
    runs_user_sql = is_periodic = True

    kind: Literal["sql"]
    sql: Annotated[str, Field(min_length=1)]
    action: AddressAction = None
    above: Annotated[float, Field(allow_inf_nan=False)] = 0
    window: Annotated[Duration, Field(ge=SECOND_MS)]
    every: Annotated[Duration, Field(ge=10 * SECOND_MS)] = MINUTE_MS

    @model_validator(mode="after")
    def _sees_every_row(self) -> Self:
        if self.every > self.window:
            raise ValueError("`every` is longer than `window`, so some rows would never be looked at")
        return self

    @property
    def tables(self) -> set[str]:
        return {"rejections", "attempts", "snapshots"}

    def possible_labels(self, asked: Collection[str]) -> Collection[str]:
        return [label for label in asked if label in self.sql]

    @property
    def condition(self) -> str:
        measure = f"the query's value over {format_duration(self.window)}"
        return f"{measure} is above {number(self.above)}{and_then(self.action)}"

    def summarize(self, breach: Breach, threshold: float) -> str:
        return f"{number(breach.value)} over {format_duration(self.window)}; the threshold is {number(threshold)}"

    def check(self, context: ScanContext) -> None:
        self._values(context, 0, 0)

    def _values(self, context: ScanContext, start: int, end: int) -> list[tuple[dict[str, str], float]]:
        from throttlewatch.analytics.queries.alerting.sql_rules import sql_values  # It needs the server's packages.

        return sql_values(context.store, self.sql, context.origins, start, end)

    def batch(self, due: Ranges) -> tuple[Ranges, Ranges]:
        allowance, taken, left = RUNS_AT_ONCE * self.every, [], []
        for start, end in due:
            taken.append((start, cut := min(end, start + allowance)))
            left.append((cut, end))
            allowance -= cut - start
        return taken, left

    def passes(self, context: ScanContext, start: int, end: int) -> Ranges:
        if (runs := len(multiples(start, end, self.every))) > MOST_RUNS:
            raise ThrottlewatchError(
                f"the rule {self.name} would run its query more than {MOST_RUNS:,} times: backtest a shorter range"
            )
        return [(start, end)] if runs else []

    def scan(self, context: ScanContext, start: int, end: int) -> Iterator[Breach]:
        for time in multiples(start, end, self.every):
            for labels, value in self._values(context, time - self.window, time):
                if value > self.above:
                    yield Breach(tuple(sorted(labels.items())), time, time + self.every, time, value)

    def series(self, context: ScanContext, alert: Alert, start: int, end: int) -> ChartSeries:
        fired_at, step = to_milliseconds(alert.fired_at), chart_times(start, end, self.every, _CHART_POINTS).step
        times = range(fired_at - floor(fired_at - start, step), end, step)
        answers = (self._values(context, time - self.window, time) for time in times)
        values = [next((value for labels, value in rows if labels == alert.labels), None) for rows in answers]
        return ChartSeries("The query's value", times, values)
