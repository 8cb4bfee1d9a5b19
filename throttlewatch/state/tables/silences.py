"""Silences, in force and past."""

from collections.abc import Iterable
from datetime import datetime

import sqlalchemy as sa

from throttlewatch.state.records import Silence
from throttlewatch.state.schema import SERIAL, Json, Moment, Text, in_batches, metadata

table = sa.Table(
    "silences",
    metadata,
    sa.Column("number", SERIAL, primary_key=True),
    sa.Column("id", Text, nullable=False, unique=True),
    sa.Column("matchers", Json(dict[str, str]), nullable=False),
    sa.Column("reason", Text, nullable=False),
    sa.Column("created_by", Text, nullable=False),
    sa.Column("created_at_ms", Moment, key="created_at", nullable=False),
    sa.Column("expires_at_ms", Moment, key="expires_at", nullable=False),
)
_c = table.c


def in_force(db: sa.Connection, now: datetime) -> list[Silence]:
    """Newest first."""
    return _select(db, _c.expires_at > now)


def everything(db: sa.Connection) -> list[Silence]:
    """Newest first, with the past ones."""
    return _select(db)


def _select(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[Silence]:
    return [Silence(*row[1:]) for row in db.execute(table.select().where(*conditions).order_by(_c.number.desc()))]


def add(db: sa.Connection, silence: Silence) -> None:
    db.execute(table.insert().values(vars(silence)))


def expire(db: sa.Connection, silence_id: str, now: datetime) -> bool:
    """Whether it was in force."""
    ended = db.execute(table.update().where(_c.id == silence_id, _c.expires_at > now).values(expires_at=now))
    return bool(ended.rowcount)


def rewrite(db: sa.Connection, silence: Silence) -> None:
    db.execute(table.update().where(_c.id == silence.id).values(vars(silence)))


def delete(db: sa.Connection, silence_ids: Iterable[str]) -> None:
    for batch in in_batches(silence_ids):
        db.execute(table.delete().where(_c.id.in_(batch)))


def prune(db: sa.Connection, before: datetime) -> None:
    db.execute(table.delete().where(_c.expires_at < before))
