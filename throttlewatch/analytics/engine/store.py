"""The connection to ClickHouse, embedded or a server, behind one interface."""

import logging
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

import clickhouse_connect
from clickhouse_connect.driver import Client
from clickhouse_connect.driver.binding import quote_identifier
from clickhouse_connect.driver.exceptions import ClickHouseError, OperationalError
from clickhouse_connect.driver.httpclient import HttpClient
from filelock import FileLock

from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.engine.counters import WriteCounters
from throttlewatch.analytics.engine.embedded import EmbeddedEngine
from throttlewatch.analytics.engine.migrate import migrate
from throttlewatch.analytics.engine.rows_file import rows_in_file

if TYPE_CHECKING:
    import pyarrow as pa

# The driver logs the failures that it raises, and with no handler Python would print them.
logging.getLogger("clickhouse_connect").addHandler(logging.NullHandler())

DATABASE = "throttlewatch"
Parameters = Mapping[str, Any] | None

# Refusals that say nothing about the statement: full disk, too many parts or queries, read-only replica, lost keeper.
_UNAVAILABLE_CODES = {74, 75, 76, 94, 202, 203, 209, 210, 225, 236, 242, 243, 252, 285, 319, 425, 745, 999}
_ARROW_OUTPUT = {"output_format_arrow_string_as_string": 1, "output_format_arrow_compression_method": "none"}
_ARROW_INSERT = {"async_insert": 0, "insert_allow_materialized_columns": 1, "max_partitions_per_insert_block": 0}
_ARROW_INSERT_CLAUSE = ", ".join(f"{name} = {value}" for name, value in _ARROW_INSERT.items())


class StoreError(ThrottlewatchError):
    """ClickHouse refused a statement. `code` is its error code."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class StoreUnavailable(StoreError):
    """ClickHouse is away or overloaded; the same statement may work later."""


class ConnectionLost(StoreUnavailable):
    """No answer came, so the statement may have run, or may still."""


class EventStore:
    """Thread-safe, and usable from several processes at once. It connects, and migrates, at first use.

    With no `url` the engine is embedded under `data`. Statements take `{name:Type}` parameters; times are UTC.
    """

    def __init__(self, data: Path, url: str | None = None) -> None:
        self.data = data
        self.url = url
        self.database = (urlsplit(url).path.strip("/") if url else "") or DATABASE
        try:
            data.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=data).close()
        except OSError as error:
            raise ThrottlewatchError(f"cannot use the data directory {data}: {error.strerror}") from None
        self.counters = WriteCounters()
        self._engine = EmbeddedEngine(data)
        self._idle: list[tuple[str | None, Client]] = []
        self._migrated = False
        self._connecting = threading.Lock()

    def query(self, sql: str, parameters: Parameters = None, settings: Parameters = None) -> list[tuple[Any, ...]]:
        with self.client() as client:
            result = client.query(sql, parameters=dict(parameters or {}), settings=dict(settings or {}))
            return result.result_rows  # type: ignore[return-value]

    def records(self, sql: str, parameters: Parameters = None, settings: Parameters = None) -> list[dict[str, Any]]:
        with self.client() as client:
            result = client.query(sql, parameters=dict(parameters or {}), settings=dict(settings or {}))
            return list(result.named_results())

    def value(self, sql: str, parameters: Parameters = None) -> Any:
        """The first column of the first row."""
        return self.query(sql, parameters)[0][0]

    def command(self, sql: str, parameters: Parameters = None, settings: Parameters = None) -> None:
        with self.client() as client:
            client.command(sql, parameters=dict(parameters or {}), settings=dict(settings or {}))

    def insert(self, table: str, lines: bytes, settings: Parameters = None, columns: Sequence[str] = ()) -> None:
        """Insert JSON lines as they are. Events go through `writer.EventWriter`, which stores each only once."""
        with self.client() as client:
            client.raw_insert(table, columns or None, lines, settings=dict(settings or {}), fmt="JSONEachRow")

    def arrow(self, sql: str) -> "pa.Table":
        import pyarrow as pa

        with self.client() as client:
            return pa.ipc.open_stream(client.raw_query(sql, settings=_ARROW_OUTPUT, fmt="ArrowStream")).read_all()

    def insert_arrow(self, table: str, rows: "pa.Table") -> None:
        """Insert columns as they are, the materialized ones too."""
        import pyarrow as pa

        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, rows.schema) as writer:
            writer.write_table(rows.combine_chunks())
        with self.client() as client:
            if isinstance(client, HttpClient):
                client.raw_insert(table, rows.column_names, bytes(stream.getvalue()), _ARROW_INSERT, "ArrowStream")
                return
            target = f"INSERT INTO {table} ({', '.join(map(quote_identifier, rows.column_names))})"
            with rows_in_file(stream.getvalue(), "ArrowStream") as select:
                client.command(f"{target} SETTINGS {_ARROW_INSERT_CLAUSE} {select}")

    def lock(self, name: str) -> FileLock:
        """A lock among the threads and processes that share the data directory."""
        return FileLock(self.data / f"{name}.lock")

    @contextmanager
    def client(self) -> Iterator[Client]:
        """Borrow a connection. Driver errors become `StoreError` or `StoreUnavailable`."""
        with nullcontext(self.url) if self.url else self._engine.reach() as url:
            client = None
            try:
                client = self._borrow(url)
                yield client
            except ClickHouseError as error:
                failure = _explain(error)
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
                        migrate(client, self.database)
                    self._migrated = True
            except BaseException:
                client.close()
                raise
            client.database = self.database
            return client

    def _connect(self, url: str | None) -> Client:
        options: dict[str, Any] = {"tz_mode": "aware", "settings": {"session_timezone": "UTC"}}
        if url is None:
            return clickhouse_connect.get_client(interface="chdb", path=self._engine.connection_string, **options)
        return clickhouse_connect.get_client(
            dsn=urlsplit(url)._replace(path="").geturl(),
            autogenerate_session_id=False,
            connect_timeout=5,
            **options,
        )

    def _close_idle(self) -> None:
        with self._connecting:
            while self._idle:
                self._idle.pop()[1].close()

    def close(self) -> None:
        self._close_idle()
        self._engine.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()


def _explain(error: ClickHouseError) -> StoreError:
    code: int | None = getattr(error, "code", None)
    text = re.sub(r"^.*?DB::Exception: | \(version \d.*$| \(for url .*$", "", str(error), flags=re.DOTALL).strip()
    if isinstance(error, OperationalError) and code is None:
        text = re.sub(r"Max retries exceeded with url: \S+ ", "", text)  # The URL holds the statement's parameters.
        return ConnectionLost(f"ClickHouse is unavailable: {text}")
    if isinstance(error, OperationalError) or code in _UNAVAILABLE_CODES:
        return StoreUnavailable(f"ClickHouse is unavailable: {text}", code)
    return StoreError(text, code)
