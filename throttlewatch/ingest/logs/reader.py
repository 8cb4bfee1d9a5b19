"""Reading a log's lines into records, and keeping count of those that cannot be read."""

import io
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import tzinfo
from pathlib import Path
from typing import cast

from throttlewatch.events import MAX_LINE_BYTES
from throttlewatch.ingest.logs.entries import MAX_REPEATS, EmptyLog, Entry, LogError, Record
from throttlewatch.ingest.logs.files import Progress, Unterminated, blocks_of_lines, display_name, open_log
from throttlewatch.ingest.logs.formats import EVENTS, FORMATS, field_map, formats_for, recognise, traefik
from throttlewatch.ingest.logs.formats.base import Format
from throttlewatch.ingest.logs.formats.server_messages import is_server_message
from throttlewatch.ingest.logs.lines import ParsedLines
from throttlewatch.ingest.logs.ordering import in_time_order
from throttlewatch.ingest.logs.times import TimeParser
from throttlewatch.ingest.logs.wrapping import Unwrapped, Unwrapper

SHOWN_LINES = 10
OPENING_LINES = 100


@dataclass
class UnreadableLines:
    """How many lines could not be read, and the number and cause of the first few."""

    count: int = 0
    first: list[tuple[int, str]] = field(default_factory=list)
    since_request: int = 0

    def add(self, number: int, cause: str) -> None:
        self.count += 1
        self.since_request += 1
        if len(self.first) < SHOWN_LINES:
            self.first.append((number, cause))


