"""Alerts, firing and resolved."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from throttlewatch.state.records import Episode, NotSent, Outline, StoredAlert, counterpart
from throttlewatch.state.schema import Json, Moment, Text, in_batches, metadata

table = sa.Table(
    "alerts",
    metadata,
    sa.Column("id", Text, primary_key=True),
    sa.Column("rule", Text, nullable=False),
    sa.Column("fired_at_ms", sa.BigInteger, nullable=False),
    sa.Column("resolves_at_ms", sa.BigInteger, nullable=False),
    sa.Column("resolved", sa.Boolean, nullable=False),
    sa.Column("episode", Json(Episode), nullable=False),
    sa.Column("rule_definition", Text),  # As it was when the alert fired.
    sa.Column("acknowledged_at_ms", Moment),
    sa.Column("acknowledged_by", Text, nullable=False, default=""),
    sa.Column("settled", sa.Boolean, nullable=False, default=False),  # Resolved, with nothing left to send.
    sa.Column("uncopied_changes", sa.Integer, nullable=False, default=1),
    sa.Column("not_sent", Text, nullable=False, default=""),
    sa.Column("incident", Text, nullable=False, server_default=""),
    sa.Index("alerts_by_incident", "incident", "rule", "fired_at_ms"),
    sa.Index("alerts_by_end", "resolved", "resolves_at_ms"),
    sa.Index("alerts_by_settled", "settled"),
    sa.Index("alerts_by_uncopied_changes", "uncopied_changes"),
)
_c = table.c
_OUTLINE = sa.type_coerce(_c.episode, Json(Outline))
_update_one = table.update().where(_c.id == sa.bindparam("alert"))


def _select(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[StoredAlert]:
    query = sa.select(_c.episode, _c.acknowledged_at_ms, _c.acknowledged_by, _c.uncopied_changes, _c.not_sent)
    return [StoredAlert(*row) for row in db.execute(query.where(*conditions))]


def get(db: sa.Connection, alert_id: str) -> StoredAlert | None:
    return next(iter(_select(db, _c.id == alert_id)), None)


def with_ids(db: sa.Connection, alert_ids: Iterable[str]) -> list[StoredAlert]:
    return [alert for batch in in_batches(alert_ids) for alert in _select(db, _c.id.in_(batch))]


def of_incidents(db: sa.Connection, incident_ids: Iterable[str]) -> list[StoredAlert]:
    found = []
    for batch in in_batches(set(incident_ids)):
        found += _select(db, _c.incident.in_(batch))
        found += [one for one in with_ids(db, map(counterpart, batch)) if not one.episode.incident]
    return found


def sizes_of_incidents(db: sa.Connection, incident_ids: Iterable[str]) -> dict[str, dict[str, int]]:
    """How many alerts each has, by rule."""
    query = sa.select(_c.incident, _c.rule, sa.func.count()).group_by(_c.incident, _c.rule)
    sizes: dict[str, dict[str, int]] = {}
    for batch in in_batches(set(incident_ids)):
        for incident_id, rule, count in db.execute(query.where(_c.incident.in_(batch))):
            sizes.setdefault(incident_id, {})[rule] = count
    return sizes


def ends_of_incident(db: sa.Connection, incident_id: str, rules: Iterable[str], latest: int) -> list[StoredAlert]:
    """Its firing alerts, and of each rule the first and so many of the `latest`."""
    firing = db.execute(sa.select(_c.id, _c.incident).where(_c.resolved == sa.false()))
    ids = {alert_id for alert_id, its_incident in firing if its_incident == incident_id}
    for rule in rules:
        own = sa.select(_c.id).where(_c.incident == incident_id, _c.rule == rule)
        ids.update(db.scalars(own.order_by(_c.fired_at_ms).limit(1)))
        ids.update(db.scalars(own.order_by(_c.fired_at_ms.desc()).limit(latest)))
    return with_ids(db, ids)


def everything(db: sa.Connection) -> list[StoredAlert]:
    return _select(db)


def active(
    db: sa.Connection, since_ms: int, fired_before_ms: int | None = None, rules: Collection[str] | None = None
) -> list[StoredAlert]:
    """The alerts that are firing, or that resolved at `since_ms` or later."""
    return _select(db, _is_active(since_ms, fired_before_ms), *([] if rules is None else [_c.rule.in_(rules)]))


def outlines(db: sa.Connection, since_ms: int, fired_before_ms: int) -> list[Outline]:
    """Of those that `active` gives."""
    return list(db.scalars(sa.select(_OUTLINE).where(_is_active(since_ms, fired_before_ms))).all())


def _is_active(since_ms: int, fired_before_ms: int | None) -> sa.ColumnElement[bool]:
    lasts = (_c.resolved == sa.false()) | ((_c.resolved == sa.true()) & (_c.resolves_at_ms >= since_ms))
    return lasts if fired_before_ms is None else lasts & (_c.fired_at_ms < fired_before_ms)


def unsettled(db: sa.Connection) -> list[StoredAlert]:
    """The alerts that are firing, or about which a notification may still be due."""
    return _select(db, _c.settled == sa.false())


def uncopied(db: sa.Connection) -> list[StoredAlert]:
    return _select(db, _c.uncopied_changes > 0)


def rule_definition(db: sa.Connection, alert_id: str) -> str | None:
    return db.execute(sa.select(_c.rule_definition).where(_c.id == alert_id)).scalar()


def _columns(episode: Episode) -> dict[str, Any]:
    indexed = {name: getattr(episode, name) for name in ("fired_at_ms", "resolves_at_ms", "resolved", "incident")}
    return {"episode": episode, **indexed}


def add(db: sa.Connection, episodes: Iterable[Episode], rule_definition: str | None) -> None:
    """The new alerts of one rule. One that is stored already stays as it is."""
    for batch in in_batches({episode.id: episode for episode in episodes}.values()):
        stored = set(db.scalars(sa.select(_c.id).where(_c.id.in_([episode.id for episode in batch]))))
        if rows := [
            {"id": one.id, "rule": one.rule, "rule_definition": rule_definition, **_columns(one)}
            for one in batch
            if one.id not in stored
        ]:
            db.execute(table.insert(), rows)


def update(db: sa.Connection, changes: Iterable[tuple[Episode, Episode]]) -> None:
    """Store `(before, after)` pairs. An alert that was erased meanwhile stays erased."""
    rows = [
        {
            "alert": after.id,
            "to_copy": int(after.resolved or before.resolved or _landmarks(before) != _landmarks(after)),
            "stays_settled": after.resolved,
            **_columns(after),
        }
        for before, after in changes
        if before != after
    ]
    if rows:
        statement = _update_one.values(
            uncopied_changes=_c.uncopied_changes + sa.bindparam("to_copy"),
            settled=_c.settled & sa.bindparam("stays_settled", type_=sa.Boolean),
        )
        db.execute(statement, rows)


def _landmarks(episode: Episode) -> tuple[int, str, str]:
    return episode.fired_at_ms, episode.incident, episode.cause


def acknowledge(db: sa.Connection, alert_id: str, at: datetime, by: str) -> bool:
    """Whether this was the first acknowledgement, which is the one that stands."""
    first = table.update().where(_c.id == alert_id, _c.acknowledged_at_ms.is_(None))
    return bool(
        db.execute(
            first.values(acknowledged_at_ms=at, acknowledged_by=by, uncopied_changes=_c.uncopied_changes + 1)
        ).rowcount
    )


def unacknowledge(db: sa.Connection, alert_id: str) -> bool:
    """Whether it was acknowledged."""
    acknowledged = table.update().where(_c.id == alert_id, _c.acknowledged_at_ms.is_not(None))
    undone = acknowledged.values(acknowledged_at_ms=None, acknowledged_by="", uncopied_changes=_c.uncopied_changes + 1)
    return bool(db.execute(undone).rowcount)


def rename_acknowledger(db: sa.Connection, old: str, new: str) -> None:
    db.execute(table.update().where(_c.acknowledged_by == old).values(acknowledged_by=new))


def mark_settled(db: sa.Connection, alert_ids: Iterable[str], settled: bool = True) -> None:
    for batch in in_batches(alert_ids):
        db.execute(table.update().where(_c.id.in_(batch)).values(settled=settled))


def mark_not_sent(db: sa.Connection, reasons: Mapping[str, NotSent]) -> None:
    for reason in set(reasons.values()):
        for batch in in_batches(alert_id for alert_id, own in reasons.items() if own == reason):
            db.execute(table.update().where(_c.id.in_(batch)).values(not_sent=reason))


def mark_copied(db: sa.Connection, copied: Sequence[StoredAlert]) -> None:
    """Changes made since these were read are still to be copied."""
    db.execute(
        _update_one.values(uncopied_changes=_c.uncopied_changes - sa.bindparam("copied")),
        [{"alert": alert.episode.id, "copied": alert.uncopied_changes} for alert in copied],
    )


def mark_uncopied(db: sa.Connection, alert_ids: Iterable[str]) -> None:
    for batch in in_batches(alert_ids):
        db.execute(table.update().where(_c.id.in_(batch)).values(uncopied_changes=_c.uncopied_changes + 1))


def delete(db: sa.Connection, alert_ids: Iterable[str]) -> None:
    for batch in in_batches(alert_ids):
        db.execute(table.delete().where(_c.id.in_(batch)))


def prune(db: sa.Connection, before_ms: int) -> None:
    db.execute(table.delete().where(_c.resolved, _c.resolves_at_ms < before_ms, _c.settled, _c.uncopied_changes == 0))
