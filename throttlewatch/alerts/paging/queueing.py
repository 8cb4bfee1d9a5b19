"""Queues the notifications about alerts that are due."""

from collections.abc import Sequence
from typing import Protocol

from throttlewatch.alerts.paging import planning
from throttlewatch.alerts.paging.messages import AlertNotification, listed
from throttlewatch.alerts.paging.pages import IncidentNotification
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.notify import outbox
from throttlewatch.state.database import Transaction
from throttlewatch.state.tables import alerts, notifications, silences
from throttlewatch.times import to_time


class DescribedRule(Protocol):
    """What a notification takes from a rule."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...


def enqueue_alerts(db: Transaction, settings: AlertSettings, rules: Sequence[DescribedRule], now_ms: int) -> None:
    """Queue what is due, in the transaction that stores the news."""
    if not (unsettled := alerts.unsettled(db)):
        return
    plan = planning.plan(
        unsettled,
        notifications.latest(db, (alert.episode.id for alert in unsettled)),
        notifications.created_between(db, now_ms - planning.BURST_PERIOD_MS, now_ms),
        silences.in_force(db, to_time(now_ms)),
        settings,
        now_ms,
    )
    alerts.mark_settled(db, plan.settled)
    alerts.mark_not_sent(db, plan.not_sent)
    for notification_id, alert_ids in plan.joined.items():
        notifications.link(db, notification_id, alert_ids, joined=True)
    descriptions = {rule.name: rule.description for rule in rules}
    for key, name, queue, kind, thread, late, group, told in plan.notifications:
        receiver, alert_ids = settings.receivers[name], [alert.episode.id for alert in group]
        if receiver.alertmanager and kind == "reminder":  # It is refreshed every few minutes.
            notifications.forget_reminders(db, name, alert_ids)
        about = key, name, queue, descriptions.get(queue, ""), kind, listed(group, receiver), len(group), thread, late
        outbox.add(
            db, IncidentNotification(*about, *told) if told.cause else AlertNotification(*about), now_ms, alert_ids
        )
