"""One live evaluation: see what has arrived, scan what it affects, and store the outcome in one transaction."""

import copy
import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from throttlewatch import ThrottlewatchError
from throttlewatch.alerts.evaluation import health, sources
from throttlewatch.alerts.evaluation.breaches import Scanner, floor
from throttlewatch.alerts.evaluation.episodes import Breach, fold, merge_ranges
from throttlewatch.alerts.evaluation.progress import Progress, RuleProgress, load_progress, save_progress
from throttlewatch.alerts.notify import outbox
from throttlewatch.alerts.records import as_alert
from throttlewatch.alerts.retention import prune
from throttlewatch.alerts.rules.kinds import CountRule, DataRule, HealthRule, RatioRule, Rule, SqlRule
from throttlewatch.alerts.rules.reloading import RulesInForce
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.analytics.engine.store import EventStore, StoreError, StoreUnavailable
from throttlewatch.analytics.queries.alerting import arrivals
from throttlewatch.analytics.queries.alerting.alert_history import write_alerts
from throttlewatch.health.faults import Fault
from throttlewatch.health.monitor import Monitor
from throttlewatch.state.database import StateDatabase, Transaction
from throttlewatch.state.leadership import Term
from throttlewatch.state.records import Episode, Labels
from throttlewatch.state.tables import alerts
from throttlewatch.times import DAY_MS, HOUR_MS, MINUTE_MS, to_time

VISIBLE_WITHIN_MS = 2 * MINUTE_MS
"""A row is stamped when its insert begins, and can be read by this much later."""
FIRST_LOOKBACK_MS = DAY_MS
LATE_AFTER_MS = 2 * MINUTE_MS
SQL_RUNS_AT_ONCE = 60

log = logging.getLogger(__name__)


class Evaluator:
    """Only the leader runs it. It keeps nothing in memory that a crash could lose."""

    def __init__(self, store: EventStore, settings: AlertSettings, monitor: Monitor | None = None) -> None:
        self.rules = RulesInForce(settings.rules)
        self.obstacles: list[Fault] = []
        """What the last evaluation found in the way of telling of a breach."""
        self._store, self._settings, self._monitor = store, settings, monitor
        self._seen: set[tuple[object, ...]] = set()
        self._pruned_at_ms = 0
        self._evaluated_rules: list[Rule] | None = None
        self._term: Term | None = None

    def evaluate(self, term: Term, now_ms: int) -> bool:
        """Whether the store answered and every rule could be evaluated. Raises `StateUnavailable`, `LeadershipLost`."""
        self.rules.refresh()
        if term is not self._term:  # Another scheduler may have led meanwhile, with other rules.
            self._term, self._seen, self._evaluated_rules = term, set(), None
        with term.state.reading() as db:
            evaluation = Evaluation(self._store, term.state, self.rules.rules, load_progress(db), now_ms)
            failing_receivers = outbox.failing_receivers(db, now_ms)
        found, is_proven = (self._monitor.faults(), self._monitor.is_proven) if self._monitor else ([], True)
        faults = health.of_pipeline(found, is_proven)
        faults["receiver-failing"] = health.of_errors("receiver", failing_receivers)
        seen = self._seen
        try:
            seen = evaluation.read_arrivals(self._seen)
            errors = evaluation.evaluate_rules(up_to_date=self._evaluated_rules is self.rules.rules)
            errors |= {"(rules file)": self.rules.error} if self.rules.error else {}
        except StoreError as error:
            log.warning("alerts cannot be evaluated: %s", error)
            went_well = answered = False
            faults["clickhouse-unreachable"] = {(): (1, health.as_summary(str(error)))}
        else:
            went_well, answered = not errors, True
            faults["rule-failing"] = health.of_errors("failing_rule", errors)
        evaluation.excuse_sources(stalled=not (answered and is_proven) or any(fault.is_blinding for fault in found))
        evaluation.evaluate_health_rules(faults | (evaluation.source_faults() if answered else {}))
        unheard = evaluation.firing_count("receiver-failing") >= len(self._settings.receivers)
        self.obstacles = health.obstacles(faults, unheard)
        with term.writing() as db:
            evaluation.save(db)
            outbox.enqueue(db, self._settings, self.rules.rules, now_ms)
            if now_ms - self._pruned_at_ms > HOUR_MS:
                prune(db, now_ms)
                self._pruned_at_ms = now_ms
        self._seen, self._evaluated_rules = seen, self.rules.rules if went_well else None
        if answered:
            self._copy_to_store(term)
        return went_well

    def _copy_to_store(self, term: Term) -> None:
        with term.state.reading() as db:
            uncopied = alerts.uncopied(db)
        if not uncopied or not term.is_current:
            return
        try:
            write_alerts(self._store, [as_alert(alert) for alert in uncopied])
        except StoreError as error:
            log.warning("alerts will be copied to ClickHouse later: %s", error)
            return
        with term.writing() as db:
            alerts.mark_copied(db, uncopied)


