"""Lists alerts and incidents, looks into one, and backtests."""

import copy
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from operator import attrgetter

from throttlewatch import ThrottlewatchError
from throttlewatch.alerts.evaluation.backtest import backtest
from throttlewatch.alerts.evaluation.blocking import would_block
from throttlewatch.alerts.evaluation.progress import load_progress
from throttlewatch.alerts.incidents.findings import explain
from throttlewatch.alerts.incidents.incident import Incident, incidents_of
from throttlewatch.alerts.paging import ledger
from throttlewatch.alerts.records import Alert, AnyAlert, Chart, Listed, Pending, as_alert
from throttlewatch.alerts.relevance import Relevance
from throttlewatch.alerts.rules.loading import rule_from_json
from throttlewatch.alerts.rules.reloading import RulesInForce
from throttlewatch.alerts.rules.rule import Rule, ScanContext
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.analytics.engine.store import EventStore, StoreUnavailable
from throttlewatch.analytics.queries.alerting import alert_history
from throttlewatch.analytics.queries.alerting.arrivals import stored_hours
from throttlewatch.analytics.queries.alerting.selection import EVERY_ORIGIN
from throttlewatch.analytics.queries.pages.sharing import shared
from throttlewatch.config.yaml_file import ConfigError
from throttlewatch.overrides.allowlist import Allowlist
from throttlewatch.state.database import Transaction
from throttlewatch.state.leadership import election
from throttlewatch.state.people_records import AuditEntry
from throttlewatch.state.records import Episode, StoredAlert, counterpart
from throttlewatch.state.tables import alerts, audit, silences
from throttlewatch.times import HOUR_MS, SECOND_MS, iso, to_milliseconds, to_time

HISTORY_ORIGINS = ("import", "replay")
LARGE_INCIDENT, LATEST_OF_A_RULE = 2000, 200  # In alerts.
_END_OF_TIME_MS = 2**42


class AlertApiError(ThrottlewatchError):
    """What was asked cannot be done."""


