"""The share of requests refused is above a threshold in every clock minute of a window."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field, field_validator

from throttlewatch.alerts.ranges import Ranges, floor
from throttlewatch.alerts.records import Alert
from throttlewatch.alerts.rules.fields import Share, SnapshotField, Values
from throttlewatch.alerts.rules.grouped import GroupedRule
from throttlewatch.alerts.rules.rule import Breach, ChartSeries, Completeness, ScanContext
from throttlewatch.analytics.queries.alerting import measures
from throttlewatch.analytics.queries.alerting.selection import Selection
from throttlewatch.config.durations import format_duration
from throttlewatch.config.fields import as_list
from throttlewatch.times import DAY_MS, MINUTE_MS


class RatioRule(GroupedRule):
    kind: Literal["ratio"]
    where: dict[SnapshotField, Values] = {}
    exclude: dict[SnapshotField, Values] = {}
    group_by: Annotated[list[SnapshotField], BeforeValidator(as_list)] = ["service", "policy"]
    enforced: bool = True
    above: Share
    min_requests: Annotated[int, Field(ge=1, le=2**40)] = 1

    @field_validator("window", "resolve_after")
    @classmethod
    def _is_whole_minutes(cls, length: int) -> int:
        if length % MINUTE_MS or not MINUTE_MS <= length <= 7 * DAY_MS:
            raise ValueError("a ratio is taken by the minute: expected whole minutes, from 1m to 7d")
        return length

    def selection(self, origins: Sequence[str]) -> Selection:
        return Selection(origins, self.enforced, self.group_by, self.where, self.exclude)

    @property
    def tables(self) -> set[str]:
        return {"snapshots"}

    @property
    def lead(self) -> int:
        return self.window

    @property
    def watches_refusal_rate(self) -> bool:
        return self.enforced

    @property
    def measure(self) -> str:
        return "of requests refused" if self.enforced else "of requests would be refused"

    @property
    def condition(self) -> str:
        return f"above {self.threshold * 100:g}% {self.measure} in each minute for {format_duration(self.window)}"

    def summarize(self, breach: Breach, threshold: float) -> str:
        limit = f"{threshold * 100:g}% for {format_duration(self.window)}"
        return f"Up to {breach.value * 100:.4g}% {self.measure}; the threshold is {limit}"

    def final_until(self, data: Completeness, now: int) -> int:
        return data.earliest()

    def batch(self, due: Ranges) -> tuple[Ranges, Ranges]:
        """A late minute can start an alert that any later minute keeps firing."""
        return [(due[0][0], due[-1][1])], []

    def passes(self, context: ScanContext, start: int, end: int) -> Ranges:
        refusing = context.activity.at_most(["rejected" if self.enforced else "would_reject"], *self._read(start, end))
        return [(start, end)] if refusing else []

    def _read(self, start: int, end: int) -> tuple[int, int]:
        """The minutes that are over, and that bear on a range."""
        return floor(start, MINUTE_MS) - self.window, floor(end - 1, MINUTE_MS)

    def scan(self, context: ScanContext, start: int, end: int) -> Iterator[Breach]:
        selection, data = self.selection(context.origins), context.completeness
        found = measures.minute_shares(context.store, selection, *self._read(start, end), self.above, self.min_requests)
        for group, minutes in found:
            labels = self.labels_of(group)
            complete_until = data.complete_until(dict(labels).get("service")) if data else end
            runs: list[list[tuple[int, float]]] = []
            for minute, share in minutes:
                if minute + MINUTE_MS > complete_until:
                    break
                if not runs or runs[-1][-1][0] != minute - MINUTE_MS:
                    runs.append([])
                runs[-1].append((minute, share))
            for run in runs:
                since, until = run[0][0], run[-1][0] + MINUTE_MS
                fires_at_ms = since + self.window if until - since >= self.window else None
                yield Breach(labels, since, until, fires_at_ms, max(share for _, share in run))

    def involvement_query(self, wanted: Mapping[str, str]) -> Callable[..., set[measures.AlertPeriod]]:
        in_snapshots = wanted.keys() <= {*get_args(SnapshotField)}
        return measures.with_refusals_in_snapshots if in_snapshots else measures.with_events

    def series(self, context: ScanContext, alert: Alert, start: int, end: int) -> ChartSeries:
        times = range(start, floor(end, MINUTE_MS), MINUTE_MS)
        found = measures.minute_shares(
            context.store, self.selection(context.origins).narrowed(alert.labels), start, times.stop
        )
        shares = dict(found[0][1]) if found else {}
        return ChartSeries(f"Share {self.measure}, by the minute", times, [*map(shares.get, times)], unit="ratio")
