"""Measures what each key asks of a policy, admitted or not: the smallest limit that would have admitted it all.

Time is resolved to whole seconds (for a sliding window over a minute, to a sixtieth of the period).
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from operator import attrgetter, itemgetter
from typing import Any
from zlib import crc32

from throttlewatch.config.durations import MONTH_SECONDS, month_bounds
from throttlewatch.events import MAX_COUNT, Demand, clip

INTERVAL_SECONDS = 60
HEAVIEST_KEYS = 250
SAMPLED_KEYS = 250
MAX_KEYS = 50_000
KEY_LENGTH = 80
"""A full report stays under the limit of an event line, even if every character needs a six-byte escape."""

_SLICES = 60
_NEVER = -(2**40)
_SPARE_KEYS = 20_000  # Idle keys tend to come back, so some are kept.
_peak, _asked, _credit = attrgetter("peak"), attrgetter("asked"), attrgetter("credit")


class _KeyDemand:
    __slots__ = ("asked", "credit", "in_slice", "level", "name", "peak", "since")

    def __init__(self, name: str) -> None:
        self.name, self.since = name, _NEVER
        self.level: float = 0
        self.peak: float = 0
        self.asked = self.in_slice = self.credit = 0


class DemandMeter:
    """Not thread-safe. It follows at most `MAX_KEYS` keys; past that it forgets the lightest, and says how light."""

    def __init__(self, service: str, policy: str, **terms: Any) -> None:
        """`terms` are the report's `algorithm`, `limit`, `period`, `burst`, `key_kind`, `enforced` and `plan`."""
        self._terms = {"service": service, "policy": policy, **terms}
        self._algorithm, self._period = terms["algorithm"], (period := terms["period"])
        self._refill_per_second = (terms["limit"] or MAX_COUNT) / period if period else 0
        self._slice_seconds = max(1, math.ceil(period / _SLICES))
        self._slices: deque[tuple[int, list[_KeyDemand], list[int]]] = deque()
        self._slice_start = 0
        self._in_slice: list[_KeyDemand] = []
        self._keys: dict[str, _KeyDemand] = {}
        self._sweep_at = min(MAX_KEYS, _SPARE_KEYS)
        self._start = 0
        self._active: list[_KeyDemand] = []
        self._forgotten_requests = 0
        self._forgotten_level = 0
        self._forgotten_until = -math.inf
        self._closed: list[Demand] = []

    def add(self, second: int, asked: Mapping[str, int]) -> None:
        """Count one clock second. For a concurrency policy, `asked` is each key's most requests at once.

        A negative count was asked earlier and has been given back.
        """
        if second >= self._start + INTERVAL_SECONDS or not self._active:
            self._close_interval()
            self._start = second - second % INTERVAL_SECONDS
        algorithm, period, refill, keys = self._algorithm, self._period, self._refill_per_second, self._keys
        if algorithm == "sliding_window":
            self._slide(second)
        opens = second
        if period == MONTH_SECONDS:
            opens, period = month_bounds(second)[0], 1  # A window that opened before this month has ended.
        is_fixed, is_bucket, is_sliding = (
            algorithm == each for each in ("fixed_window", "token_bucket", "sliding_window")
        )
        ended_at, active = opens - period, self._active
        for name, count in asked.items():
            key = keys.get(name)
            if count <= 0:
                if count and key is not None:
                    self._give_back(key, -count)
                continue
            if key is None:
                if len(keys) >= self._sweep_at:
                    self._sweep(second)
                    active = self._active
                key = keys[name] = _KeyDemand(name)
            if is_fixed:
                if key.since <= ended_at:
                    key.level, key.since = 0, opens
            elif is_sliding:
                if not key.in_slice:
                    self._in_slice.append(key)
                key.in_slice += count
            elif is_bucket:
                left = key.level - (second - key.since) * refill if second > key.since else key.level
                key.level, key.since = (left if left > 0 else 0), second
            else:
                key.level = 0
            key.level = level = key.level + count
            if level > key.peak:
                key.peak = level
            if not key.asked:
                active.append(key)
            key.asked += count

    def collect(self, now: float, source: str, seq: Iterator[int], *, final: bool) -> list[Demand]:
        """The reports of the intervals that have ended."""
        if final or now >= self._start + INTERVAL_SECONDS:
            self._close_interval()
        closed, self._closed = self._closed, []
        for report in closed:
            report.source, report.seq = source, next(seq)
        return closed

    def _give_back(self, key: _KeyDemand, count: int) -> None:
        key.credit += count
        count = min(count, max(0, math.floor(key.level)))
        key.level -= count
        if self._algorithm == "sliding_window" and count:
            if not key.in_slice:
                self._in_slice.append(key)
            key.in_slice -= count

    def _slide(self, second: int) -> None:
        start = second - second % self._slice_seconds
        if start > self._slice_start:
            keys = list(dict.fromkeys(self._in_slice))  # One whose count has passed through 0 is listed twice.
            self._slices.append((self._slice_start, keys, [key.in_slice for key in keys]))
            for key in keys:
                key.in_slice = 0
            self._slice_start, self._in_slice = start, []
        while self._slices and start - self._slices[0][0] >= self._period:
            _, keys, counts = self._slices.popleft()
            for key, count in zip(keys, counts, strict=True):
                key.level -= count

    def _level(self, key: _KeyDemand, second: int) -> float:
        if self._algorithm == "token_bucket":
            return max(0, key.level - (second - key.since) * self._refill_per_second)
        if self._period == MONTH_SECONDS:
            return key.level if key.since == month_bounds(second)[0] else 0
        if self._algorithm == "sliding_window" or second - key.since < self._period:
            return key.level
        return 0

    def _sweep(self, second: int) -> None:
        """Drop idle keys and, if that is not enough, the lightest."""
        weighed = [(weight, key) for key in self._keys.values() if (weight := max(key.peak, self._level(key, second)))]
        if len(weighed) > MAX_KEYS * 3 // 4:
            weighed.sort(key=itemgetter(0), reverse=True)
            weighed, forgotten = weighed[: MAX_KEYS // 2], weighed[MAX_KEYS // 2 :]
            self._forgotten_level = math.ceil(forgotten[0][0]) + self._uncertainty()
            self._forgotten_until = second + self._period
            self._forgotten_requests += sum(key.asked for _, key in forgotten)
            kept = {key for _, key in weighed}
            self._active = [key for key in self._active if key in kept]
            self._in_slice = [key for key in self._in_slice if key in kept]
            for _, keys, counts in self._slices:
                counts[:] = [count for key, count in zip(keys, counts, strict=True) if key in kept]
                keys[:] = [key for key in keys if key in kept]
        self._keys.clear()
        self._keys.update((key.name, key) for _, key in weighed)
        self._sweep_at = min(MAX_KEYS, 2 * len(weighed) + _SPARE_KEYS)

    def _uncertainty(self) -> int:
        return self._forgotten_level if self._start <= self._forgotten_until else 0

    def _close_interval(self) -> None:
        if not (active := self._active):
            return
        for key in filter(_credit, active):
            paid = min(key.credit, key.asked)
            key.asked, key.credit = key.asked - paid, key.credit - paid
        listed, cutoff, sample_bits = active, 0, 0
        if len(active) > HEAVIEST_KEYS + SAMPLED_KEYS:
            active.sort(key=_asked, reverse=True)
            active.sort(key=_peak, reverse=True)
            sample, sample_bits = _sample(active[HEAVIEST_KEYS:])
            listed, cutoff = active[:HEAVIEST_KEYS] + sample, _whole_peak(active[HEAVIEST_KEYS])
        report = Demand(
            v=1,
            source="",
            seq=0,
            ts=datetime.fromtimestamp(self._start, UTC),
            seconds=INTERVAL_SECONDS,
            requests=min(sum(map(_asked, active)) + self._forgotten_requests, MAX_COUNT),
            keys=_names(listed),
            peaks=list(map(_whole_peak, listed)),
            asked=[min(key.asked, MAX_COUNT) for key in listed],
            cutoff=min(cutoff + self._uncertainty(), MAX_COUNT),
            sample_bits=sample_bits,
            **self._terms,
        )
        self._closed.append(report)
        for key in active:
            key.peak = key.asked = 0
        self._active, self._forgotten_requests = [], 0


def _whole_peak(key: _KeyDemand) -> int:
    return min(math.ceil(key.peak - 1e-6), MAX_COUNT)  # A refill's floating-point dust must add no request.


def _names(keys: list[_KeyDemand]) -> list[str]:
    names = [key.name for key in keys]
    if "".join(names).isascii() and max(map(len, names)) <= KEY_LENGTH:
        return names
    return [clip(name, KEY_LENGTH) for name in names]


def _sample(keys: list[_KeyDemand]) -> tuple[list[_KeyDemand], int]:
    """Those whose hash ends in enough zero bits to leave few of them, and the number of those bits."""
    hashes, bits = list(map(crc32, map(str.encode, _names(keys)))), 0
    places: Sequence[int] = range(len(keys))
    while len(places) > SAMPLED_KEYS and bits < 32:
        bit, bits = 1 << bits, bits + 1
        places = [place for place in places if not hashes[place] & bit]
    return [keys[place] for place in places[:SAMPLED_KEYS]], bits
