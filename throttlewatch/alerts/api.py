"""What people do with alerts: list them, look into one, acknowledge, silence and backtest."""

import copy
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from datetime import datetime

from throttlewatch import NotFound, ThrottlewatchError
from throttlewatch.alerts.evaluation.backtest import backtest
from throttlewatch.alerts.evaluation.blocking import would_block
from throttlewatch.alerts.evaluation.progress import load_progress
from throttlewatch.alerts.paging import ledger
from throttlewatch.alerts.records import Action, Alert, Chart, Pending, as_action, as_alert
from throttlewatch.alerts.relevance import Relevance
from throttlewatch.alerts.rules.loading import rule_from_json
from throttlewatch.alerts.rules.matchers import RULE_LABELS, why_unmatchable
from throttlewatch.alerts.rules.reloading import RulesInForce
from throttlewatch.alerts.rules.rule import Rule, ScanContext
from throttlewatch.alerts.settings import SEVERITIES, AlertSettings
from throttlewatch.analytics.engine.store import EventStore, StoreUnavailable
from throttlewatch.analytics.queries.alerting import alert_history
from throttlewatch.analytics.queries.alerting.arrivals import stored_hours
from throttlewatch.analytics.queries.alerting.selection import EVERY_ORIGIN
from throttlewatch.config.durations import parse_lifetime
from throttlewatch.config.yaml_file import ConfigError
from throttlewatch.notify import outbox
from throttlewatch.overrides.allowlist import Allowlist
from throttlewatch.state.database import Transaction
from throttlewatch.state.leadership import election
from throttlewatch.state.people_records import Actor, AuditAction, AuditEntry, new_id
from throttlewatch.state.records import Episode, Silence
from throttlewatch.state.tables import alerts, audit, silences
from throttlewatch.times import HOUR_MS, SECOND_MS, iso, to_milliseconds, to_time

HISTORY_ORIGINS = ("import", "replay")
MAX_MATCHERS, MAX_TEXT = 20, 2000
_END_OF_TIME_MS = 2**42
_ACTIONS = ("acknowledge", "unacknowledge", "silence", "expire")


class AlertApiError(ThrottlewatchError):
    """What was asked cannot be done."""


