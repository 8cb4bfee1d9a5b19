"""Erases a person from the events, the state, and the state's copies in ClickHouse."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from datetime import UTC, datetime
from itertools import filterfalse

import msgspec

from throttlewatch.alerts.evaluation.progress import load_progress, save_progress
from throttlewatch.alerts.paging.messages import AlertNotification
from throttlewatch.alerts.records import Alert, as_alert
from throttlewatch.analytics.admin.audit_copy import copy_audit, replace_copies
from throttlewatch.analytics.admin.forget import forget, forget_in_copies
from throttlewatch.analytics.admin.person import ErasedAddress, Person, is_named_by
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.notify import outbox
from throttlewatch.notify.audit import AuditNotification
from throttlewatch.notify.notification import decode_notification
from throttlewatch.notify.report import ReportNotification
from throttlewatch.state.database import StateDatabase, Transaction
from throttlewatch.state.people_records import ERASED, AuditEntry
from throttlewatch.state.records import Block, Episode, Finding, LedgerEntry, StoredNotification, counterpart
from throttlewatch.state.tables import alerts, audit, notifications, overrides, sessions, silences, tokens
from throttlewatch.times import to_milliseconds

Top = dict[str, list[tuple[str, int]]]


def forget_everywhere(store: EventStore, state: StateDatabase, person: Person) -> Counter[str]:
    """Each step comes before those that would fill it again. Returns the rows affected, by what they are."""
    counts, erased = forget(store, person), forget_in_state(state, person)
    copied_alerts, copied_entries = forget_in_copies(store, person)
    replace_copies(state, store, erased["audit"] | copied_entries)
    copy_audit(state, store)
    counts.update({name: len(ids) for name, ids in (erased | {"alerts": erased["alerts"] | copied_alerts}).items()})
    return counts


def forget_in_state(state: StateDatabase, person: Person) -> dict[str, set[str]]:
    """Returns the ids of what was erased or changed, by what it is."""
    with state.writing() as db:
        ids = _erase_alerts(db, person), _erase_silences(db, person), _erase_overrides(db, person)
        entry_ids = _erase_audit(db, person, subjects := set(map(counterpart, ids[0])).union(*ids))
        _erase_notifications(db, person, subjects)
        _erase_logins(db, person)
    return {"alerts": ids[0], "silences": ids[1], "audit": entry_ids, "overrides": ids[2]}


def _is_in(person: Person, labels: dict[str, str]) -> bool:
    return any(is_named_by(person, name, value) for name, value in labels.items())


def _as_author(person: Person, name: str) -> str:
    """A customer who is called `admin` or `ann` must not take an operator's name out of the record."""
    return ERASED if person.is_unique and person.is_value(name) else name


def _without(person: Person, top: Top) -> Top:
    return {field: [one for one in found if not is_named_by(person, field, one[0])] for field, found in top.items()}


def _others(person: Person, blocks: list[Block]) -> list[Block]:
    return [block for block in blocks if not person.is_value(block.value)]


def _nameless(person: Person, finding: Finding | None) -> Finding | None:
    if not finding:
        return None
    names = {name: ERASED if is_named_by(person, name, value) else value for name, value in finding.names.items()}
    names |= {name: person.erased_from(names[name]) for name in ("change", "before") if name in names}
    return msgspec.structs.replace(finding, names=names, attackers=[*filterfalse(person.is_value, finding.attackers)])


def _erase_alerts(db: Transaction, person: Person) -> set[str]:
    stored = alerts.everything(db)
    episodes = [alert.episode for alert in stored]
    erased = {episode.id for episode in episodes if _is_in(person, dict(episode.labels))}
    _tell_receivers(db, [episode for episode in episodes if episode.id in erased])
    alerts.delete(db, erased)
    cleaned = (
        msgspec.structs.replace(
            one,
            top=_without(person, one.top),
            blocks=_others(person, one.blocks),
            finding=_nameless(person, one.finding),
        )
        for one in episodes
    )
    alerts.update(db, zip(episodes, cleaned, strict=True))
    for name in {alert.acknowledged_by for alert in stored}:
        if _as_author(person, name) != name:
            alerts.rename_acknowledger(db, name, ERASED)
    progress = load_progress(db)
    for rule in progress.rules.values():
        if len(others := [one for one in rule.pending if not _is_in(person, dict(one[0]))]) < len(rule.pending):
            rule.pending = others
            save_progress(db, progress)
    return erased


def _tell_receivers(db: Transaction, erased: list[Episode]) -> None:
    """Queue a nameless resolved notification for each receiver that would otherwise keep one of these alerts open."""
    now_ms, unsettled = to_milliseconds(datetime.now(UTC)), {alert.episode.id for alert in alerts.unsettled(db)}
    ledgers = notifications.ledger(db, (episode.id for episode in erased))
    ends: dict[tuple[str, str, str], list[Alert]] = defaultdict(list)
    for episode in erased:
        nameless = msgspec.structs.replace(
            episode,
            labels=tuple((name, ERASED) for name, _ in episode.labels),
            summary="The alert was erased, with the person whom it named",
            top={},
            blocks=[],
            resolved=True,
            resolves_at_ms=episode.resolves_at_ms if episode.resolved else now_ms,
        )
        for last in _open_at(ledgers[episode.id], episode.id in unsettled):
            ends[last.receiver, last.queue, last.thread].append(as_alert(nameless))
    for (receiver, rule, thread), ended in ends.items():
        notification = AlertNotification(str(uuid.uuid4()), receiver, rule, "", "resolved", ended, len(ended), thread)
        outbox.add(db, notification, now_ms)


