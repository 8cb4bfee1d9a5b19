"""One live evaluation: see what has arrived, scan what it affects, and store the outcome in one transaction."""

import copy
import logging
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from throttlewatch import ThrottlewatchError
from throttlewatch.alerts.evaluation import health, sources
from throttlewatch.alerts.evaluation.breaches import Scanner, floor
from throttlewatch.alerts.evaluation.episodes import Breach, Episode, Labels, fold, merge_ranges
from throttlewatch.alerts.notify import outbox
from throttlewatch.alerts.records import to_time
from throttlewatch.alerts.rules import CountRule, DataRule, HealthRule, RatioRule, Rule, RulesInForce, SqlRule
from throttlewatch.alerts.settings import DAY_MS, HOUR_MS, MINUTE_MS, AlertSettings
from throttlewatch.alerts.state import (
    Progress,
    RuleProgress,
    State,
    active_since,
    decode_episode,
    load_progress,
    prune,
    save_episodes,
    save_progress,
)
from throttlewatch.analytics.engine.store import EventStore, StoreError, StoreUnavailable
from throttlewatch.analytics.queries.alerting import arrivals
from throttlewatch.analytics.queries.alerting.alert_history import write_alerts

VISIBLE_WITHIN = 2 * MINUTE_MS
"""A row is stamped when its insert begins, and can be read by this much later."""
FIRST_LOOK_BACK = DAY_MS
LATE_AFTER = 2 * MINUTE_MS
SQL_RUNS_AT_ONCE = 60

log = logging.getLogger(__name__)


class Evaluator:
    """Only one may run on a data directory at a time. It keeps nothing in memory that a crash could lose."""

    def __init__(self, store: EventStore, settings: AlertSettings) -> None:
        self.rules = RulesInForce(settings.rules)
        self.state = State(store.data)
        self.state.create()
        self._store, self._settings = store, settings
        self._seen: set[tuple[object, ...]] = set()
        self._pruned_at = 0
        self._evaluated_rules: list[Rule] | None = None

    def evaluate(self, now: int) -> bool:
        """Whether the store answered and every rule could be evaluated."""
        self.rules.refresh()
        with self.state.reading() as db:
            run = _Run(self._store, self.state, self.rules.rules, load_progress(db), now)
            failing_receivers = outbox.failing_receivers(db, now)
        faults = {"receiver-failing": health.of_errors("receiver", failing_receivers)}
        seen = self._seen
        try:
            seen = run.look(self._seen)
            errors = run.scan(up_to_date=self._evaluated_rules is self.rules.rules)
            errors |= {"(rules file)": self.rules.error} if self.rules.error else {}
        except StoreError as error:
            log.warning("alerts cannot be evaluated: %s", error)
            went_well = answered = False
            faults["clickhouse-unreachable"] = {(): (1, health.as_summary(str(error)))}
        else:
            went_well, answered = not errors, True
            faults |= {"clickhouse-unreachable": {}, "rule-failing": health.of_errors("failing_rule", errors)}
            faults |= run.source_faults()
        run.judge_health(faults)
        with self.state.writing() as db:
            run.save(db)
            outbox.plan(db, self._settings, self.rules.rules, now)
            if now - self._pruned_at > HOUR_MS:
                prune(db, now)
                self._pruned_at = now
        self._seen, self._evaluated_rules = seen, self.rules.rules if went_well else None
        if answered:
            self._copy_to_store()
        return went_well

    def _copy_to_store(self) -> None:
        with self.state.reading() as db:
            rows = db.execute("SELECT * FROM alerts WHERE uncopied > 0").fetchall()
        if not rows:
            return
        try:
            write_alerts(self._store, [outbox.as_alert(row) for row in rows])
        except StoreError as error:
            log.warning("alerts will be copied to ClickHouse later: %s", error)
            return
        with self.state.writing() as db:
            db.executemany(
                "UPDATE alerts SET uncopied = uncopied - ? WHERE id = ?", [(row["uncopied"], row["id"]) for row in rows]
            )


