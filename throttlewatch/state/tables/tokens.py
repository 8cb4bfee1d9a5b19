"""Named tokens. Only a digest of each secret is stored."""

from dataclasses import fields
from datetime import datetime

import sqlalchemy as sa

from throttlewatch.state.people_records import NamedToken
from throttlewatch.state.schema import Moment, Text, metadata

table = sa.Table(
    "tokens",
    metadata,
    sa.Column("id", Text, primary_key=True),
    sa.Column("digest", Text, nullable=False, unique=True),
    *(sa.Column(name, Text, nullable=False) for name in ("name", "role", "created_by")),
    sa.Column("created_at_ms", Moment, key="created_at", nullable=False),
    *(sa.Column(f"{name}_ms", Moment, key=name) for name in ("expires_at", "last_used_at", "revoked_at")),
    sa.Column("service", Text, nullable=False, server_default=""),
    info={"merged_by": "id"},
)
_c = table.c


def _select(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[NamedToken]:
    query = sa.select(*(_c[field.name] for field in fields(NamedToken))).where(*conditions)
    return [NamedToken(*row) for row in db.execute(query.order_by(_c.created_at.desc(), _c.name))]


def everything(db: sa.Connection) -> list[NamedToken]:
    """Newest first, with those that no longer work."""
    return _select(db)


def get(db: sa.Connection, token_id: str) -> NamedToken | None:
    return next(iter(_select(db, _c.id == token_id)), None)


def with_digest(db: sa.Connection, digest: str) -> NamedToken | None:
    return next(iter(_select(db, _c.digest == digest)), None)


def add(db: sa.Connection, token: NamedToken, digest: str) -> None:
    db.execute(table.insert().values(digest=digest, **vars(token)))


def update(db: sa.Connection, token_id: str, **values: datetime | str) -> None:
    db.execute(table.update().where(_c.id == token_id).values(values))


def delete(db: sa.Connection, token_id: str) -> None:
    db.execute(table.delete().where(_c.id == token_id))
