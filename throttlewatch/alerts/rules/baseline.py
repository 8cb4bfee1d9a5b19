"""Compares a count with the same hours of earlier days. Times are milliseconds since the epoch."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import median_low
from typing import NamedTuple

from throttlewatch.alerts.ranges import merge_ranges, multiples
from throttlewatch.alerts.rules.rule import ScanContext
from throttlewatch.analytics.queries.alerting.measures import admitted_requests, recorded_hours
from throttlewatch.analytics.queries.alerting.selection import Group, Selection
from throttlewatch.analytics.queries.alerting.window_count import Series, WindowCount
from throttlewatch.times import DAY_MS, HOUR_MS, MINUTE_MS

_Days = dict[tuple[Group, int], list[int]]
_Measure = Callable[[Sequence[Group], range], Series]
_NEARBY_HOURS = (-HOUR_MS, 0, HOUR_MS)  # So that a daily job may drift, and clocks may change for the summer.
_WEEK_DAYS = 7


class Reading(NamedTuple):
    """`usual` is None without history."""

    group: Group
    time: int
    value: int
    usual: int | None
    threshold: float


@dataclass(frozen=True)
class Baseline:
    """Of the surge rule with this `name`, whose keys follow `pass_length`."""

    context: ScanContext
    name: str
    count: WindowCount
    pass_length: int
    above: int
    factor: float
    history: int
    min_history: int
    scale_with_traffic: bool

    def breaches(self, times: range) -> list[Reading]:
        """The readings that are above their threshold. Each further query is made only for those that still may be.

        Other rules' alerts only lower a count. Over hours it is first taken without them, which later days need anyway.
        """
        store, is_long = self.context.store, len(times) * times.step >= HOUR_MS
        values = (replace(self.count, inhibitions=()) if is_long else self.count).samples(store, times, self.above)
        if is_long:
            self._keep_peaks(self.name, values, values, times)
        readings, days = self._with_history(values, times, self.above)
        if (readings := _exceeding(readings)) and is_long and self.count.inhibitions:
            span = range(min(one.time for one in readings), max(one.time for one in readings) + 1, times.step)
            values = replace(self.count, groups=list({one.group for one in readings})).samples(store, span)
            left = (one for one in readings if one.group in values)
            readings = _exceeding(one._replace(value=values[one.group][span.index(one.time)]) for one in left)
        return _exceeding(self._with_traffic(readings, days, times))

    def chart(self, group: Group, times: range) -> tuple[list[float | None], list[float | None]]:
        """One group's values and thresholds. There is no threshold while the rule has too little history."""
        values = replace(self.count, groups=[group]).samples(self.context.store, times).get(group, [0] * len(times))
        readings = self._with_traffic(*self._with_history({group: values}, times, -1), times)
        thresholds = {one.time: one.threshold for one in readings}
        return list(values), [thresholds.get(time) for time in times]

    def _with_history(self, values: Series, times: range, more_than: int) -> tuple[list[Reading], _Days]:
        readings = [
            Reading(group, time, value, None, self.above)
            for group, own in values.items()
            for time, value in zip(times, own, strict=True)
            if value > more_than
        ]
        days = self._days_on_record({(one.group, _hour(one.time)) for one in readings})
        usual = self._usual(self.name, self._uninhibited, days)
        return [
            one if level is None else one._replace(usual=level, threshold=max(self.above, self.factor * level))
            for one in readings
            if (level := usual.get((one.group, _hour(one.time)))) is not None or not self.min_history
        ], days

    def _with_traffic(self, readings: list[Reading], days: _Days, times: range) -> list[Reading]:
        """Traffic is taken at its peak in the last window, since what a rush causes can outlast it.

        Where the usual traffic is not known, the count has to outnumber the traffic.
        """
        if not (self.scale_with_traffic and readings):
            return readings
        asked = {(one.group, _hour(one.time)) for one in readings} & days.keys()
        by_service = {(self._service(group), hour): days[group, hour] for group, hour in asked}
        usual = self._usual(f"{self.name} traffic", self._traffic, by_service)
        present = self._traffic([], range(times.start - self.count.window, times.stop, times.step))
        scaled = []
        for one in readings:
            service = self._service(one.group)
            first = times.index(one.time)
            traffic = max(present.get(service, [])[first : first + self.count.window // times.step + 1], default=0)
            if usual_traffic := usual.get((service, _hour(one.time))):
                traffic_threshold = self.factor * max(one.usual or 0, 1) * traffic / usual_traffic
            else:
                traffic_threshold = traffic
            scaled.append(one._replace(threshold=max(one.threshold, traffic_threshold)))
        return scaled

    def _days_on_record(self, wanted: Collection[tuple[Group, int]]) -> _Days:
        """How many days ago each group's hour was recorded, for those that have enough such days."""
        if not wanted:
            return {}
        hours = [hour for _, hour in wanted]
        start, end = min(hours) - self.history - DAY_MS, max(hours) - DAY_MS + 2 * HOUR_MS
        table = "rejections" if self._counts_refusals else "attempts"
        recorded = recorded_hours(self.context.store, self.count.selection.origins, table, start, end)

        def days(service: Group, hour: int) -> list[int]:
            own = [hours for name, hours in recorded.items() if service in ((), (name,))]
            return [
                day
                for day in range(1, self.history // DAY_MS + 1)
                for then in [hour - day * DAY_MS]
                if any(not held.isdisjoint(range(then, then - DAY_MS, -HOUR_MS)) for held, _ in own)
                and not any(then + shift in missing for _, missing in own for shift in _NEARBY_HOURS)
            ]

        by_service = {key: days(*key) for key in {(self._service(group), hour) for group, hour in wanted}}
        found = {(group, hour): by_service[self._service(group), hour] for group, hour in wanted}
        return {key: own for key, own in found.items() if own and len(own) * DAY_MS >= self.min_history}

    def _usual(self, name: str, measure: _Measure, days: _Days) -> dict[tuple[Group, int], int]:
        """The middle one of the earlier days' peaks, or that of a week ago if it is higher."""

        def hours(hour: int, day: int) -> list[int]:
            return [hour - day * DAY_MS + shift for shift in _NEARBY_HOURS]

        needed = ((group, then) for (group, hour), own in days.items() for day in own for then in hours(hour, day))
        self._measure_peaks(name, measure, needed)
        usual = {}
        for (group, hour), own in days.items():
            by_day = {
                day: max(self.context.hourly_peaks[name, group, then] for then in hours(hour, day)) for day in own
            }
            usual[group, hour] = max(median_low(by_day.values()), by_day.get(_WEEK_DAYS, 0))
        return usual

    def _measure_peaks(self, name: str, measure: _Measure, needed: Iterable[tuple[Group, int]]) -> None:
        missing = {(group, hour) for group, hour in needed if (name, group, hour) not in self.context.hourly_peaks}
        groups, step = list({group for group, _ in missing}), max(self.pass_length // HOUR_MS, 1) * HOUR_MS
        for start, end in merge_ranges((hour, hour + HOUR_MS) for _, hour in missing):
            for first in range(start, end, step):
                times = range(first + MINUTE_MS, min(first + step, end) + 1, MINUTE_MS)
                self._keep_peaks(name, groups, measure(groups, times), times)

    def _keep_peaks(self, name: str, groups: Iterable[Group], series: Series, times: range) -> None:
        """Of the whole hours among these minutes."""
        hours = multiples(times.start - MINUTE_MS, times[-1] - HOUR_MS + 1, HOUR_MS)
        for group, hour in product(groups, hours):
            first = times.index(hour + MINUTE_MS)
            self.context.hourly_peaks[name, group, hour] = max(series.get(group, [])[first : first + 60], default=0)

    def _uninhibited(self, groups: Sequence[Group], times: range) -> Series:
        return replace(self.count, inhibitions=(), groups=groups).samples(self.context.store, times)

    def _traffic(self, _groups: Sequence[Group], times: range) -> Series:
        """By service: the admitted requests for a rule on refusals, and otherwise the accounts that logged in."""
        own = self.count.selection
        where, exclude = (
            {"service": rows["service"]} if "service" in rows else {} for rows in (own.where, own.exclude)
        )
        selection = Selection(
            own.origins, True, ["service"] * ("service" in own.group_by), where, exclude, ["successes"]
        )
        if self._counts_refusals:
            return admitted_requests(self.context.store, selection, self.count.window, times)
        return WindowCount(selection, self.count.window, "target").samples(self.context.store, times)

    @property
    def _counts_refusals(self) -> bool:
        return self.count.selection.of == ["refusals"]

    def _service(self, group: Group) -> Group:
        fields = self.count.selection.group_by
        return (group[fields.index("service")],) if "service" in fields else ()


def _exceeding(readings: Iterable[Reading]) -> list[Reading]:
    return [one for one in readings if one.value > one.threshold]


def _hour(time: int) -> int:
    """The hour of the minute that ends at `time`."""
    return (time - 1) // HOUR_MS * HOUR_MS
