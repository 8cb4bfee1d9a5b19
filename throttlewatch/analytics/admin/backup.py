"""A backup is a ZIP archive of Parquet files, so it restores into an embedded store and a server alike."""

import json
import os
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.engine.migrate import MIGRATIONS
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.demand import summaries
from throttlewatch.analytics.writing.batch import TABLES
from throttlewatch.analytics.writing.maintenance import read_retention, set_retention
from throttlewatch.analytics.writing.probes import TRANSIENT_TABLES
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.state import restoring, transfer
from throttlewatch.state.database import StateDatabase

ROWS_PER_FILE, BYTES_PER_FILE = 250_000, 64 * 2**20
"""A row of `demand` can be a hundred times as large as a rejection."""
_ROWS_PER_READ = 5_000
ALERT_STATE = "alerts.sqlite"
_MANIFEST = "throttlewatch.json"


def backup(store: EventStore, path: Path, state: StateDatabase | None = None) -> Counter[str]:
    """Write a new file, readable only by its owner, while the store stays in use. Returns the rows by table."""
    if path.exists():
        raise ThrottlewatchError(f"{path} exists: name a new file")
    rows: Counter[str] = Counter()
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".backup-") as scratch:
            unfinished = Path(scratch, "archive")
            unfinished.touch(0o600)
            with zipfile.ZipFile(unfinished, "w") as archive:
                archive.writestr(_MANIFEST, json.dumps({"schema": max(MIGRATIONS), "retention": read_retention(store)}))
                # What vouches for rows is copied before them, so that it never claims more than the backup has.
                if state:
                    transfer.save(state, Path(scratch, ALERT_STATE))
                    archive.write(Path(scratch, ALERT_STATE), ALERT_STATE, zipfile.ZIP_DEFLATED)
                for table, columns in reversed(_tables(store).items()):
                    for number, piece in enumerate(_pieces(store, table, columns)):
                        with archive.open(f"{table}/{number:06}.parquet", "w", force_zip64=True) as member:
                            pq.write_table(piece, member, compression="zstd")
                        rows[table] += len(piece)
            with unfinished.open("rb") as file:
                os.fsync(file.fileno())
            unfinished.rename(path)
    except OSError as error:
        raise ThrottlewatchError(f"cannot write {path}: {error.strerror or error}") from None
    return rows


