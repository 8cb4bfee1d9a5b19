"""How far a job has come, saved in the same transaction as what it did. Each job brings its own record."""

from typing import TypeVar

import msgspec
import sqlalchemy as sa

from throttlewatch.state.schema import Text, metadata

Record = TypeVar("Record", bound=msgspec.Struct)

table = sa.Table(
    "checkpoints",
    metadata,
    sa.Column("name", Text, primary_key=True),
    sa.Column("body", sa.LargeBinary, nullable=False),
)


def load(db: sa.Connection, name: str, record: type[Record]) -> Record | None:
    body = db.scalar(sa.select(table.c.body).where(table.c.name == name))
    return None if body is None else msgspec.json.decode(body, type=record)


def exist(db: sa.Connection) -> bool:
    return db.scalar(sa.select(table.c.name).limit(1)) is not None


def save(db: sa.Connection, name: str, record: msgspec.Struct) -> None:
    body = msgspec.json.encode(record)
    if not db.execute(table.update().where(table.c.name == name).values(body=body)).rowcount:
        db.execute(table.insert().values(name=name, body=body))
