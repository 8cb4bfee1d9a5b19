"""Keeps each notice until its receiver has taken it."""

import logging
import uuid
from collections.abc import Callable, Sequence

import msgspec

from throttlewatch.alerts.notify import planning
from throttlewatch.alerts.notify.messages import Notice
from throttlewatch.alerts.notify.receivers import DeliveryError
from throttlewatch.alerts.records import as_alert
from throttlewatch.alerts.rules.kinds import Rule
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.state.database import Transaction
from throttlewatch.state.leadership import Term
from throttlewatch.state.tables import alerts, notices, silences
from throttlewatch.times import HOUR_MS, MINUTE_MS, SECOND_MS, to_time

LISTED_ALERTS = 50
LONGEST_BACK_OFF_MS = 5 * MINUTE_MS
ATTEMPTS_IF_REFUSED = 3

decode_notice = msgspec.json.Decoder(Notice).decode
log = logging.getLogger(__name__)


def enqueue(db: Transaction, settings: AlertSettings, rules: Sequence[Rule], now_ms: int) -> None:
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


def deliver(term: Term, receiver: str, send: Callable[[Notice], None], clock_ms: Callable[[], int]) -> bool:
    """Try a receiver's next due notice, and return whether it was taken. Each rule's notices go in order.

    Success is recorded only afterwards, so a crash in between sends the same notice, with the same key, again.
    """
    with term.state.reading() as db:
        if not (queued := notices.next_due(db, receiver, clock_ms())):
            return False
        notice = decode_notice(notices.body(db, queued.id))
    if not term.is_current:
        return False
    failure, attempts = None, queued.attempts + 1
    try:
        send(notice)
    except DeliveryError as error:
        failure = error
        log.warning(
            "the receiver %s did not take a notice of %s (attempt %d): %s", receiver, queued.rule, attempts, error
        )
    with term.writing() as db:
        if failure is None or (failure.permanent and attempts >= ATTEMPTS_IF_REFUSED):
            notices.finish(db, queued.id, attempts, clock_ms(), str(failure or ""))
        else:
            back_off_ms = min(SECOND_MS * 2 ** min(attempts, 20), LONGEST_BACK_OFF_MS)
            wait_ms = max(back_off_ms, min(failure.retry_after_ms, HOUR_MS))
            notices.retry_at(db, queued.id, attempts, clock_ms() + wait_ms, str(failure))
    return failure is None


def failing_receivers(db: Transaction, now_ms: int) -> dict[str, str]:
    """The last error of each receiver that has a notice to retry, or that refused one for good in the last hour."""
    return {notice.receiver: notice.error for notice in notices.failed(db, now_ms - HOUR_MS)}
