"""Lines that wait to be stored, in blocks that carry what a new piece needs of them.

That is worked out while the lines are in the processor's cache, and perhaps in another process. The lines themselves
are looked at again only where the ledger may know them.
"""

import struct
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, count
from typing import Any, cast
from zlib import crc32

from msgspec import Struct, convert, msgpack

from throttlewatch.ingest.logs.entries import Entry, Totals, encode_entries
from throttlewatch.ingest.logs.formats.base import Format
from throttlewatch.ingest.logs.lines import ParsedLines, one_for_each_request

_unpack: Any = msgpack.Decoder(tuple[list[str] | None, list[str] | None, list[Entry | dict[str, object]]]).decode


def marks_of(lines: Sequence[str]) -> str:
    """The low 16 bits of each line's CRC-32, in hexadecimal."""
    checksums = struct.pack(f">{len(lines)}I", *map(crc32, map(str.encode, lines)))
    return memoryview(checksums).cast("H")[1::2].hex()


class RequestColumns(Struct, array_like=True, gc=False):
    """Each request's time, path and policy, and by place the `suspects`, which may be refusals."""

    times: list[float] = []
    paths: list[str] = []
    policies: list[str] = []
    suspects: dict[int, Entry] = {}

    def extend(self, other: "RequestColumns") -> None:
        self.suspects.update({len(self.times) + at: entry for at, entry in other.suspects.items()})
        self.times += other.times
        self.paths += other.paths
        self.policies += other.policies


class BlockDigest(Struct, array_like=True, gc=False):
    """`text` is the lines joined, and `seconds` are those in which they lie.

    A line that `has_repeats` stands for any number of requests, so their columns are left until a piece takes it.
    """

    lines: int
    text: str
    marks: str
    seconds: set[int]
    has_repeats: bool
    requests: RequestColumns | None


def _columns(entries: Sequence[Entry], suspect_statuses: Set[int]) -> RequestColumns:
    places = compress(count(), [entry.status in suspect_statuses or entry.refused for entry in entries])
    return RequestColumns(
        [entry.epoch_seconds for entry in entries],
        [entry.path for entry in entries],
        [entry.policy for entry in entries],
        {at: entries[at] for at in places},
    )


def digest_of(lines: ParsedLines, suspect_statuses: Set[int]) -> BlockDigest:
    has_repeats, requests = sum(lines.sizes()) > len(lines), None
    if lines.format.holds == "requests" and not has_repeats:
        requests = _columns(cast(list[Entry], lines.records), suspect_statuses)
    seconds = set(map(int, set(requests.times if requests else (each.epoch_seconds for each in lines.records))))
    return BlockDigest(len(lines), "\n".join(lines.texts), marks_of(lines.texts), seconds, has_repeats, requests)


def pack(lines: ParsedLines, digest: BlockDigest) -> bytes:
    """What the digest lacks of them."""
    texts = lines.texts if digest.text.count("\n") >= len(lines) else None
    return encode_entries((texts, None if lines.as_written == lines.texts else lines.as_written, lines.records))


@dataclass
class LineBlock:
    format: Format
    digest: BlockDigest
    content: ParsedLines | bytes
    """The lines, or what `pack` made of them."""

    @property
    def lines(self) -> ParsedLines:
        if isinstance(self.content, bytes):
            texts, as_written, records = _unpack(self.content)
            if self.format.holds == "totals":  # No decoder tells two kinds of record apart unless each has a tag.
                records = [each if isinstance(each, Entry) else convert(each, Totals) for each in records]
            texts = texts or self.digest.text.split("\n")
            self.content = ParsedLines(self.format, texts, as_written or texts, records)
        return self.content


def block_of(lines: ParsedLines, suspect_statuses: Set[int]) -> LineBlock:
    return LineBlock(lines.format, digest_of(lines, suspect_statuses), lines)


@dataclass(frozen=True)
class WaitingLines:
    """Consecutive lines of one format."""

    format: Format
    suspect_statuses: Set[int]
    blocks: Sequence[LineBlock] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(block.digest.lines for block in self.blocks)

    @property
    def digests(self) -> list[BlockDigest]:
        return [block.digest for block in self.blocks]

    @cached_property
    def whole(self) -> ParsedLines:
        """Unpacks every block."""
        lines = ParsedLines(self.format)
        for block in self.blocks:
            lines.extend(block.lines)
        return lines

    def __add__(self, blocks: Iterable[LineBlock]) -> "WaitingLines":
        return self._of([*self.blocks, *blocks])

    def __getitem__(self, places: slice) -> "WaitingLines":
        start, end, _ = places.indices(len(self))
        kept = []
        for block in self.blocks:
            size = block.digest.lines
            if start <= 0 and size <= end:
                kept.append(block)
            elif max(0, start) < min(size, end):
                kept.append(block_of(block.lines[max(0, start) : end], self.suspect_statuses))
            start, end = start - size, end - size
        return self._of(kept)

    def without(self, places: Set[int]) -> "WaitingLines":
        if not places:
            return self
        whole, is_kept = self.whole, [at not in places for at in range(len(self))]
        texts, as_written = (list(compress(each, is_kept)) for each in (whole.texts, whole.as_written))
        kept = ParsedLines(self.format, texts, as_written, list(compress(whole.records, is_kept)))
        return self._of([block_of(kept, self.suspect_statuses)] if kept else [])

    def count_within(self, events: int) -> int:
        return self.whole.count_within(events) if any(each.has_repeats for each in self.digests) else len(self)

    def seconds(self) -> set[int]:
        return set().union(*(digest.seconds for digest in self.digests))

    def requests(self) -> RequestColumns:
        """Of an access log."""
        columns = RequestColumns()
        for block in self.blocks:
            columns.extend(
                block.digest.requests
                or _columns(one_for_each_request(cast(list[Entry], block.lines.records)), self.suspect_statuses)
            )
        return columns

    def _of(self, blocks: Sequence[LineBlock]) -> "WaitingLines":
        return WaitingLines(self.format, self.suspect_statuses, blocks)
