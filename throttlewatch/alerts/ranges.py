"""Ranges of time, in milliseconds since the epoch."""

from collections.abc import Iterable

Ranges = list[tuple[int, int]]
"""Each from its start up to, but not including, its end."""


def floor(time: int, step: int) -> int:
    return time - time % step


def multiples(start: int, end: int, step: int) -> range:
    return range(-floor(-start, step), end, step)


def merge_ranges(ranges: Iterable[tuple[int, int]], gap: int = 0) -> Ranges:
    """The fewest ranges, in order, that hold all of these. Ranges within `gap` become one."""
    merged: Ranges = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1] + gap:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        elif start < end:
            merged.append((start, end))
    return merged
