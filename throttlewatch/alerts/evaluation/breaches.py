"""Finds where a rule's threshold is exceeded. Live evaluation, backtests and rule tests all come through here."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from throttlewatch.alerts.evaluation.episodes import Breach
from throttlewatch.alerts.rules.kinds import CountRule, DataRule, RatioRule, Rule, SqlRule
from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.queries.alerting.measures import (
    Inhibition,
    WindowCount,
    minute_shares,
    most_refused,
    sql_values,
)
from throttlewatch.analytics.queries.alerting.selection import Group, Selection
from throttlewatch.analytics.user_sql.guard import QueryRefused
from throttlewatch.config.yaml_file import ConfigError
from throttlewatch.state.records import Episode, Labels
from throttlewatch.times import HOUR_MS, MINUTE_MS

TOP_COUNT = 5
_PASSES_AT_ONCE = 2  # The end of each runs on one thread.


@dataclass(frozen=True)
class Scanner:
    """Reads the rows of some origins. `episodes` holds the alerts so far, by rule, which `unless` refers to."""

    store: EventStore
    origins: Sequence[str]
    rules: Sequence[Rule]
    episodes: Mapping[str, Sequence[Episode]]
    pass_length_ms: int = 12 * HOUR_MS  # How much time one query of a count covers, which bounds its memory.
    up_to_date: bool = False  # Whether `episodes` show every breach, by these very rules, before any range asked for.

    def breaches(
        self, rule: DataRule, start: int, end: int, complete_until: Callable[[Labels], int] | None = None
    ) -> list[Breach]:
        """The breaches from `start` to `end`, both included. A ratio takes the minutes that are over, and complete."""
        if isinstance(rule, RatioRule):
            return list(self._ratio(rule, start, end, complete_until or (lambda _: end)))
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

    def _sql(self, rule: SqlRule, start: int, end: int) -> Iterator[Breach]:
        for step in range(-floor(-start, rule.every), end + 1, rule.every):
            for labels, value in sql_values(self.store, rule.sql, self.origins, step - rule.window, step):
                if value > rule.above:
                    yield Breach(tuple(sorted(labels.items())), step, step + rule.every, step, value)

    def selection(self, rule: RatioRule | CountRule, labels: Mapping[str, str] | None = None) -> Selection:
        """The rule's rows; with `labels`, those of that group."""
        where: dict[str, Sequence[str]] = {name: values for name, values in rule.where.items()}  # noqa: C416
        where |= {name: [value] for name, value in (labels or {}).items()}
        return Selection(self.origins, rule.enforced, rule.group_by, where, rule.exclude)

    def count(self, rule: CountRule, selection: Selection, start: int, end: int) -> WindowCount:
        other = next((other for other in self.rules if other.name == rule.unless), None)
        if not isinstance(other, CountRule):
            return WindowCount(selection, rule.window, rule.distinct)
        periods = [
            (_group(other, episode), episode.fired_at_ms, episode.resolves_at_ms)
            for episode in self.episodes.get(other.name, ())
            if episode.fired_at_ms < end and episode.resolves_at_ms > start - rule.window
        ]
        return WindowCount(selection, rule.window, rule.distinct, Inhibition(other.group_by, periods))

    def describe(self, rule: RatioRule | CountRule, episodes: Sequence[Episode]) -> None:
        """Fill in who and what was refused most, from the window that raised each episode."""
        asked = [(_group(rule, one), one.fired_at_ms - rule.window, one.breached_until_ms) for one in episodes]
        tops = most_refused(self.store, self.selection(rule), asked, TOP_COUNT)
        for episode, (group, since, _) in zip(episodes, asked, strict=True):
            episode.top = tops.get((group, since), {})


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


def _labels(rule: RatioRule | CountRule, group: Group) -> Labels:
    return tuple(sorted(dict(zip(rule.group_by, group, strict=True)).items()))


def _group(rule: RatioRule | CountRule, episode: Episode) -> Group:
    labels = dict(episode.labels)
    return tuple(labels.get(name, "") for name in rule.group_by)
