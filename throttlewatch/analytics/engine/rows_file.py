"""Hands rows to the engine in this process, through a temporary file."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from clickhouse_connect.driver.binding import format_str


@contextmanager
def rows_in_file(rows: bytes | memoryview, format_name: str) -> Iterator[str]:
    """A SELECT of these rows for the engine in this process. Unlike `FROM INFILE`, it can fill materialized columns."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(rows)
        file.flush()
        yield f"SELECT * FROM file({format_str(file.name)}, {format_name})"
