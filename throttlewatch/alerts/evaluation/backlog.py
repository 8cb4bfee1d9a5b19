"""Which times an evaluation looks at, and which it leaves for later. No I/O and no clock.

Late events reopen the times that they affect. While those are many, the present is evaluated by itself, in turn with
slices of the past, newest first. So a live alert never waits for more than one slice.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate

from throttlewatch.alerts.ranges import Ranges, merge_ranges
from throttlewatch.alerts.rules.rule import Rule
from throttlewatch.times import DAY_MS, HOUR_MS, MINUTE_MS

PRESENT_MS = 10 * MINUTE_MS
ROWS_PER_SLICE = 1_000_000  # Each reads the hours that lead up to it, and a week of logins, once more.
LONGEST_SLICE_MS = 2 * DAY_MS  # With the time that leads up to it, it fits in one of a rule's passes.
RANGES_PER_SLICE = 4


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


def split(rule: Rule, wanted: Ranges, since: int, rules: Sequence[Rule]) -> tuple[Ranges, Ranges]:
    """The ranges to scan now, from `since` on, and those to leave for later."""
    due = merge_ranges((max(start, since), end) for start, end in wanted)
    later = merge_ranges((start, min(end, since)) for start, end in wanted)
    if rule.counts_in_window and due and later and later[-1][1] == since:
        due[0] = since - _lead_in(rule, rules), due[0][1]
    taken, left = rule.batch(due)
    return merge_ranges(taken), merge_ranges(later + left)


def _lead_in(rule: Rule, rules: Sequence[Rule]) -> int:
    """From how long before a range other rules need this one's alerts."""
    others = (other for other in rules if rule.name in other.needs)
    return max((rule.resolve_after + other.reach + _lead_in(other, rules) for other in others), default=0)
