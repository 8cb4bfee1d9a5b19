"""Connections to PostgreSQL that never wait for it without end. Needs the postgres extra."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import psycopg

from throttlewatch import ThrottlewatchError

ANSWER_SECONDS = 20.0
_DEFAULTS: dict[str, Any] = {  # A host that has vanished is given up on within about ten seconds.
    "application_name": "throttlewatch",
    "connect_timeout": 3,
    "keepalives_idle": 4,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
}


class Connection(psycopg.Connection[Any]):
    """TCP cannot tell that a server is frozen, or that a proxy passes nothing on. So each call has a deadline."""

    answer_seconds = ANSWER_SECONDS

    @contextmanager
    def awaiting_answer(self) -> Iterator[None]:
        timed_out = threading.Event()

        def hang_up() -> None:
            timed_out.set()
            with suppress(OSError):
                own_socket.shutdown(socket.SHUT_RDWR)

        with socket.socket(fileno=os.dup(self.fileno())) as own_socket:
            timer = threading.Timer(self.answer_seconds, hang_up)
            timer.daemon = True
            timer.start()
            try:
                yield
            except psycopg.OperationalError:
                if timed_out.is_set():
                    raise psycopg.OperationalError(f"no answer in {self.answer_seconds:g} s") from None
                raise
            finally:
                timer.cancel()
                timer.join()

    def commit(self) -> None:
        with self.awaiting_answer():
            super().commit()

    def rollback(self) -> None:
        with self.awaiting_answer():
            super().rollback()


class _Cursor(psycopg.Cursor[Any]):
    def execute(self, *arguments: Any, **options: Any) -> Self:
        assert isinstance(self.connection, Connection)
        with self.connection.awaiting_answer():
            return super().execute(*arguments, **options)

    def executemany(self, *arguments: Any, **options: Any) -> None:
        assert isinstance(self.connection, Connection)
        with self.connection.awaiting_answer():
            super().executemany(*arguments, **options)


class Server:
    """`url` goes to libpq as it is, so it may name several hosts and any of libpq's options."""

    def __init__(self, url: str) -> None:
        try:
            self._options: dict[str, Any] = {**_DEFAULTS, **psycopg.conninfo.conninfo_to_dict(url)}
            if "@" in self._options.get("host", "") or not self._options.get("port", "0").replace(",", "0").isdigit():
                raise psycopg.Error  # Part of a password was taken for the address.
        except psycopg.Error:  # Its message may quote the password.
            raise ThrottlewatchError(
                "state: not a URL that PostgreSQL's client accepts; percent-encode the password, and check the options"
            ) from None
        if "," in self._options.get("host", ""):
            self._options.setdefault("target_session_attrs", "read-write")
        self.name = f"PostgreSQL at {self._options.get('host', 'localhost')}"

    def connect(self) -> Connection:
        """With no prepared statements, which a pooler in front of the server may not keep."""
        return Connection.connect(**self._options, prepare_threshold=None, cursor_factory=_Cursor)
