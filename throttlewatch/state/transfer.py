"""Copies the state between databases. A backup holds it as a SQLite file, wherever it came from."""

from collections import Counter
from pathlib import Path

import sqlalchemy as sa

from throttlewatch.state.database import SqliteState, StateDatabase, Transaction
from throttlewatch.state.schema import all_tables

_ROWS_AT_ONCE = 2000


def copy(source: StateDatabase, target: StateDatabase) -> Counter[str] | None:
    """Copy every table, in one transaction, and return the rows by table. None if the target has rows already."""
    rows: Counter[str] = Counter()
    tables = [table for table in all_tables() if not table.info.get("transient")]
    with source.reading() as old, target.writing() as new:
        if any(new.scalar(sa.select(sa.exists(table.select()))) for table in tables):
            return None
        for table in tables:
            for batch in old.execute(table.select()).partitions(_ROWS_AT_ONCE):
                new.execute(table.insert(), [dict(zip(table.c.keys(), row, strict=True)) for row in batch])
                rows[table.name] += len(batch)
            _continue_numbering(new, table)
    return rows


def save(state: StateDatabase, path: Path) -> None:
    """Write a new SQLite file."""
    with SqliteState(path) as file:
        copy(state, file)


def load(path: Path, state: StateDatabase) -> bool:
    """Whether the file's rows were taken. The file is migrated first, so it may be from any earlier release."""
    with SqliteState(path) as file:
        return bool(copy(file, state))


def _continue_numbering(db: Transaction, table: sa.Table) -> None:
    """PostgreSQL's sequences take no notice of rows that bring their own numbers."""
    if db.dialect.name == "postgresql" and (column := table.autoincrement_column) is not None:
        sequence = sa.func.pg_get_serial_sequence(table.name, column.name)
        db.execute(sa.select(sa.func.setval(sequence, sa.func.max(column))))
