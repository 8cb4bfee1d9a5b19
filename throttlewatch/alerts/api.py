"""What people do with alerts: list them, look into one, acknowledge, silence and backtest."""

import copy
import re
import secrets
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import datetime

import msgspec

from throttlewatch import ThrottlewatchError
from throttlewatch.alerts.erasure import erase
from throttlewatch.alerts.evaluation import charts
from throttlewatch.alerts.evaluation.backtest import backtest
from throttlewatch.alerts.evaluation.breaches import Scanner
from throttlewatch.alerts.evaluation.episodes import Episode
from throttlewatch.alerts.evaluation.health import HEALTH_LABELS
from throttlewatch.alerts.notify.outbox import as_alert
from throttlewatch.alerts.records import Action, Alert, Chart, Delivery, Pending, Silence, iso, to_milliseconds, to_time
from throttlewatch.alerts.rules import CountRule, HealthRule, RatioRule, Rule, RulesInForce, SqlRule
from throttlewatch.alerts.settings import HOUR_MS, SECOND_MS, SEVERITIES, AlertSettings, parse_duration
from throttlewatch.alerts.state import State, active_since, decode_episode, load_progress, load_silences
from throttlewatch.analytics.engine.store import EventStore, StoreUnavailable
from throttlewatch.analytics.queries.alerting import alert_history
from throttlewatch.analytics.queries.alerting.arrivals import stored_hours
from throttlewatch.analytics.queries.alerting.selection import EVERY_ORIGIN
from throttlewatch.config.yaml_file import ConfigError

HISTORY_ORIGINS = ("import", "replay")
MAX_MATCHERS, MAX_TEXT = 20, 2000
_END_OF_TIME = 2**42


class AlertApiError(ThrottlewatchError):
    """What was asked cannot be done."""


class NotFound(AlertApiError):
    """No alert or silence has that id."""


