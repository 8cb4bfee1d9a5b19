"""A directory in which another engine finds some of the store's tables, as they were at one moment."""

import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from clickhouse_connect.driver.binding import quote_identifier
from filelock import FileLock

from throttlewatch.analytics.engine.store import EventStore, StoreUnavailable

_PREFIX = "query_"
_TABLES = """
    SELECT name, engine = 'View', toString(uuid), create_table_query, parts.digest
    FROM system.tables AS tables LEFT JOIN (
        SELECT table, sum(cityHash64(name, hash_of_all_files)) AS digest
        FROM system.parts WHERE database = currentDatabase() AND active GROUP BY table
    ) AS parts ON parts.table = tables.name
    WHERE database = currentDatabase()"""
_COLUMNS = """
    SELECT table, groupArray((name, type)) FROM (
        SELECT table, name, type FROM system.columns
        WHERE database = currentDatabase() AND has({tables:Array(String)}, table) AND name != 'write_by'
        ORDER BY position
    ) GROUP BY table"""


@dataclass(frozen=True)
class Table:
    """`statement` puts it into the other engine. `digest` changes with its rows, and is None if it takes none along."""

    statement: str
    digest: int | None = None


@dataclass(frozen=True)
class Contents:
    """`tables` are in the order in which they can be created. A snapshot is `complete` if others must not show."""

    store: EventStore
    tables: Mapping[str, Table] = field(default_factory=dict)
    complete: bool = False

    def serves(self, wanted: "Contents") -> bool:
        if wanted.complete:
            return self == wanted
        return self.store is wanted.store and wanted.tables.items() <= self.tables.items()

    def statements(self) -> list[str]:
        database = quote_identifier(self.store.database)
        start = ["SET fsync_metadata = 0", f"CREATE DATABASE IF NOT EXISTS {database}", f"USE {database}"]
        return [*start, *(table.statement for table in self.tables.values())]


def with_rows(store: EventStore, names: Collection[str]) -> Contents:
    """These tables of the embedded store, and those under the views among them."""
    stored = {name: rest for name, *rest in store.query(_TABLES)} if names else {}
    tables: dict[str, Table] = {}

    def add(name: str) -> None:
        is_view, uuid, create, digest = stored[name]
        if is_view:
            for source in {*re.findall(rf"\b{store.database}\.(\w+)", create)} & stored.keys() - {name}:
                add(source)
            tables[name] = Table(create)
        else:  # It must neither merge nor expire rows, nor pass over a part that it cannot read.
            attach = re.sub(r"^CREATE (TABLE \S+)", rf"ATTACH \1 UUID '{uuid}'", create)
            settings = " SETTINGS table_readonly = 1, max_suspicious_broken_parts = 0, "
            tables[name] = Table(settings.join(attach.rsplit(" SETTINGS ", 1)), digest)

    for name in sorted(stored.keys() & {*names}):
        add(name)
    return Contents(store, tables)


def without_rows(store: EventStore, names: Collection[str]) -> Contents:
    """Empty tables with the same columns, and no others. A query about the schema can then see nothing else."""
    tables = {}
    for name, columns in store.query(_COLUMNS, {"tables": list(names)}):
        listed = ", ".join(f"{quote_identifier(column)} {kind}" for column, kind in columns)
        tables[name] = Table(f"CREATE TABLE {name} ({listed}) ENGINE = MergeTree ORDER BY ()")
    return Contents(store, tables, complete=True)


@contextmanager
def snapshot(contents: Contents) -> Iterator[Path]:
    """FREEZE makes hard links, laid out as in an engine's own directory. They take no room until parts are replaced."""
    store = contents.store
    directory = _root(store) / f"{_PREFIX}{secrets.token_hex(8)}"
    with ExitStack() as stack:
        try:
            remaining_snapshots(store)
            with FileLock(store.data / "snapshots.lock"):
                directory.mkdir(mode=0o700, parents=True)
                stack.enter_context(_locked(directory))
        except OSError as error:
            raise StoreUnavailable(f"cannot prepare a query in {directory.parent}: {error.strerror}") from None
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        for name, table in contents.tables.items():
            if table.digest:
                store.command(f"ALTER TABLE {name} FREEZE WITH NAME '{directory.name}'")
        yield directory


def remaining_snapshots(store: EventStore) -> set[Path]:
    """Removes those that killed processes left behind, and returns those in use."""
    with FileLock(store.data / "snapshots.lock"):
        for directory in _root(store).glob(f"{_PREFIX}*"):
            with suppress(BlockingIOError, FileNotFoundError), _locked(directory):
                shutil.rmtree(directory, ignore_errors=True)
        return set(_root(store).glob(f"{_PREFIX}*"))


def _root(store: EventStore) -> Path:
    return store.data.resolve() / "queries" if store.url else store.engine_directory / "shadow"


@contextmanager
def _locked(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
