"""The part of ClickHouse's HTTP interface that our client uses, answered by the embedded engine on loopback."""

import base64
import os
import re
import secrets
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from clickhouse_connect.driver.binding import format_str, quote_identifier

from throttlewatch.analytics.engine.rows_file import rows_in_file

_INSERT = re.compile(rb"(INSERT INTO [^\n]*?) FORMAT (\w+)\n")
_TRANSPORT_OPTIONS = {
    "client_protocol_version",
    "enable_http_compression",
    "http_headers_progress_interval_ms",
    "query_id",
    "send_progress_in_http_headers",
    "wait_end_of_query",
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

    def __init__(self, connection_string: str, port: int = 0, password: str | None = None) -> None:
        self._connection_string = connection_string
        with _in_utc():
            self._keep_open = self._connect()
        super().__init__(("127.0.0.1", port), _Handler)
        password = password or secrets.token_hex(32)
        self.authorization = b"Basic " + base64.b64encode(f"default:{password}".encode())
        self.url = f"http://default:{password}@127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), name="clickhouse-http", daemon=True).start()

    def execute(self, body: bytes, options: dict[str, str]) -> bytes:
        if query := options.pop("query", None):
            body = query.encode() + b"\n" + body
        parameters = {name[6:]: options.pop(name) for name in list(options) if name.startswith("param_")}
        with closing(self._connect()) as connection:
            if database := options.pop("database", None):
                connection.query(f"USE {quote_identifier(database)}")
            if names := sorted(options.keys() - _TRANSPORT_OPTIONS):
                connection.query("SET " + ", ".join(f"{name} = {format_str(options[name])}" for name in names))
            insert = _INSERT.match(body)
            if not insert:
                return bytes(connection.query(body, "TabSeparated", params=parameters).bytes())
            if insert[2] == b"ArrowStream":
                with rows_in_file(memoryview(body)[insert.end() :], "ArrowStream") as select:
                    connection.query(f"{insert[1].decode()} {select}")
                return b""
            with tempfile.NamedTemporaryFile() as rows:
                rows.write(memoryview(body)[insert.end() :])
                rows.flush()
                connection.query(
                    f"{insert[1].decode()} FROM INFILE {format_str(rows.name)} FORMAT {insert[2].decode()}"
                )
            return b""

    def close(self) -> None:
        """Lets running statements finish."""
        self.shutdown()
        self.server_close()
        self._keep_open.close()

    def _connect(self) -> Any:
        import chdb

        return chdb.connect(self._connection_string)  # type: ignore[no-untyped-call]


class _Handler(BaseHTTPRequestHandler):
    server: HttpInterface
    timeout = 30

    def do_POST(self) -> None:
        if not secrets.compare_digest(self.headers.get("Authorization", "").encode(), self.server.authorization):
            self._answer(403, b"Code: 516. DB::Exception: wrong password. (AUTHENTICATION_FAILED)")
            return
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:  # The sender died, and half a statement may mean something else.
            return
        options = dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))
        try:
            self._answer(200, self.server.execute(body, options))
        except RuntimeError as error:
            self._answer(500, str(error).encode(errors="replace"))

    def _answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        if status != 200 and (code := re.search(rb"Code: (\d+)", body)):
            self.send_header("X-ClickHouse-Exception-Code", code[1].decode())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests carry users' data, so they are not logged."""
