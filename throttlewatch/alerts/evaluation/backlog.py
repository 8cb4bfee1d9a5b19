"""Which times an evaluation looks at, and which it leaves for later. No I/O and no clock.

Late events reopen the times that they affect. While those are many, the present is evaluated by itself, in turn with
slices of the past, newest first. So a live alert never waits for more than one slice.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate

from throttlewatch.alerts.evaluation.episodes import merge_ranges
from throttlewatch.alerts.rules.kinds import DataRule, RatioRule, Rule, SqlRule
from throttlewatch.times import DAY_MS, HOUR_MS, MINUTE_MS

Ranges = list[tuple[int, int]]
"""Each from its start up to, but not including, its end. They are in order and apart."""

PRESENT_MS = 10 * MINUTE_MS
ROWS_PER_SLICE = 250_000
LONGEST_SLICE_MS = 2 * DAY_MS
RANGES_PER_SLICE = 4
PASS_LENGTH_MS = LONGEST_SLICE_MS + DAY_MS  # One query takes a slice, with the time that leads up to it.
SQL_RUNS_AT_ONCE = 60


class RowCounts:
    """How many rejections and attempts are stored in each hour."""

    def __init__(self, rows_by_hour: Sequence[tuple[int, int]]) -> None:
        self._hours = [hour for hour, _ in rows_by_hour]
        self._totals = [0, *accumulate(rows for _, rows in rows_by_hour)]

    def at_most(self, start: int, end: int) -> int:
        first, past = bisect_left(self._hours, start - start % HOUR_MS), bisect_left(self._hours, end)
        return self._totals[past] - self._totals[first]

    def hours(self, start: int, end: int) -> list[int]:
        return self._hours[bisect_left(self._hours, start) : bisect_left(self._hours, end)]


def start_of_slice(backlog: Iterable[tuple[int, int]], counts: RowCounts) -> int | None:
    """How far back one slice of the backlog reaches. None if it takes all."""
    rows = length = 0
    for number, (start, end) in enumerate(reversed(merge_ranges(backlog))):
        if number == RANGES_PER_SLICE or rows >= ROWS_PER_SLICE or length >= LONGEST_SLICE_MS:
            return end
        for hour in reversed(counts.hours(start + 1, end)):
            if rows + counts.at_most(hour, end) >= ROWS_PER_SLICE or length + end - hour >= LONGEST_SLICE_MS:
                return hour
        rows, length = rows + counts.at_most(start, end), length + end - start
    return None


def split(rule: DataRule, wanted: Ranges, since: int, rules: Sequence[Rule]) -> tuple[Ranges, Ranges]:
    """The ranges to scan now, from `since` on, and those to leave for later."""
    due = merge_ranges((max(start, since), end) for start, end in wanted)
    later = merge_ranges((start, min(end, since)) for start, end in wanted)
    if isinstance(rule, SqlRule):
        allowance, taken = SQL_RUNS_AT_ONCE * rule.every, []
        for start, end in due:
            taken.append((start, cut := min(end, start + allowance)))
            later.append((cut, end))
            allowance -= cut - start
        return merge_ranges(taken), merge_ranges(later)
    if due and later and later[-1][1] == since:
        due[0] = since - _lead_in(rule, rules), due[0][1]
    if isinstance(rule, RatioRule):  # A late minute can start an alert that any later minute keeps firing.
        return [(due[0][0], due[-1][1])], later
    return merge_ranges(due, rule.window), later


def _lead_in(rule: Rule, rules: Sequence[Rule]) -> int:
    """From how long before a range other rules need this one's alerts."""
    others = (other for other in rules if rule.name in other.needs)
    return max((rule.resolve_after + other.reach + _lead_in(other, rules) for other in others), default=0)
