"""Finding lines that were imported as part of another file: the output of `tail`, say, or of `zcat access.log*`.

Equal lines alone prove nothing. A burst writes the same line before and after a rotation, and two servers log the same
health checks. So only a run of consecutive lines counts, and only one that chance would not give.
"""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter

from throttlewatch.analytics.writing.log_ledger import Piece
from throttlewatch.ingest.logs.entries import Entry, Record

SHORTEST_RUN = 4
"""So many marks make one 64-bit number."""

_VARIED_REQUESTS = 8
_VARIED_TIMES = 3
_MOST_SPANS = 16


def time_spans(distinct_seconds: Set[int]) -> list[tuple[int, int]]:
    """A few ranges of seconds that hold all of these, leaving out the longest gaps."""
    seconds = sorted(distinct_seconds)
    gaps = sorted(pairwise(seconds), key=lambda gap: gap[0] - gap[1])[: _MOST_SPANS - 1]
    edges = sorted([seconds[0], seconds[-1], *(edge for gap in gaps for edge in gap)])
    return list(zip(edges[::2], edges[1::2], strict=True))


@dataclass
class KnownLines:
    """The marks of consecutive pieces of a known log, and the places of the lines that those pieces borrowed."""

    begins_log: bool
    marks: bytearray = field(default_factory=bytearray)
    borrowed: set[int] = field(default_factory=set)


def known_lines(pieces: Sequence[Piece]) -> Iterator[KnownLines]:
    by_last_piece: dict[str, KnownLines] = {}
    for piece in sorted(pieces, key=attrgetter("first_record")):
        known = by_last_piece[piece.id] = by_last_piece.pop(piece.parent, KnownLines(not piece.parent))
        before = len(known.marks) // 2
        for start, end in piece.borrowed:
            known.borrowed.update(range(before + start, before + end))
        known.marks += bytes.fromhex(piece.marks)
    return iter(by_last_piece.values())


class OverlapFinder:
    """Consecutive lines of the log in hand.

    `open_before` says that nothing before them speaks against an overlap: they begin the log, or continue one.
    `generic` says that another server could write the very same lines, as they have no id or fraction of a second.
    """

    def __init__(
        self, lines: Sequence[str], records: Sequence[Record], marks: str, *, open_before: bool, generic: bool
    ) -> None:
        self._lines, self._records, self._marks = lines, records, bytes.fromhex(marks)
        self._open_before, self._generic = open_before, generic
        self._grams = _grams(self._marks)
        self._copies = Counter(lines)

    def shared_with(self, known: KnownLines, *, trust_borrowed: bool) -> Iterator[int]:
        """The places of the lines that are also in `known`."""
        their_grams = _grams(known.marks)
        own, theirs = memoryview(self._marks).cast("H"), memoryview(known.marks).cast("H")
        end = 0
        for gram in sorted(self._grams.keys() & their_grams.keys(), key=self._grams.__getitem__):
            start = self._grams[gram]
            if start + SHORTEST_RUN <= end:
                continue
            end, shift = start, their_grams[gram] - start
            while start and start + shift and own[start - 1] == theirs[start - 1 + shift]:
                start -= 1
            while end < len(own) and end + shift < len(theirs) and own[end] == theirs[end + shift]:
                end += 1
            from_an_edge = (not start and self._open_before) or (not start + shift and known.begins_log)
            to_an_edge = end == len(own) or end + shift == len(theirs)
            if (from_an_edge and to_an_edge and self._lasts(start, end)) or self._is_varied(start, end):
                yield from (at for at in range(start, end) if trust_borrowed or at + shift not in known.borrowed)

    def _lasts(self, start: int, end: int) -> bool:
        return len({record.epoch_seconds for record in self._records[start:end]}) >= _VARIED_TIMES

    def _is_varied(self, start: int, end: int) -> bool:
        single = [self._records[at] for at in range(start, end) if self._copies[self._lines[at]] == 1]
        if not self._generic:
            return len(single) >= SHORTEST_RUN
        return len({(entry.ip, entry.path) for entry in single if isinstance(entry, Entry)}) >= _VARIED_REQUESTS


def _grams(marks: bytes | bytearray) -> dict[int, int]:
    """Each run of the shortest length, as a number, with one of the places where it starts."""
    grams: dict[int, int] = {}
    count = len(marks) // 2
    for first in range(SHORTEST_RUN):
        places = range(first, count - SHORTEST_RUN + 1, SHORTEST_RUN)
        numbers = memoryview(marks[2 * first :][: 8 * len(places)]).cast("Q")
        grams.update(zip(numbers, places, strict=True))
    return grams


def ranges(places: set[int]) -> list[tuple[int, int]]:
    starts = sorted(at for at in places if at - 1 not in places)
    ends = sorted(at + 1 for at in places if at + 1 not in places)
    return list(zip(starts, ends, strict=True))
