"""A count in a sliding window is above a fixed threshold."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Literal, Self

from pydantic import model_validator

from throttlewatch.alerts.ranges import Ranges
from throttlewatch.alerts.records import Alert
from throttlewatch.alerts.rules.fields import WRONG_UNLESS, BlockAction, and_then, number
from throttlewatch.alerts.rules.grouped import WindowRule, group_of
from throttlewatch.alerts.rules.rule import Breach, ChartSeries, Perpetrator, Rule, ScanContext, chart_times
from throttlewatch.analytics.queries.alerting.selection import NOT_BY_OTHERS, OWN_DOING, Group, Selection
from throttlewatch.analytics.queries.alerting.window_count import WindowCount
from throttlewatch.overrides.requests import read_network
from throttlewatch.state.records import Episode
from throttlewatch.times import SECOND_MS


class CountRule(WindowRule):
    can_inhibit = True

    kind: Literal["count"]
    unless: str | None = None
    action: BlockAction | None = None

    @model_validator(mode="after")
    def _blocks_a_caller(self) -> Self:
        if self.action and self.action.by == "name" and not {"client", "user"} & {*self.group_by}:
            raise ValueError("an `action` by name needs client or user in `group_by`")
        if self.action and not {"client", "user", "ip", "ip_prefix"} & {*self.group_by}:
            raise ValueError("an `action` blocks a caller, so `group_by` needs client, user, ip or ip_prefix")
        return self

    @property
    def needs(self) -> list[str]:
        return [self.unless] if self.unless else []

    def wrong_reference(self, rules: Mapping[str, Rule], written: Collection[str]) -> tuple[str, str] | None:
        fits = all(other and other.can_inhibit and not other.needs for other in map(rules.get, self.needs))
        return None if fits else WRONG_UNLESS

    @property
    def condition(self) -> str:
        return f"more than {self.above:,} {self.measure}{and_then(self.action)}"

    def summarize(self, breach: Breach, threshold: float) -> str:
        return f"{number(breach.value)} {self.measure}; the threshold is {number(threshold)}"

    def passes(self, context: ScanContext, start: int, end: int) -> Ranges:
        edges = [start]
        while edges[-1] < end:
            edges.append(min(edges[-1] + self.pass_length(context, edges[-1], end), end))
        return [
            (first, last)
            for first, last in pairwise(edges)
            if self.most_rows(context, first - self.reach, last) > self.above
            and (first > start or self._already_above(context, first) != [] or self.most_rows(context, first, last))
        ]

    def _already_above(self, context: ScanContext, start: int) -> list[Group] | None:
        """The only groups that can breach from `start` without a new row, if that is known."""
        if self.forgive or not context.up_to_date:
            return None
        return [group_of(self, one.labels) for one in context.episodes[self.name] if one.breached_until_ms >= start]

    def scan(self, context: ScanContext, start: int, end: int) -> Iterator[Breach]:
        count = replace(self.count(context, start, end), already_above=self._already_above(context, start))
        for group, since, until, peak in count.above(context.store, self.above, start, end):
            yield Breach(self.labels_of(group), since, until, since, peak)

    def evidence(self, context: ScanContext, episodes: Sequence[Episode]) -> tuple[Selection, list[Group]]:
        return (self.counted_evidence if self.forgive else super().evidence)(context, episodes)

    def series(self, context: ScanContext, alert: Alert, start: int, end: int) -> ChartSeries:
        times = chart_times(start, end, SECOND_MS)
        peaks = self.count(context, start, end, alert.labels).peaks(context.store, start, end, times.step)
        return ChartSeries(self.measure.capitalize(), times, peaks)

    def perpetrators(
        self, context: ScanContext, episodes: Sequence[Episode], start: int, end: int
    ) -> Iterator[Perpetrator]:
        by_group: dict[Group, list[Episode]] = defaultdict(list)
        for episode in episodes:
            by_group[group_of(self, episode.labels)].append(episode)
        names = {group: self._believed_name(own[0]) for group, own in by_group.items()}
        selection = self.selection(context.origins)
        start = max(start, min(episode.fired_at_ms for episode in episodes))
        for by_name in (True, False):
            if not (groups := [group for group, name in names.items() if bool(name) == by_name]):
                continue
            # To be refused on many accounts, say, is a caller's own doing, whoever locked them.
            own = [] if self.distinct else [NOT_BY_OTHERS if by_name else OWN_DOING]
            group_by = [*self.group_by, *([] if by_name else ["ip_prefix"])]
            rows = replace(selection, group_by=group_by, conditions=[selection.among(groups), *own])
            count = WindowCount(rows, self.window, self.distinct, (), self.forgive, self.grace)
            for group, since, until, _ in count.above(context.store, self.above, start, end):
                subject = ("client", names[group]) if by_name else ("ip", group[-1])
                for one in by_group[group[: len(self.group_by)]]:
                    first, last = max(since, one.fired_at_ms), min(until, one.breached_until_ms)
                    if first < last:
                        yield Perpetrator(one, *subject, first, last, not self.distinct and "refusals" in self.of)

    def _believed_name(self, episode: Episode) -> str:
        """A name that reads as an address is an anonymous caller's, or a lie. Either way the real address answers."""
        labels = dict(episode.labels)
        name = labels.get("client") or labels.get("user") or ""
        return name if self.action and self.action.by == "name" and not read_network(name.strip()) else ""
