"""Counts in a sliding window. Each query answers for a whole range of time, so a month costs one pass over its rows."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from throttlewatch.analytics.queries.alerting.logins import FAILURES_PER_LOGIN, KNOWN_FOR_MS, PAIR, logins_of
from throttlewatch.analytics.queries.alerting.selection import Group, Selection, grouped, key_of, periods, text

if TYPE_CHECKING:
    from throttlewatch.analytics.engine.store import EventStore

Series = dict[Group, list[int]]

_TIME_RANGE = 2**38  # Over eight years.


class Interval(NamedTuple):
    """While a row counts. It is empty for one that was forgiven within its grace."""

    since: int
    until: int
    item: str


@dataclass(frozen=True)
class Inhibition:
    """Another rule's alerts. A row stops counting as soon as its group is under one of them."""

    group_by: Sequence[str]
    periods: Sequence[tuple[Group, int, int]]


@dataclass(frozen=True)
class WindowCount:
    """At each moment: the selected rows of the last `window`, or the `distinct` values of a field among them.

    With `forgive`, a row stops counting once its account logs in from its address, and never counts if it did so
    lately. Failures enter the window `grace` late, which leaves people the time to try again.

    Without `forgive`, a count rises only with a new row. So a caller who knows the groups that were `already_above` as
    a range begins spares the work on all others that have no row in it.
    """

    selection: Selection
    window: int
    distinct: str | None = None
    inhibitions: Sequence[Inhibition] = ()
    forgive: bool = False
    grace: int = 0
    already_above: Sequence[Group] | None = None
    groups: Sequence[Group] | None = None  # The only ones to look at.

    def above(self, store: EventStore, threshold: int, start: int, end: int) -> list[tuple[Group, int, int, int]]:
        """`(group, since, until, peak)` for each period of `[start, end)` in which the count is above `threshold`.

        With `forgive`, a count is taken as 0 unless it is also above `FAILURES_PER_LOGIN` times the same count of
        the group's successes.
        """
        if not (count := self._narrowed(store, threshold, start, end)):
            return []
        sql = f"""
            SELECT owner,
                arrayMap(edge -> {start} + intDiv(edge, 2), arrayFilter((edge, turn) -> turn, edges, turns)),
                arrayMap(part -> arrayMax(part), arraySplit((level, turn) -> turn, levels, turns))
            FROM (
                SELECT owner, edges, levels, arrayMap(
                    (level, before) -> (level > {threshold}) != (before > {threshold}),
                    levels, arrayShiftRight(levels, 1)) AS turns
                FROM ({count._levels(start, end, threshold)}))"""
        return [
            (group, *period)
            for group, turns, peaks in grouped(store, sql)
            for period in zip(turns[::2], turns[1::2], (peak for peak in peaks if peak > threshold), strict=True)
        ]

    def peaks(self, store: EventStore, start: int, end: int, step: int) -> list[int]:
        """The highest count in each `step` from `start`, as `above` takes it, for a selection of one group."""
        sql = f"""
            SELECT '', intDiv(at, {step}) AS position, min(at) = position * {step}, max(count), argMax(count, at)
            FROM (
                SELECT intDiv(edge, 2) AS at, argMax(level, number) AS count
                FROM ({self._levels(start, end)})
                ARRAY JOIN edges AS edge, levels AS level, arrayEnumerate(edges) AS number GROUP BY at)
            GROUP BY position"""
        steps = {position: rest for _, position, *rest in grouped(store, sql)}
        peaks, level = [], 0
        for position in range(len(range(start, end, step))):
            changes_at_once, highest, last = steps.get(position, (False, level, level))
            peaks.append(highest if changes_at_once else max(highest, level))
            level = last
        return peaks

    def samples(self, store: EventStore, times: range, more_than: int = 0) -> Series:
        """Each group's count just before each of `times`. A group that is never above `more_than` may be left out."""
        start, end = times[0] - 1, times[-1]
        if not (count := self._narrowed(store, more_than, start, end)):
            return {}
        spans = count._spans(start, end)
        if self.distinct:
            merged = count._moments(spans, end - start, more_than)
            spans = f"""SELECT owner, arrives, leaves FROM ({merged})
                ARRAY JOIN arrivals AS arrives, departures AS leaves"""
        return sampled(store, spans, times, "count()", more_than)

    def intervals(self, store: EventStore, start: int, end: int) -> dict[Group, list[Interval]]:
        """By group, the rows that bear on the range, other than those that were forgiven before they happened."""
        sql = f"""
            SELECT owner, groupArray((counts_from, counts_until, item)) FROM ({self._intervals(start, end)})
            WHERE counts_until >= time GROUP BY owner"""
        return {group: list(map(Interval._make, own)) for group, own in grouped(store, sql)}

    def always_counted(self, start: int, end: int) -> list[str]:
        """The conditions that a row which is in the window during the range is neither inhibited nor forgiven."""
        conditions = [
            f"NOT {replace(self.selection, group_by=one.group_by).among(group for group, *_ in one.periods)}"
            for one in self.inhibitions
        ]
        if self.forgive:
            conditions.append(f"{PAIR} NOT IN (SELECT pair FROM {self._logins(self._rows(start, end), start, end)})")
        return conditions

    def _logins(self, rows: str, start: int, end: int) -> str:
        return logins_of(rows, self.selection.origins, start - self.window - self.grace - KNOWN_FOR_MS, end)

    def _narrowed(self, store: EventStore, threshold: int, start: int, end: int) -> WindowCount | None:
        """Forgiving reads a week of logins, so it is done only for the groups that are above `threshold` without it."""
        if not self.forgive or self.groups is not None:
            return self
        rows, measure = self._rows(start, end), "uniqExact(item)" if self.distinct else "count()"
        found = grouped(store, f"SELECT owner FROM {rows} GROUP BY owner HAVING {measure} > {threshold}")
        return replace(self, groups=[group for (group,) in found]) if found else None

    def _levels(self, start: int, end: int, more_than: int = 0) -> str:
        """For each group with `more_than` that many rows, its `edges` in order, and in `levels` the count after each.

        An edge is twice the time since `start`, plus 1 for a rise, so that falls sort first.
        """
        moments = self._moments(self._spans(start, end), end - start, more_than)
        if self.forgive:
            return self._levels_beside_logins(moments, start, end)
        return f"""
            SELECT owner, arrayConcat([1], moves, [toInt64({2 * (end - start)})]) AS edges, arrayCumSum(
                arrayConcat([steady], arrayMap(edge -> bitAnd(edge, 1) * 2 - 1, moves), [-steady])) AS levels
            FROM (
                SELECT owner, toInt64(throughout) AS steady, arraySort(arrayConcat(
                    arrayMap(at -> at * 2 + 1, arrivals), arrayMap(at -> at * 2, departures))) AS moves
                FROM ({moments}))"""

    def _levels_beside_logins(self, moments: str, start: int, end: int) -> str:
        """A move is four times its time, plus: 0 as a row leaves, 1 as a login comes, 2 as it leaves, 3 as a row comes.

        A login stays for as long as a failure of the same moment.
        """
        successes = replace(self.selection, of=["successes"])
        logins = WindowCount(successes, self.window + self.grace, self.distinct, groups=self.groups)
        of_logins = self._moments(logins._spans(start, end), end - start)
        return f"""
            SELECT owner, arrayMap(move -> intDiv(move, 2), moves) AS edges, arrayMap(
                (own, logins) -> if(own > {FAILURES_PER_LOGIN} * logins, own, 0),
                arrayCumSum(arrayMap(move -> [-1, 0, 0, 1][move % 4 + 1], moves)),
                arrayCumSum(arrayMap(move -> [0, 1, -1, 0][move % 4 + 1], moves))) AS levels
            FROM (
                SELECT owner, arraySort(groupArrayArray(arrayConcat(
                    arrayMap(at -> at * 4 + comes, arrivals), arrayMap(at -> at * 4 + goes, departures)))) AS moves
                FROM (
                    SELECT *, 3 AS comes, 0 AS goes FROM ({moments})
                    UNION ALL SELECT *, 1 AS comes, 2 AS goes FROM ({of_logins}))
                GROUP BY owner)"""

    def _moments(self, spans: str, length: int, more_than: int = 0) -> str:
        """For each group, the `arrivals` and `departures` of what it counts, pair by pair.

        Rows that stay `throughout`, which in a short range are nearly all, may be only counted.
        """
        groups = f"({spans}) GROUP BY owner HAVING count() > {more_than}"
        if not self.distinct:
            return f"""
                WITH {self.forgive} OR arrives > 0 OR leaves < {length} AS moving
                SELECT owner, countIf(NOT moving) AS throughout,
                    groupArrayIf(arrives, moving) AS arrivals, groupArrayIf(leaves, moving) AS departures
                FROM {groups}"""
        # With a value's number in the high bits, one sort lines up each value's spans. Those that overlap are one.
        return f"""
            SELECT owner, 0 AS throughout,
                arrayMap(at -> toInt64(at % {_TIME_RANGE}), arrayFilter(
                    (at, before) -> at > before, firsts, arrayShiftRight(lasts, 1))) AS arrivals,
                arrayMap(at -> toInt64(at % {_TIME_RANGE}), arrayFilter(
                    (at, after) -> after > at OR after = 0, lasts, arrayShiftLeft(firsts, 1))) AS departures
            FROM (
                SELECT owner, arrayEnumerateDense(groupArray(item)) AS numbers,
                    arraySort(arrayMap((n, at) -> n * {_TIME_RANGE} + at, numbers, groupArray(arrives))) AS firsts,
                    arraySort(arrayMap((n, at) -> n * {_TIME_RANGE} + at, numbers, groupArray(leaves))) AS lasts
                FROM {groups})"""

    def _spans(self, start: int, end: int) -> str:
        """When each row `arrives` in the window and `leaves` it, counted from `start` and kept within the range."""
        return f"""
            SELECT owner, item, greatest(counts_from - {start}, 0) AS arrives, counts_until - {start} AS leaves
            FROM ({self._intervals(start, end)}) WHERE leaves > arrives"""

    def _intervals(self, start: int, end: int) -> str:
        rows, ends, joins = self._rows(start, end), [f"counts_from + {self.window}", f"toInt64({end})"], []
        for n, inhibition in enumerate(self.inhibitions):
            ends.append(f"if(covers{n}.until > time, covers{n}.since, {end})")
            joins.append(
                f"""ASOF LEFT JOIN {periods(inhibition.periods, len(inhibition.group_by))} AS covers{n}
                    ON events.covered_as{n} = covers{n}.owner AND events.time < covers{n}.until"""
            )
        if self.forgive:
            ends.append(f"if(logins.logged_in_at > 0, logins.logged_in_at, {end})")
            joins.append(
                f"""ASOF LEFT JOIN {self._logins(rows, start, end)} AS logins
                    ON events.pair = logins.pair AND events.known_from <= logins.logged_in_at"""
            )
        return f"""
            SELECT events.owner AS owner, item, time, counts_from, least({", ".join(ends)}) AS counts_until
            FROM {rows} AS events {" ".join(joins)}"""

    def _rows(self, start: int, end: int) -> str:
        """The rows that are in the window at some time of the range."""
        selection = self.selection
        columns = [f"{text(self.distinct) if self.distinct else 0} AS item"]
        columns += [f"{key_of(one.group_by)} AS covered_as{n}" for n, one in enumerate(self.inhibitions)]
        if self.forgive:
            columns.append(f"{PAIR} AS pair, time - {KNOWN_FOR_MS} AS known_from")
        also = [] if self.groups is None else [selection.among(self.groups)]
        if self.already_above is not None and not self.forgive:
            known = periods([(group, start, end) for group in self.already_above], len(selection.group_by))
            active = selection.rows("0", start, end, counted=self.distinct, grace=self.grace)
            also.append(f"{selection.group} IN (SELECT owner FROM {known} UNION ALL SELECT owner FROM {active})")
        return selection.rows(
            ", ".join(columns), start - self.window + 1, end, *also, counted=self.distinct, grace=self.grace
        )


def sampled(store: EventStore, spans: str, times: range, weight: str, more_than: int = 0) -> Series:
    """The `weight` of what has arrived and not left just before each of `times`, by `owner`.

    `spans` counts `arrives` and `leaves` from a millisecond before the first of them.
    """
    sql = f"""
        SELECT owner, groupArray((first, past, total))
        FROM (
            SELECT owner, intDiv(arrives + {times.step - 1}, {times.step}) AS first,
                intDiv(leaves + {times.step - 1}, {times.step}) AS past, toInt64({weight}) AS total
            FROM ({spans}) GROUP BY owner, first, past)
        GROUP BY owner HAVING sum(total) > {more_than}"""
    changes: dict[Group, Counter[int]] = defaultdict(Counter)
    for group, spans in grouped(store, sql):
        for first, past, total in spans:
            changes[group][first] += total
            changes[group][past] -= total
    return {group: list(accumulate(own[n] for n in range(len(times)))) for group, own in changes.items()}
