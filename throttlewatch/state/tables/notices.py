"""The outbox: each notice, and which was the latest about an alert to a receiver."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import sqlalchemy as sa

from throttlewatch.state.records import NoticeKind, StoredNotice
from throttlewatch.state.schema import SERIAL, Text, in_batches, metadata
from throttlewatch.state.tables import alerts

table = sa.Table(
    "notices",
    metadata,
    sa.Column("id", SERIAL, primary_key=True),
    sa.Column("receiver", Text, nullable=False),
    sa.Column("rule", Text, nullable=False),
    sa.Column("kind", Text, nullable=False),
    sa.Column("body", sa.LargeBinary),  # Dropped once the notice is finished.
    sa.Column("created_at_ms", sa.BigInteger, nullable=False),
    sa.Column("next_attempt_at_ms", sa.BigInteger, nullable=False, default=0),
    sa.Column("attempts", sa.Integer, nullable=False, default=0),
    sa.Column("finished_at_ms", sa.BigInteger),
    sa.Column("error", Text, nullable=False, default=""),
    sa.Index("notices_by_end", "finished_at_ms"),
    sa.Index("notices_by_start", "created_at_ms"),
    sqlite_autoincrement=True,
)
_latest = sa.Table(
    "latest_notices",
    metadata,
    sa.Column("alert", Text, sa.ForeignKey(alerts.table.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("receiver", Text, primary_key=True),
    sa.Column("notice", sa.BigInteger, nullable=False),
)
_c = table.c
_RECORD = [_c[name] for name in StoredNotice._fields]
_is_pending = _c.finished_at_ms.is_(None)

LatestNotices = dict[str, dict[str, StoredNotice]]
"""By alert id, and then by receiver."""


def _select(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[StoredNotice]:
    return [StoredNotice(*row) for row in db.execute(sa.select(*_RECORD).where(*conditions).order_by(_c.id))]


def pending(db: sa.Connection) -> list[StoredNotice]:
    return _select(db, _is_pending)


def created_between(db: sa.Connection, start_ms: int, end_ms: int) -> list[StoredNotice]:
    return _select(db, _c.created_at_ms.between(start_ms, end_ms))


def failed(db: sa.Connection, since_ms: int) -> list[StoredNotice]:
    """The notices that are being retried, and those given up since then."""
    return _select(db, _is_pending | (_c.finished_at_ms > since_ms), _c.error != "", _c.attempts > 0)


def latest(db: sa.Connection, alert_ids: Iterable[str]) -> LatestNotices:
    found: LatestNotices = defaultdict(dict)
    query = sa.select(_latest.c.alert, *_RECORD).join_from(_latest, table, _latest.c.notice == _c.id)
    for batch in in_batches(alert_ids):
        for alert, *fields in db.execute(query.where(_latest.c.alert.in_(batch)).order_by(_latest.c.receiver)):
            notice = StoredNotice(*fields)
            found[alert][notice.receiver] = notice
    return found


def next_due(db: sa.Connection, receiver: str, now_ms: int) -> StoredNotice | None:
    """Of the oldest pending notice of each rule, the one that is due and has been tried least."""
    heads = sa.select(sa.func.min(_c.id)).where(_is_pending, _c.receiver == receiver).group_by(_c.rule)
    due = _select(db, _c.next_attempt_at_ms <= now_ms, _c.id.in_(heads.correlate(None)))
    return min(due, key=lambda notice: notice.attempts, default=None)


def body(db: sa.Connection, notice_id: int) -> bytes:
    """Of a pending notice."""
    found: bytes = db.execute(sa.select(_c.body).where(_c.id == notice_id)).scalar_one()
    return found


def add(
    db: sa.Connection, receiver: str, rule: str, kind: NoticeKind, body: bytes, alert_ids: Collection[str], now_ms: int
) -> None:
    queued = table.insert().values(receiver=receiver, rule=rule, kind=kind, body=body, created_at_ms=now_ms)
    notice_id = db.execute(queued.returning(_c.id)).scalar_one()
    for batch in in_batches(alert_ids):
        db.execute(_latest.delete().where(_latest.c.receiver == receiver, _latest.c.alert.in_(batch)))
        db.execute(_latest.insert(), [{"alert": alert, "receiver": receiver, "notice": notice_id} for alert in batch])


def _update(db: sa.Connection, notice_id: int, **values: object) -> None:
    db.execute(table.update().where(_c.id == notice_id).values(values))


def rewrite(db: sa.Connection, notice_id: int, body: bytes) -> None:
    _update(db, notice_id, body=body)


def retry_at(db: sa.Connection, notice_id: int, attempts: int, at_ms: int, error: str) -> None:
    _update(db, notice_id, attempts=attempts, next_attempt_at_ms=at_ms, error=error)


def finish(db: sa.Connection, notice_id: int, attempts: int, at_ms: int, error: str = "") -> None:
    _update(db, notice_id, attempts=attempts, finished_at_ms=at_ms, error=error, body=None)


def delete(db: sa.Connection, notice_id: int) -> None:
    db.execute(table.delete().where(_c.id == notice_id))


def prune(db: sa.Connection, before_ms: int) -> None:
    db.execute(table.delete().where(_c.finished_at_ms < before_ms, _c.id.not_in(sa.select(_latest.c.notice))))
