"""Transactions on SQLite or PostgreSQL, with the same guarantees on both."""

import sqlite3
import tempfile
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, IntegrityError, InvalidatePoolError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from sqlalchemy.pool import ConnectionPoolEntry

from throttlewatch.state import StateUnavailable, migrations
from throttlewatch.state.extra import postgres_server

SQLITE_FILE = "alerts.sqlite"

STALLED_WRITER_MS = 8000
"""PostgreSQL ends the session of a writer that is paused or cut off for this long, which lets the next one in."""
_WRITER_LOCK = "8429, hashtext(current_schema())"

Transaction = sa.Connection
"""What the functions of `tables/` take. Code outside this package only passes it on."""


class StateDatabase(ABC):
    """Usable from any thread or process. It connects, and migrates, at first use. Raises `StateUnavailable`."""

    shared: bool
    """Whether other hosts can reach it."""

    def __init__(self, engine: sa.Engine, place: str) -> None:
        self.place = place
        self._engine = engine
        self._migrated = False

    def reading(self) -> AbstractContextManager[Transaction]:
        """The whole block sees the database as it was at one moment."""
        self.migrate()
        return self._transaction(writes=False)

    def writing(self) -> AbstractContextManager[Transaction]:
        """One writer at a time, so what the block reads stays true. All of it is on disk when it ends, or none."""
        self.migrate()
        return self._transaction(writes=True)

    def migrate(self) -> None:
        if not self._migrated:
            with self._transaction(writes=False) as db:
                current = migrations.is_current(db)
            if not current:
                with self._transaction(writes=True) as db:
                    migrations.migrate(db)
            self._migrated = True

    @contextmanager
    def _transaction(self, writes: bool) -> Iterator[Transaction]:
        with self._explained(), self._engine.begin() as db:
            self._begin(db, writes)
            yield db

    @abstractmethod
    def _begin(self, db: Transaction, writes: bool) -> None: ...

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except IntegrityError:
            raise
        except (DBAPIError, PoolTimeout) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise StateUnavailable(f"cannot use the state in {self.place}: {cause}") from None

    def close(self) -> None:
        self._engine.dispose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class SqliteState(StateDatabase):
    """Each transaction has its own connection. Closing the last one empties the write-ahead log of erased rows."""

    shared = False

    def __init__(self, path: Path) -> None:
        self.path = path
        engine = sa.create_engine("sqlite://", creator=self._connect, poolclass=sa.NullPool, hide_parameters=True)
        super().__init__(engine, str(path))

    def _connect(self) -> sqlite3.Connection:
        if not self.path.exists():
            self._create_file()
        connection = sqlite3.connect(self.path, timeout=30, isolation_level=None)
        connection.executescript("PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
        return connection

    def _create_file(self) -> None:
        """The file appears private and in WAL mode, since SQLite does not wait for others when it changes the mode."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.path.parent) as new, suppress(FileExistsError):
                with closing(sqlite3.connect(new.name)) as connection:
                    connection.execute("PRAGMA journal_mode = WAL")
                self.path.hardlink_to(new.name)
        except OSError as error:
            raise StateUnavailable(f"cannot use the state in {self.place}: {error.strerror}") from None

    def _begin(self, db: Transaction, writes: bool) -> None:
        db.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")


class MemoryState(StateDatabase):
    """Needs no disk and no network. It starts empty, or from a `snapshot`. Its transactions take turns."""

    shared = False

    def __init__(self, snapshot: bytes = b"") -> None:
        self._connection = connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        try:
            if snapshot:
                connection.deserialize(zlib.decompress(snapshot))
        except zlib.error as error:
            raise StateUnavailable(f"a snapshot of the state is damaged: {error}") from None
        connection.executescript("PRAGMA foreign_keys = ON; PRAGMA temp_store = MEMORY")
        super().__init__(sa.create_engine("sqlite://", creator=lambda: connection, poolclass=sa.StaticPool), "memory")
        self._turn = threading.Lock()

    def snapshot(self) -> bytes:
        with self._turn:
            return zlib.compress(self._connection.serialize(), 1)

    @contextmanager
    def _transaction(self, writes: bool) -> Iterator[Transaction]:
        with self._turn, super()._transaction(writes) as db:
            yield db

    def _begin(self, db: Transaction, writes: bool) -> None:
        db.exec_driver_sql("BEGIN")


class PostgresState(StateDatabase):
    shared = True

    def __init__(self, url: str) -> None:
        server = postgres_server(url)
        engine = sa.create_engine(
            "postgresql+psycopg://",
            creator=server.connect,
            pool_size=3,
            max_overflow=20,
            pool_timeout=3,
            hide_parameters=True,
        )
        sa.event.listen(engine, "checkout", _replace_if_unwritable)
        super().__init__(engine, server.name)

    def _begin(self, db: Transaction, writes: bool) -> None:
        if writes:
            db.exec_driver_sql(
                f"""SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
                    SET LOCAL idle_in_transaction_session_timeout = {STALLED_WRITER_MS};
                    SET LOCAL lock_timeout = '15s'"""
            )
            if not db.exec_driver_sql(f"SELECT pg_try_advisory_xact_lock({_WRITER_LOCK})").scalar():
                _end_stalled_writer(db)
                db.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_WRITER_LOCK})")
        else:
            db.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")

    @contextmanager
    def autocommitting(self) -> Iterator[Transaction]:
        """Each statement is a transaction of its own, and does not wait for the writer."""
        self.migrate()
        with self._explained(), self._engine.connect() as db:
            yield db.execution_options(isolation_level="AUTOCOMMIT")


def _replace_if_unwritable(connection: Any, entry: ConnectionPoolEntry, _: object) -> None:
    """After a failover, a pooled connection may be dead, or may have stayed on a server that now only reads."""
    if entry.info.get("is_used") and not connection.is_writable():
        raise InvalidatePoolError
    entry.info["is_used"] = True


def _end_stalled_writer(db: Transaction) -> None:
    """A writer that stalls in the middle of a statement is not idle, so PostgreSQL's timeout would never end it."""
    db.exec_driver_sql(
        f"""SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
            WHERE locktype = 'advisory' AND granted AND (classid::int, objid::int) = ({_WRITER_LOCK})
                AND datname = current_database() AND usename = current_user AND wait_event_type = 'Client'
                AND state_change < clock_timestamp() - interval '{STALLED_WRITER_MS} ms'"""
    )
