"""One pass over the rules: see what has arrived, and scan what it affects."""

import copy
import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from throttlewatch import ThrottlewatchError
from throttlewatch.alerts.evaluation import backlog, blocking, health
from throttlewatch.alerts.evaluation.arrivals import StoreCursor
from throttlewatch.alerts.evaluation.episodes import fold
from throttlewatch.alerts.evaluation.explaining import Explainer, carry_acknowledgements
from throttlewatch.alerts.evaluation.progress import Progress, RuleProgress, save_progress
from throttlewatch.alerts.evaluation.scans import Scan, ScanExecutor, in_order
from throttlewatch.alerts.incidents.grouping import LULL_MS, group
from throttlewatch.alerts.ranges import Ranges, floor, merge_ranges
from throttlewatch.alerts.rules.rule import Breach, HourlyPeaks, Rule, ScanContext
from throttlewatch.analytics.engine.store import EventStore, StoreError, StoreUnavailable
from throttlewatch.analytics.queries.alerting import arrivals
from throttlewatch.analytics.queries.alerting.activity import Activity
from throttlewatch.health import sources
from throttlewatch.health.checks import diagnose
from throttlewatch.health.checks.senders import Senders
from throttlewatch.health.faults import Fault
from throttlewatch.state.database import StateDatabase, Transaction
from throttlewatch.state.records import Episode
from throttlewatch.state.tables import alerts
from throttlewatch.times import DAY_MS, HOUR_MS, MINUTE_MS, to_time

LATE_AFTER_MS = 2 * MINUTE_MS
_LOAD_STEP_MS = 6 * HOUR_MS

log = logging.getLogger(__name__)


