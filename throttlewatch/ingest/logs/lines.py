"""Consecutive lines of one format, with their records."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from operator import attrgetter
from typing import cast

from throttlewatch.ingest.logs.entries import Entry, Record
from throttlewatch.ingest.logs.formats.base import Format

_REQUESTS_AT_ONCE = 100_000
_repeats = attrgetter("repeats")


@dataclass
class ParsedLines:
    """`texts` are the server's own lines, by which the ledger knows a log. `as_written` still have their wrapping."""

    format: Format
    texts: list[str] = field(default_factory=list)
    as_written: list[str] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, places: slice) -> "ParsedLines":
        return ParsedLines(self.format, self.texts[places], self.as_written[places], self.records[places])

    def extend(self, other: "ParsedLines") -> None:
        self.texts += other.texts
        self.as_written += other.as_written
        self.records += other.records

    def sizes(self) -> list[int]:
        """For how many events each line stands."""
        if self.format.holds == "totals":
            return [record.repeats if isinstance(record, Entry) else 1 for record in self.records]
        return list(map(_repeats, self.records))

    def count_within(self, events: int) -> int:
        """How many of the first lines stand for no more than so many events; at least one. With no repeats, all."""
        if sum(sizes := self.sizes()) == len(self):
            return len(self)
        return max(1, sum(1 for _ in takewhile(lambda total: total <= events, accumulate(sizes))))

    def requests(self) -> Iterator[list[Entry]]:
        """An entry for each request, in batches of bounded size."""
        rest = self
        while rest:
            count = rest.count_within(_REQUESTS_AT_ONCE)
            yield one_for_each_request(cast(list[Entry], rest.records[:count]))
            rest = rest[count:]


def one_for_each_request(entries: list[Entry]) -> list[Entry]:
    if sum(map(_repeats, entries)) == len(entries):
        return entries
    return [entry for entry in entries for _ in range(entry.repeats)]
