"""The record of what people did."""

from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from typing import Any, Literal

import sqlalchemy as sa

from throttlewatch.state.people_records import Actor, AuditEntry
from throttlewatch.state.schema import SERIAL, Json, Moment, Text, in_batches, metadata

Destination = Literal["copied", "routed"]
"""An entry is copied to ClickHouse, and routed to receivers."""

table = sa.Table(
    "audit",
    metadata,
    sa.Column("number", SERIAL, primary_key=True),
    sa.Column("id", Text, nullable=False, unique=True),
    sa.Column("at_ms", Moment, key="at", nullable=False),
    *(sa.Column(name, Text, nullable=False) for name in ("actor", "role", "via", "address", "claimed_name")),
    *(sa.Column(name, Text, nullable=False) for name in ("action", "summary", "subject", "alert", "detail")),
    sa.Column("labels", Json(dict[str, str]), nullable=False),
    sa.Column("until_ms", Moment, key="until"),
    sa.Column("copied", sa.Boolean, nullable=False, default=False),
    sa.Column("routed", sa.Boolean, nullable=False, default=False),
    sa.Index("audit_by_time", "at", "number"),
    sa.Index("audit_by_action", "action", "at"),
    sa.Index("audit_by_alert", "alert"),
    sa.Index("audit_by_subject", "subject"),
    sa.Index("audit_by_copied", "copied"),
    sa.Index("audit_by_routed", "routed"),
    info={"merged_by": "id"},
)
_c = table.c
_OLDEST_FIRST, _NEWEST_FIRST = (_c.at, _c.number), (_c.at.desc(), _c.number.desc())


def _entry(row: sa.Row[Any]) -> AuditEntry:
    actor = Actor(row.actor, row.role or None, row.via, row.address, row.claimed_name)
    return AuditEntry(
        row.at, actor, row.action, row.summary, row.subject, row.alert, row.labels, row.until, row.detail, row.id
    )


_SELECT = sa.select(*(column.label(column.key) for column in _c))


def add(db: sa.Connection, entry: AuditEntry) -> None:
    """Text that is not valid Unicode, as a refused query or a file's name can be, is stored with escapes."""
    detail = entry.detail.encode(errors="backslashreplace").decode()
    db.execute(table.insert().values(entry.as_row() | {"detail": detail}))


def latest(
    db: sa.Connection,
    limit: int,
    *,
    start: datetime | None = None,
    end: datetime | None = None,
    actor: str = "",
    actions: Collection[str] = (),
    text: str = "",
    before: str = "",
) -> list[AuditEntry]:
    """Newest first. `before` is the id of the entry that the last page ended with.

    `actor` is a whole name or, if nobody has that name, a part of one. `text` is a part of anything.
    """
    is_whole = actor and db.execute(sa.select(_c.id).where(_c.actor == actor).limit(1)).first()
    names = [_c.actor, _c.claimed_name]
    others = [_c.address, _c.summary, _c.subject, _c.detail, sa.cast(_c.labels, sa.Text)]
    query = _SELECT.where(
        *([_c.at >= start] if start else []),
        *([_c.at < end] if end else []),
        *([_c.actor == actor if is_whole else _holds(names, actor)] if actor else []),
        *([_holds(names + others, text)] if text else []),
        *([_c.action.in_(actions)] if actions else []),
    )
    if before:
        if not (last := db.execute(sa.select(_c.at, _c.number).where(_c.id == before)).first()):
            return []
        query = query.where(_c.at <= last[0], (_c.at < last[0]) | (_c.number < last[1]))
    return list(map(_entry, db.execute(query.order_by(*_NEWEST_FIRST).limit(limit))))


def _holds(columns: Iterable[sa.ColumnElement[Any]], text: str) -> sa.ColumnElement[bool]:
    return sa.or_(*(column.icontains(text.strip(), autoescape=True) for column in columns))


def with_ids(db: sa.Connection, ids: Iterable[str]) -> list[AuditEntry]:
    return _among(db, _c.id, ids)


def of_alerts(db: sa.Connection, alert_ids: Iterable[str]) -> list[AuditEntry]:
    """Oldest first for each alert."""
    return _among(db, _c.alert, alert_ids)


def of_subjects(db: sa.Connection, subjects: Iterable[str]) -> list[AuditEntry]:
    """Oldest first for each subject."""
    return _among(db, _c.subject, subjects)


def _among(db: sa.Connection, column: sa.Column[Any], values: Iterable[str]) -> list[AuditEntry]:
    queries = (_SELECT.where(column.in_(batch)).order_by(*_OLDEST_FIRST) for batch in in_batches(values))
    return [_entry(row) for query in queries for row in db.execute(query)]


def in_effect(db: sa.Connection, start: datetime, end: datetime) -> list[AuditEntry]:
    """The changes that were made in this time, or made earlier and meant to last into it."""
    during = _SELECT.where(_c.subject != "", _c.at <= end, sa.func.coalesce(_c.until, _c.at) >= start)
    return list(map(_entry, db.execute(during.order_by(*_OLDEST_FIRST))))


def everything(db: sa.Connection) -> Iterator[AuditEntry]:
    return map(_entry, db.execute(_SELECT.execution_options(yield_per=1000)))


def not_yet(db: sa.Connection, destination: Destination, limit: int) -> list[AuditEntry]:
    """Oldest first."""
    return list(map(_entry, db.execute(_SELECT.where(_c[destination] == sa.false()).order_by(_c.number).limit(limit))))


def mark(db: sa.Connection, destination: Destination, entries: Iterable[AuditEntry], done: bool = True) -> None:
    for batch in in_batches(entry.id for entry in entries):
        db.execute(table.update().where(_c.id.in_(batch)).values({destination: done}))


def rewrite(db: sa.Connection, entry: AuditEntry) -> None:
    """For erasure alone."""
    db.execute(table.update().where(_c.id == entry.id).values(entry.as_row()))


def prune(db: sa.Connection, before: datetime) -> None:
    db.execute(table.delete().where(_c.at < before))
