"""Locks among all the hosts that share a PostgreSQL state, for work in ClickHouse, which has none of its own."""

import hashlib
import logging
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import psycopg

from throttlewatch.state.postgres import PostgresConnection, PostgresServer

MOST_KEYS = 100
"""With more than this, all keys are locked as one, since PostgreSQL's table of locks is small."""
ANSWER_SECONDS = 3.0
RETRY_AFTER_SECONDS = 15.0

log = logging.getLogger(__name__)


class SharedLocks:
    """Thread-safe. While PostgreSQL is unavailable nothing is locked, since storing events matters more."""

    def __init__(self, server: PostgresServer) -> None:
        self._server = server
        self._idle: list[PostgresConnection] = []
        self._unavailable_until_seconds = 0.0  # On the monotonic clock.

    @contextmanager
    def hold(self, name: str, keys: Collection[str] | None = None, lapse_seconds: float = 0) -> Iterator[None]:
        """Wait for the lock, or with `keys` for just those parts of it.

        It ends with the block or the process; and after `lapse_seconds`, if given, so that a paused holder lets go.
        """
        if keys is None or len(keys) > MOST_KEYS:
            calls = [f"pg_advisory_xact_lock({_number(name)})"]
        else:  # In one order everywhere, so that no two holders wait for each other.
            calls = [f"pg_advisory_xact_lock_shared({_number(name)})"]
            calls += [f"pg_advisory_xact_lock({_number(f'{name}/{key}')})" for key in sorted(keys)]
        connection = self._acquire(
            f"""SHOW transaction_read_only; SET LOCAL lock_timeout = '1s';
                SET LOCAL tcp_keepalives_idle = 10; SET LOCAL tcp_keepalives_interval = 2;
                SET LOCAL idle_in_transaction_session_timeout = {round(lapse_seconds * 1000)};
                SELECT {", ".join(calls)}"""
        )
        try:
            yield
        finally:
            if connection:
                self._release(connection)

    def _acquire(self, statement: str) -> PostgresConnection | None:
        while time.monotonic() >= self._unavailable_until_seconds:
            connection = reused = None
            with suppress(IndexError):
                connection = reused = self._idle.pop()
            asked_at_seconds = time.monotonic()
            try:
                connection = connection or self._server.connect()
                connection.answer_seconds = ANSWER_SECONDS
                if connection.execute(statement.encode()).fetchone() != ("off",):  # Other hosts lock on the primary.
                    raise psycopg.OperationalError("it is read-only")
                return connection
            except psycopg.errors.LockNotAvailable:  # Waiting in short spells tells a busy lock from a silent server.
                assert connection
                self._release(connection)
            except psycopg.Error as error:
                if connection:
                    connection.close()
                self.close()
                if not reused or time.monotonic() - asked_at_seconds >= ANSWER_SECONDS:
                    cause = str(error).partition("\n")[0]
                    log.warning("going on without the locks of %s: %s", self._server.name, cause)
                    self._unavailable_until_seconds = time.monotonic() + RETRY_AFTER_SECONDS
        return None

    def _release(self, connection: PostgresConnection) -> None:
        try:
            connection.rollback()
            self._idle.append(connection)
        except psycopg.Error:
            connection.close()

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


def _number(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(errors="replace"), digest_size=7).digest())
