"""The connection to ClickHouse, embedded or a server, behind one interface."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar
from urllib.parse import urlsplit

from clickhouse_connect.driver import Client
from clickhouse_connect.driver.binding import quote_identifier
from clickhouse_connect.driver.exceptions import ClickHouseError, OperationalError
from clickhouse_connect.driver.httpclient import HttpClient
from filelock import FileLock

from throttlewatch.analytics.engine.connecting import (
    connect_embedded,
    connect_owner,
    connect_server,
    without_read_timeout,
)
from throttlewatch.analytics.engine.counters import WriteCounters
from throttlewatch.analytics.engine.embedded import EmbeddedEngine
from throttlewatch.analytics.engine.errors import (
    REPLICA_NOT_READY,
    ConnectionLost,
    StoreError,
    StoreUnavailable,
    from_driver,
)
from throttlewatch.analytics.engine.migrate import migrate
from throttlewatch.analytics.engine.replication import Replication, read_replication
from throttlewatch.analytics.engine.rows_file import arrow_stream, insert_from_file
from throttlewatch.analytics.engine.statements import LONG_STATEMENT, for_a_server
from throttlewatch.config.data_directory import prepare_data_directory

if TYPE_CHECKING:
    import pyarrow as pa

    from throttlewatch.state.locks import SharedLocks

__all__ = ["ConnectionLost", "EventStore", "StoreError", "StoreUnavailable"]

# The driver logs the failures that it raises, and with no handler Python would print them.
logging.getLogger("clickhouse_connect").addHandler(logging.NullHandler())

DATABASE = "throttlewatch"
Parameters = Mapping[str, Any] | None
Result = TypeVar("Result")

_REPLICA_WAITS_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.5, 1)
_ARROW_OUTPUT = {"output_format_arrow_string_as_string": 1, "output_format_arrow_compression_method": "none"}
_ARROW_INSERT = {"insert_allow_materialized_columns": 1, "max_partitions_per_insert_block": 0}


class EventStore:
    """Thread-safe, and usable from several processes at once. It connects, and migrates, at first use.

    With no `url` the engine is embedded under `data`. Statements take `{name:Type}` parameters; times are UTC.
    """

    def __init__(
        self,
        data: Path,
        url: str | None = None,
        geoip_files: Sequence[Path] = (),
        shared_locks: "SharedLocks | None" = None,
    ) -> None:
        self.data = data
        self.url = url
        self.geoip_files = geoip_files
        self.database = (urlsplit(url).path.strip("/") if url else "") or DATABASE
        prepare_data_directory(data)
        self.counters = WriteCounters()
        self.stopping = threading.Event()
        """Set when the process begins to stop, which ends users' queries."""
        self.on_close = ExitStack()
        self.shared_locks = shared_locks
        self._engine = EmbeddedEngine(data)
        self.engine_directory = self._engine.path
        self._replication: Replication | None = None if url else Replication()
        self._idle: list[tuple[str | None, Client]] = []
        self._migrated = False
        self._connecting = threading.Lock()

    def query(self, sql: str, parameters: Parameters = None, settings: Parameters = None) -> list[tuple[Any, ...]]:
        result = self.call(lambda client: client.query(*self._bound(sql, parameters, settings)))
        return result.result_rows  # type: ignore[return-value]

    def records(self, sql: str, parameters: Parameters = None, settings: Parameters = None) -> list[dict[str, Any]]:
        result = self.call(lambda client: client.query(*self._bound(sql, parameters, settings)))
        return list(result.named_results())

    def value(self, sql: str, parameters: Parameters = None) -> Any:
        """The first column of the first row."""
        return self.query(sql, parameters)[0][0]

    def command(self, sql: str, parameters: Parameters = None, settings: Parameters = None) -> None:
        sql, values, in_force = self._bound(sql, parameters, settings)
        self.call(lambda client: client.command(sql, values, settings=in_force))

    def _bound(
        self, sql: str, parameters: Parameters, settings: Parameters
    ) -> tuple[str, dict[str, Any], dict[str, Any]]:
        given = sql, dict(parameters or {}), dict(settings or {})
        return for_a_server(*given) if self.url else given

    def long_command(self, sql: str) -> None:
        """Waits for it however long it takes, where the driver would give up on a silent connection."""

        def run(client: Client) -> None:
            with without_read_timeout(client):
                client.command(sql, settings=dict(LONG_STATEMENT))

        self.call(run)

    def create_table(self, sql: str) -> None:
        """Run a CREATE TABLE that is written for one server, with the engine that this database needs."""
        self.call(lambda client: client.command((self._replication or Replication()).adapt(sql)))

    def insert(self, table: str, lines: bytes, settings: Parameters = None, columns: Sequence[str] = ()) -> None:
        """Insert JSON lines as they are. Events go through `writer.EventWriter`, which stores each only once."""
        self._insert(table, columns, lambda: [lines], "JSONEachRow", dict(settings or {}))

    def arrow(self, sql: str) -> "pa.Table":
        import pyarrow as pa

        stream = self.call(lambda client: client.raw_query(sql, settings=_ARROW_OUTPUT, fmt="ArrowStream"))
        return pa.ipc.open_stream(stream).read_all()

    def insert_arrow(self, table: str, rows: "pa.Table") -> None:
        """Insert columns as they are, the materialized ones too."""
        self._insert(table, rows.column_names, lambda: arrow_stream(rows), "ArrowStream", _ARROW_INSERT)

    def _insert(
        self,
        table: str,
        columns: Sequence[str],
        rows: Callable[[], Iterable[bytes | memoryview]],
        format_name: str,
        settings: dict[str, Any],
    ) -> None:
        def insert(client: Client) -> None:
            if isinstance(client, HttpClient):
                client.raw_insert(table, columns or None, b"".join(rows()), settings, format_name)
                return
            target = f"INSERT INTO {table}" + (f" ({', '.join(map(quote_identifier, columns))})" if columns else "")
            try:
                with insert_from_file(self._engine.path, target, rows(), format_name, settings) as statement:
                    client.command(statement)
            except OSError as error:
                raise StoreUnavailable(f"cannot write to {self._engine.path}: {error.strerror}") from None

        self.call(insert)

    def call(self, statement: Callable[[Client], Result]) -> Result:
        """Run one statement on a borrowed connection, and again while a replica is not ready for it."""
        waits = iter(_REPLICA_WAITS_SECONDS)
        while True:
            try:
                with self.client() as client:
                    return statement(client)
            except StoreUnavailable as error:
                if error.code not in REPLICA_NOT_READY or (seconds := next(waits, None)) is None:
                    raise
                time.sleep(seconds)

    @contextmanager
    def lock(self, name: str, keys: Collection[str] | None = None, lapse_seconds: float = 0) -> Iterator[None]:
        """A lock among the processes of the data directory, and with `shared_locks` among those of every host.

        Other hosts wait only if their `keys` meet these, and for `lapse_seconds` at most, if that is given.
        """
        with (
            FileLock(self.data / f"{name}.lock"),
            self.shared_locks.hold(f"{self.database}/{name}", keys, lapse_seconds)
            if self.shared_locks
            else nullcontext(),
        ):
            yield

    @contextmanager
    def client(self) -> Iterator[Client]:
        """Borrow a connection. Driver errors become `StoreError` or `StoreUnavailable`."""
        with nullcontext(self.url) if self.url else self._engine.reach() as url:
            client = None
            try:
                client = self._borrow(url)
                yield client
            except ClickHouseError as error:
                failure = from_driver(error)
                if isinstance(error, OperationalError) and client:
                    client.close()
                    client = None
                    self._close_idle()
                raise failure from None
            finally:
                if client:
                    self._idle.append((url, client))

    def _borrow(self, url: str | None) -> Client:
        with self._connecting:
            while self._idle:
                its_url, client = self._idle.pop()
                if its_url == url:
                    return client
                client.close()  # The engine has a new owner.
            client = self._connect(url)
            try:
                if not self._migrated:
                    with self.lock("migrate"):
                        migrate(client, self.database, self._replication or Replication())
                    self._migrated = True
            except BaseException:
                client.close()
                raise
            client.database = self.database
            return client

    def _connect(self, url: str | None) -> Client:
        if not self.url:
            return connect_owner(url) if url else connect_embedded(self._engine.path)
        if self._replication is None:
            with connect_server(self.url, {}) as client:
                self._replication = read_replication(client, self.database)
        return connect_server(self.url, self._replication.settings)

    def _close_idle(self) -> None:
        with self._connecting:
            while self._idle:
                self._idle.pop()[1].close()

    def close(self) -> None:
        self.on_close.close()
        self._close_idle()
        self._engine.release()
        if self.shared_locks:
            self.shared_locks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()
