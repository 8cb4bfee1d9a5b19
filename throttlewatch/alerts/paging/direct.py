"""Notifications of faults in the scheduler itself, which must go out when the state database cannot be used."""

import secrets
import socket
import threading
from collections.abc import Callable, Collection
from typing import NamedTuple

import msgspec

from throttlewatch.alerts.incidents.sentences import of_health
from throttlewatch.alerts.paging.planning import BURST_PERIOD_MS
from throttlewatch.alerts.paging.queueing import enqueue_alerts
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.notify.sender import Sender
from throttlewatch.state.database import MemoryState, StateDatabase
from throttlewatch.state.leadership import Term
from throttlewatch.state.records import Episode
from throttlewatch.state.tables import alerts, notifications


class DirectRule(NamedTuple):
    name: str
    description: str


class DirectNotifier:
    """An outbox in memory, so routes, retries and reminders are as for any alert. Silences do not reach it.

    Its alerts are critical, and have the label `host`. Thread-safe.
    """

    def __init__(
        self,
        settings: AlertSettings,
        clock_ms: Callable[[], int],
        snapshot: bytes = b"",
        rules: Collection[DirectRule] = (),
    ) -> None:
        """With another's `snapshot`, it carries on with that one's alerts, which are of these `rules`."""
        self._settings, self._clock_ms = settings, clock_ms
        self._memory = MemoryState(snapshot)
        self._term = Term(self._memory)
        self._senders = {name: Sender(name, settings, clock_ms) for name in settings.receivers}
        self._firing: dict[DirectRule, Episode] = {}
        self._rules: set[DirectRule] = set()
        self._reporting = threading.Lock()
        if snapshot:
            self._rules = set(rules)
            with self._memory.reading() as db:
                firing = {one.rule: one for one, *_ in alerts.everything(db) if not one.resolved}
            self._firing = {rule: firing[rule.name] for rule in rules if rule.name in firing}

    def alert_ids(self) -> set[str]:
        """Of those that have yet to be archived."""
        if not self._rules:
            return set()
        with self._memory.reading() as db:
            return {one.id for one, *_ in alerts.everything(db)}

    def snapshot(self) -> bytes:
        """Empty if it has no alerts."""
        return self._memory.snapshot() if self.alert_ids() else b""

    def report(self, rule: DirectRule, summary: str | None) -> None:
        """Say every few seconds how things stand: what is wrong, or None. It waits for no disk and no network."""
        with self._reporting:
            if summary is None and rule not in self._rules:
                return
            self._rules.add(rule)
            now_ms, before = self._clock_ms(), self._firing.pop(rule, None)
            with self._term.writing() as db:
                if before:
                    after = msgspec.structs.replace(
                        before, summary=summary or before.summary, resolved=summary is None, resolves_at_ms=now_ms
                    )
                    alerts.update(db, [(before, after)])
                    self._firing |= {} if after.resolved else {rule: after}
                elif summary is not None:
                    self._firing[rule] = _start(rule, summary, now_ms)
                    alerts.add(db, [self._firing[rule]], None)
                enqueue_alerts(db, self._settings, list(self._rules), now_ms)

    def deliver(self, receiver: str) -> None:
        """Send a receiver its due notifications, up to the first failure. Each receiver is for one thread at a time."""
        while self._rules and self._senders[receiver].send_next(self._term):
            pass

    def archive(self, state: StateDatabase) -> None:
        """Move the alerts that are over and done with, and their ledgers, to the state database."""
        if not self._rules:
            return
        with self._term.state.reading() as db:
            ledger = notifications.ledger(db, (one.id for one, *_ in alerts.everything(db)))
            busy = {one.id for one, *_ in alerts.unsettled(db)}
            busy |= {alert_id for alert_id, own in ledger.items() if not all(one.notification.outcome for one in own)}
            over = [alert for alert in alerts.everything(db) if alert.episode.id not in busy]
            attempts = notifications.attempts(db, (one.notification.id for own in ledger.values() for one in own))
        for alert in over:
            alert_id = alert.episode.id
            with state.writing() as db:
                if not alerts.get(db, alert_id):
                    alerts.add(db, [alert.episode], None)
                    alerts.mark_settled(db, [alert_id])
                    alerts.mark_not_sent(db, {alert_id: alert.not_sent})
                    for notification, *_ in ledger[alert_id]:
                        notifications.add_attempts(
                            db, notifications.add(db, notification, None, [alert_id]), attempts[notification.id]
                        )
            with self._term.writing() as db:
                alerts.delete(db, [alert_id])
                notifications.prune(db, self._clock_ms() - BURST_PERIOD_MS)


def _start(rule: DirectRule, summary: str, now_ms: int) -> Episode:
    labels = (("host", socket.gethostname()),)
    episode = Episode(secrets.token_hex(8), rule.name, labels, "critical", 0, "", now_ms, now_ms, now_ms, 1, summary)
    episode.incident, episode.finding = episode.incident_id, of_health(rule.name)
    return episode
