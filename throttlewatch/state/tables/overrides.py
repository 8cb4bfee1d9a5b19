"""Overrides, the numbered changes by which limiters follow them, and how far each limiter has come."""

import secrets
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from throttlewatch.state.override_records import Follower, Override
from throttlewatch.state.schema import Json, Moment, Text, in_batches, metadata
from throttlewatch.text import fold

table = sa.Table(
    "overrides",
    metadata,
    sa.Column("id", Text, primary_key=True),
    *(sa.Column(name, Text, nullable=False) for name in ("action", "client", "ip", "target", "service", "policy")),
    sa.Column("new_limit", Text, key="limit", nullable=False),
    *(sa.Column(name, Text, nullable=False) for name in ("reason", "created_by")),
    sa.Column("created_at_ms", Moment, key="created_at", nullable=False),
    sa.Column("expires_at_ms", Moment, key="expires_at", nullable=False),
    *(sa.Column(name, Text, nullable=False) for name in ("alert", "rule", "ended_by")),
    sa.Column("reset_keys", Json(tuple[tuple[str, str], ...]), key="keys", nullable=False),
    sa.Column("change", sa.BigInteger, nullable=False),
    sa.Index("overrides_by_expiry", "expires_at"),
    sa.Index("overrides_by_subject", "ip", "client", "target"),
)
changes = sa.Table(
    "override_changes",
    metadata,
    sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("nonce", Text, nullable=False),  # Tells a restored or new database's numbers from the old one's.
    sa.Column("override", Text, nullable=False),
    sa.Column("at_ms", Moment, key="at", nullable=False),
)
followers = sa.Table(
    "override_followers",
    metadata,
    sa.Column("source", Text, primary_key=True),
    *(sa.Column(name, Text, nullable=False) for name in ("service", "host")),
    *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("pid", "change")),
    sa.Column("seen_at_ms", Moment, key="seen_at", nullable=False),
    sa.Column("trusted_proxies", Json(list[str]), nullable=False),
    info={"transient": True},
)
_c = table.c
_BEFORE_ANY_CHANGE = "0"


@dataclass(frozen=True)
class Search:
    """Each text comes with the networks that it is in, if it is an address."""

    past: bool | None
    fields: dict[str, str]
    text: str
    text_networks: list[str]
    caller: str
    caller_networks: list[str]


def _select(
    db: sa.Connection, *conditions: sa.ColumnElement[bool], limit: int | None = None, offset: int = 0
) -> list[Override]:
    """Newest first."""
    query = table.select().where(*conditions).order_by(_c.created_at.desc(), _c.change.desc()).limit(limit)
    return [Override(*row) for row in db.execute(query.offset(offset))]


def _having(fields: dict[str, Any]) -> list[sa.ColumnElement[bool]]:
    """A field's value is one text or a list of them."""
    return [_c[name] == value if isinstance(value, str) else _c[name].in_(value) for name, value in fields.items()]


def in_force(db: sa.Connection, now: datetime, **fields: str | list[str]) -> list[Override]:
    return _select(db, _c.expires_at > now, *_having(fields))


def count_in_force(db: sa.Connection, now: datetime) -> int:
    return db.scalar(sa.select(sa.func.count()).where(_c.expires_at > now)) or 0


def search(db: sa.Connection, now: datetime, asked: Search, limit: int, offset: int) -> tuple[list[Override], int]:
    """One page, and the number on all pages."""
    conditions = _having(asked.fields)
    if asked.past is not None:
        conditions.append(_c.expires_at <= now if asked.past else _c.expires_at > now)
    if asked.text:
        columns = _c["id", "client", "ip", "target", "service", "policy", "reason", "created_by"]
        mentions = (column.icontains(asked.text, autoescape=True) for column in columns)
        conditions.append(sa.or_(_c.ip.in_(asked.text_networks), *mentions))
    if asked.caller:
        is_named = (_c.ip == "") & ((_c.client == asked.caller) | (sa.func.lower(_c.client) == fold(asked.caller)))
        conditions.append(_c.ip.in_(asked.caller_networks) | is_named | (_c.target == fold(asked.caller)))
    count = db.scalar(sa.select(sa.func.count()).select_from(table).where(*conditions)) or 0
    return _select(db, *conditions, limit=limit, offset=offset), count


