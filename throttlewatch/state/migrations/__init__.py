"""Numbered changes to the schema. Each file `NNNN_name.py` has `upgrade(op)`, which takes Alembic's operations.

A new database is created from the tables as they are declared; a test holds that equal to running every migration.
"""

import importlib
import pkgutil

import sqlalchemy as sa

from throttlewatch import ThrottlewatchError
from throttlewatch.state.schema import all_tables, metadata

MIGRATIONS = sorted(module.name for module in pkgutil.iter_modules(__path__))

schema_version = sa.Table("schema_version", sa.MetaData(), sa.Column("version", sa.Integer, nullable=False))


def is_current(db: sa.Connection) -> bool:
    return _version(db) == len(MIGRATIONS)


def migrate(db: sa.Connection) -> None:
    """Bring the schema up to date, inside a writing transaction."""
    version = _version(db)
    if version == len(MIGRATIONS):
        return
    if version or sa.inspect(db).has_table("told"):  # A table of 0.1.0, which kept no version.
        run(db, MIGRATIONS[version:])
    else:
        metadata.create_all(db, all_tables(), checkfirst=False)
    schema_version.create(db, checkfirst=True)
    db.execute(schema_version.delete())
    db.execute(schema_version.insert().values(version=len(MIGRATIONS)))


def run(db: sa.Connection, names: list[str]) -> None:
    from alembic.migration import MigrationContext  # Slow to load, and seldom needed.
    from alembic.operations import Operations

    for name in names:
        importlib.import_module(f"{__name__}.{name}").upgrade(Operations(MigrationContext.configure(db)))


def _version(db: sa.Connection) -> int:
    version = sa.inspect(db).has_table(schema_version.name) and db.scalar(sa.select(schema_version.c.version))
    if version and version > len(MIGRATIONS):
        raise ThrottlewatchError("the state database was written by a newer release: upgrade Throttlewatch")
    return version or 0
