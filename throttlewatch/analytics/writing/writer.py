"""The one write path for events: look up what is already stored, insert the rest before a deadline.

Two writers could both find an event missing. Those that share a data directory take turns under a lock. Kafka
workers rely on owning their partitions: each insert carries a deadline, enforced by ClickHouse, that ends before
another worker could take over. `repair` removes what gets past both.
"""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from throttlewatch.analytics.engine.store import ConnectionLost, EventStore, StoreError, StoreUnavailable
from throttlewatch.analytics.writing.batch import FULL_LINES, TABLES, BadLine, Batch
from throttlewatch.analytics.writing.changes import record_changes
from throttlewatch.analytics.writing.held_events import hold_contested
from throttlewatch.analytics.writing.identities import new_rows
from throttlewatch.analytics.writing.probes import split_probes
from throttlewatch.analytics.writing.reporters import HISTORY_PREFIX
from throttlewatch.events import Event, Origin

__all__ = ["HISTORY_PREFIX", "TABLES", "BadLine", "Batch", "EventWriter", "WriteReport"]

INSERT_SECONDS = 10.0
"""How long after its look-up an insert may reach ClickHouse."""

SPLIT_ROWS = 150_000
"""ClickHouse builds an insert's rollups on one core, so the embedded engine gets this many rows as two inserts."""

_SETTLE_SECONDS = 2.0  # The deadline is checked in whole seconds, and before the rows are written out.
_TURN_SECONDS = 2 * INSERT_SECONDS  # Outlasts a look-up and the deadline of its insert.
_VIOLATED_CONSTRAINT = 469
_DIGESTS_AT_ONCE = 10_000


@dataclass
class WriteReport:
    stored: int = 0
    duplicates: int = 0
    bad_lines: list[BadLine] = field(default_factory=list)

    def __iadd__(self, other: "WriteReport") -> Self:
        self.stored += other.stored
        self.duplicates += other.duplicates
        self.bad_lines += other.bad_lines
        return self


