"""Turns event lines into checked columns, setting aside each line that cannot be stored.

ClickHouse gets only what the decoder accepted, as Arrow columns. So it never reads a line differently from us, and
no line can make it refuse a batch or set a column that is not an event's field.
"""

import codecs
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import repeat
from operator import attrgetter, sub
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import inspect
from msgspec.structs import astuple

from throttlewatch.events import (
    MAX_LINE_BYTES,
    USAGE_KEY_BITS,
    Attempt,
    Demand,
    Event,
    Heartbeat,
    PolicyReport,
    Rejection,
    Snapshot,
    Usage,
    decoder,
)

TABLES: dict[type[Event], str] = {
    PolicyReport: "policy_reports",
    Rejection: "rejections",
    Attempt: "attempts",
    Snapshot: "snapshots",
    Demand: "demand",
    Usage: "usage_entries",
    Heartbeat: "heartbeats",  # Last, because a heartbeat vouches for what came before it.
}
EARLIEST = datetime(2000, 1, 1, tzinfo=UTC)
MAX_AHEAD = timedelta(hours=24)
FULL_LINES, _FULL_BYTES = 100_000, 32 * 2**20
KEPT_LINE_BYTES = 16 * 1024
EXPLAINED_BAD_LINES = 1000
"""Of one post, record or part of a file. Those after them are kept several to a row, which is far quicker."""
_SHORTEST_EVENT_BYTES = 64
_PIECE_BYTES = MAX_LINE_BYTES // 2
_EVENTS_AT_ONCE = 2048  # Few enough to stay in the processor's cache between decoding and transposing.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)
_ts = attrgetter("ts")
_SECOND_TIME = {Heartbeat: "complete_until", PolicyReport: "since"}


@dataclass(frozen=True)
class BadLine:
    place: str
    reason: str
    line: str = ""

    @property
    def count(self) -> int:
        return self.line.count("\n") + 1


def _arrow_type(kind: inspect.Type) -> pa.DataType:
    if isinstance(kind, inspect.Metadata):
        return _arrow_type(kind.type)
    if isinstance(kind, inspect.UnionType):
        return _arrow_type(kind.types[0])
    if isinstance(kind, inspect.ListType):
        return pa.list_(_arrow_type(kind.item_type))
    if isinstance(kind, inspect.DictType):
        return pa.map_(_arrow_type(kind.key_type), _arrow_type(kind.value_type))
    if isinstance(kind, inspect.IntType) and (kind.ge or 0) < 0:
        return pa.int64()
    return {
        inspect.StrType: pa.string(),
        inspect.IntType: pa.uint64(),
        inspect.FloatType: pa.float64(),
        inspect.BoolType: pa.bool_(),
        inspect.DateTimeType: pa.timestamp("ms", "UTC"),
    }[type(kind)]


def _schema(kind: Any) -> pa.Schema:
    fields = inspect.type_info(kind).fields  # type: ignore[attr-defined]
    return pa.schema([(field.name, _arrow_type(field.type)) for field in fields if field.name != "v"])


_SCHEMAS = {kind: _schema(kind) for kind in TABLES}


