"""Sorting a log by time in bounded memory.

Runs of the log are sorted and written to a temporary file in small frames. Frames are then read back in the order of
their first times, so at most one frame of each run is held, and for a log that is nearly in order only one or two.
"""

import tempfile
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import pairwise
from operator import attrgetter
from typing import IO, NamedTuple

import zstandard

from throttlewatch.ingest.logs.entries import Entry, LogError, decode_entries, encode_entries

RUN_ENTRIES = 60_000
FRAME_ENTRIES = 1_000
SLACK_ENTRIES = 100_000

_time = attrgetter("epoch_seconds")


class OutOfOrder(Exception):
    """A request stands more than `SLACK_ENTRIES` after its place in time."""


class _SortedFrame(NamedTuple):
    first_time: float
    offset: int
    size: int


def in_time_order(blocks: Iterable[list[Entry]]) -> Iterator[list[Entry]]:
    """A stable sort. It consumes `blocks` before it returns."""
    with ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.TemporaryFile())
            frames = _write_runs(blocks, file)
        except OSError as error:
            raise LogError(f"cannot sort the log in the temporary directory (TMPDIR): {error.strerror}") from None
        stack.pop_all()
    return _merge(file, sorted(frames))


def in_time_order_as_read(blocks: Iterable[list[Entry]]) -> Iterator[list[Entry]]:
    """The same order with no file and no wait, or else `OutOfOrder`."""
    held: list[Entry] = []
    released_until = 0.0
    for block in filter(None, blocks):
        earliest = min(map(_time, block))
        if earliest < released_until:
            raise OutOfOrder
        settled = bisect_right(held, earliest, key=_time)
        held[settled:] = sorted(held[settled:] + block, key=_time)
        if batch := held[:-SLACK_ENTRIES]:
            del held[:-SLACK_ENTRIES]
            released_until = batch[-1].epoch_seconds
            yield batch
    for start in range(0, len(held), FRAME_ENTRIES):
        yield held[start : start + FRAME_ENTRIES]


def _write_runs(blocks: Iterable[list[Entry]], file: IO[bytes]) -> list[_SortedFrame]:
    frames = []
    compress = zstandard.ZstdCompressor(level=-5).compress
    for run in _runs(blocks):
        run.sort(key=_time)
        for start in range(0, len(run), FRAME_ENTRIES):
            data = compress(encode_entries(run[start : start + FRAME_ENTRIES]))
            frames.append(_SortedFrame(run[start].epoch_seconds, file.tell(), file.write(data)))
    file.flush()
    return frames


def _runs(blocks: Iterable[list[Entry]]) -> Iterator[list[Entry]]:
    run: list[Entry] = []
    for block in blocks:
        run += block
        if len(run) >= RUN_ENTRIES:
            yield run
            run = []
    yield run


def _merge(file: IO[bytes], frames: list[_SortedFrame]) -> Iterator[list[Entry]]:
    decompress = zstandard.ZstdDecompressor().decompress
    held: dict[int, list[Entry]] = {}
    with file:
        for frame, following in pairwise([*frames, _SortedFrame(float("inf"), 0, 0)]):
            file.seek(frame.offset)
            held[frame.offset] = decode_entries(decompress(file.read(frame.size)))
            batch: list[Entry] = []
            for offset, entries in sorted(held.items()):
                bisect = bisect_right if offset < following.offset else bisect_left
                due = bisect(entries, following.first_time, key=_time)
                batch += entries[:due]
                del entries[:due]
                if not entries:
                    del held[offset]
            if batch:
                batch.sort(key=_time)
                yield batch
