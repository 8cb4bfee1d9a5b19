"""One attempt to hand a batch to its destination. Constructors only check the address; `deliver` blocks."""

import http.client
import io
import os
import socket
import ssl
from contextlib import suppress
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote, urlsplit

import msgspec

from throttlewatch import deadlines
from throttlewatch.events.delivery.kafka_url import KafkaUrl
from throttlewatch.events.delivery.spool import SpooledBatch
from throttlewatch.workarounds import keep_kafka_producer_open_at_exit

RECORD_BYTES = 700_000
"""With the line that crosses this mark, a record stays under a broker's default limit of 1 MB."""

ONE_SERVICE_SUFFIX = "_scoped"
"""Ends a token for one service."""
_EVENTS_PATH = "/api/events"
_Request = tuple[str, str, bytes | None, dict[str, str]]


class Transport(Protocol):
    name: str
    """The destination, without credentials."""

    def deliver(self, batch: SpooledBatch) -> None:
        """Return once the destination has the batch for good. Any exception means that it must be sent again."""

    def close(self) -> None:
        """Let go of the connection. The next delivery opens another."""


class ServerConnection:
    """A connection to a Throttlewatch server, with the ingest token, that is kept open.

    `timeout_seconds` is for a whole question and its answer.
    """

    def __init__(self, url: str, timeout_seconds: float, connect_seconds: float = inf) -> None:
        parts, self._connect_seconds = urlsplit(url), connect_seconds
        if parts.username is not None:
            raise ValueError("the URL takes no user or password: set THROTTLEWATCH_INGEST_TOKEN")
        if not parts.hostname or parts.port == 0 or parts.query or not url.isascii() or " " in url:
            raise ValueError("expected a URL such as http://127.0.0.1:8429")
        self._root = parts.path.rstrip("/").removesuffix(_EVENTS_PATH)
        self.base_url = f"{parts.scheme}://{parts.netloc}{self._root}"
        self._headers = {}
        if token := os.environ.get("THROTTLEWATCH_INGEST_TOKEN", "").strip():
            if not (token.isascii() and token.isprintable()):
                raise ValueError("THROTTLEWATCH_INGEST_TOKEN holds characters that no token has")
            self._headers["Authorization"] = f"Bearer {token}"
        self._new_connection = (
            partial(http.client.HTTPSConnection, parts.netloc, context=ssl.create_default_context())
            if parts.scheme == "https"
            else partial(http.client.HTTPConnection, parts.netloc)
        )
        self.renew(timeout_seconds)

    def renew(self, timeout_seconds: float) -> None:
        """Go on with a new connection, and leave the old one as it is."""
        self.connection = self._new_connection(timeout=min(timeout_seconds, self._connect_seconds))
        self._timeout_seconds, self._interrupted = timeout_seconds, False

    def interrupt(self) -> None:
        """Make the question that is under way on another thread fail, and every other until `renew`."""
        self._interrupted = True
        with suppress(OSError, AttributeError):
            self.connection.sock.shutdown(socket.SHUT_RDWR)

    def ask(self, method: str, path: str, body: bytes | None = None, headers: dict[str, str] | None = None) -> bytes:
        """The body of a 2xx answer. Any other raises `OSError`."""
        request = method, self._root + path, body, self._headers | (headers or {})
        try:
            response, content = deadlines.within(self._timeout_seconds, partial(self._ask, self.connection, request))
        except TimeoutError:
            self.connection = self._new_connection(timeout=self.connection.timeout)  # The old one's thread may live on.
            raise
        if response.status in (401, 403):
            raise OSError(f"it answered {response.status}: set THROTTLEWATCH_INGEST_TOKEN to a token for this service")
        if not 200 <= response.status < 300:
            raise OSError(f"it answered {response.status} {response.reason}")
        return content

    def _ask(self, connection: http.client.HTTPConnection, request: _Request) -> tuple[http.client.HTTPResponse, bytes]:
        if connection.sock:
            with suppress(OSError):  # The server may have closed a connection that was idle.
                return self._exchange(connection, request)
        return self._exchange(connection, request)

    def _exchange(
        self, connection: http.client.HTTPConnection, request: _Request
    ) -> tuple[http.client.HTTPResponse, bytes]:
        try:
            if not connection.sock and connection is self.connection and not self._interrupted:
                connection.connect()
                connection.sock.settimeout(self._timeout_seconds)
            if self._interrupted or not connection.sock:
                raise ConnectionAbortedError
            deadlines.watch(connection.sock)
            connection.request(*request)
            response = connection.getresponse()
            return response, response.read()
        except BaseException:
            connection.close()
            raise

    def close(self) -> None:
        self.connection.close()