class AlertApi:
    """Usable from any thread or process. Away from the scheduler's data directory it can only read, from ClickHouse."""

    def __init__(self, store: EventStore, settings: AlertSettings, clock: Callable[[], float] = time.time) -> None:
        self._store, self._settings, self._clock = store, settings, clock
        self._state = State(store.data)
        self._rules: RulesInForce | None = None
        self._history_lock = threading.Lock()
        self._history_cache: tuple[object, list[Episode]] = (None, [])

    @property
    def writable(self) -> bool:
        """Whether a scheduler has used this data directory."""
        return self._state.exists()

    def rules(self) -> list[Rule]:
        self._rules = self._rules or RulesInForce(self._settings.rules)
        self._rules.refresh()
        return self._rules.rules

    def alerts(self, start: datetime, end: datetime, labels: Mapping[str, str] | None = None) -> list[Alert]:
        """The alerts that were firing at some time in the range, newest first, with those of imported history."""
        first, last = to_milliseconds(start), to_milliseconds(end)
        past = [one.as_alert(history=True) for one in self._history() if one.fired_at < last and one.quiet_at > first]
        wanted = (labels or {}).items()
        return _newest_first([alert for alert in self._live(first, last) + past if wanted <= alert.all_labels.items()])

    def firing(self) -> list[Alert]:
        return _newest_first(self._live(_END_OF_TIME, _END_OF_TIME))

    def pending(self) -> list[Pending]:
        if not self.writable:
            return []
        with self._state.reading() as db:
            rules = load_progress(db).rules
        return [Pending(name, dict(labels), to_time(at)) for name, rule in rules.items() for labels, at in rule.pending]

    def evaluated_at(self) -> datetime | None:
        """When the scheduler last read the store."""
        if not self.writable:
            return None
        with self._state.reading() as db:
            looked_at = load_progress(db).looked_at
        return None if looked_at is None else to_time(looked_at)

    def get(self, alert_id: str) -> Alert | None:
        if not _is_id(alert_id):
            return None
        if live := self._live(0, _END_OF_TIME, alert_id):
            return live[0]
        episode = copy.copy(next((episode for episode in self._history() if episode.id == alert_id), None))
        if episode and isinstance(rule := self._rule(episode.rule), RatioRule | CountRule):
            Scanner(self._store, HISTORY_ORIGINS, [], {}).describe(rule, [episode])
        return episode.as_alert(history=True) if episode else None

    def chart(self, alert: Alert) -> Chart | None:
        """None for a health alert, and for one whose rule is gone or now has other labels."""
        rule = self._rule(alert.rule)
        if (
            rule is None
            or isinstance(rule, HealthRule)
            or set(getattr(rule, "group_by", alert.labels)) != {*alert.labels}
        ):
            return None
        covering: dict[str, list[Episode]] = {}
        if isinstance(rule, CountRule) and rule.unless:
            covering[rule.unless] = self._episodes_of(rule.unless, alert, 2 * rule.window + HOUR_MS)
        scanner = Scanner(self._store, HISTORY_ORIGINS if alert.history else ["live"], self.rules(), covering)
        return charts.chart(scanner, rule, alert, _END_OF_TIME if alert.history and alert.resolved_at else self._now())

    def backtest(
        self, start: datetime | None = None, end: datetime | None = None, rules: Sequence[Rule] | None = None
    ) -> list[Alert]:
        """What the rules would have raised on all stored rows, oldest first. Nothing is stored or sent."""
        if start and end and start >= end:
            raise AlertApiError(f"the range starts at {iso(start)}, which is not before its end at {iso(end)}")
        first, last = (
            None if time is None else min(max(to_milliseconds(time), 0), _END_OF_TIME) for time in (start, end)
        )
        episodes = backtest(
            self._store, self.rules() if rules is None else rules, self._now(), first, last, EVERY_ORIGIN
        )
        return [episode.as_alert(history=True) for episode in episodes]

    def acknowledge(self, alert_id: str, by: str) -> Alert:
        """Stops an alert's reminders. The first acknowledgement stands."""
        _check_text("the name", by)
        with self._writing() as db:
            if not (_is_id(alert_id) and db.execute("SELECT 1 FROM alerts WHERE id = ?", [alert_id]).fetchone()):
                raise NotFound(f"no live alert has the id {alert_id!r}")
            if db.execute(
                """UPDATE alerts SET acknowledged_at = ?, acknowledged_by = ?, uncopied = uncopied + 1
                   WHERE id = ? AND acknowledged_at IS NULL RETURNING rule""",
                [self._now(), by, alert_id],
            ).fetchall():
                self._record(db, by, "acknowledge", alert_id, "")
        return self._live(0, _END_OF_TIME, alert_id)[0]

    def silence(self, matchers: Mapping[str, str], duration: str, reason: str, by: str) -> Silence:
        """For `duration`, send nothing about the alerts that have all of these labels. They are still raised."""
        _check_matchers(matchers)
        with suppress(ConfigError):
            self._check_can_match(matchers)
        _check_text("the reason", reason)
        _check_text("the name", by)
        try:
            length = parse_duration(duration)
        except ValueError as error:
            raise AlertApiError(f"the duration: {error}") from None
        if not length:
            raise AlertApiError("the duration must be above 0")
        silence_id, now = secrets.token_hex(8), self._now()
        with self._writing() as db:
            values = [silence_id, msgspec.json.encode(dict(matchers)), reason, by, now, now + length]
            db.execute("INSERT INTO silences VALUES (?, ?, ?, ?, ?, ?)", values)
            matched = ", ".join(f"{name}={value}" for name, value in matchers.items())
            self._record(db, by, "silence", silence_id, f"{matched} until {iso(to_time(now + length))}: {reason}")
        return Silence(silence_id, dict(matchers), reason, by, to_time(now), to_time(now + length))

    def silences(self, expired: bool = False) -> list[Silence]:
        """Newest first; with `expired`, the past ones as well."""
        if not self.writable:
            return []
        with self._state.reading() as db:
            return load_silences(db, 0 if expired else self._now())

    def expire_silence(self, silence_id: str, by: str) -> None:
        _check_text("the name", by)
        with self._writing() as db:
            if silence_id not in {silence.id for silence in load_silences(db, self._now())}:
                raise NotFound(f"no silence in force has the id {silence_id!r}")
            db.execute("UPDATE silences SET expires_at = ? WHERE id = ?", [self._now(), silence_id])
            self._record(db, by, "expire", silence_id, "")

    def actions(self, limit: int = 1000) -> list[Action]:
        """The latest acknowledgements and changes to silences, newest first."""
        if not self.writable:
            return []
        with self._state.reading() as db:
            rows = db.execute("SELECT * FROM actions ORDER BY rowid DESC LIMIT ?", [limit]).fetchall()
        return [Action(to_time(at), *rest) for at, *rest in rows]

    def forget(self, client: str | None = None, ip: str | None = None) -> int:
        """Erase a client or an address from alerts, notices and silences. Returns how many alerts were deleted."""
        values = [value for value in (client, ip) if value]
        if not values:
            return 0
        if self.writable:
            with self._writing() as db:
                erased = erase(db, values)
        else:
            erased = sum(not set(one.labels.values()).isdisjoint(values) for one in self._live(0, _END_OF_TIME))
        alert_history.delete_alerts(self._store, values)
        return erased

    def _now(self) -> int:
        return round(self._clock() * SECOND_MS)

    def _rule(self, name: str) -> Rule | None:
        return next((rule for rule in self.rules() if rule.name == name), None)

    def _check_can_match(self, matchers: Mapping[str, str]) -> None:
        """A misspelt silence would seem to work until someone is paged."""
        names = [matchers[label] for label in ("rule", "alertname") if label in matchers]
        rules = [rule for rule in self.rules() if rule.name in names or not names]
        if unknown := sorted(set(names) - {rule.name for rule in rules}):
            raise AlertApiError(f"no rule is named {unknown[0]!r}")
        known = {"rule", "alertname", "severity"}
        for rule in rules:
            if isinstance(rule, SqlRule):
                known.update(name for name in matchers if name in rule.sql)
            else:
                known.update(HEALTH_LABELS if isinstance(rule, HealthRule) else rule.group_by)
        if unknown := sorted(matchers.keys() - known):
            known.update(name for alert in self.firing() if alert.rule in names or not names for name in alert.labels)
        if unknown := [name for name in unknown if name not in known]:
            whose = f"of {names[0]} " if names else ""
            raise AlertApiError(
                f"no alert {whose}has the label {unknown[0]}; the labels are {', '.join(sorted(known))}"
            )

    def _writing(self) -> AbstractContextManager[sqlite3.Connection]:
        if not self.writable:
            raise AlertApiError(
                f"no alert scheduler has used {self._store.data}: silence and acknowledge alerts "
                "where `throttlewatch serve` runs them, with the same data directory"
            )
        return self._state.writing()

    def _record(self, db: sqlite3.Connection, by: str, action: str, subject: str, detail: str) -> None:
        db.execute("INSERT INTO actions VALUES (?, ?, ?, ?, ?)", [self._now(), by, action, subject, detail])

    def _live(self, start: int, end: int, alert_id: str | None = None) -> list[Alert]:
        if not self.writable:
            start, end = (min(max(time, 0), _END_OF_TIME) for time in (start, end))
            return [Alert(**row) for row in alert_history.read_alerts(self._store, start, end, alert_id)]
        with self._state.reading() as db:
            if alert_id:
                rows = db.execute("SELECT * FROM alerts WHERE id = ?", [alert_id]).fetchall()
            else:
                rows = active_since(db, start + 1, "fired_at < ?", end)
            silences, deliveries = load_silences(db, self._now()), _deliveries(db, [row["id"] for row in rows])

        def silenced(row: sqlite3.Row) -> bool:
            labels = decode_episode(row["episode"]).all_labels if silences and not row["resolved"] else None
            return labels is not None and any(silence.covers(labels) for silence in silences)

        return [as_alert(row, silenced=silenced(row), deliveries=deliveries[row["id"]]) for row in rows]

    def _episodes_of(self, rule: str, around: Alert, margin: int) -> list[Episode]:
        if around.history:
            return [episode for episode in self._history() if episode.rule == rule]
        if not self.writable:
            return []
        with self._state.reading() as db:
            rows = active_since(db, to_milliseconds(around.fired_at) - margin, "rule = ?", rule)
        return [decode_episode(row["episode"]) for row in rows]

    def _history(self) -> list[Episode]:
        """What the ratio and count rules raise on imported and replayed rows. Kept until either changes."""
        # A broken rules file or an absent store must not hide the live alerts that report it.
        with self._history_lock, suppress(ConfigError, StoreUnavailable):
            rules = [rule for rule in self.rules() if isinstance(rule, RatioRule | CountRule)]
            hours = stored_hours(self._store, HISTORY_ORIGINS)
            if self._history_cache[0] != (rules, hours):
                over = HOUR_MS + max((rule.window + rule.resolve_after for rule in rules), default=0)
                end = hours[-1][0] + over if hours else 0
                self._history_cache = (rules, hours), backtest(self._store, rules, end, None, end, HISTORY_ORIGINS)
        return self._history_cache[1]


def _newest_first(alerts: list[Alert]) -> list[Alert]:
    return sorted(alerts, key=lambda alert: (alert.fired_at, alert.value), reverse=True)


def _is_id(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{16}", text))


def _deliveries(db: sqlite3.Connection, alert_ids: list[str]) -> dict[str, list[Delivery]]:
    deliveries = defaultdict(list)
    for alert, receiver, kind, attempts, finished_at, error in db.execute(
        """SELECT alert, told.receiver, kind, attempts, finished_at, error FROM told JOIN notices ON id = notice
           WHERE alert IN (SELECT value FROM json_each(?)) ORDER BY told.receiver""",
        [msgspec.json.encode(alert_ids).decode()],
    ):
        if finished_at is None:
            status, delivered_at = "retrying" if attempts else "queued", None
        else:
            status, delivered_at = ("failed", None) if error else ("delivered", to_time(finished_at))
        deliveries[alert].append(Delivery(receiver, kind, status, attempts, delivered_at, error))
    return deliveries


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