class AlertReader:
    """Usable from any thread or process."""

    def __init__(self, store: EventStore, settings: AlertSettings, clock: Callable[[], float] = time.time) -> None:
        self._store, self._settings, self._clock = store, settings, clock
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
        found = self._live(first, last, with_deliveries=with_deliveries) + self._past(first, last)
        return _newest_first([alert for alert in found if not labels or labels.items() <= alert.all_labels.items()])

    def listed(self, start: datetime, end: datetime) -> list[Listed]:
        """The same alerts, at a fraction of the cost."""
        first, last = to_milliseconds(start), to_milliseconds(end)
        with self.state.reading() as db:
            own = alerts.outlines(db, first + 1, last)
        live: list[Listed] = [*self._copies(first, last), *own]
        return _newest_first([*{one.id: one for one in live}.values(), *self._past(first, last)])

    def whole(self, listed: Sequence[Listed]) -> list[Alert]:
        """Without any that has been erased meanwhile."""
        with self.state.reading() as db:
            stored = alerts.with_ids(db, (one.id for one in listed if not isinstance(one, Alert)))
            found = {one.id: one for one in self._described(db, stored, with_deliveries=True)}
        return [alert for one in listed if (alert := one if isinstance(one, Alert) else found.get(one.id))]

    def relevance(self, start_ms: int, end_ms: int) -> Relevance:
        """Of the alerts in a range that were raised, and those of imported history."""
        rules: list[Rule] = []
        with suppress(ConfigError):
            rules = self.rules()
        return Relevance(self._store, rules, HISTORY_ORIGINS, start_ms, end_ms)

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
        if not is_id(alert_id):
            return None
        if live := self._one(alert_id):
            return live
        episode = copy.copy(next((episode for episode in self._history() if episode.id == alert_id), None))
        if episode and (rule := self._rule(episode.rule)):
            needed = {name: [one for one in self._history() if one.rule == name] for name in rule.needs}
            rule.describe(ScanContext(self._store, HISTORY_ORIGINS, self.rules(), needed), [episode])
        return as_alert(episode, history=True) if episode else None

    def find(self, id: str) -> Alert | Incident | None:
        return self.get(id) or self.incident(id)

    def incidents(self, among: Iterable[Listed]) -> list[Incident]:
        """Those of these alerts, whole and in the same order."""
        return self._incidents(among, {})

    def incidents_in_brief(self, among: Sequence[Listed]) -> tuple[list[Incident], dict[str, int]]:
        """The same for a list. A very large one has only its firing and latest alerts, and by id its full size."""
        with self.state.reading() as db:
            sizes = alerts.sizes_of_incidents(db, (one.incident for one in among if not one.history))
        large = {id: by_rule for id, by_rule in sizes.items() if sum(by_rule.values()) > LARGE_INCIDENT}
        return self._incidents(among, large), {id: sum(by_rule.values()) for id, by_rule in large.items()}

    def _incidents(self, among: Iterable[Listed], large: Mapping[str, Iterable[str]]) -> list[Incident]:
        wanted = dict.fromkeys((one.incident, one.history) for one in among)
        with self.state.reading() as db:
            stored = alerts.of_incidents(db, (id for id, is_history in wanted if not is_history and id not in large))
            for id, rules in large.items():
                stored += alerts.ends_of_incident(db, id, rules, LATEST_OF_A_RULE)
            members = self._described(db, stored, with_deliveries=True)
        members += [one for one in self._copies(0, _END_OF_TIME_MS) if (one.incident, False) in wanted]
        if any(is_history for _, is_history in wanted):
            members += [as_alert(one, history=True) for one in self._history() if (one.incident, True) in wanted]
        found = {(one.id, one.history): one for one in incidents_of({one.id: one for one in members}.values())}
        return [found[key] for key in wanted if key in found]

    def incident(self, id: str) -> Incident | None:
        """The one with this id, or that it has since become part of."""
        with self.state.reading() as db:
            stored = [] if not is_id(id) or alerts.get(db, id) else named_by(db, id)
            members = self._described(db, stored, with_deliveries=True, with_attempts=True)
        if not members and is_id(id):
            past = (as_alert(one, history=True) for one in self._history() if one.incident == id)
            members = [one for one in self._copies(0, _END_OF_TIME_MS) if one.incident == id] or list(past)
        return next(iter(incidents_of(members)), None)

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
        self,
        start: datetime | None = None,
        end: datetime | None = None,
        rules: Sequence[Rule] | None = None,
        *,
        explained: bool = False,
    ) -> list[Alert]:
        """What the rules would have raised on all stored rows, oldest first; if `explained`, with their incidents."""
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
        if explained:
            explain(ScanContext(self._store, EVERY_ORIGIN, tested), episodes, last or self._now_ms())
        return [as_alert(episode, history=True) for episode in episodes]

    def _now_ms(self) -> int:
        return round(self._clock() * SECOND_MS)

    def _now(self) -> datetime:
        return to_time(self._now_ms())

    def _rule(self, name: str) -> Rule | None:
        return next((rule for rule in self.rules() if rule.name == name), None)

    def _live(self, start_ms: int, end_ms: int, *, with_deliveries: bool = True) -> list[Alert]:
        with self.state.reading() as db:
            own = self._described(db, alerts.active(db, start_ms + 1, end_ms), with_deliveries=with_deliveries)
        return list({alert.id: alert for alert in [*self._copies(start_ms, end_ms), *own]}.values())

    def _past(self, start_ms: int, end_ms: int) -> list[Alert]:
        found = (one for one in self._history() if one.fired_at_ms < end_ms and one.resolves_at_ms > start_ms)
        return [as_alert(one, history=True) for one in found]

    def _one(self, alert_id: str) -> Alert | None:
        with self.state.reading() as db:
            own = self._described(db, alerts.with_ids(db, [alert_id]), with_deliveries=True, with_attempts=True)
        return next(iter(own or self._copies(0, _END_OF_TIME_MS, alert_id)), None)

    def _described(
        self, db: Transaction, stored: list[StoredAlert], *, with_deliveries: bool, with_attempts: bool = False
    ) -> list[Alert]:
        in_force = silences.in_force(db, self._now())
        silenced = {one.id for one, *_ in stored if any(silence.covers(one) for silence in in_force)}
        ids = [one.id for one, *_ in stored] if with_deliveries else []
        deliveries = ledger.deliveries(db, ids, silenced, with_attempts)
        subjects = {id for one in stored if one.acknowledged_at for id in (one.episode.id, one.episode.incident_id)}
        notes = _notes(audit.of_subjects(db, subjects))
        return [
            as_alert(
                alert,
                silenced=(one := alert.episode).id in silenced and not one.resolved,
                deliveries=deliveries[one.id],
                acknowledged_note=(notes.get(one.id) or notes.get(one.incident_id, "")) * bool(alert.acknowledged_at),
            )
            for alert in stored
        ]

    def _copies(self, start_ms: int, end_ms: int, alert_id: str | None = None) -> list[Alert]:
        """A scheduler on another host, with a SQLite file of its own, shares only its copies on a ClickHouse server."""
        if not self._store.url or self.state.shared or self.writable:
            return []
        start_ms, end_ms = (min(max(time, 0), _END_OF_TIME_MS) for time in (start_ms, end_ms))
        rows = alert_history.read_alerts(self._store, start_ms, end_ms, alert_id)
        return [Alert(incident=row.pop("incident") or counterpart(row["id"]), **row) for row in rows]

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
        with suppress(ConfigError, StoreUnavailable):
            hours = shared((self._store, "history"), lambda: stored_hours(self._store, HISTORY_ORIGINS))
            with self._history_lock:
                rules = [rule for rule in self.rules() if rule.reads_events and not rule.runs_user_sql]
                if self._history_cache[0] != (rules, hours):
                    over = HOUR_MS + max((rule.reach + rule.resolve_after for rule in rules), default=0)
                    end = hours[-1][0] + over if hours else 0
                    episodes = backtest(self._store, rules, end, None, end, HISTORY_ORIGINS)
                    explain(ScanContext(self._store, HISTORY_ORIGINS, rules), episodes, end)
                    self._history_cache = (rules, hours), episodes
        return self._history_cache[1]


def named_by(db: Transaction, id: str) -> list[StoredAlert]:
    """An alert, or an incident's alerts, oldest first. An incident that has joined another stands for that one."""
    if not is_id(id):
        return []
    if alert := alerts.get(db, id):
        return [alert]
    found = alerts.of_incidents(db, [id])
    found = found or alerts.of_incidents(db, (one.incident_id for one, *_ in alerts.with_ids(db, [counterpart(id)])))
    return sorted(found, key=lambda one: (one.episode.fired_at_ms, one.episode.id))


def _newest_first(found: list[AnyAlert]) -> list[AnyAlert]:
    return sorted(found, key=attrgetter("fired_at_ms", "value"), reverse=True)


def _notes(entries: list[AuditEntry]) -> dict[str, str]:
    """By alert or incident, the note of the acknowledgement that stands."""
    notes: dict[str, str] = {}
    for entry in entries:
        if entry.action == "unacknowledge":
            notes.pop(entry.subject, None)
        elif entry.action == "acknowledge":
            notes.setdefault(entry.subject, entry.detail)
    return notes


def is_id(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{16}", text))