class LogReader:
    """Reads one log from start to end, each line in whichever format fits it."""

    def __init__(
        self,
        path: str | Path,
        format: str | None = None,
        zone: tzinfo | None = None,
        fields: Mapping[str, str] | None = None,
    ) -> None:
        self.path = path
        self.name = display_name(path)
        self.candidates = formats_for(format, fields or {})
        self._is_told = bool(format or fields)
        self._unwrapper = Unwrapper()
        self.format: Format | None = None
        """That of most of the first readable lines. It is tried first."""
        self.formats: dict[str, Format] = {}
        """Those that have given a record."""
        self.times = TimeParser(zone)
        self.lines = 0
        self.records = 0
        self.passed_over = 0
        """Readable lines that tell of no request or refusal."""
        self.server_messages = 0
        self.unreadable = UnreadableLines()
        self.opening: list[str] = []
        """The first lines that hold a record, as they are written."""

    @property
    def format_names(self) -> str:
        return ", ".join(self.formats) or (self.format.name if self.format else "")

    def read(self, written: list[str]) -> list[ParsedLines]:
        """Of the log's next lines, those that hold a record, by format."""
        first, self.lines = self.lines + 1, self.lines + len(written)
        unwrapped = self._unwrapper.unwrap(written)
        lines = unwrapped.lines
        if not self.format:
            self.format = recognise((line for line in lines if len(line) <= MAX_LINE_BYTES), self.candidates)
        main = self.format or self.candidates[0]
        read, times = main.read, self.times
        records: list[Record | None] = []
        missed: dict[int, str] = {}
        for line in lines:
            try:
                if len(line) > MAX_LINE_BYTES:
                    raise ValueError(f"longer than {MAX_LINE_BYTES // 1024} KiB")
                records.append(read(line, times))
            except ValueError as error:
                missed[len(records)] = str(error)
                records.append(None)
        if missed and main is traefik.FORMAT and isinstance(written, Unterminated) and lines[0].strip():
            self.unreadable.add(first, "the last line is unfinished")  # Without its end it would pass for nginx's.
            return []
        if missed or unwrapped.repeats or not all(records):
            parsed = self._sort_out(main, unwrapped, records, missed, first)
        else:
            parsed = [ParsedLines(main, lines, unwrapped.as_written, cast(list[Record], records))] if lines else []
        for each in parsed:
            self.formats[each.format.name] = each.format
            self.records += len(each)
            if each.format.holds != "refusals" or each.format is main:
                self.unreadable.since_request = 0
            if each.format is main:
                self.opening += each.as_written[: OPENING_LINES - len(self.opening)]
        return parsed

    def blocks(self, stream: io.BufferedIOBase) -> Iterator[list[ParsedLines]]:
        """`read`, through the whole of the open log."""
        yield from map(self.read, blocks_of_lines(stream, self.path))
        self.finish()

    def _sort_out(
        self, main: Format, unwrapped: Unwrapped, records: list[Record | None], missed: dict[int, str], first: int
    ) -> list[ParsedLines]:
        lines = unwrapped.lines
        for at, count in unwrapped.repeats.items():
            if not 0 < count <= MAX_REPEATS:
                lines[at], records[at] = "?", None
                missed[at] = f"repeated {count:,} times, and the most is {MAX_REPEATS:,}"
        others: dict[int, Format] = {}
        for at, cause in sorted(missed.items()):
            if found := self._read_in_another_format(lines[at], main):
                others[at], records[at] = found
                self.passed_over += found[1] is None
            elif is_server_message(lines[at]):
                self.server_messages += 1
            elif lines[at].strip():
                self.unreadable.add(first + at, cause if self.format or self._is_told else self._unknown(lines[at]))
        places: dict[Format, list[int]] = defaultdict(list)
        main_places = places[main]
        for at, record in enumerate(records):
            if record is not None:
                (places[others[at]] if at in others else main_places).append(at)
            elif at not in missed:
                self.passed_over += 1
        for at, count in unwrapped.repeats.items():
            if isinstance(record := records[at], Entry):
                record.repeats = min(record.repeats * count, MAX_REPEATS)
                lines[at] += f" (repeated {count} times)"
        return [
            ParsedLines(
                format,
                [lines[at] for at in own],
                [unwrapped.as_written[at] for at in own],
                cast(list[Record], [records[at] for at in own]),
            )
            for format, own in places.items()
            if own
        ]

    def _read_in_another_format(self, line: str, main: Format) -> tuple[Format, Record | None] | None:
        if len(line) <= MAX_LINE_BYTES and line.strip():
            for format in self.candidates:
                if format is not main:
                    with suppress(ValueError):
                        return format, format.read(line, self.times)
        return None

    def _unknown(self, line: str) -> str:
        if line.lstrip().startswith("{"):
            try:
                field_map.NGINX.read(line, self.times)
            except ValueError as error:
                return f"JSON in no known format: {error}"
        return f"not UTF-8 text in a known format ({', '.join(FORMATS)})"

    def finish(self) -> None:
        """The file has ended."""
        for _ in range(len(self._unwrapper.unfinished)):
            self._unwrapper.unfinished.popitem()
            self.unreadable.add(self.lines, "the container's last line is unfinished")

    def require_readable(self, *, mostly: bool = True) -> None:
        """Raises unless most lines could be read, or else at least one."""
        readable, unreadable = self.records + self.passed_over, self.unreadable.count
        if not unreadable:
            if not readable and not self.server_messages:
                raise EmptyLog(f"{self.name} has no readable line: it is empty")
            return
        first = "line {}: {}".format(*self.unreadable.first[0])
        if not readable:
            tried = self.format or (self.candidates[0] if self._is_told else None)
            known = f" as {tried.name}" if tried else ""
            raise LogError(f"{self.name} has no readable line{known} ({unreadable:,} tried); {first}")
        if mostly and unreadable > readable:
            raise LogError(
                f"{self.name} is mostly unreadable: {unreadable:,} of {unreadable + readable:,} lines; {first}. "
                "If they are other programs' lines, leave them out, or import with --ignore-unreadable"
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
            for block in self.blocks(stream):
                for parsed in block:
                    if parsed.format.holds == "requests":
                        yield from parsed.requests()
        self.require_readable()
        if not any(format.holds == "requests" for format in self.formats.values()):
            if self.format and self.format.holds != "requests":
                raise LogError(
                    f"{self.name} is in the {self.format.name} format, which holds only refusals; "
                    "this needs an access log, which holds every request"
                )
            raise LogError(f"{self.name} holds no request; is the server's access logging on?")


def formats_at_start(start: bytes, format: str | None, fields: Mapping[str, str]) -> list[Format] | None:
    """The formats that a file's first bytes show, or None if it holds events."""
    lines = start.decode("utf-8-sig", "replace").splitlines()
    is_events = any(line.lstrip().startswith("{") and '"v"' in line and '"seq"' in line for line in lines[:20])
    if format == EVENTS or (is_events and not format and not fields):
        return None
    reader = LogReader("", format, None, fields)
    reader.read(lines)
    if not reader.format and not format and b'"seq"' in start and b'"source"' in start:
        return None
    return list(reader.formats.values()) or ([reader.format] if reader.format else [])
