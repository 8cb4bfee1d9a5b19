"""Browsers' sessions, and the links that start one. Only a digest of each secret is stored.

No backup holds them, or restoring one would bring back sessions that have since ended.
"""

from collections.abc import Iterable
from dataclasses import fields
from datetime import datetime

import sqlalchemy as sa

from throttlewatch.state.people_records import LoginLink, Session
from throttlewatch.state.schema import Moment, Text, in_batches, metadata

table = sa.Table(
    "sessions",
    metadata,
    sa.Column("id", Text, primary_key=True),
    sa.Column("digest", Text, nullable=False, unique=True),
    *(sa.Column(name, Text, nullable=False) for name in ("name", "role", "via", "basis", "address", "ended_because")),
    *(sa.Column(f"{name}_ms", Moment, key=name, nullable=False) for name in ("created_at", "expires_at")),
    info={"transient": True},
)
_links = sa.Table(
    "login_links",
    metadata,
    sa.Column("digest", Text, primary_key=True),
    *(sa.Column(name, Text, nullable=False) for name in ("name", "role")),
    sa.Column("expires_at_ms", Moment, key="expires_at", nullable=False),
    info={"transient": True},
)
_c = table.c


def _select(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[Session]:
    query = sa.select(*(_c[field.name] for field in fields(Session))).where(*conditions)
    return [Session(*row) for row in db.execute(query.order_by(_c.created_at.desc(), _c.name))]


def everything(db: sa.Connection) -> list[Session]:
    """Newest first, with those that have ended."""
    return _select(db)


def with_digest(db: sa.Connection, digest: str) -> Session | None:
    return next(iter(_select(db, _c.digest == digest)), None)


def add(db: sa.Connection, session: Session, digest: str) -> None:
    db.execute(table.insert().values(digest=digest, **vars(session)))


def end(db: sa.Connection, session_id: str, because: str) -> None:
    db.execute(table.update().where(_c.id == session_id).values(ended_because=because))


def delete(db: sa.Connection, session_ids: Iterable[str]) -> None:
    for batch in in_batches(session_ids):
        db.execute(table.delete().where(_c.id.in_(batch)))


def prune(db: sa.Connection, expired_before: datetime) -> None:
    for each in (table, _links):
        db.execute(each.delete().where(each.c.expires_at < expired_before))


def add_link(db: sa.Connection, link: LoginLink, digest: str) -> None:
    db.execute(_links.insert().values(digest=digest, **vars(link)))


def take_link(db: sa.Connection, digest: str) -> LoginLink | None:
    """A link can be taken once."""
    c = _links.c
    row = db.execute(sa.select(c.name, c.role, c.expires_at).where(c.digest == digest)).first()
    db.execute(_links.delete().where(c.digest == digest))
    return LoginLink(*row) if row else None
