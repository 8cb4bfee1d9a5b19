"""Hands rows to the engine in this process, through a file.

chDB's own ways do not serve: rows after a statement end at an empty line, and `send_insert` hides a failed write.
"""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from clickhouse_connect.driver.binding import format_str

from throttlewatch.analytics.engine.statements import settings_list

if TYPE_CHECKING:
    import pyarrow as pa

_ROWS_IN_A_MESSAGE = 32_768  # Smaller ones are slower to read, and larger ones need memory that is not yet mapped.


def arrow_stream(rows: "pa.Table") -> Iterator[memoryview]:
    """Arrow's IPC stream, a message at a time. No column may be dictionary-encoded."""
    yield memoryview(rows.schema.serialize())
    for start in range(0, len(rows), _ROWS_IN_A_MESSAGE):
        for batch in rows.slice(start, _ROWS_IN_A_MESSAGE).combine_chunks().to_batches():
            yield memoryview(batch.serialize())


@contextmanager
def insert_from_file(
    engine: Path,
    insert: str,
    rows: Iterable[bytes | memoryview],
    format_name: str,
    settings: Mapping[str, object] | None = None,
) -> Iterator[str]:
    """`insert`, which ends before its FORMAT, completed so that it reads these rows.

    The file is in the engine's directory, so storing needs no other disk.
    """
    clause = f"SETTINGS {settings_list(settings)}" if settings else ""
    (engine / "tmp").mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=engine / "tmp") as file:
        file.writelines(rows)
        file.flush()
        if format_name == "ArrowStream":  # Unlike FROM INFILE, a SELECT can fill materialized columns.
            yield f"{insert} {clause} SELECT * FROM file({format_str(file.name)}, {format_name})"
        else:
            yield f"{insert} FROM INFILE {format_str(file.name)} {clause} FORMAT {format_name}"


def remove_rows_files(engine: Path) -> None:
    """Those that a crash left. Only for the engine's owner, before it opens the engine."""
    for file in engine.glob("tmp/tmp*"):
        if file.is_file():
            file.unlink()