class AlertApi:
    """Usable from any thread or process. It changes alerts only where a scheduler will see it, unless `offline`."""

    def __init__(
        self,
        store: EventStore,
        settings: AlertSettings,
        clock: Callable[[], float] = time.time,
        *,
        offline: bool = False,
    ) -> None:
        self._store, self._settings, self._clock, self._offline = store, settings, clock, offline
        self.state = settings.open_state_in(store.data)
        self._election = election(self.state)
        self._rules: RulesInForce | None = None
        self._history_lock = threading.Lock()
        self._history_cache: tuple[object, list[Episode]] = (None, [])

    @property
    def writable(self) -> bool:
        """Whether a scheduler is using this state."""
        return self._election.has_scheduler()

    def rules(self) -> list[Rule]:
        return self.rules_in_force().rules

    def rules_in_force(self) -> RulesInForce:
        """Raises `ConfigError` if the file has been broken since this process began."""
        self._rules = self._rules or RulesInForce(self._settings.rules)
        self._rules.refresh()
        return self._rules

    def alerts(
        self, start: datetime, end: datetime, labels: Mapping[str, str] | None = None, *, with_deliveries: bool = True
    ) -> list[Alert]:
        """The alerts that were firing at some time in the range, newest first, with those of imported history."""
        first, last = to_milliseconds(start), to_milliseconds(end)
        past = [
            as_alert(one, history=True)
            for one in self._history()
            if one.fired_at_ms < last and one.resolves_at_ms > first
        ]
        found = self._live(first, last, with_deliveries=with_deliveries) + past
        return _newest_first([alert for alert in found if not labels or labels.items() <= alert.all_labels.items()])

    def relevance(self) -> Relevance:
        """Of the alerts that were raised, and those of imported history."""
        rules: list[Rule] = []
        with suppress(ConfigError):
            rules = self.rules()
        return Relevance(self._store, rules, HISTORY_ORIGINS, _END_OF_TIME_MS)

    def firing(self) -> list[Alert]:
        return _newest_first(self._live(_END_OF_TIME_MS, _END_OF_TIME_MS))

    def firing_counts(self) -> Counter[tuple[str, str]]:
        """By rule and severity."""
        with self.state.reading() as db:
            return Counter((one.rule, one.severity) for one, *_ in alerts.active(db, _END_OF_TIME_MS))

    def delivery_counts(self) -> dict[str, ledger.DeliveryCounts]:
        """By receiver."""
        with self.state.reading() as db:
            return ledger.delivery_counts(db, self._settings.receivers, self._now_ms())

    def pending(self) -> list[Pending]:
        with self.state.reading() as db:
            rules = load_progress(db).rules
        return [Pending(name, dict(labels), to_time(at)) for name, rule in rules.items() for labels, at in rule.pending]

    def evaluated_at(self) -> datetime | None:
        """When the scheduler last read the store."""
        with self.state.reading() as db:
            evaluated_at_ms = load_progress(db).evaluated_at_ms
        return None if evaluated_at_ms is None else to_time(evaluated_at_ms)

    def get(self, alert_id: str) -> Alert | None:
        if not _is_id(alert_id):
            return None
        if live := self._live(0, _END_OF_TIME_MS, alert_id):
            return live[0]
        episode = copy.copy(next((episode for episode in self._history() if episode.id == alert_id), None))
        if episode and (rule := self._rule(episode.rule)):
            needed = {name: [one for one in self._history() if one.rule == name] for name in rule.needs}
            rule.describe(ScanContext(self._store, HISTORY_ORIGINS, self.rules(), needed), [episode])
        return as_alert(episode, history=True) if episode else None

    def rule_of(self, alert: Alert) -> Rule | None:
        """As it was when the alert fired. For an alert that has no copy of it, such as history, as it is now."""
        with self.state.reading() as db:
            definition = None if alert.history else alerts.rule_definition(db, alert.id)
        return rule_from_json(definition) if definition else self._rule(alert.rule)

    def chart(self, alert: Alert) -> Chart | None:
        """By the rule as it was when the alert fired. None for a health alert."""
        if not (rule := self.rule_of(alert)):
            return None
        covering = {name: self._episodes_of(name, alert, 2 * rule.window + HOUR_MS) for name in rule.needs}
        context = ScanContext(self._store, HISTORY_ORIGINS if alert.history else ["live"], self.rules(), covering)
        return rule.chart(context, alert, _END_OF_TIME_MS if alert.history and alert.resolved_at else self._now_ms())

    def backtest(
        self, start: datetime | None = None, end: datetime | None = None, rules: Sequence[Rule] | None = None
    ) -> list[Alert]:
        """What the rules would have raised on all stored rows, oldest first. Nothing is stored or sent."""
        if start and end and start >= end:
            raise AlertApiError(f"the range starts at {iso(start)}, which is not before its end at {iso(end)}")
        first, last = (
            None if time is None else min(max(to_milliseconds(time), 0), _END_OF_TIME_MS) for time in (start, end)
        )
        tested = self.rules() if rules is None else rules
        episodes = backtest(self._store, tested, self._now_ms(), first, last, EVERY_ORIGIN)
        if any(rule.block_action for rule in tested):
            with self.state.reading() as db:
                allowlist = Allowlist(db, self._settings.never_block, self._now())
            would_block(ScanContext(self._store, EVERY_ORIGIN, tested), episodes, allowlist)
        return [as_alert(episode, history=True) for episode in episodes]

    def acknowledge(self, alert_id: str, actor: Actor, note: str = "") -> Alert:
        """Stops an alert's reminders. The first acknowledgement stands, and a later one only adds its note."""
        with self._writing() as db:
            entry = self._about_alert(db, alert_id, actor, "acknowledge", "acknowledged the alert", note)
            if alerts.acknowledge(db, alert_id, entry.at, actor.signature) or entry.detail:
                audit.add(db, entry)
        return self._live(0, _END_OF_TIME_MS, alert_id)[0]

    def unacknowledge(self, alert_id: str, actor: Actor, note: str = "") -> Alert:
        """Reminders are due again, as if nobody had acknowledged it."""
        with self._writing() as db:
            entry = self._about_alert(db, alert_id, actor, "unacknowledge", "undid the acknowledgement", note)
            if not alerts.unacknowledge(db, alert_id):
                raise AlertApiError("this alert is not acknowledged")
            audit.add(db, entry)
        return self._live(0, _END_OF_TIME_MS, alert_id)[0]

    def sendable_again(self, alert_id: str) -> Counter[str]:
        """By receiver, how many notifications `send_again` would queue."""
        with self.state.reading() as db:
            stored = alerts.get(db, alert_id)
            refused = ledger.to_send_again(db, stored.episode, self._now_ms()) if stored else []
        return Counter(one.receiver for one in refused)

    def send_again(self, alert_id: str, actor: Actor, receiver: str = "") -> Counter[str]:
        """Queue the notifications that were given up, for one receiver or for all. Returns how many, by receiver."""
        with self._writing() as db:
            entry = self._about_alert(db, alert_id, actor, "send-again", "had notifications sent again", "")
            [stored] = alerts.with_ids(db, [alert_id])
            found = ledger.to_send_again(db, stored.episode, self._now_ms())
            if not (refused := [one for one in found if receiver in ("", one.receiver)]):
                whose = f" to {receiver!r}" if receiver else ""
                raise AlertApiError(f"this alert has no failed notification{whose} that can be sent again")
            for one in refused:
                outbox.send_again(db, one, self._now_ms())
            counts = Counter(one.receiver for one in refused)
            audit.add(db, replace(entry, detail=", ".join(f"{count:,} to {name}" for name, count in counts.items())))
        return counts

    def silence(self, matchers: Mapping[str, str], duration: str, reason: str, actor: Actor) -> Silence:
        """For `duration`, send nothing about the alerts that have all of these labels. They are still raised."""
        _check_matchers(matchers)
        with suppress(ConfigError):
            self._check_can_match(matchers)
        _check_text("the reason", reason)
        _check_text("the name", actor.signature)
        now = self._now()
        try:
            expires_at = now + parse_lifetime(duration)
        except ValueError as error:
            raise AlertApiError(f"the duration: {error}") from None
        silence = Silence(new_id(), dict(matchers), reason, actor.signature, now, expires_at)
        with self._writing() as db:
            silences.add(db, silence)
            audit.add(
                db, AuditEntry(now, actor, "silence", "silenced", silence.id, "", silence.matchers, expires_at, reason)
            )
        return silence

    def silences(self, expired: bool = False) -> list[Silence]:
        """Newest first; with `expired`, the past ones as well."""
        with self.state.reading() as db:
            return silences.everything(db) if expired else silences.in_force(db, self._now())

    def expire_silence(self, silence_id: str, actor: Actor) -> None:
        _check_text("the name", actor.signature)
        with self._writing() as db:
            if not (_is_id(silence_id) and silences.expire(db, silence_id, self._now())):
                raise NotFound(f"no silence in force has the id {silence_id!r}")
            labels = next((entry.labels for entry in audit.of_subjects(db, [silence_id])), {})
            audit.add(db, AuditEntry(self._now(), actor, "expire", "ended the silence", silence_id, labels=labels))

    def actions(self, limit: int = 1000) -> list[Action]:
        """The latest acknowledgements and changes to silences, newest first."""
        with self.state.reading() as db:
            return list(map(as_action, audit.latest(db, limit, actions=_ACTIONS)))

    def _now_ms(self) -> int:
        return round(self._clock() * SECOND_MS)

    def _now(self) -> datetime:
        return to_time(self._now_ms())

    def _rule(self, name: str) -> Rule | None:
        return next((rule for rule in self.rules() if rule.name == name), None)

    def _check_can_match(self, matchers: Mapping[str, str]) -> None:
        names = [matchers[label] for label in RULE_LABELS if label in matchers]
        if why_unmatchable(self.rules(), names, matchers, ()):  # An alert keeps its labels when its rule is edited.
            seen = {label for alert in self.firing() if alert.rule in names or not names for label in alert.labels}
            if why := why_unmatchable(self.rules(), names, matchers, seen):
                raise AlertApiError(why)

    def _writing(self) -> AbstractContextManager[Transaction]:
        if not (self._offline or self.writable):
            raise AlertApiError(
                f"no alert scheduler is using {self.state.place}, so nobody would read this. Give the data directory "
                "or the `state` setting of the `throttlewatch serve` that runs alerts"
            )
        return self.state.writing()

    def _about_alert(
        self, db: Transaction, alert_id: str, actor: Actor, action: AuditAction, summary: str, note: str
    ) -> AuditEntry:
        _check_text("the name", actor.signature)
        if note := note.strip():
            _check_text("the note", note)
        if not (stored := _is_id(alert_id) and alerts.get(db, alert_id)):
            raise NotFound(f"no live alert has the id {alert_id!r}")
        labels = {"rule": stored.episode.rule, **dict(stored.episode.labels)}
        return AuditEntry(self._now(), actor, action, summary, alert_id, alert_id, labels, detail=note)

    def _live(
        self, start_ms: int, end_ms: int, alert_id: str | None = None, *, with_deliveries: bool = True
    ) -> list[Alert]:
        with self.state.reading() as db:
            stored = (
                list(filter(None, [alerts.get(db, alert_id)])) if alert_id else alerts.active(db, start_ms + 1, end_ms)
            )
            in_force = silences.in_force(db, self._now())
            silenced = {one.id for one, *_ in stored if any(silence.covers(one.all_labels) for silence in in_force)}
            ids = [one.id for one, *_ in stored] if with_deliveries else []
            deliveries = ledger.deliveries(db, ids, silenced, with_attempts=bool(alert_id))
            notes = _notes(audit.of_subjects(db, (one.episode.id for one in stored if one.acknowledged_at)))
        found = {alert.id: alert for alert in self._copies(start_ms, end_ms, alert_id)}
        for alert in stored:
            is_silenced = alert.episode.id in silenced and not alert.episode.resolved
            found[alert.episode.id] = as_alert(
                alert,
                silenced=is_silenced,
                deliveries=deliveries[alert.episode.id],
                acknowledged_note=notes.get(alert.episode.id, ""),
            )
        return list(found.values())

    def _copies(self, start_ms: int, end_ms: int, alert_id: str | None = None) -> list[Alert]:
        """A scheduler on another host, with a SQLite file of its own, shares only its copies on a ClickHouse server."""
        if not self._store.url or self.state.shared or self.writable:
            return []
        start_ms, end_ms = (min(max(time, 0), _END_OF_TIME_MS) for time in (start_ms, end_ms))
        return [Alert(**row) for row in alert_history.read_alerts(self._store, start_ms, end_ms, alert_id)]

    def _episodes_of(self, rule: str, around: Alert, margin_ms: int) -> list[Episode]:
        if around.history:
            return [episode for episode in self._history() if episode.rule == rule]
        with self.state.reading() as db:
            return [
                one.episode for one in alerts.active(db, to_milliseconds(around.fired_at) - margin_ms, rules=[rule])
            ]

    def _history(self) -> list[Episode]:
        """What the rules other than SQL ones raise on imported and replayed rows. Kept until either changes."""
        # A broken rules file or an absent store must not hide the live alerts that report it.
        with self._history_lock, suppress(ConfigError, StoreUnavailable):
            rules = [rule for rule in self.rules() if rule.reads_events and not rule.runs_user_sql]
            hours = stored_hours(self._store, HISTORY_ORIGINS)
            if self._history_cache[0] != (rules, hours):
                over = HOUR_MS + max((rule.reach + rule.resolve_after for rule in rules), default=0)
                end = hours[-1][0] + over if hours else 0
                self._history_cache = (rules, hours), backtest(self._store, rules, end, None, end, HISTORY_ORIGINS)
        return self._history_cache[1]