class Evaluation:
    """One pass over the rules, at one time. It changes nothing until it is saved."""

    def __init__(
        self, store: EventStore, state: StateDatabase, rules: Sequence[Rule], progress: Progress, now_ms: int
    ) -> None:
        self._store, self._state, self._rules, self._progress, self._now_ms = store, state, rules, progress, now_ms
        progress.rules = {
            rule.name: progress.rules.get(rule.name) or RuleProgress(now_ms, progress.evaluated_at_ms or 0)
            for rule in rules
        }
        self._episodes: dict[str, list[Episode]] = {rule.name: [] for rule in rules}
        self._before: dict[str, Episode] = {}
        self._stalled: set[str] = set()
        self._kafka_faults: dict[str, health.Faults] = {}
        self._load(now_ms)
        for name in self._episodes.keys() - progress.rules.keys():  # Its rule is gone.
            for episode in self._episodes[name]:
                if not episode.resolved:
                    episode.breached_until_ms, episode.resolves_at_ms = min(episode.breached_until_ms, now_ms), now_ms
                    episode.resolved = True

    def _load(self, since_ms: int, rules: Collection[str] | None = None) -> None:
        with self._state.reading() as db:
            for episode, *_ in alerts.active(db, since_ms, rules=rules):
                if episode.id not in self._before:
                    self._before[episode.id] = copy.copy(episode)
                    self._episodes.setdefault(episode.rule, []).append(episode)

    def read_arrivals(self, seen: set[tuple[object, ...]]) -> set[tuple[object, ...]]:
        """Note the arrivals that are not in `seen`, and return all that the next evaluation may find again."""
        progress, now_ms = self._progress, self._now_ms
        store_now_ms = arrivals.store_time_ms(self._store)
        since = min(progress.stored_until_ms or store_now_ms - FIRST_LOOKBACK_MS, store_now_ms) - VISIBLE_WITHIN_MS
        heartbeats = arrivals.last_heartbeats(self._store, since)  # First, since they vouch for what came before.
        found = {tuple(row.values()): row for row in arrivals.arrivals(self._store, since)}
        self._kafka_faults = health.of_kafka(arrivals.kafka_health(self._store, since))
        fresh = [row for key, row in found.items() if key not in seen]
        sources.update(progress.sources, heartbeats, fresh, now_ms, now_ms - (progress.evaluated_at_ms or now_ms))
        for rule in self._rules:
            if not isinstance(rule, HealthRule):
                unread = {"ratio": "rejections", "count": "snapshots"}.get(rule.kind)
                affected = [(row["first"], row["last"] + rule.window + 1) for row in fresh if row["kind"] != unread]
                own = progress.rules[rule.name]
                affected = [(max(start, own.added_at_ms), min(end, now_ms + 1)) for start, end in affected]
                own.backlog = merge_ranges(own.backlog + [(start, end) for start, end in affected if start < end])
        progress.stored_until_ms, progress.evaluated_at_ms = store_now_ms, now_ms
        return set(found)

    def evaluate_rules(self, up_to_date: bool) -> dict[str, str]:
        """Evaluate the rules that read events, and return the error of each that failed. A failure changes nothing."""
        scanner = Scanner(self._store, ["live"], self._rules, self._episodes, up_to_date=up_to_date)
        watermarks = sources.Watermarks(self._progress.sources.values(), self._now_ms)
        errors = {}
        for rule in self._rules:
            if isinstance(rule, HealthRule) or (isinstance(rule, CountRule) and rule.unless in errors):
                continue
            try:
                self._evaluate_rule(scanner, rule, watermarks)
            except StoreUnavailable:
                raise
            except Exception as error:  # One rule must not stop the others.
                log.warning(
                    "the rule %s failed: %s", rule.name, error, exc_info=not isinstance(error, ThrottlewatchError)
                )
                errors[rule.name] = str(error)
        return errors

    def _evaluate_rule(self, scanner: Scanner, rule: DataRule, watermarks: sources.Watermarks) -> None:
        progress, now_ms = self._progress.rules[rule.name], self._now_ms
        until = {"count": now_ms, "ratio": watermarks.earliest(), "sql": watermarks.complete_until()}[rule.kind]
        ranges, backlog = _due(rule, progress, until, now_ms)
        since = min([now_ms, *(start for start, _ in ranges)]) - rule.window - MINUTE_MS
        self._load(since, [rule.name, getattr(rule, "unless", None) or rule.name])

        def complete_until(labels: Labels) -> int:
            return watermarks.complete_until(dict(labels).get("service"))

        breaches = [one for start, end in ranges for one in scanner.breaches(rule, start, end - 1, complete_until)]
        if isinstance(rule, CountRule) and rule.unless:
            breaches = self._still_uncovered(scanner, rule, ranges, breaches)
        episodes = self._episodes[rule.name]
        started = fold(rule, episodes, breaches)
        episodes += started
        for episode in started:
            episode.late = now_ms - episode.fired_at_ms > LATE_AFTER_MS
        if started and not isinstance(rule, SqlRule):
            with suppress(StoreError):  # An alert without its details is better than none.
                scanner.describe(rule, started)
        scanned_until = min([until, *(start - 1 for start, _ in backlog)]) if isinstance(rule, SqlRule) else now_ms
        self._resolve(episodes, watermarks, scanned_until)
        firing = {episode.labels for episode in episodes if not episode.resolved}
        progress.evaluated_until_ms, progress.backlog = until, backlog
        progress.pending = [
            (one.labels, one.start_ms)
            for one in breaches
            if one.fires_at_ms is None
            and one.labels not in firing
            and one.end_ms == floor(complete_until(one.labels), MINUTE_MS)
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

    def _resolve(self, episodes: list[Episode], watermarks: sources.Watermarks, scanned_until: int) -> None:
        for episode in episodes:
            before = self._before.get(episode.id)
            if before and before.resolved and before.resolves_at_ms == episode.resolves_at_ms:
                continue
            services = episode.services
            episode.resolved = episode.resolves_at_ms <= min(scanned_until, watermarks.seen_until(services))
            if not episode.resolved and episode.resolves_at_ms <= self._now_ms:
                self._stalled |= services or {source.service for source in self._progress.sources.values()}

    def excuse_sources(self, *, stalled: bool) -> None:
        if stalled or self._kafka_faults.get("ingest-lag"):
            sources.hold_up(self._progress.sources.values(), self._now_ms)

    def firing_count(self, rule: str) -> int:
        return sum(not episode.resolved for episode in self._episodes.get(rule, ()))

    def source_faults(self) -> dict[str, health.Faults]:
        faults = health.of_sources(self._progress.sources.values(), self._stalled, self._now_ms)
        return {rule: own | self._kafka_faults.get(rule, {}) for rule, own in faults.items()}

    def evaluate_health_rules(self, faults: dict[str, health.Faults]) -> None:
        """Move each health rule on. One that is not in `faults` could not be checked, and stays as it is."""
        now_ms = self._now_ms
        for rule in self._rules:
            if not isinstance(rule, HealthRule) or rule.name not in faults:
                continue
            progress, episodes = self._progress.rules[rule.name], self._episodes[rule.name]
            firing = {episode.labels: episode for episode in episodes if not episode.resolved}
            began = dict(progress.pending) | {labels: since_ms for labels, since_ms, _ in progress.faults}
            progress.pending, progress.faults, breaches = [], [], []
            for labels, (value, summary) in faults[rule.name].items():
                if any(dict(labels).get(name) in values for name, values in rule.exclude.items()):
                    continue
                summary = health.with_next_step(rule.name, summary)
                progress.faults.append((labels, began.get(labels, now_ms), summary))
                if labels in firing:
                    breaches.append(Breach(labels, firing[labels].breached_until_ms, now_ms + 1, None, value, summary))
                elif now_ms - began.get(labels, now_ms) >= rule.window:
                    breaches.append(Breach(labels, now_ms, now_ms + 1, now_ms, value, summary))
                else:
                    progress.pending.append((labels, began.get(labels, now_ms)))
            episodes += fold(rule, firing.values(), breaches)
            for episode in firing.values():
                episode.resolved = episode.resolves_at_ms <= now_ms

    def save(self, db: Transaction) -> None:
        loaded = (one for episodes in self._episodes.values() for one in episodes if one.id in self._before)
        alerts.update(db, ((self._before[episode.id], episode) for episode in loaded))
        for rule in self._rules:
            if started := [episode for episode in self._episodes[rule.name] if episode.id not in self._before]:
                alerts.add(db, started, rule.model_dump_json())
                log.info("%s: %d new, the first at %s", rule.name, len(started), to_time(started[0].fired_at_ms))
        save_progress(db, self._progress)


def _due(
    rule: DataRule, progress: RuleProgress, until: int, now_ms: int
) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """The `[start, end)` ranges to scan now, and those to leave for later."""
    if isinstance(rule, CountRule):
        return merge_ranges(
            [*progress.backlog, (min(progress.evaluated_until_ms, now_ms), now_ms + 1)], rule.window
        ), []
    if isinstance(rule, RatioRule):  # A late minute can start an alert that any later minute keeps firing.
        return [(min([progress.evaluated_until_ms, until, *(start for start, _ in progress.backlog)]), now_ms + 1)], []
    wanted = [*progress.backlog, (progress.evaluated_until_ms + 1, until + 1)]
    due, later, allowance = [], [], SQL_RUNS_AT_ONCE * rule.every
    for start, end in merge_ranges((start, min(end, until + 1)) for start, end in wanted):
        cut = min(end, start + allowance)
        due.append((start, cut))
        later.append((cut, end))
        allowance -= cut - start
    return merge_ranges(due), merge_ranges(later)
