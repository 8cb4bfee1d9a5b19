"""Copies the state between databases. A backup holds it as a SQLite file, wherever it came from."""

from collections import Counter
from pathlib import Path

import sqlalchemy as sa

from throttlewatch.state.database import SqliteState, StateDatabase, Transaction
from throttlewatch.state.schema import all_tables

_ROWS_AT_ONCE = 2000


def copy(source: StateDatabase, target: StateDatabase) -> Counter[str] | None:
    """Copy every table, in one transaction, and return the rows by table. None if the target has a state of its own.

    Logging in or running a query does not give it one: a table that is `merged_by` a column always takes the rows
    that it lacks.
    """
    rows: Counter[str] = Counter()
    tables = [table for table in all_tables() if not table.info.get("transient")]
    whole = [table for table in tables if "merged_by" not in table.info]
    with source.reading() as old, target.writing() as new:
        in_use = any(new.scalar(sa.select(sa.exists(table.select()))) for table in whole)
        for table in tables:
            if table not in whole:
                rows[table.name] = _merge(old, new, table)
            elif not in_use:
                for batch in old.execute(table.select()).partitions(_ROWS_AT_ONCE):
                    new.execute(table.insert(), [dict(zip(table.c.keys(), row, strict=True)) for row in batch])
                    rows[table.name] += len(batch)
                _continue_numbering(new, table)
    return None if in_use else +rows


def _merge(old: Transaction, new: Transaction, table: sa.Table) -> int:
    key, added = table.c[table.info["merged_by"]], 0
    columns = [column for column in table.c if column is not table.autoincrement_column]
    for batch in old.execute(sa.select(*columns).order_by(*table.primary_key)).partitions(_ROWS_AT_ONCE):
        offered = [dict(zip((column.key for column in columns), row, strict=True)) for row in batch]
        present = set(new.scalars(sa.select(key).where(key.in_([row[key.key] for row in offered]))))
        if missing := [row for row in offered if row[key.key] not in present]:
            new.execute(table.insert(), missing)
            added += len(missing)
    return added


def save(state: StateDatabase, path: Path) -> None:
    """Write a new SQLite file."""
    with SqliteState(path) as file:
        copy(state, file)


def _continue_numbering(db: Transaction, table: sa.Table) -> None:
    """PostgreSQL's sequences take no notice of rows that bring their own numbers."""
    if db.dialect.name == "postgresql" and (column := table.autoincrement_column) is not None:
        sequence = sa.func.pg_get_serial_sequence(table.name, column.name)
        db.execute(sa.select(sa.func.setval(sequence, sa.func.max(column))))