def of_subjects(db: sa.Connection, field: str, values: list[str]) -> list[Override]:
    """In force or past."""
    return _select(db, _c[field].in_(values), *([_c.ip == ""] if field != "ip" else []))


def made_or_ended(db: sa.Connection, start: datetime, end: datetime, limit: int) -> list[Override]:
    is_within = _c.created_at.between(start, end) | (_c.expires_at <= end)
    return _select(db, _c.expires_at >= start, is_within, limit=limit)


def everything(db: sa.Connection) -> list[Override]:
    return _select(db)


def with_id(db: sa.Connection, override_id: str) -> Override | None:
    return next(iter(_select(db, _c.id == override_id)), None)


def add(db: sa.Connection, overrides: Sequence[Override], now: datetime) -> list[Override]:
    """Returns them with their `change`."""
    numbers = _note_changes(db, [override.id for override in overrides], now)
    added = [replace(override, change=number) for override, number in zip(overrides, numbers, strict=True)]
    if added:
        db.execute(table.insert(), list(map(vars, added)))
    return added


def end(db: sa.Connection, override: Override, by: str, now: datetime) -> Override:
    [number] = _note_changes(db, [override.id], now)
    rewrite(db, ended := replace(override, expires_at=now, ended_by=by, change=number))
    return ended


def rewrite(db: sa.Connection, override: Override) -> None:
    """Limiters are not notified."""
    db.execute(table.update().where(_c.id == override.id).values(vars(override)))


def delete(db: sa.Connection, override_ids: Collection[str], now: datetime) -> None:
    _note_changes(db, override_ids, now)
    for batch in in_batches(override_ids):
        db.execute(table.delete().where(_c.id.in_(batch)))


def _note_changes(db: sa.Connection, override_ids: Iterable[str], now: datetime) -> list[int]:
    """Writers take turns, so numbers are committed in their order."""
    nonce, last = secrets.token_hex(6), db.scalar(sa.select(sa.func.max(changes.c.number))) or 0
    rows = [{"number": n, "nonce": nonce, "override": each, "at": now} for n, each in enumerate(override_ids, last + 1)]
    if rows:
        db.execute(changes.insert(), rows)
    return list(range(last + 1, last + 1 + len(rows)))


def latest_cursor(db: sa.Connection) -> str:
    last = db.execute(sa.select(changes.c.number, changes.c.nonce).order_by(changes.c.number.desc()).limit(1)).first()
    return f"{last.number}-{last.nonce}" if last else _BEFORE_ANY_CHANGE


def change_at(db: sa.Connection, cursor: str) -> int | None:
    """The number of the change that a cursor stands at. None if it is too old, or from another database."""
    number, _, nonce = cursor.partition("-")
    if not (number.isascii() and number.isdecimal() and len(number) < 18):
        return None
    known = db.scalar(sa.select(changes.c.nonce).where(changes.c.number == int(number)))
    return int(number) if known == nonce else None


def changed_after(db: sa.Connection, number: int) -> tuple[list[str], list[Override]]:
    """The ids of all that have changed, and those of them that still exist."""
    ids = sa.select(changes.c.override).where(changes.c.number > number)
    return list(db.scalars(ids.distinct())), _select(db, _c.id.in_(ids))


def followers_since(db: sa.Connection, since: datetime) -> list[Follower]:
    query = followers.select().where(followers.c.seen_at >= since)
    return [Follower(*row) for row in db.execute(query.order_by(*followers.c["service", "host", "pid"]))]


def set_follower(db: sa.Connection, follower: Follower) -> None:
    """A process that has begun a new source is still one follower."""
    same_process = sa.and_(*(followers.c[name] == getattr(follower, name) for name in ("service", "host", "pid")))
    db.execute(followers.delete().where((followers.c.source == follower.source) | same_process))
    db.execute(followers.insert().values(vars(follower)))


def clear_proxies(db: sa.Connection, service: str) -> None:
    db.execute(followers.update().where(followers.c.service == service).values(trusted_proxies=[]))


def prune(db: sa.Connection, before: datetime, changes_before: datetime) -> None:
    """The last change stays, since it is what every cursor comes to."""
    db.execute(table.delete().where(_c.expires_at < before))
    last = sa.select(sa.func.max(changes.c.number)).scalar_subquery()
    db.execute(changes.delete().where(changes.c.at < changes_before, changes.c.number < last))
    db.execute(followers.delete().where(followers.c.seen_at < changes_before))
