"""The record of what people did."""

from collections.abc import Iterable
from datetime import datetime

import sqlalchemy as sa

from throttlewatch.state.records import Action
from throttlewatch.state.schema import SERIAL, Moment, Text, in_batches, metadata

table = sa.Table(
    "actions",
    metadata,
    sa.Column("number", SERIAL, primary_key=True),
    sa.Column("at_ms", Moment, key="at", nullable=False),
    sa.Column("actor", Text, key="by", nullable=False),
    sa.Column("action", Text, nullable=False),
    sa.Column("subject", Text, nullable=False),
    sa.Column("detail", Text, nullable=False),
)
_c = table.c


def latest(db: sa.Connection, limit: int) -> list[Action]:
    """Newest first."""
    return [Action(*row[1:]) for row in db.execute(table.select().order_by(_c.number.desc()).limit(limit))]


def add(db: sa.Connection, action: Action) -> None:
    db.execute(table.insert().values(vars(action)))


def erase_details(db: sa.Connection, subjects: Iterable[str]) -> None:
    for batch in in_batches(subjects):
        db.execute(table.update().where(_c.subject.in_(batch)).values(detail="(erased)"))


def prune(db: sa.Connection, before: datetime) -> None:
    db.execute(table.delete().where(_c.at < before))