@dataclass
class Batch:
    """Collects events for one write. `now` is the time against which their clocks are checked."""

    now: float
    bad_lines: list[BadLine] = field(default_factory=list)
    bad_bytes: int = 0
    _line_bytes: int = 0
    _unconverted: list[Event] = field(default_factory=list)
    _columns: dict[str, list[pa.RecordBatch]] = field(default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        self._latest = datetime.fromtimestamp(self.now, UTC) + MAX_AHEAD

    def add_lines(self, lines: bytes, place: str, first_line: int = 1) -> None:
        for _ in self.adding_lines(lines, place, first_line):
            pass

    def adding_lines(self, lines: bytes, place: str, first_line: int = 1) -> Iterator[None]:
        """`add_lines` in short steps."""
        stream, most_explained = io.BytesIO(lines), len(self.bad_lines) + EXPLAINED_BAD_LINES
        while piece := stream.read(_PIECE_BYTES) + stream.readline():
            count = piece.count(b"\n") + (not piece.endswith(b"\n"))
            if not self._add_if_all_good(piece, count):
                self._add_one_by_one(piece, place, first_line, most_explained)
            first_line += count
            self._line_bytes += len(piece)
            if len(self._unconverted) >= _EVENTS_AT_ONCE:
                self._convert()
            yield

    def add_events(self, events: Iterable[Event]) -> None:
        for event in events:
            try:
                if not EARLIEST <= event.ts <= self._latest or type(event) in _SECOND_TIME:
                    self._check_times(event)
            except ValueError as error:
                self._set_aside(f"{event.source}:{event.seq}", error, msgspec.json.encode(event))
                continue
            self._unconverted.append(event)
            if len(self._unconverted) >= _EVENTS_AT_ONCE:
                self._convert()

    def _add_if_all_good(self, piece: bytes, lines: int) -> bool:
        """Decodes a piece in one call, which cannot say which line is at fault."""
        if len(piece) > MAX_LINE_BYTES:
            return False
        try:
            events = decoder.decode_lines(piece)
        except _UNREADABLE:
            return False
        times = list(map(_ts, events))
        times += [getattr(event, _SECOND_TIME[type(event)]) for event in events if type(event) in _SECOND_TIME]
        if len(events) != lines or min(times) < EARLIEST or max(times) > self._latest:
            return False
        self._unconverted += events
        return True

    def _add_one_by_one(self, piece: bytes, place: str, first_line: int, most_explained: int) -> None:
        unexplained: list[bytes] = []
        for number, line in enumerate(piece.split(b"\n"), first_line):
            explains = len(self.bad_lines) < most_explained
            if not (line := line.removeprefix(codecs.BOM_UTF8)).strip():
                continue
            if not explains and len(line) < _SHORTEST_EVENT_BYTES:
                unexplained.append(line)
                continue
            try:
                if len(line) > MAX_LINE_BYTES:
                    raise ValueError(f"the line is longer than {MAX_LINE_BYTES:,} bytes")
                event = decoder.decode(line)
                self._check_times(event)
            except _UNREADABLE as error:
                if explains:
                    self._set_aside(f"{place}:{number}", error, line)
                else:
                    unexplained.append(line[:KEPT_LINE_BYTES])
            else:
                self._unconverted.append(event)
        rest, part = io.BytesIO(b"\n".join(unexplained)), 0
        while lines := (rest.read(KEPT_LINE_BYTES) + rest.readline()).removesuffix(b"\n"):
            part, first = part + 1, self.bad_lines[most_explained - EXPLAINED_BAD_LINES]
            self._keep(f"{place}:{first_line}+{part}", f"more bad lines, after the first: {first.reason}", lines)

    def add_events_of(self, other: "Batch") -> None:
        self._convert()
        for table, rows in other.tables().items():
            self._columns[table] += rows.to_batches()

    def tables(self) -> dict[str, pa.Table]:
        """The rows for each table, in the order in which they must be stored."""
        self._convert()
        return {name: pa.Table.from_batches(self._columns[name]) for name in TABLES.values() if name in self._columns}

    def is_full(self, lines: int) -> bool:
        """Whether the lines added so far are enough for one write."""
        most_bytes = _FULL_BYTES * max(1, lines // FULL_LINES)
        return self._line_bytes >= most_bytes or len(self) + len(self.bad_lines) >= lines

    def __len__(self) -> int:
        return len(self._unconverted) + sum(len(part) for parts in self._columns.values() for part in parts)

    def _check_times(self, event: Event) -> None:
        for name in ("ts", *_SECOND_TIME.values()):
            if not EARLIEST <= (time := getattr(event, name, event.ts)) <= self._latest:
                fault = "before the year 2000" if time < EARLIEST else "more than 24 hours ahead"
                raise ValueError(f"`{name}` is {time.isoformat()}, {fault}: check the sender's clock")

    def _set_aside(self, place: str, error: Exception, line: bytes) -> None:
        reason = str(error)[:300]
        if isinstance(error, UnicodeError):
            reason = "the line is not UTF-8"
        elif isinstance(error, RecursionError):
            reason = "the line is nested too deeply"
        elif b"}\r{" in line:
            reason = "events are separated by CR alone: end each line with LF or CR LF"
        elif b'}{"' in line:
            reason = "events are run together: put each on its own line (curl needs --data-binary, not -d)"
        self._keep(place, reason, line[:KEPT_LINE_BYTES])

    def _keep(self, place: str, reason: str, lines: bytes) -> None:
        self.bad_lines.append(BadLine(place, reason, lines.decode(errors="backslashreplace")))
        self.bad_bytes += len(lines)

    def _convert(self) -> None:
        events = self._unconverted
        kinds = set(map(type, events))
        for kind in kinds:
            same_kind = events if len(kinds) == 1 else [event for event in events if type(event) is kind]
            self._columns[TABLES[kind]].append(transpose(same_kind, kind))
        events.clear()


def transpose(events: Sequence[Event], kind: type[Event]) -> pa.RecordBatch:
    values: list[Any] = []
    for row in map(astuple, events):
        values += row
    names, schema = kind.__struct_fields__, _SCHEMAS[kind]
    columns = [_column(values[names.index(column.name) :: len(names)], column.type) for column in schema]
    rows = pa.RecordBatch.from_arrays(columns, schema=schema)
    return _by_key(rows) if kind is Usage else rows


def _by_key(events: pa.RecordBatch) -> pa.RecordBatch:
    """A row for each key, so that a rollup can sum them. The key's place ends its `seq`, which still identifies it."""
    lists = {"key": events["keys"], "used": events["used"], "refused": events["refused"]}
    owners = pc.list_parent_indices(events["keys"])
    rows = events.drop_columns(["keys", "used", "refused"]).take(owners)
    places = pc.subtract(pa.arange(0, len(rows)), events["keys"].offsets.take(owners))
    seqs = pc.add(pc.shift_left(rows["seq"].cast(pa.int64()), USAGE_KEY_BITS), places).cast(pa.uint64())
    columns = dict(zip(rows.column_names, rows.columns, strict=True)) | {"seq": seqs}
    return pa.record_batch(columns | {name: values.flatten() for name, values in lists.items()})


def _column(values: list[Any], kind: pa.DataType) -> pa.Array:
    if pa.types.is_timestamp(kind):  # Arrow reads durations five times as fast as times that have a zone.
        return pa.array(list(map(sub, values, repeat(_EPOCH))), pa.duration("ms")).view(kind)
    if pa.types.is_string(kind) and not any(values):
        return pa.repeat("", len(values))
    if pa.types.is_map(kind) and not any(values):  # Arrow would repeat an empty map more slowly than it reads them.
        offsets = pa.repeat(pa.scalar(0, pa.int32()), len(values) + 1)
        return pa.MapArray.from_arrays(offsets, pa.array([], kind.key_type), pa.array([], kind.item_type))
    return pa.array(values, kind)
