"""Runs live evaluations, and stores the outcome of each in one transaction."""

import logging
from itertools import chain

from throttlewatch.alerts.evaluation import blocking, health
from throttlewatch.alerts.evaluation.arrivals import StoreCursor
from throttlewatch.alerts.evaluation.explaining import Explainer
from throttlewatch.alerts.evaluation.one_pass import Evaluation
from throttlewatch.alerts.evaluation.progress import load_progress
from throttlewatch.alerts.evaluation.scans import ScanExecutor
from throttlewatch.alerts.paging import ledger
from throttlewatch.alerts.paging.queueing import enqueue_alerts
from throttlewatch.alerts.records import as_alert
from throttlewatch.alerts.retention import prune
from throttlewatch.alerts.rules.reloading import RulesInForce
from throttlewatch.alerts.rules.rule import HourlyPeaks, Rule
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.queries.alerting.alert_history import write_alerts
from throttlewatch.health.checks import blinding, diagnose
from throttlewatch.health.checks.scheduler import ReceiverErrors, RuleErrors
from throttlewatch.health.faults import Fault
from throttlewatch.health.monitor import Monitor
from throttlewatch.health.status import PipelineStatus
from throttlewatch.notify import outbox
from throttlewatch.notify.audit import enqueue_audit
from throttlewatch.state.leadership import LeadershipLost, Term
from throttlewatch.state.tables import alerts
from throttlewatch.times import HOUR_MS

_MOST_HOURLY_PEAKS = 200_000

log = logging.getLogger(__name__)


class Evaluator:
    """Only the leader runs it. It keeps nothing in memory that a crash could lose."""

    def __init__(self, store: EventStore, settings: AlertSettings, monitor: Monitor | None = None) -> None:
        self.rules = RulesInForce(settings.rules)
        self.obstacles: list[Fault] = []
        """What the last evaluation found in the way of alerting on a breach."""
        self._store, self._settings, self._monitor = store, settings, monitor
        self.is_behind = False
        """Whether late events have left more to do at once."""
        self.scans = ScanExecutor()
        self._explainer = Explainer(self.scans)
        self._catch_up_next = False
        self._cursor = StoreCursor()
        self._hourly_peaks: HourlyPeaks = {}
        self._pruned_at_ms = 0
        self._evaluated_rules: list[Rule] | None = None
        self._term: Term | None = None

    def evaluate(self, term: Term, now_ms: int) -> bool:
        """Whether the store answered and every rule could be evaluated. Raises `StateUnavailable`, `LeadershipLost`."""
        self.rules.refresh()
        with term.state.reading() as db:
            progress = load_progress(db)
            # Another scheduler may have led meanwhile, with other rules; or a failover may have lost what we saved.
            if term is not self._term or progress.stored_until_ms != self._cursor.at_ms:
                self._term, self._cursor, self._evaluated_rules = term, StoreCursor(), None
                self.scans.keep_only([])
            up_to_date, self.is_behind = self._evaluated_rules is self.rules.rules, False
            if not up_to_date or len(self._hourly_peaks) > _MOST_HOURLY_PEAKS:
                self._hourly_peaks.clear()
            evaluation = Evaluation(
                self._store, term.state, self.rules.rules, progress, self._hourly_peaks, self.scans, now_ms
            )
            failing_receivers = outbox.failing_receivers(db, self._settings.receivers, now_ms)
            refused = [(one.receiver, one.queue, one.error) for one in ledger.lately_refused(db, now_ms)]
        pipeline = self._monitor.evidence() if self._monitor else PipelineStatus()
        pipeline_faults, faults = diagnose(pipeline), diagnose(ReceiverErrors(failing_receivers, refused))
        cursor = self._cursor
        candidates: list[blocking.BlockCandidate] = []
        try:
            cursor = evaluation.read_arrivals(self._cursor)
            errors = evaluation.evaluate_rules(up_to_date, self._catch_up_next)
            candidates, action_errors = evaluation.block_candidates()
            errors |= action_errors
            errors |= {"(rules file)": self.rules.error} if self.rules.error else {}
        except StoreError as error:
            log.warning("alerts cannot be evaluated: %s", error)
            went_well = answered = False
            faults |= diagnose(PipelineStatus(store_error=str(error)))
        else:
            went_well, answered = not errors, True
            faults |= diagnose(RuleErrors(errors))
        is_stalled = not (answered and pipeline.is_proven) or blinding(chain(*pipeline_faults.values()))
        evaluation.suppress_silence_alerts(stalled=bool(is_stalled))
        evaluation.evaluate_health_rules(pipeline_faults | faults | (evaluation.source_faults() if answered else {}))
        evaluation.form_incidents(self._explainer, store_answers=answered)
        unheard = evaluation.firing_count("receiver-failing") >= len(self._settings.receivers)
        self.obstacles = health.obstacles(faults, unheard)
        with term.writing() as db:
            evaluation.save(db)
            blocking.block(db, candidates, self._settings.never_block, now_ms)
            enqueue_alerts(db, self._settings, self.rules.rules, now_ms)
            enqueue_audit(db, self._settings, now_ms)
            outbox.give_up_on_removed(db, self._settings.receivers, now_ms)
            if now_ms - self._pruned_at_ms > HOUR_MS:
                prune(db, now_ms)
                self._pruned_at_ms = now_ms
        self._cursor, self._evaluated_rules = cursor, self.rules.rules if went_well else None
        self.is_behind = evaluation.is_behind and went_well
        self._catch_up_next = evaluation.is_behind and not self._catch_up_next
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
        try:
            with term.writing() as db:
                alerts.mark_copied(db, uncopied)
        except LeadershipLost:  # ClickHouse is not fenced, so these copies may have replaced the new leader's.
            with term.state.writing() as db:
                alerts.mark_uncopied(db, (alert.episode.id for alert in uncopied))
            raise