class HttpTransport:
    def __init__(self, url: str) -> None:
        self._server = ServerConnection(url, timeout_seconds=30)
        self.name = self._server.base_url + _EVENTS_PATH
        self.is_for_one_service = os.environ.get("THROTTLEWATCH_INGEST_TOKEN", "").strip().endswith(ONE_SERVICE_SUFFIX)

    def deliver(self, batch: SpooledBatch) -> None:
        headers = {"Content-Type": "application/x-ndjson", "Content-Encoding": "zstd"}
        self._server.ask("POST", _EVENTS_PATH, batch.compressed, headers)

    def close(self) -> None:
        self._server.close()


class KafkaTransport:
    def __init__(self, url: str) -> None:
        self._url = KafkaUrl.parse(url)
        self.name = str(self._url)
        self._producer: Any = None

    def deliver(self, batch: SpooledBatch) -> None:
        from kafka.errors import UnsupportedCompressionTypeError, UnsupportedForMessageFormatError

        try:
            self._produce(batch)
        except (UnsupportedCompressionTypeError, UnsupportedForMessageFormatError, ValueError) as error:
            # kafka-python itself raises the last, for a broker older than 2.1.
            if self._url.compression == "none" or (isinstance(error, ValueError) and "Zstd" not in str(error)):
                raise
            others = "`compression=gzip` or " * (self._url.compression == "zstd") + "`compression=none`"
            raise OSError(f"the broker refuses {self._url.compression}: add {others} to the URL") from None

    def _produce(self, batch: SpooledBatch) -> None:
        if self._producer is None:
            self._producer = self._connect()
        lines = io.BytesIO(batch.lines)
        key = msgspec.json.decode(lines.readline())["source"].encode()
        lines.seek(0)
        while record := lines.read(RECORD_BYTES) + lines.readline():
            # One at a time, so that a record which fails is never overtaken.
            self._producer.send(self._url.topic, record, key).get(timeout=20)

    def _connect(self) -> Any:
        from kafka import KafkaProducer

        producer = self._url.connect(
            KafkaProducer,
            acks="all",
            metrics_enabled=False,
            compression_type=None if self._url.compression == "none" else self._url.compression,
            enable_idempotence=False,
            retries=0,
            max_block_ms=5000,
            request_timeout_ms=15_000,
            delivery_timeout_ms=16_000,  # Before `deliver` gives up: with a record under way, it cannot be closed.
        )
        keep_kafka_producer_open_at_exit(producer)
        return producer

    def close(self) -> None:
        from kafka.errors import KafkaError

        producer, self._producer = self._producer, None
        if producer:
            with suppress(KafkaError):
                producer.close(timeout=0)


class FileTransport:
    """Appends plain lines. The file is opened for each batch, so it can be rotated by renaming."""

    def __init__(self, path: str) -> None:
        if not path.strip() or "\0" in path:
            raise ValueError("expected http://host:port, kafka://host:port/topic or a file's path")
        try:
            self._path = Path(path).expanduser().absolute()
        except RuntimeError:
            raise ValueError(f"{path} starts with a home directory that is not known") from None
        if self._path.is_dir():
            raise ValueError(f"{self._path} is a directory")
        self.name = str(self._path)
        self._line_break = b""

    def deliver(self, batch: SpooledBatch) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            # A write that fails halfway leaves part of a line, which must not spoil the next one.
            lines, self._line_break = self._line_break + batch.lines, b"\n"
            file.write(lines)
        self._line_break = b""

    def close(self) -> None:
        pass


def transport_for(destination: str) -> Transport:
    scheme, is_url, rest = destination.partition("://")
    if not is_url:
        if scheme.rpartition(":")[2].isdigit() and ":" in scheme:
            raise ValueError(f"an address needs its scheme: http://{destination} or kafka://{destination}")
        return FileTransport(destination)
    match scheme.lower():
        case "http" | "https":
            return HttpTransport(destination)
        case "kafka":
            return KafkaTransport(destination)
        case "file":
            return FileTransport(unquote(rest))
    raise ValueError(f"unknown scheme `{scheme}`: expected http://, https://, kafka:// or a file's path")