def restore(
    store: EventStore,
    path: Path,
    retention: Mapping[str, int],
    state: StateDatabase | None = None,
    on_state: Callable[[restoring.RestoredState], object] = lambda _: None,
) -> Counter[str]:
    """Add what the store lacks, so this can be repeated, or run on a store in use. Returns the rows added by table.

    The state is restored only into a database that has none. Where `retention` is silent, an empty table takes
    the backup's, since a shorter one would expire the rows as they came.
    """
    rows: Counter[str] = Counter()
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["schema"] > max(MIGRATIONS):
                raise ThrottlewatchError(f"{path} was made by a newer release: upgrade Throttlewatch")
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            tables = _tables(store)
            empty = {table for table in tables if not store.value(f"SELECT count() FROM {table}")}
            saved_days = {table: int(days) for table, days in manifest["retention"].items() if table in empty}
            set_retention(store, {**saved_days, **retention})
            for table, columns in tables.items():
                # The embedded engine takes two files' rows side by side.
                for piece in _read_ahead(_saved_pieces(archive, table, columns, 1 if store.url else 2)):
                    rows[table] += _add(store, table, piece)
            if state and ALERT_STATE in archive.namelist():
                with tempfile.TemporaryDirectory(dir=store.data, prefix=".restore-") as scratch:
                    file = Path(archive.extract(ALERT_STATE, scratch))
                    endings = f"SELECT subject, at, actor FROM audit_entries WHERE action IN {restoring.ENDINGS}"
                    on_state(restoring.load(file, state, datetime.now(UTC), store.query(endings)))
    except OSError as error:
        raise ThrottlewatchError(f"cannot restore {path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise ThrottlewatchError(f"{path} is not a whole Throttlewatch backup: {error}") from None
    return rows


def _tables(store: EventStore) -> dict[str, list[str]]:
    """Every table's columns, with the event tables first and in the order in which they are written."""
    found = dict(
        store.query(
            """
            SELECT table, groupArray(name) FROM system.columns
            WHERE database = currentDatabase() AND name != 'write_by' AND table IN (
                SELECT name FROM system.tables
                WHERE database = currentDatabase() AND engine LIKE '%MergeTree' AND name != 'migrations'
                    AND name NOT IN {transient:Array(String)}
                    AND NOT startsWith(name, 'restoring_')
            ) GROUP BY table ORDER BY table
            """,
            {"transient": [*TRANSIENT_TABLES, summaries.TABLE]},
        )
    )
    return {table: found[table] for table in TABLES.values()} | found


def _pieces(store: EventStore, table: str, columns: list[str]) -> Iterator[pa.Table]:
    # Arrow would give an enum's numbers.
    selected = ", ".join("toString(origin) AS origin" if name == "origin" else f"`{name}`" for name in columns)
    most_rows = _rows_per_file(store, table)
    if table in TABLES.values():
        spans = _spans(store, table, most_rows)
        conditions = [f"ts >= toDateTime({start}) AND ts < toDateTime({end})" for start, end in spans]
    else:
        count = store.value(f"SELECT count() FROM {table}") // most_rows + 1
        conditions = [f"{_row_digest(columns)} % {count} = {number}" for number in range(count)]
    for condition in conditions:
        if len(
            piece := store.arrow(f"SELECT {selected} FROM (SELECT {_listed(columns)} FROM {table} WHERE {condition})")
        ):
            yield piece


def _rows_per_file(store: EventStore, table: str) -> int:
    [(rows, size)] = store.query(
        f"""SELECT sum(rows), sum(data_uncompressed_bytes) FROM system.parts
            WHERE active AND database = currentDatabase() AND table = '{table}'"""
    )
    return max(1, min(ROWS_PER_FILE, BYTES_PER_FILE * int(rows) // int(size))) if size else ROWS_PER_FILE


def _spans(store: EventStore, table: str, most_rows: int) -> Iterator[tuple[int, int]]:
    minutes = store.query(f"SELECT toUnixTimestamp(toStartOfMinute(ts)), count() FROM {table} GROUP BY 1 ORDER BY 1")
    start, rows = 0, 0
    for minute, count in minutes:
        if rows and rows + count > most_rows:
            yield start, minute
            start, rows = minute, 0
        rows += count
    yield start, 2**32 - 1


def _saved_pieces(archive: zipfile.ZipFile, table: str, columns: list[str], files: int) -> Iterator[pa.Table]:
    """The rows of so many `files` at a time. Events that are too large for that come in smaller pieces."""
    names = sorted(name for name in archive.namelist() if name.startswith(f"{table}/"))
    for start in range(0, len(names), files):
        held, size = [], 0
        for batch in _saved_batches(archive, names[start : start + files], columns):
            held.append(batch)
            if (size := size + batch.nbytes) > files * BYTES_PER_FILE and table in TABLES.values():
                yield pa.Table.from_batches(held)
                held, size = [], 0
        if held:
            yield pa.Table.from_batches(held)


def _saved_batches(archive: zipfile.ZipFile, names: list[str], columns: list[str]) -> Iterator[pa.RecordBatch]:
    for name in names:
        file = pq.ParquetFile(pa.BufferReader(archive.read(name)))
        saved = [column for column in columns if column in file.schema_arrow.names]
        yield from file.iter_batches(_ROWS_PER_READ, columns=saved)


def _read_ahead(pieces: Iterator[pa.Table]) -> Iterator[pa.Table]:
    with ThreadPoolExecutor(1, "restore") as reader:
        reading = reader.submit(next, pieces, None)
        while (piece := reading.result()) is not None:
            reading = reader.submit(next, pieces, None)
            yield piece


def _add(store: EventStore, table: str, piece: pa.Table) -> int:
    if table in TABLES.values():
        return EventWriter(store).write_rows(table, piece).stored
    # Other tables have no identity but their content, which ClickHouse compares once it has read it as its own types.
    staging, selected = f"restoring_{table}", _listed(piece.column_names)
    digest = _row_digest(piece.column_names)
    missing = f"FROM {staging} WHERE {digest} NOT IN (SELECT {digest} FROM {table})"
    with store.lock("restore"):
        store.command(f"DROP TABLE IF EXISTS {staging} SYNC")
        # With no engine of its own, it would take a replicated table's place in Keeper.
        store.create_table(f"CREATE TABLE {staging} AS {table} ENGINE = MergeTree ORDER BY ()")
        try:
            store.insert_arrow(staging, piece)
            added = int(store.value(f"SELECT count() {missing}"))
            settings = {"insert_allow_materialized_columns": 1}
            store.command(f"INSERT INTO {table} ({selected}) SELECT {selected} {missing}", settings=settings)
        finally:
            store.command(f"DROP TABLE {staging} SYNC")
    return added


def _row_digest(columns: list[str]) -> str:
    return f"sipHash64(toString(tuple({_listed(columns)})))"


def _listed(columns: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in columns)
