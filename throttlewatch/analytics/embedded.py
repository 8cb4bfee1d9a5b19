"""Shares the embedded engine, which only one process can open, among all that use a data directory.

The first process to come opens the engine and answers the others over loopback HTTP. When it exits, the next one
to connect takes its place.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from clickhouse_connect.driver.binding import format_str
from filelock import FileLock, Timeout

if TYPE_CHECKING:
    from throttlewatch.analytics.front import Front


class EmbeddedEngine:
    def __init__(self, data: Path) -> None:
        self.connection_string = str(data.resolve() / "clickhouse")
        self._address = data / "engine.url"
        self._election = FileLock(data / "election.lock")
        self._ownership = FileLock(data / "engine.lock", thread_local=False)
        self._front: Front | None = None

    def claim(self) -> str | None:
        """None if this process has the engine; otherwise the URL at which its owner answers."""
        if self._front:
            return None
        with self._election:
            try:
                self._ownership.acquire(blocking=False)
            except Timeout:
                return self._address.read_text()
            from throttlewatch.analytics.front import Front  # Loads the engine, which only its owner needs.

            self._front = Front(self.connection_string)
            with open(self._address, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(self._front.url)
            return None

    def release(self) -> None:
        if self._front:
            with self._election:
                self._front.close()
                self._front = None
                self._address.unlink(missing_ok=True)
                self._ownership.release()


@contextmanager
def rows_in_file(rows: bytes | memoryview, format_name: str) -> Iterator[str]:
    """A SELECT of these rows for the engine in this process. Unlike `FROM INFILE`, it can fill materialized columns."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(rows)
        file.flush()
        yield f"SELECT * FROM file({format_str(file.name)}, {format_name})"