def _open_at(ledger: list[LedgerEntry], is_unsettled: bool) -> list[StoredNotification]:
    """The last notification to each receiver that has heard of an alert and has yet to hear of its end.

    A page counts even if it was not seen to arrive: closing a PagerDuty incident that never opened does no harm.
    """
    sent = [entry.notification for entry in ledger if not entry.held]
    told = {one.receiver for one in sent if one.kind != "resolved" and (one.outcome == "delivered" or one.thread)}
    latest = {one.receiver: one for one in sent if one.receiver in told}
    return [one for one in latest.values() if (not one.outcome if one.kind == "resolved" else is_unsettled)]


def _erase_silences(db: Transaction, person: Person) -> set[str]:
    erased = set()
    for silence in silences.everything(db):
        reason, author = person.erased_from(silence.reason), _as_author(person, silence.created_by)
        if _is_in(person, silence.matchers):
            erased.add(silence.id)
        elif (reason, author) != (silence.reason, silence.created_by):
            silences.rewrite(db, replace(silence, reason=reason, created_by=author))
    silences.delete(db, erased)
    return erased


def _holds_others(person: Person, ip: str) -> bool:
    """Whether this is an IPv6 network wider than the person's own, which is a /64 at least."""
    length = ip.partition("/")[2]
    return isinstance(person, ErasedAddress) and length.isdigit() and int(length) < min(person.network.prefixlen, 64)


def _erase_overrides(db: Transaction, person: Person) -> set[str]:
    """One in force ends with it, since a limiter cannot apply it without the name."""
    erased = set()
    for old in overrides.everything(db):
        is_theirs = _is_in(person, old.subject) and not _holds_others(person, old.ip)
        if is_theirs or any(person.is_in_text(key) for _, key in old.keys):
            erased.add(old.id)
            continue
        authors = {name: _as_author(person, getattr(old, name)) for name in ("created_by", "ended_by")}
        if (new := replace(old, reason=person.erased_from(old.reason), **authors)) != old:  # type: ignore[arg-type]
            overrides.rewrite(db, new)
    overrides.delete(db, erased, datetime.now(UTC))
    return erased


def _erase_audit(db: Transaction, person: Person, subjects: Collection[str]) -> set[str]:
    """Every entry stays, so that who did what and when is still known."""
    changed = [new for old in audit.everything(db) if (new := _erased_entry(person, old, subjects)) != old]
    for entry in changed:
        audit.rewrite(db, entry)
    return {entry.id for entry in changed}


def _erased_entry(person: Person, entry: AuditEntry, subjects: Collection[str]) -> AuditEntry:
    """What was written about them may identify them without their name."""
    actor = entry.actor
    name, claimed, address = (_as_author(person, text) for text in (actor.name, actor.claimed_name, actor.address))
    actor = replace(actor, name=name, claimed_name=claimed, address=address)
    is_about_them = entry.subject in subjects or _is_in(person, entry.labels)
    is_their_login = actor.name != entry.actor.name and entry.action in ("login", "login-refused")
    return replace(
        entry,
        actor=actor,
        labels={name: ERASED if is_named_by(person, name, value) else value for name, value in entry.labels.items()},
        detail=ERASED if entry.detail and (is_about_them or is_their_login) else person.erased_from(entry.detail),
    )


def _erase_notifications(db: Transaction, person: Person, subjects: Collection[str]) -> None:
    for queued in notifications.with_bodies(db):
        match notification := decode_notification(notifications.body(db, queued.id)):
            case AuditNotification():
                notification.entries = [_erased_entry(person, entry, subjects) for entry in notification.entries]
            case ReportNotification():
                notification.erase(lambda text: person.is_value(text) or person.is_in_text(text), ERASED)
            case AlertNotification():
                kept = [_cleaned(person, alert) for alert in notification.alerts if not _is_in(person, alert.labels)]
                if not kept:
                    notifications.delete(db, queued.id)
                notification.alerts, notification.total = (
                    kept,
                    notification.total - len(notification.alerts) + len(kept),
                )
        notifications.rewrite(db, queued.id, msgspec.json.encode(notification))


def _cleaned(person: Person, alert: Alert) -> Alert:
    top, blocks = _without(person, alert.top), _others(person, alert.blocks)
    return replace(alert, top=top, blocks=blocks, acknowledged_by=_as_author(person, alert.acknowledged_by))


def _erase_logins(db: Transaction, person: Person) -> None:
    """Their sessions and tokens go, and so stop working."""
    if not person.is_unique:
        return
    theirs = (one.id for one in sessions.everything(db) if person.is_value(one.name) or person.is_value(one.address))
    sessions.delete(db, theirs)
    for token in tokens.everything(db):
        if person.is_value(token.name):
            tokens.delete(db, token.id)
        elif person.is_value(token.created_by):
            tokens.update(db, token.id, created_by=ERASED)
