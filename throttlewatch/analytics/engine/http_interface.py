"""ClickHouse's HTTP interface, answered by the embedded engine on loopback."""

import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

from clickhouse_connect.driver.binding import quote_identifier

from throttlewatch.analytics.engine import http_protocol as protocol
from throttlewatch.analytics.engine.rows_file import insert_from_file
from throttlewatch.analytics.engine.statements import settings_list

_INSERT = re.compile(rb"(INSERT INTO [^\n]*?) FORMAT (\w+)\n")
_GIVES_ROWS = re.compile(rb"\s*(?:/\*.*?\*/\s*)?(?:SELECT|WITH|SHOW|DESC|EXISTS|EXPLAIN|CHECK|\()", re.IGNORECASE)
_FORMAT = re.compile(rb"\sFORMAT (\w+)(?: SETTINGS [^\n]*)?\s*$")
_ERROR = re.compile(r"Code: (\d+)\. (?:DB::\w+: )?(.*)", re.DOTALL)
_CANNOT_WRITE, _UNKNOWN_ERROR = 75, 1002
# ClickHouse's defaults suit a machine of its own: it would keep a thousand idle threads, each with its allocator's
# cache and three open files, and fill its caches for days with entries for parts and queries that never come again.
_SERVER_SETTINGS = {
    "max_thread_pool_free_size": 8,
    "query_condition_cache_size": 2**20,
    "compiled_expression_cache_elements_size": 256,
    "mark_cache_size": 256 * 2**20,
    "index_mark_cache_size": 64 * 2**20,
    "memory_worker_period_ms": 1000,  # Twenty readings a second are a tenth of what an idle server does.
}


@contextmanager
def _in_utc() -> Iterator[None]:
    """The engine reads TZ as it loads, and fails on a POSIX zone such as `JST-9`."""
    zone = os.environ.get("TZ")
    if zone is None:
        yield
        return
    os.environ["TZ"] = "UTC"
    try:
        yield
    finally:
        os.environ["TZ"] = zone
        time.tzset()


class HttpInterface(ThreadingHTTPServer):
    """Serves from construction until `close`. `url` holds a password that is new each time."""

    daemon_threads = False
    request_queue_size = 128

    def __init__(self, path: Path, port: int = 0, password: str | None = None, config_file: str = "") -> None:
        self._path = path
        options = _SERVER_SETTINGS | ({"config-file": config_file} if config_file else {})
        with _in_utc():
            self._keep_open = self._connect(f"?{urlencode(options, safe='/')}")
        super().__init__(("127.0.0.1", port), _Handler)
        self.password = password or secrets.token_hex(32)
        self.url = f"http://default:{self.password}@127.0.0.1:{self.server_port}"
        self._is_closing = False
        self._accepting = threading.Thread(target=self._accept, name="clickhouse-http", daemon=True)
        self._accepting.start()

    def _accept(self) -> None:
        """`serve_forever` would wake all the time to see whether it should stop."""
        while not self._is_closing:
            self.handle_request()

    def execute(self, query: protocol.HttpQuery, read_only: bool) -> bytes:
        settings = query.settings | ({"readonly": query.settings.get("readonly", "2")} if read_only else {})
        with closing(self._connect()) as connection:
            if query.database:
                connection.query(f"USE {quote_identifier(query.database)}")
            if settings:
                connection.query(f"SET {settings_list(settings)}")
            if insert := _INSERT.match(query.statement):
                rows = memoryview(query.statement)[insert.end() :]
                with insert_from_file(self._path, insert[1].decode(), [rows], insert[2].decode()) as statement:
                    connection.query(statement)
                return b""
            return bytes(connection.query(query.statement, query.default_format, params=query.parameters).bytes())

    def close(self) -> None:
        """Lets running statements finish."""
        self._is_closing = True
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", self.server_port), timeout=1).close()
        self._accepting.join(1)
        self.server_close()
        self._keep_open.close()

    def _connect(self, options: str = "") -> Any:
        import chdb

        return chdb.connect(f"{self._path}{options}")  # type: ignore[no-untyped-call]


class _Handler(BaseHTTPRequestHandler):
    server: HttpInterface
    timeout = 30

    def do_GET(self) -> None:
        if self.path in ("/", "/ping"):
            self._answer(200, {}, protocol.PING)
        else:
            self.do_POST()

    def do_POST(self) -> None:
        options, headers = urlsplit(self.path).query, {name.lower(): value for name, value in self.headers.items()}
        password = protocol.read_password(options, headers)
        if not secrets.compare_digest(password.encode(errors="replace"), self.server.password.encode()):
            self._fail(protocol.AUTHENTICATION_FAILED, "wrong password. (AUTHENTICATION_FAILED)")
            return
        if "transfer-encoding" in headers:  # Read as empty, such an insert would seem to succeed.
            self._fail(protocol.NOT_IMPLEMENTED, "a request needs a Content-Length. (NOT_IMPLEMENTED)")
            return
        length = int(headers.get("content-length", 0))
        body = self.rfile.read(length)
        if len(body) < length:  # The sender died, and half a statement may mean something else.
            return
        try:
            query = protocol.read_query(options, headers, body)
            result = self.server.execute(query, read_only=self.command == "GET")
        except ValueError as error:
            self._fail(protocol.BAD_ARGUMENTS, str(error))
        except OSError as error:
            self._fail(_CANNOT_WRITE, str(error))
        except RuntimeError as error:
            found = _ERROR.search(str(error))
            self._fail(int(found[1]) if found else _UNKNOWN_ERROR, found[2] if found else str(error))
        else:
            self._answer(200, protocol.answer_headers(query, _format_of(query)), result)

    def _fail(self, code: int, message: str) -> None:
        self._answer(*protocol.failure(code, message))

    def _answer(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        with suppress(ConnectionError):  # The caller has left.
            self.send_response(status)
            for name, value in {**headers, "Content-Length": str(len(body))}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests carry users' data, so they are not logged."""


def _format_of(query: protocol.HttpQuery) -> str | None:
    if not _GIVES_ROWS.match(query.statement):
        return None
    named = _FORMAT.search(query.statement)
    return named[1].decode() if named else query.default_format