class Evaluation:
    """One pass over the rules, at one time. It changes nothing until it is saved."""

    def __init__(
        self,
        store: EventStore,
        state: StateDatabase,
        rules: Sequence[Rule],
        progress: Progress,
        hourly_peaks: HourlyPeaks,
        scans: ScanExecutor,
        now_ms: int,
    ) -> None:
        self._store, self._state, self._rules, self._progress, self._now_ms = store, state, rules, progress, now_ms
        self._data_rules = [rule for rule in rules if rule.reads_events]
        self._scans, self.is_behind = scans, False
        scans.keep_only(rules)
        progress.rules = {
            rule.name: progress.rules.get(rule.name) or RuleProgress(now_ms, progress.evaluated_at_ms or 0)
            for rule in rules
        }
        self._episodes: dict[str, list[Episode]] = {rule.name: [] for rule in rules}
        self._context = ScanContext(store, ["live"], rules, self._episodes, hourly_peaks=hourly_peaks)
        self._before: dict[str, Episode] = {}
        self._stalled: set[str] = set()
        self._topics: list[tuple[str, int, int]] = []
        self._load(now_ms)
        for name in self._episodes.keys() - progress.rules.keys():  # Its rule is gone.
            for episode in self._episodes[name]:
                if not episode.resolved:
                    episode.breached_until_ms, episode.resolves_at_ms = min(episode.breached_until_ms, now_ms), now_ms
                    episode.resolved = True

    def _load(self, since_ms: int, until_ms: int | None = None, rules: Collection[str] | None = None) -> None:
        with self._state.reading() as db:
            for episode, *_ in alerts.active(db, since_ms, until_ms, rules):
                if episode.id not in self._before:
                    self._before[episode.id] = copy.copy(episode)
                    self._episodes.setdefault(episode.rule, []).append(episode)

    def _load_around(self, due: Mapping[str, Ranges]) -> None:
        """Load the alerts that each rule's breaches could join, or that it needs. Most rules can share one read."""
        readers: dict[tuple[int, int], set[str]] = defaultdict(set)
        for rule in self._data_rules:
            margin_ms = rule.memory + rule.resolve_after + MINUTE_MS
            for start, end in merge_ranges(due[rule.name], DAY_MS):
                span = floor(start - margin_ms, _LOAD_STEP_MS), floor(end + margin_ms, _LOAD_STEP_MS) + _LOAD_STEP_MS
                readers[span].update([rule.name, *rule.needs])
        for span, rules in readers.items():
            self._load(*span, rules)

    def read_arrivals(self, cursor: StoreCursor) -> StoreCursor:
        """Note what has been stored since the `cursor`, and return the next one."""
        progress, now_ms = self._progress, self._now_ms
        reach_ms = max((rule.reach for rule in self._data_rules if not rule.runs_user_sql), default=0)
        cursor, (heartbeats, fresh) = cursor.advance(self._store, progress.stored_until_ms, now_ms - reach_ms - HOUR_MS)
        self._context, self._topics = replace(self._context, activity=cursor.activity), cursor.kafka_topics
        sources.update(progress.sources, heartbeats, fresh, now_ms, now_ms - (progress.evaluated_at_ms or now_ms))
        self._forget_peaks({row["hour"] * HOUR_MS for row in fresh})
        for rule in self._data_rules:
            affected = [(row["first"], row["last"] + rule.reach + 1) for row in fresh if row["kind"] in rule.tables]
            own = progress.rules[rule.name]
            affected = [(max(start, own.added_at_ms), min(end, now_ms + 1)) for start, end in affected]
            affected = [(start, end) for start, end in affected if start < end]
            own.backlog = merge_ranges(own.backlog + affected)
            self._scans.note_arrivals(rule, affected)
        progress.stored_until_ms, progress.evaluated_at_ms = cursor.at_ms, now_ms
        return cursor

    def _forget_peaks(self, changed_hours: Collection[int]) -> None:
        reach_ms = max((rule.reach for rule in self._data_rules if rule.counts_in_window), default=0)
        stale = {felt for hour in changed_hours for felt in range(hour, hour + HOUR_MS + reach_ms, HOUR_MS)}
        for key in [key for key in self._context.hourly_peaks if key[-1] in stale]:
            del self._context.hourly_peaks[key]

    def evaluate_rules(self, up_to_date: bool, catch_up: bool) -> dict[str, str]:
        """Evaluate the rules that read events, and return the error of each that failed. A failure changes nothing.

        A backlog that is too large to take at once is left alone or, with `catch_up`, loses a slice.
        """
        watermarks = sources.Watermarks(self._progress.sources.values(), self._now_ms)
        wanted = {rule.name: self._wanted(rule, watermarks) for rule in self._data_rules}
        since_ms = self._limit_backlog(wanted, catch_up)
        ranges = {}
        for rule in self._data_rules:
            at_once = catch_up and not (rule.fewest_events or rule.runs_user_sql)
            ranges[rule.name] = backlog.split(rule, wanted[rule.name], 0 if at_once else since_ms, self._rules)
        context = replace(self._context, completeness=watermarks)
        until = {rule.name: rule.final_until(watermarks, self._now_ms) for rule in self._data_rules}
        slow = self._scans.finished_slow(
            context, [(rule, *ranges[rule.name], until[rule.name]) for rule in self._data_rules if rule.runs_user_sql]
        )
        self._load_around({name: slow[name].due if name in slow else due for name, (due, _) in ranges.items()})
        errors, left_out = self._scans.standing_errors(), set[str]()

        def start(rule: Rule) -> Scan | None:
            if rule.runs_user_sql:
                return slow.get(rule.name)
            if any(name in errors or name in left_out for name in rule.needs):
                left_out.add(rule.name)
                return None
            due, later = ranges[rule.name]
            is_whole = up_to_date and not (later and due and later[-1][1] >= due[0][0])
            return self._scans.start(replace(context, up_to_date=is_whole), rule, due, later, until[rule.name])

        def take_in(scan: Scan) -> None:
            rule = scan.rule
            try:
                self._take_in(scan, watermarks)
            except Exception as error:  # One rule must not stop the others.
                # A SQL rule needs more than they do, such as room on the disk.
                if isinstance(error, StoreUnavailable) and not rule.runs_user_sql:
                    raise
                log.warning(
                    "the rule %s failed: %s", rule.name, error, exc_info=not isinstance(error, ThrottlewatchError)
                )
                errors[rule.name] = str(error)

        in_order(self._data_rules, start, take_in)
        return errors

    def _wanted(self, rule: Rule, watermarks: sources.Watermarks) -> Ranges:
        """The rule's backlog, and the time that has passed since it was last evaluated."""
        progress, until = self._progress.rules[rule.name], rule.final_until(watermarks, self._now_ms)
        if rule.is_periodic:
            ranges = [*progress.backlog, (progress.evaluated_until_ms + 1, until + 1)]
            return merge_ranges((start, min(end, until + 1)) for start, end in ranges)
        return merge_ranges([*progress.backlog, (min(progress.evaluated_until_ms, until), self._now_ms + 1)])

    def _limit_backlog(self, wanted: dict[str, Ranges], catch_up: bool) -> int:
        """Drop the past ranges that have too few rows to breach, and return the time from which to scan the rest."""
        present_ms = self._now_ms - backlog.PRESENT_MS
        counting = [rule for rule in self._data_rules if rule.fewest_events]
        if not any(start < present_ms for rule in counting for start, _ in wanted[rule.name]):
            return 0
        counts = backlog.RowCounts(arrivals.stored_hours(self._store, ["live"], ["rejections", "attempts"]))
        for rule in counting:
            wanted[rule.name] = [
                (start, end)
                for start, end in wanted[rule.name]
                if end > present_ms or counts.at_most(start - rule.reach, end) >= rule.fewest_events
            ]
        past = ((start, min(end, present_ms)) for rule in counting for start, end in wanted[rule.name])
        slice_ms = backlog.start_of_slice(past, counts)
        self.is_behind = slice_ms is not None
        return 0 if slice_ms is None else slice_ms if catch_up else present_ms

    def _take_in(self, scan: Scan, watermarks: sources.Watermarks) -> None:
        """Move the rule's alerts and its progress on."""
        rule, context, until, later = scan.rule, scan.context, scan.until, scan.later
        breaches = self._still_uncovered(scan) if rule.counts_in_window and rule.needs else scan.breaches()
        progress, now_ms = self._progress.rules[rule.name], self._now_ms
        episodes = self._episodes[rule.name]
        started = fold(rule, episodes, breaches)
        episodes += started
        for episode in started:
            episode.late = now_ms - episode.fired_at_ms > LATE_AFTER_MS
        self._resolve(episodes, watermarks, until if rule.is_periodic else now_ms, later)
        firing = {episode.labels for episode in episodes if not episode.resolved}
        progress.evaluated_until_ms, progress.backlog = until, later
        progress.pending = [
            (one.labels, one.start_ms)
            for one in breaches
            if one.fires_at_ms is None
            and one.labels not in firing
            and one.end_ms == floor(watermarks.complete_until(dict(one.labels).get("service")), MINUTE_MS)
        ]
        if started:
            with suppress(StoreError):  # An alert without its details is better than none.
                rule.describe(context, started)

    def _still_uncovered(self, scan: Scan) -> list[Breach]:
        """Rows stored since an `unless` rule was scanned can breach both. So look at it again before a new alert."""
        rule, context, breaches = scan.rule, scan.context, scan.breaches()
        suspects = {breach.labels for breach in breaches}
        if suspects <= {episode.labels for episode in self._episodes[rule.name] if not episode.resolved}:
            return breaches
        thorough, covers = replace(context, up_to_date=False, activity=Activity()), {}
        for other, episodes in context.needed(rule):
            covers[other.name] = own = [copy.copy(episode) for episode in episodes]
            own += fold(other, own, self._scans.start(thorough, other, scan.due).breaches())
        again = self._scans.start(replace(context, episodes=self._episodes | covers), rule, scan.due)
        # Any other group owes its breach to newer rows still, which the next evaluation will look at.
        return [one for one in again.breaches() if one.labels in suspects]

    def _resolve(
        self, episodes: list[Episode], watermarks: sources.Watermarks, scanned_until: int, later: Ranges
    ) -> None:
        for episode in episodes:
            before = self._before.get(episode.id)
            if before and before.resolved and before.resolves_at_ms == episode.resolves_at_ms:
                continue
            services = episode.services
            unscanned = any(start <= episode.resolves_at_ms and end > episode.breached_until_ms for start, end in later)
            is_over = not unscanned and episode.resolves_at_ms <= min(scanned_until, watermarks.seen_until(services))
            episode.resolved = is_over or episode.resolves_at_ms == episode.fired_at_ms
            if not episode.resolved and episode.resolves_at_ms <= self._now_ms:
                self._stalled.update(services or {source.service for source in self._progress.sources.values()})

    def suppress_silence_alerts(self, *, stalled: bool) -> None:
        if stalled or any(lag_ms > sources.LONGEST_LAG_MS for _, lag_ms, _ in self._topics):
            sources.hold_up(self._progress.sources.values(), self._now_ms)

    def block_candidates(self) -> tuple[list[blocking.BlockCandidate], dict[str, str]]:
        """Whom the rules with an `action` may block now, and the error of each that cannot tell."""
        found, errors = [], {}
        for rule in self._rules:
            context, episodes = ScanContext(self._store, ["live"], [rule]), self._episodes[rule.name]
            try:
                found += blocking.block_candidates(context, episodes, self._now_ms - blocking.RECENT_MS, self._now_ms)
            except StoreUnavailable:
                raise
            except StoreError as error:
                errors[rule.name] = f"its action: {error}"
        return found, errors

    def firing_count(self, rule: str) -> int:
        return sum(not episode.resolved for episode in self._episodes.get(rule, ()))

    def source_faults(self) -> dict[str, list[Fault]]:
        return diagnose(Senders(self._progress.sources.values(), self._topics, self._stalled, self._now_ms))

    def evaluate_health_rules(self, faults: Mapping[str, list[Fault]]) -> None:
        rules = (rule for rule in self._rules if not rule.reads_events)
        health.advance(rules, faults, self._progress, self._episodes, self._now_ms)

    def _all(self) -> list[Episode]:
        return [one for episodes in self._episodes.values() for one in episodes]

    def form_incidents(self, explainer: Explainer, *, store_answers: bool) -> None:
        """Every alert leaves this in an incident, whether or not its cause can be found."""
        before = self._before
        open_alerts = [
            one for one in self._all() if not (one.resolved and one.id in before and before[one.id].resolved)
        ]
        findings = explainer.findings(self._context, open_alerts, self._now_ms, store_answers=store_answers)
        if found := [one for one in open_alerts if one.id in findings]:
            self._load(
                min(one.fired_at_ms for one in found) - LULL_MS, max(one.resolves_at_ms for one in found) + LULL_MS
            )
            group(self._all(), findings)

    def save(self, db: Transaction) -> None:
        loaded, new = ([one for one in self._all() if (one.id in self._before) == is_old] for is_old in (True, False))
        earlier = alerts.unsettled(db) if new else []
        alerts.update(db, ((self._before[episode.id], episode) for episode in loaded))
        for rule in self._rules:
            if started := [episode for episode in self._episodes[rule.name] if episode.id not in self._before]:
                alerts.add(db, started, rule.model_dump_json())
                log.info("%s: %d new, the first at %s", rule.name, len(started), to_time(started[0].fired_at_ms))
        carry_acknowledgements(db, earlier, new)
        save_progress(db, self._progress)
