"""Reading a log's lines into records, and keeping count of those that cannot be read."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import tzinfo
from pathlib import Path
from typing import cast

from throttlewatch.events import MAX_LINE_BYTES
from throttlewatch.ingest.logs.entries import Entry, LogError, Record
from throttlewatch.ingest.logs.files import Progress, blocks_of_lines, display_name, open_log
from throttlewatch.ingest.logs.formats import FORMATS, recognise
from throttlewatch.ingest.logs.formats.base import Format
from throttlewatch.ingest.logs.ordering import in_time_order
from throttlewatch.ingest.logs.times import Times

SHOWN_LINES = 10
OPENING_LINES = 100


@dataclass
class Unreadable:
    """How many lines could not be read, and the number and cause of the first few."""

    count: int = 0
    first: list[tuple[int, str]] = field(default_factory=list)

    def add(self, number: int, cause: str) -> None:
        self.count += 1
        if len(self.first) < SHOWN_LINES:
            self.first.append((number, cause))


class LogReader:
    """Reads one log from start to end. With no `format`, the first lines that some format can read decide it."""

    def __init__(self, path: str | Path, format: str | None = None, zone: tzinfo | None = None) -> None:
        self.path = path
        self.name = display_name(path)
        self.format: Format | None = FORMATS[format] if format else None
        self.times = Times(zone)
        self.lines = 0
        self.records = 0
        self.passed_over = 0
        """Readable lines that tell of no request or refusal."""
        self.unreadable = Unreadable()
        self.opening: list[str] = []
        """The first lines that hold a record."""

    def read(self, lines: list[str]) -> tuple[list[str], list[Record]]:
        """Of the log's next lines, those that hold a record, and their records."""
        first, self.lines = self.lines + 1, self.lines + len(lines)
        self.format = self.format or recognise(line for line in lines if len(line) <= MAX_LINE_BYTES)
        read, times = self.format.read if self.format else _unknown, self.times
        kept: list[str] = []
        records: list[Record] = []
        for number, line in enumerate(lines, first):
            try:
                if len(line) > MAX_LINE_BYTES:
                    raise ValueError(f"longer than {MAX_LINE_BYTES // 1024} KiB")
                record = read(line, times)
            except ValueError as error:
                if line.strip():
                    self.unreadable.add(number, str(error))
                continue
            if record is None:
                self.passed_over += 1
            else:
                kept.append(line)
                records.append(record)
        self.records += len(records)
        self.opening += kept[: OPENING_LINES - len(self.opening)]
        return kept, records

    def require_a_readable_line(self) -> None:
        if self.records or self.passed_over:
            return
        if not self.unreadable.count:
            raise LogError(f"{self.name} has no readable line: it is empty")
        number, cause = self.unreadable.first[0]
        known = f" as {self.format.name}" if self.format else ""
        raise LogError(
            f"{self.name} has no readable line{known} ({self.unreadable.count:,} tried); line {number}: {cause}"
        )

    def requests(self, progress: Progress | None = None) -> Iterator[list[Entry]]:
        """An access log's requests, in batches, in time order; those of equal time keep the log's order.

        The whole log is read, and every `LogError` raised, before this returns. Memory stays bounded: a long log is
        sorted through a temporary file.
        """
        return in_time_order(self.request_blocks(progress))

    def request_blocks(self, progress: Progress | None = None) -> Iterator[list[Entry]]:
        """The requests in the log's own order."""
        with open_log(self.path, progress) as stream:
            for lines in blocks_of_lines(stream, self.path):
                _, records = self.read(lines)
                if self.format and self.format.holds != "requests":
                    raise LogError(
                        f"{self.name} is in the {self.format.name} format, which holds only refusals; "
                        "this needs an access log, which holds every request"
                    )
                yield cast(list[Entry], records)
        self.require_a_readable_line()
        if not self.records:
            raise LogError(f"{self.name} holds no request; is the server's access logging on?")


def _unknown(line: str, times: Times) -> None:
    raise ValueError(f"not UTF-8 text in a known format ({', '.join(FORMATS)})")