def _newest_first(found: list[Alert]) -> list[Alert]:
    return sorted(found, key=lambda alert: (alert.fired_at, alert.value), reverse=True)


def _notes(entries: list[AuditEntry]) -> dict[str, str]:
    """By alert, the note of the acknowledgement that stands."""
    notes: dict[str, str] = {}
    for entry in entries:
        if entry.action == "unacknowledge":
            notes.pop(entry.alert, None)
        elif entry.action == "acknowledge":
            notes.setdefault(entry.alert, entry.detail)
    return notes


def _is_id(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{16}", text))


def _check_text(what: str, text: str) -> None:
    if not text.strip():
        raise AlertApiError(f"{what} is empty")
    if len(text) > MAX_TEXT:
        raise AlertApiError(f"{what} is longer than the limit of {MAX_TEXT:,} characters")
    if re.search("[\ud800-\udfff]", text):
        raise AlertApiError(f"{what} is not valid Unicode")


def _check_matchers(matchers: Mapping[str, str]) -> None:
    if not 1 <= len(matchers) <= MAX_MATCHERS:
        raise AlertApiError(f"a silence needs from 1 to {MAX_MATCHERS} matchers, such as rule=client-throttles")
    for name, value in matchers.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,99}", name):
            raise AlertApiError(f"{name[:100]!r} is not a label's name")
        if value:  # A label can be empty, as the user agent of a caller that sent none.
            _check_text(f"the value of {name}", value)
    if matchers.get("severity", "info") not in SEVERITIES:
        raise AlertApiError(f"severity is one of {', '.join(SEVERITIES)}")
