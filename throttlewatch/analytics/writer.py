"""The one write path for events."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from throttlewatch.analytics.store import Store
from throttlewatch.events import Demand, Event, Heartbeat, Origin, Rejection, Snapshot, decoder, encode_lines

TABLES = {Rejection: "rejections", Snapshot: "snapshots", Heartbeat: "heartbeats", Demand: "demand"}


@dataclass(frozen=True)
class BadLine:
    place: str
    reason: str


@dataclass
class WriteReport:
    stored: int = 0
    duplicates: int = 0
    bad_lines: list[BadLine] = field(default_factory=list)


class EventWriter:
    """Stores each `(source, seq)` once. When a call returns, its events are durable."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def write_lines(self, lines: bytes, origin: Origin, place: str, first_line: int = 1) -> WriteReport:
        events, bad_lines = [], []
        for number, line in enumerate(lines.splitlines(), first_line):
            try:
                if line.strip():
                    events.append(decoder.decode(line))
            except (msgspec.DecodeError, UnicodeError) as error:
                bad_lines.append(BadLine(f"{place}:{number}", str(error)))
        report = self.write_events(events, origin)
        report.bad_lines = bad_lines
        return report

    def write_events(self, events: Sequence[Event], origin: Origin) -> WriteReport:
        by_table: dict[str, dict[tuple[str, int], Event]] = defaultdict(dict)
        for event in events:
            by_table[TABLES[type(event)]].setdefault((event.source, event.seq), event)
        stored = 0
        with self._store.lock("write"):
            for table, batch in by_table.items():
                times = [event.ts.timestamp() for event in batch.values()]
                for identity in self._store.query(
                    f"SELECT source, seq FROM {table} WHERE ts BETWEEN {int(min(times))} AND {int(max(times)) + 1}"
                ):
                    batch.pop(identity, None)
                if batch:
                    lines = encode_lines(batch.values()).replace(b"}\n", b',"origin":"%s"}\n' % origin.encode())
                    self._store.insert(table, lines, {"date_time_input_format": "best_effort"})
                    stored += len(batch)
        return WriteReport(stored, len(events) - stored)