class _Run:
    def __init__(self, store: EventStore, state: State, rules: Sequence[Rule], progress: Progress, now: int) -> None:
        self._store, self._state, self._rules, self._progress, self._now = store, state, rules, progress, now
        progress.rules = {
            rule.name: progress.rules.get(rule.name) or RuleProgress(now, progress.looked_at or 0) for rule in rules
        }
        self._episodes: dict[str, list[Episode]] = {rule.name: [] for rule in rules}
        self._before: dict[str, Episode] = {}
        self._stalled: set[str] = set()
        self._kafka_faults: dict[str, health.Faults] = {}
        self._load(now, "1")
        for name in self._episodes.keys() - progress.rules.keys():  # Its rule is gone.
            for episode in self._episodes[name]:
                if not episode.resolved:
                    episode.breached_until, episode.quiet_at = min(episode.breached_until, now), now
                    episode.resolved = True

    def _load(self, since: int, condition: str, *values: str) -> None:
        with self._state.reading() as db:
            for row in active_since(db, since, condition, *values):
                if row["id"] not in self._before:
                    episode = decode_episode(row["episode"])
                    self._before[episode.id] = copy.copy(episode)
                    self._episodes.setdefault(episode.rule, []).append(episode)

    def look(self, seen: set[tuple[object, ...]]) -> set[tuple[object, ...]]:
        """Note the arrivals that are not in `seen`, and return all that the next look may find again."""
        progress, now = self._progress, self._now
        stored_now = arrivals.store_time_ms(self._store)
        since = min(progress.stored_until or stored_now - FIRST_LOOK_BACK, stored_now) - VISIBLE_WITHIN
        heartbeats = arrivals.last_heartbeats(self._store, since)  # First, since they vouch for what came before.
        found = {tuple(row.values()): row for row in arrivals.arrivals(self._store, since)}
        self._kafka_faults = health.of_kafka(arrivals.kafka_health(self._store, since))
        fresh = [row for key, row in found.items() if key not in seen]
        sources.update(progress.sources, heartbeats, fresh, now, now - (progress.looked_at or now))
        for rule in self._rules:
            if not isinstance(rule, HealthRule):
                unread = {"ratio": "rejections", "count": "snapshots"}.get(rule.kind)
                felt = [(row["first"], row["last"] + rule.window + 1) for row in fresh if row["kind"] != unread]
                own = progress.rules[rule.name]
                felt = [(max(start, own.added_at), min(end, now + 1)) for start, end in felt]
                own.backlog = merge_ranges(own.backlog + [(start, end) for start, end in felt if start < end])
        progress.stored_until, progress.looked_at = stored_now, now
        return set(found)

    def scan(self, up_to_date: bool) -> dict[str, str]:
        """Evaluate the rules that read events, and return the error of each that failed. A failure changes nothing."""
        scanner = Scanner(self._store, ["live"], self._rules, self._episodes, up_to_date=up_to_date)
        horizons = sources.Horizons(self._progress.sources.values(), self._now)
        errors = {}
        for rule in self._rules:
            if isinstance(rule, HealthRule) or (isinstance(rule, CountRule) and rule.unless in errors):
                continue
            try:
                self._scan(scanner, rule, horizons)
            except StoreUnavailable:
                raise
            except Exception as error:  # One rule must not stop the others.
                log.warning(
                    "the rule %s failed: %s", rule.name, error, exc_info=not isinstance(error, ThrottlewatchError)
                )
                errors[rule.name] = str(error)
        return errors

    def _scan(self, scanner: Scanner, rule: DataRule, horizons: sources.Horizons) -> None:
        progress, now = self._progress.rules[rule.name], self._now
        until = {"count": now, "ratio": horizons.earliest(), "sql": horizons.complete_until()}[rule.kind]
        ranges, backlog = _due(rule, progress, until, now)
        since = min([now, *(start for start, _ in ranges)]) - rule.window - MINUTE_MS
        self._load(since, "rule IN (?, ?)", rule.name, getattr(rule, "unless", None) or rule.name)

        def complete_until(labels: Labels) -> int:
            return horizons.complete_until(dict(labels).get("service"))

        breaches = [one for start, end in ranges for one in scanner.breaches(rule, start, end - 1, complete_until)]
        if isinstance(rule, CountRule) and rule.unless:
            breaches = self._still_uncovered(scanner, rule, ranges, breaches)
        episodes = self._episodes[rule.name]
        started = fold(rule, episodes, breaches)
        episodes += started
        for episode in started:
            episode.late = now - episode.fired_at > LATE_AFTER
        if started and not isinstance(rule, SqlRule):
            with suppress(StoreError):  # An alert without its details is better than none.
                scanner.describe(rule, started)
        scanned_until = min([until, *(start - 1 for start, _ in backlog)]) if isinstance(rule, SqlRule) else now
        self._resolve(episodes, horizons, scanned_until)
        firing = {episode.labels for episode in episodes if not episode.resolved}
        progress.evaluated_until, progress.backlog = until, backlog
        progress.pending = [
            (one.labels, one.start)
            for one in breaches
            if one.fires_at is None
            and one.labels not in firing
            and one.end == floor(complete_until(one.labels), MINUTE_MS)
        ]

    def _still_uncovered(
        self, scanner: Scanner, rule: CountRule, ranges: list[tuple[int, int]], breaches: list[Breach]
    ) -> list[Breach]:
        """Rows stored since the `unless` rule was scanned can breach both. So look at it again before a new alert."""
        other = next((one for one in self._rules if one.name == rule.unless), None)
        suspects = {breach.labels for breach in breaches}
        firing = {episode.labels for episode in self._episodes[rule.name] if not episode.resolved}
        if not isinstance(other, CountRule) or suspects <= firing:
            return breaches
        covers = [copy.copy(episode) for episode in self._episodes[other.name]]
        thorough = replace(scanner, up_to_date=False)
        covers += fold(
            other, covers, (one for start, end in ranges for one in thorough.breaches(other, start, end - 1))
        )
        again = replace(scanner, episodes=self._episodes | {other.name: covers})
        # Any other group owes its breach to newer rows still, which the next evaluation will look at.
        return [one for start, end in ranges for one in again.breaches(rule, start, end - 1) if one.labels in suspects]

    def _resolve(self, episodes: list[Episode], horizons: sources.Horizons, scanned_until: int) -> None:
        for episode in episodes:
            before = self._before.get(episode.id)
            if before and before.resolved and before.quiet_at == episode.quiet_at:
                continue
            services = episode.services
            episode.resolved = episode.quiet_at <= min(scanned_until, horizons.seen_until(services))
            if not episode.resolved and episode.quiet_at <= self._now:
                self._stalled |= services or {source.service for source in self._progress.sources.values()}

    def source_faults(self) -> dict[str, health.Faults]:
        faults = health.of_sources(self._progress.sources.values(), self._stalled, self._now)
        return {rule: own | self._kafka_faults.get(rule, {}) for rule, own in faults.items()}

    def judge_health(self, faults: dict[str, health.Faults]) -> None:
        """Move each health rule on. One that is not in `faults` could not be checked, and stays as it is."""
        now = self._now
        for rule in self._rules:
            if not isinstance(rule, HealthRule) or rule.name not in faults:
                continue
            progress, episodes = self._progress.rules[rule.name], self._episodes[rule.name]
            firing = {episode.labels: episode for episode in episodes if not episode.resolved}
            began, progress.pending, breaches = dict(progress.pending), [], []
            for labels, (value, summary) in faults[rule.name].items():
                if any(dict(labels).get(name) in values for name, values in rule.exclude.items()):
                    continue
                if labels in firing:
                    breaches.append(Breach(labels, firing[labels].breached_until, now + 1, None, value, summary))
                elif now - began.get(labels, now) >= rule.window:
                    breaches.append(Breach(labels, now, now + 1, now, value, summary))
                else:
                    progress.pending.append((labels, began.get(labels, now)))
            episodes += fold(rule, firing.values(), breaches)
            for episode in firing.values():
                episode.resolved = episode.quiet_at <= now

    def save(self, db: sqlite3.Connection) -> None:
        changes = [(self._before.get(one.id), one) for episodes in self._episodes.values() for one in episodes]
        save_episodes(db, changes)
        save_progress(db, self._progress)
        for name, episodes in self._episodes.items():
            if started := [episode for episode in episodes if episode.id not in self._before]:
                log.info("%s: %d new, the first at %s", name, len(started), to_time(started[0].fired_at))


def _due(
    rule: DataRule, progress: RuleProgress, until: int, now: int
) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """The `[start, end)` ranges to scan now, and those to leave for later."""
    if isinstance(rule, CountRule):
        return merge_ranges([*progress.backlog, (min(progress.evaluated_until, now), now + 1)], rule.window), []
    if isinstance(rule, RatioRule):  # A late minute can start an alert that any later minute keeps firing.
        return [(min([progress.evaluated_until, until, *(start for start, _ in progress.backlog)]), now + 1)], []
    wanted = [*progress.backlog, (progress.evaluated_until + 1, until + 1)]
    due, later, allowance = [], [], SQL_RUNS_AT_ONCE * rule.every
    for start, end in merge_ranges((start, min(end, until + 1)) for start, end in wanted):
        cut = min(end, start + allowance)
        due.append((start, cut))
        later.append((cut, end))
        allowance -= cut - start
    return merge_ranges(due), merge_ranges(later)
