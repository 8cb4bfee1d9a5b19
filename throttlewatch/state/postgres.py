"""Connections to PostgreSQL that never wait for it without end. Needs the postgres extra."""

import os
import ssl
import time
from collections.abc import Generator
from typing import Any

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


class PostgresConnection(psycopg.Connection[Any]):
    """TCP cannot tell that a server is frozen, or that a proxy passes nothing on. So each exchange has a deadline."""

    answer_seconds = ANSWER_SECONDS

    def is_writable(self) -> bool:
        """Between transactions. False too if it is broken."""
        try:
            was_autocommit, self.autocommit = self.autocommit, True
            answer = self.execute("SHOW transaction_read_only").fetchone()
            self.autocommit = was_autocommit
        except psycopg.Error:
            return False
        return answer == ("off",)

    def wait(self, gen: Generator[Any, Any, Any], *arguments: Any, **options: Any) -> Any:
        return super().wait(self._within_deadline(gen), *arguments, **options)

    def _within_deadline(self, exchange: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """The driver resumes an exchange ten times a second, with nothing `ready` if the socket is silent."""
        deadline, ready = time.monotonic() + self.answer_seconds, None
        try:
            while True:
                ready = yield exchange.send(ready)
                if not ready and time.monotonic() > deadline:
                    self.close()
                    raise psycopg.OperationalError(f"no answer in {self.answer_seconds:g} s")
        except StopIteration as end:
            return end.value


class PostgresServer:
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
        if self._options.get("sslmode", os.environ.get("PGSSLMODE")) == "verify-full" and not _has_own_roots():
            # The driver's own OpenSSL may look for the `system` roots where this system has none.
            self._options.setdefault("sslrootcert", ssl.get_default_verify_paths().cafile or "system")
        self.name = f"PostgreSQL at {self._options.get('host', 'localhost')}"

    def connect(self) -> PostgresConnection:
        """With no prepared statements, which a pooler in front of the server may not keep."""
        return PostgresConnection.connect(**self._options, prepare_threshold=None)


def _has_own_roots() -> bool:
    return "PGSSLROOTCERT" in os.environ or os.path.exists(os.path.expanduser("~/.postgresql/root.crt"))  # noqa: PTH110, PTH111
