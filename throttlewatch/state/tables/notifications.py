"""The outbox, which is also the ledger: each notification, the alerts that it is about, and each attempt."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime

import sqlalchemy as sa

from throttlewatch.state.records import DeliveryAttempt, LedgerEntry, Outcome, StoredNotification
from throttlewatch.state.schema import SERIAL, Moment, Text, in_batches, metadata
from throttlewatch.state.tables import alerts

table = sa.Table(
    "notices",
    metadata,
    sa.Column("id", SERIAL, primary_key=True),
    sa.Column("receiver", Text, nullable=False),
    sa.Column("rule", Text, key="queue", nullable=False),
    sa.Column("kind", Text, nullable=False),
    sa.Column("idempotency_key", Text, nullable=False),
    sa.Column("incident", Text, key="thread", nullable=False),
    sa.Column("body", sa.LargeBinary),  # Dropped once it is finished, unless it may be sent again.
    sa.Column("alert_count", sa.Integer, nullable=False),
    sa.Column("late", sa.Boolean, nullable=False),
    sa.Column("created_at_ms", sa.BigInteger, nullable=False),
    sa.Column("next_attempt_at_ms", sa.BigInteger, nullable=False),
    sa.Column("attempts", sa.Integer, nullable=False),
    sa.Column("finished_at_ms", sa.BigInteger),
    sa.Column("outcome", Text),
    sa.Column("error", Text, nullable=False),
    sa.Column("not_before_ms", sa.BigInteger, nullable=False, server_default="0"),  # Even if it is hurried.
    sa.Column("cause", Text, nullable=False, server_default=""),
    sa.Column("severity", Text, nullable=False, server_default=""),
    sa.Index("notices_by_incident", "thread"),
    sa.Index("notices_by_end", "finished_at_ms"),
    sa.Index("notices_by_start", "created_at_ms"),
    sqlite_autoincrement=True,
)
_about = sa.Table(
    "notice_alerts",
    metadata,
    sa.Column("alert", Text, sa.ForeignKey(alerts.table.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("notice", sa.BigInteger, sa.ForeignKey(table.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("held", sa.Boolean, nullable=False, default=False),  # A silence took the alert out of the notification.
    sa.Column("joined", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Index("notice_alerts_by_notice", "notice"),
)
_attempts = sa.Table(
    "notice_attempts",
    metadata,
    sa.Column("id", SERIAL, primary_key=True),
    sa.Column("notice", sa.BigInteger, sa.ForeignKey(table.c.id, ondelete="CASCADE"), nullable=False),
    sa.Column("at_ms", Moment, nullable=False),
    sa.Column("error", Text, nullable=False),
    sa.Index("notice_attempts_by_notice", "notice"),
)
_c = table.c
_is_pending = _c.finished_at_ms.is_(None)
_linked = _about.join(table)
_counts = _about.c.held == sa.false()


def _select(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[StoredNotification]:
    query = sa.select(*(_c[name] for name in StoredNotification._fields)).where(*conditions).order_by(_c.id)
    return [StoredNotification(*row) for row in db.execute(query)]


def _by_id(db: sa.Connection, notification_ids: Iterable[int]) -> dict[int, StoredNotification]:
    return {
        notification.id: notification
        for batch in in_batches(set(notification_ids))
        for notification in _select(db, _c.id.in_(batch))
    }


def pending(db: sa.Connection) -> list[StoredNotification]:
    return _select(db, _is_pending)


def with_bodies(db: sa.Connection) -> list[StoredNotification]:
    return _select(db, _c.body.is_not(None))


def refused(db: sa.Connection, *, since_ms: int = 0) -> list[StoredNotification]:
    """Those that were given up and can be sent again."""
    return _select(db, _c.finished_at_ms > since_ms, _c.body.is_not(None))


def last_attempt_at(db: sa.Connection, receiver: str) -> datetime | None:
    query = sa.select(_attempts.c.at_ms).join(table).where(_c.receiver == receiver)
    last: datetime | None = db.scalar(query.order_by(_attempts.c.id.desc()).limit(1))
    return last


def created_between(db: sa.Connection, start_ms: int, end_ms: int) -> list[StoredNotification]:
    return _select(db, _c.created_at_ms.between(start_ms, end_ms))


def failed_since(db: sa.Connection, since_ms: int) -> list[StoredNotification]:
    return _select(db, _c.finished_at_ms > since_ms, _c.outcome == "failed")


def delivered_after(db: sa.Connection, earlier: StoredNotification) -> bool:
    """Whether its receiver has taken another notification since this one was finished."""
    later = (_c.finished_at_ms >= earlier.finished_at_ms) & (
        (_c.finished_at_ms > earlier.finished_at_ms) | (_c.id > earlier.id)
    )
    taken = sa.exists().where(later, _c.receiver == earlier.receiver, _c.outcome == "delivered")
    return bool(db.scalar(sa.select(taken)))


def latest(db: sa.Connection, alert_ids: Iterable[str]) -> defaultdict[str, dict[str, StoredNotification]]:
    """The last notification that carries each alert, by alert and then by receiver."""
    query = sa.select(_about.c.alert, sa.func.max(_c.id)).select_from(_linked).group_by(_about.c.alert, _c.receiver)
    query = query.where(_counts)
    links = [row for batch in in_batches(alert_ids) for row in db.execute(query.where(_about.c.alert.in_(batch)))]
    stored = _by_id(db, (notification_id for _, notification_id in links))
    found: defaultdict[str, dict[str, StoredNotification]] = defaultdict(dict)
    for alert_id, notification_id in links:
        found[alert_id][stored[notification_id].receiver] = stored[notification_id]
    return found


def ledger(db: sa.Connection, alert_ids: Iterable[str]) -> defaultdict[str, list[LedgerEntry]]:
    """Every notification about each alert, oldest first."""
    query = _about.select().order_by(_about.c.notice)
    links = [row for batch in in_batches(alert_ids) for row in db.execute(query.where(_about.c.alert.in_(batch)))]
    stored = _by_id(db, (link.notice for link in links))
    found: defaultdict[str, list[LedgerEntry]] = defaultdict(list)
    for alert_id, notification_id, held, joined in links:
        found[alert_id].append(LedgerEntry(stored[notification_id], held, joined))
    return found


def attempts(db: sa.Connection, notification_ids: Iterable[int]) -> defaultdict[int, list[DeliveryAttempt]]:
    """By notification, oldest first."""
    found: defaultdict[int, list[DeliveryAttempt]] = defaultdict(list)
    for batch in in_batches(notification_ids):
        rows = db.execute(_attempts.select().where(_attempts.c.notice.in_(batch)).order_by(_attempts.c.id))
        for _, notification_id, at, error in rows:
            found[notification_id].append(DeliveryAttempt(at, error))
    return found


def next_due(db: sa.Connection, receiver: str, now_ms: int) -> StoredNotification | None:
    """Of the oldest pending notification of each queue, the one that is due and has been tried least."""
    heads = sa.select(sa.func.min(_c.id)).where(_is_pending, _c.receiver == receiver).group_by(_c.queue)
    due = _select(db, _c.next_attempt_at_ms <= now_ms, _c.id.in_(heads.correlate(None)))
    return min(due, key=lambda notification: notification.attempts, default=None)


def body(db: sa.Connection, notification_id: int) -> bytes:
    found: bytes = db.execute(sa.select(_c.body).where(_c.id == notification_id)).scalar_one()
    return found


def alert_ids(db: sa.Connection, notification_id: int) -> list[str]:
    """Those that the notification carries."""
    return list(db.scalars(sa.select(_about.c.alert).where(_about.c.notice == notification_id, _counts)))


def _in_thread(notification: StoredNotification) -> sa.ColumnElement[bool]:
    return sa.and_(
        _c.thread == notification.thread, _c.receiver == notification.receiver, _c.queue == notification.queue
    )


def left_in_thread(db: sa.Connection, end: StoredNotification) -> bool:
    """Whether its thread has an alert that neither this notification nor an earlier one resolves."""
    is_end = _c.kind == "resolved"
    carried = (
        sa.select(_about.c.alert).select_from(_linked).where(_counts, _in_thread(end), ~is_end | (_c.id <= end.id))
    )
    left = carried.group_by(_about.c.alert).having(sa.func.max(_c.id) > sa.func.max(sa.case((is_end, _c.id), else_=0)))
    return db.scalar(left.limit(1)) is not None


def pages(db: sa.Connection, latest: StoredNotification) -> list[StoredNotification]:
    """The firing notifications of its thread, up to itself."""
    return _select(db, _in_thread(latest), _c.kind == "firing", _c.id <= latest.id)


def add(db: sa.Connection, notification: StoredNotification, body: bytes | None, alert_ids: Iterable[str] = ()) -> int:
    """Returns the id that it is given, whatever its own was."""
    fields = {name: value for name, value in notification._asdict().items() if name != "id"}
    notification_id: int = db.execute(table.insert().values(body=body, **fields).returning(_c.id)).scalar_one()
    link(db, notification_id, alert_ids)
    return notification_id


def link(db: sa.Connection, notification_id: int, alert_ids: Iterable[str], *, joined: bool = False) -> None:
    for batch in in_batches(alert_ids):
        db.execute(_about.delete().where(_about.c.notice == notification_id, _about.c.alert.in_(batch)))
        db.execute(_about.insert(), [{"alert": one, "notice": notification_id, "joined": joined} for one in batch])


def add_attempts(db: sa.Connection, notification_id: int, made: Sequence[DeliveryAttempt]) -> None:
    """A notification that was erased meanwhile stays erased."""
    if made and _select(db, _c.id == notification_id):
        db.execute(
            _attempts.insert(), [{"notice": notification_id, "at_ms": one.at, "error": one.error} for one in made]
        )


def _update(db: sa.Connection, notification_id: int, **values: object) -> None:
    db.execute(table.update().where(_c.id == notification_id).values(values))


def rewrite(db: sa.Connection, notification_id: int, body: bytes) -> None:
    _update(db, notification_id, body=body)


def hold(db: sa.Connection, notification_id: int, alert_ids: Iterable[str]) -> None:
    for batch in in_batches(alert_ids):
        db.execute(
            _about.update().where(_about.c.notice == notification_id, _about.c.alert.in_(batch)).values(held=True)
        )


def retry_at(
    db: sa.Connection, notification_id: int, attempts: int, at_ms: int, not_before_ms: int, error: str
) -> None:
    _update(db, notification_id, attempts=attempts, next_attempt_at_ms=at_ms, not_before_ms=not_before_ms, error=error)


def hurry(db: sa.Connection, receiver: str, now_ms: int, queue: str | None = None) -> None:
    """End the back-off of a receiver's notifications, or of one of its queues."""
    waiting = table.update().where(_is_pending, _c.receiver == receiver, _c.next_attempt_at_ms > now_ms)
    soonest = sa.case((_c.not_before_ms > now_ms, _c.not_before_ms), else_=now_ms)
    db.execute(waiting.where(*([_c.queue == queue] if queue else [])).values(next_attempt_at_ms=soonest))


def finish(
    db: sa.Connection,
    notification_id: int,
    outcome: Outcome,
    attempts: int,
    at_ms: int,
    error: str = "",
    *,
    keep_body: bool = False,
) -> None:
    body = {} if keep_body else {"body": None}
    _update(db, notification_id, outcome=outcome, attempts=attempts, finished_at_ms=at_ms, error=error, **body)


def forget_reminders(db: sa.Connection, receiver: str, alert_ids: Iterable[str]) -> None:
    """Take those that were delivered at the first attempt out of these alerts' ledgers."""
    routine = sa.exists().where(_c.id == _about.c.notice, _c.receiver == receiver, _c.kind == "reminder")
    routine = routine.where(_c.outcome == "delivered", _c.attempts == 1)
    for batch in in_batches(alert_ids):
        db.execute(_about.delete().where(_about.c.alert.in_(batch), routine))


def delete(db: sa.Connection, notification_id: int) -> None:
    db.execute(table.delete().where(_c.id == notification_id))


def prune(db: sa.Connection, before_ms: int) -> None:
    """A notification stays for as long as one of its alerts does."""
    db.execute(table.delete().where(_c.finished_at_ms < before_ms, ~sa.exists().where(_about.c.notice == _c.id)))
