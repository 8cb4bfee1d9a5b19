"""Finds where a rule's threshold is exceeded. Live evaluation, backtests and rule tests all come through here."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from throttlewatch.alerts.evaluation.backlog import PASS_LENGTH_MS
from throttlewatch.alerts.evaluation.episodes import Breach
from throttlewatch.alerts.evaluation.surge import HourlyPeaks, Surge
from throttlewatch.alerts.evaluation.takeover import address_of, attempts_by_address, takeovers
from throttlewatch.alerts.rules.kinds import (
    CountRule,
    DataRule,
    GroupedRule,
    RatioRule,
    Rule,
    SqlRule,
    SurgeRule,
    TakeoverRule,
    WindowRule,
)
from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.queries.alerting.measures import minute_shares, sql_values, top_values
from throttlewatch.analytics.queries.alerting.selection import Group, Selection
from throttlewatch.analytics.queries.alerting.window_count import Inhibition, WindowCount
from throttlewatch.analytics.user_sql.guard import QueryRefused
from throttlewatch.config.yaml_file import ConfigError
from throttlewatch.state.records import Episode, Labels
from throttlewatch.times import DAY_MS, MINUTE_MS

TOP_COUNT = 5
_PASSES_AT_ONCE = 2  # The end of each runs on one thread.
_LONGEST_SURGE_PASS_MS = 4 * DAY_MS  # It gives a value for each group and minute.


@dataclass(frozen=True)
class Scanner:
    """Reads the rows of some origins. `episodes` holds the alerts so far, by rule, for the rules that need them."""

    store: EventStore
    origins: Sequence[str]
    rules: Sequence[Rule]
    episodes: Mapping[str, Sequence[Episode]]
    pass_length_ms: int = PASS_LENGTH_MS  # How much time one query of a count covers, which bounds its memory.
    up_to_date: bool = False  # Whether `episodes` show every breach, by these very rules, before any range asked for.
    hourly_peaks: HourlyPeaks = field(default_factory=dict)

    def breaches(
        self, rule: DataRule, start: int, end: int, complete_until: Callable[[Labels], int] | None = None
    ) -> list[Breach]:
        """The breaches from `start` to `end`, both included. A ratio takes the minutes that are over, and complete."""
        if isinstance(rule, RatioRule):
            return list(self._ratio(rule, start, end, complete_until or (lambda _: end)))
        if isinstance(rule, SurgeRule):
            return list(self._surge(rule, start, end))
        if isinstance(rule, TakeoverRule):
            attacks, raised = self.needed(rule), self.episodes.get(rule.name, ())
            return list(takeovers(self.store, rule, self.selection(rule), attacks, raised, start, end + 1))
        return list(self._count(rule, start, end) if isinstance(rule, CountRule) else self._sql(rule, start, end))

    def _ratio(
        self, rule: RatioRule, start: int, end: int, complete_until: Callable[[Labels], int]
    ) -> Iterator[Breach]:
        first, last = floor(start, MINUTE_MS) - rule.window, floor(end, MINUTE_MS)
        for group, minutes in minute_shares(
            self.store, self.selection(rule), first, last, rule.above, rule.min_requests
        ):
            labels = _labels(rule, group)
            latest = complete_until(labels) - MINUTE_MS
            runs: list[list[tuple[int, float]]] = []
            for minute, share in minutes:
                if minute > latest:
                    break
                if not runs or runs[-1][-1][0] != minute - MINUTE_MS:
                    runs.append([])
                runs[-1].append((minute, share))
            for run in runs:
                since, until = run[0][0], run[-1][0] + MINUTE_MS
                fires_at_ms = since + rule.window if until - since >= rule.window else None
                yield Breach(labels, since, until, fires_at_ms, max(share for _, share in run))

    def _count(self, rule: CountRule, start: int, end: int) -> Iterator[Breach]:
        step = max(self.pass_length_ms, 4 * rule.window)

        def one_pass(first: int) -> list[tuple[Group, int, int, int]]:
            last = min(first + step, end + 1)
            count = self.count(rule, self.selection(rule), first, last)
            if self.up_to_date and first == start:
                above = [
                    _group(rule, episode) for episode in self.episodes[rule.name] if episode.breached_until_ms >= start
                ]
                count = replace(count, already_above=above)
            return count.above(self.store, rule.above, first, last)

        with ThreadPoolExecutor(_PASSES_AT_ONCE) as pool:
            for found in pool.map(one_pass, range(start, end + 1, step)):
                yield from (
                    Breach(_labels(rule, group), since, until, since, peak) for group, since, until, peak in found
                )

    def _surge(self, rule: SurgeRule, start: int, end: int) -> Iterator[Breach]:
        minutes = range(-floor(-start, rule.every), end + 1, rule.every)
        at_once = max(min(self.pass_length_ms, _LONGEST_SURGE_PASS_MS), 4 * rule.window) // rule.every
        for first in range(0, len(minutes), at_once):
            times = minutes[first : first + at_once]
            for group, time, value, usual, threshold in self.surge(rule, times).breaches(times):
                summary = rule.compare(value, usual, threshold)
                yield Breach(_labels(rule, group), time, time + rule.every, time, value, summary, int(threshold))

    def _sql(self, rule: SqlRule, start: int, end: int) -> Iterator[Breach]:
        for step in range(-floor(-start, rule.every), end + 1, rule.every):
            for labels, value in sql_values(self.store, rule.sql, self.origins, step - rule.window, step):
                if value > rule.above:
                    yield Breach(tuple(sorted(labels.items())), step, step + rule.every, step, value)

    def selection(self, rule: GroupedRule, labels: Mapping[str, str] | None = None) -> Selection:
        """The rule's rows; with `labels`, those of that group."""
        where: dict[str, Sequence[str]] = {name: values for name, values in rule.where.items()}  # noqa: C416
        where |= {name: [value] for name, value in (labels or {}).items()}
        return Selection(self.origins, rule.enforced, rule.group_by, where, rule.exclude, rule.of)

    def count(self, rule: WindowRule, selection: Selection, start: int, end: int) -> WindowCount:
        inhibitions = []
        for other, episodes in self.needed(rule):
            periods = [
                (_group(other, episode), episode.fired_at_ms, episode.resolves_at_ms)
                for episode in episodes
                if episode.fired_at_ms < end and episode.resolves_at_ms > start - rule.reach
            ]
            inhibitions += [Inhibition(other.group_by, periods)] if periods else []
        return WindowCount(selection, rule.window, rule.distinct, inhibitions, rule.forgive, rule.grace)

    def surge(self, rule: SurgeRule, times: range) -> Surge:
        count = self.count(rule, self.selection(rule), times[0], times[-1])
        return Surge(self.store, rule, count, self.hourly_peaks, min(self.pass_length_ms, _LONGEST_SURGE_PASS_MS))

    def describe(self, rule: GroupedRule, episodes: Sequence[Episode]) -> None:
        """Fill in who and what was counted most, from the window that raised each episode."""
        if isinstance(rule, TakeoverRule):  # All that the address tried.
            selection, groups = attempts_by_address(self.origins), [address_of(one.labels) for one in episodes]
        else:
            selection, groups = self.selection(rule), [_group(rule, one) for one in episodes]
        lead_ms = rule.window + getattr(rule, "grace", 0)
        asked = [
            (group, one.fired_at_ms - lead_ms, one.breached_until_ms)
            for group, one in zip(groups, episodes, strict=True)
        ]
        if isinstance(rule, SurgeRule) or (isinstance(rule, CountRule) and rule.forgive):
            start, end = min(one.fired_at_ms for one in episodes), max(one.breached_until_ms for one in episodes)
            count = replace(self.count(rule, selection, start, end), groups=groups)
            selection = replace(selection, conditions=count.never_excused(start, end))
        tops = top_values(self.store, selection, asked, TOP_COUNT)
        for episode, alert in zip(episodes, asked, strict=True):
            episode.top = tops.get(alert, {})

    def needed(self, rule: Rule) -> list[tuple[WindowRule, Sequence[Episode]]]:
        """The rules in force whose alerts this one reads, with those alerts."""
        others = (other for other in self.rules if other.name in rule.needs and isinstance(other, WindowRule))
        return [(other, self.episodes.get(other.name, ())) for other in others]


def check_queries(store: EventStore, rules: Sequence[Rule], file: Path | None) -> None:
    """Raise `ConfigError` for a SQL rule whose query is wrong."""
    for rule in rules:
        if isinstance(rule, SqlRule):
            try:
                sql_values(store, rule.sql, ["live"], 0, 0)
            except QueryRefused as error:
                raise ConfigError(f"{file}: rules.{rule.name}.sql: {error}") from None
            except StoreError:  # Evaluation will report that the store is away.
                return


def floor(time: int, step: int) -> int:
    return time - time % step


def _labels(rule: GroupedRule, group: Group) -> Labels:
    return tuple(sorted(dict(zip(rule.group_by, group, strict=True)).items()))


def _group(rule: GroupedRule, episode: Episode) -> Group:
    labels = dict(episode.labels)
    return tuple(labels.get(name, "") for name in rule.group_by)