class EventWriter:
    """Stores each `(source, seq)` once. When a call returns, its events and dead letters are durable.

    After `StoreUnavailable` some of them may be stored, and the call can be repeated in any grouping.
    """

    def __init__(self, store: EventStore, clock: Callable[[], float] = time.time) -> None:
        """Raises `ThrottlewatchError` if one of the store's `geoip_files` cannot be used."""
        self._store, self._clock = store, clock
        self.backlog_lines = FULL_LINES if store.url else 2 * SPLIT_ROWS
        """How many to write at once while more are waiting."""
        self._geoip = None
        if store.geoip_files:
            from throttlewatch.analytics.writing.geoip import GeoIp

            self._geoip = GeoIp(store.geoip_files, store.data)

    def batch(self) -> Batch:
        """An empty batch. Filling one takes Python's time and writing it ClickHouse's, so the two can overlap."""
        return Batch(self._clock())

    def write_lines(self, lines: bytes, origin: Origin, place: str, first_line: int = 1) -> WriteReport:
        batch = self.batch()
        batch.add_lines(lines, place, first_line)
        return self.write(batch, origin)

    def write_events(self, events: Iterable[Event], origin: Origin) -> WriteReport:
        batch = self.batch()
        batch.add_events(events)
        return self.write(batch, origin)

    def write(self, batch: Batch, origin: Origin, owned_until: float | None = None) -> WriteReport:
        """`owned_until` is the `time.monotonic` up to which no other worker can have the batch's sources."""
        report = WriteReport(bad_lines=batch.bad_lines)
        tables = batch.tables()
        for table, rows in tables.items():
            rows, probes = split_probes(rows) if table == "heartbeats" else (rows, ())
            if len(rows):
                with self.recording_outcome(table):
                    report += self.write_rows(table, _with_origin(rows, origin), owned_until, is_settled=False)
            if len(probes) and origin == "live":
                with self.recording_outcome("probes"):
                    self._store.insert_arrow("probes", probes)
        if reports := tables.get("policy_reports"):
            with self.recording_outcome("change_entries"):
                record_changes(self._store, pc.min(reports["ts"]).value, reports["service"].unique().to_pylist())
        for start in range(0, len(batch.bad_lines), _DIGESTS_AT_ONCE):
            with self.recording_outcome("dead_letters"):
                self._keep(batch.bad_lines[start : start + _DIGESTS_AT_ONCE], origin)
        return report

    def write_rows(
        self, table: str, rows: pa.Table, owned_until: float | None = None, *, is_settled: bool = True
    ) -> WriteReport:
        """Store checked rows that have an `origin` column. Unless they are settled, some may wait in `held_events`."""
        if self._geoip and "ip" in rows.column_names and "country" not in rows.column_names:
            rows = self._geoip.with_locations(rows)
        with nullcontext() if owned_until and self._store.url else self._turn(rows):
            new, engine_time, ranks_near, has_held = new_rows(self._store, table, rows)
            report = WriteReport(len(new), len(rows) - len(new))
            if not is_settled:
                new = hold_contested(self._store, table, new, self._clock(), ranks_near, has_held)
            if len(new):
                self._insert_all(table, new, engine_time, owned_until or time.monotonic() + INSERT_SECONDS)
        counters = self._store.counters
        counters.add(len(new), "stored", table)
        counters.add(report.duplicates, "duplicates")
        if table == "snapshots":
            counters.add_traffic(new.filter(pc.equal(new["origin"], "live")))
        return report

    def _turn(self, rows: pa.Table) -> AbstractContextManager[None]:
        """Only writers of the same source can have the same event."""
        return self._store.lock("write", rows["source"].unique().to_pylist(), _TURN_SECONDS)

    @contextmanager
    def recording_outcome(self, table: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._store.counters.add(1, "failures")
            self._store.counters.wrote(table, error)
            if isinstance(error, OSError):  # Of a lock or a temporary file.
                raise StoreUnavailable(f"cannot write a file: {error}") from None
            raise
        self._store.counters.wrote(table)

    def _insert_all(self, table: str, rows: pa.Table, engine_time: float, deadline: float) -> None:
        """Neither half is still under way when this returns or raises."""
        if len(rows) < SPLIT_ROWS or self._store.url:
            self._insert(table, rows, engine_time, deadline)
            return
        with ThreadPoolExecutor(1, "insert") as other_core:
            first_half = other_core.submit(self._insert, table, rows[: len(rows) // 2], engine_time, deadline)
            self._insert(table, rows[len(rows) // 2 :], engine_time, deadline)
            first_half.result()

    def _insert(self, table: str, rows: pa.Table, engine_time: float, deadline: float) -> None:
        # ClickHouse's clock was read before ours, so a stall between the two can only shorten the allowance.
        write_by = pa.scalar(int((engine_time + deadline - time.monotonic()) * 1e6), pa.timestamp("us", "UTC"))
        try:
            self._store.insert_arrow(table, _with_constant(rows, "write_by", write_by))
        except ConnectionLost:
            # The insert may yet land. No look-up can be trusted until it no longer can.
            time.sleep(max(0, deadline + _SETTLE_SECONDS - time.monotonic()))
            raise
        except StoreError as error:
            if error.code == _VIOLATED_CONSTRAINT:
                raise StoreUnavailable("an insert reached ClickHouse after its deadline", error.code) from None
            raise

    def _keep(self, bad_lines: list[BadLine], origin: Origin) -> None:
        by_digest = {_digest(bad): bad for bad in bad_lines}
        with self._store.lock("write", list(map(str, by_digest)), _TURN_SECONDS):
            for (digest,) in self._store.query(f"SELECT digest FROM dead_letters WHERE digest IN {list(by_digest)}"):
                by_digest.pop(digest, None)
            if by_digest:
                rows = [{"origin": origin, "digest": digest, **vars(bad)} for digest, bad in by_digest.items()]
                self._store.insert_arrow("dead_letters", pa.Table.from_pylist(rows))
        self._store.counters.add(sum(bad.count for bad in by_digest.values()), "dead_letters")


def _digest(bad: BadLine) -> int:
    return int.from_bytes(hashlib.blake2b(f"{bad.place}\n{bad.line}".encode(), digest_size=8).digest(), signed=True)


def _with_origin(rows: pa.Table, origin: Origin) -> pa.Table:
    is_history = pc.starts_with(rows["source"], HISTORY_PREFIX)
    return rows.append_column("origin", pc.if_else(is_history, "import" if origin == "live" else origin, origin))


def _with_constant(rows: pa.Table, name: str, value: pa.Scalar) -> pa.Table:
    return rows.append_column(name, pa.repeat(value, len(rows)))
