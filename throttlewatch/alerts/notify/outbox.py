"""Puts notices into the state database, where they stay until a sender has dealt with them."""

import uuid
from collections.abc import Sequence
from typing import Protocol

import msgspec

from throttlewatch.alerts.notify import planning
from throttlewatch.alerts.notify.messages import Notice
from throttlewatch.alerts.records import as_alert
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.state.database import Transaction
from throttlewatch.state.tables import alerts, notices, silences
from throttlewatch.times import HOUR_MS, to_time

LISTED_ALERTS = 50

decode_notice = msgspec.json.Decoder(Notice).decode


class Described(Protocol):
    """What a notice takes from a rule."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...


def enqueue(db: Transaction, settings: AlertSettings, rules: Sequence[Described], now_ms: int) -> None:
    """Queue what is due, in the transaction that stores the news."""
    unsettled = alerts.unsettled(db)
    plan = planning.plan(
        unsettled,
        notices.latest(db, (alert.episode.id for alert in unsettled)),
        notices.created_between(db, now_ms - planning.BURST_PERIOD_MS, now_ms),
        silences.in_force(db, to_time(now_ms)),
        settings,
        now_ms,
    )
    alerts.mark_settled(db, plan.settled)
    descriptions = {rule.name: rule.description for rule in rules}
    for name, rule, kind, group, still_firing in plan.notices:
        receiver = settings.receivers[name]
        listed = [
            as_alert(one) for one in (group if receiver.alertmanager or receiver.syslog else group[:LISTED_ALERTS])
        ]
        notice = Notice(
            str(uuid.uuid4()), name, rule, descriptions.get(rule, ""), kind, listed, len(group), still_firing
        )
        notices.add(db, name, rule, kind, msgspec.json.encode(notice), [one.episode.id for one in group], now_ms)
    for queued in notices.pending(db):
        if queued.receiver not in settings.receivers:
            notices.finish(db, queued.id, queued.attempts, now_ms, "the receiver was removed from the settings")


def failing_receivers(db: Transaction, now_ms: int) -> dict[str, str]:
    """The last error of each receiver that has a notice to retry, or that refused one for good in the last hour."""
    return {notice.receiver: notice.error for notice in notices.failed(db, now_ms - HOUR_MS)}
