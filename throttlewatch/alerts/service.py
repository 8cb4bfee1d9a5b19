"""Runs evaluation, on a schedule and as events arrive, and delivery."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial

from throttlewatch.alerts.evaluation.evaluator import Evaluator
from throttlewatch.alerts.evaluation.pacing import Pacer
from throttlewatch.alerts.own_alerts import OwnAlerts
from throttlewatch.alerts.rules.drafts import check_queries
from throttlewatch.alerts.rules.matchers import route_warnings
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.health.faults import Fault
from throttlewatch.health.monitor import Monitor
from throttlewatch.health.scheduler_watch import SchedulerWatch
from throttlewatch.jobs import BackgroundJob, Jobs
from throttlewatch.notify import receivers
from throttlewatch.notify.sender import Sender
from throttlewatch.state.leadership import Term, election
from throttlewatch.state.tables import notifications
from throttlewatch.times import SECOND_MS

TICK_SECONDS = 1
"""How often the lease is renewed, and what other processes have stored is looked for. Our own work wakes the next."""
_ADOPT_SECONDS = 10

log = logging.getLogger(__name__)


class AlertService:
    """Of the services that share a state database, one works and the others stand by until it is gone.

    Each receiver has its own job, so one that hangs holds up nothing else.
    """

    def __init__(
        self,
        store: EventStore,
        settings: AlertSettings,
        clock: Callable[[], float] = time.time,
        monitor: Monitor | None = None,
        jobs: Jobs | None = None,
    ) -> None:
        """Raises `ThrottlewatchError` for a rules file or a receiver that cannot be used."""
        for name, receiver in settings.receivers.items():
            receivers.check_receiver(name, receiver)
        self._store, self._settings, self._clock = store, settings, clock
        self._evaluator = Evaluator(store, settings, monitor)
        self._monitor, self._jobs = monitor, jobs or Jobs()
        self.state = settings.open_state_in(store.data)
        self._election = election(self.state)
        self._every_seconds = settings.evaluate_every / SECOND_MS
        self._watch = SchedulerWatch(self.state, monitor, self._every_seconds, self._now_ms, self._jobs.clock)
        self._senders = {name: Sender(name, settings, self._now_ms) for name in settings.receivers}
        self._own = OwnAlerts(settings, self._watch, monitor, store.data, self._now_ms)
        self.direct, self.report_own_faults = self._own.direct, self._own.report
        self._standing_by = False
        self._pacer = Pacer(store, self._every_seconds, self._jobs.clock)
        self._pinged_at_ms = 0
        self._went_well = threading.Event()
        self._next_evaluation = 0.0
        tick = min(TICK_SECONDS, self._every_seconds)
        self._jobs.add("the election", self.campaign, TICK_SECONDS)
        self._evaluating = self._jobs.add("an evaluation", self._evaluate_if_due, tick)
        self._deliveries = {
            name: self.add_leader_job(f"a delivery to {name}", partial(self._send_due, name), self._every_seconds * 2)
            for name in settings.receivers
        }
        self._jobs.add("watching the scheduler", self._own.report, TICK_SECONDS)
        self.add_leader_job("ending other schedulers' alerts", self._own.adopt, _ADOPT_SECONDS)
        for name in settings.receivers:
            self._jobs.add(f"a direct delivery to {name}", partial(self._own.deliver, name), TICK_SECONDS)
        self._jobs.add("saving the direct outbox", self._own.save, TICK_SECONDS)
        if settings.watchdog:
            self._jobs.add("the watchdog's ping", self.ping_watchdog, tick)

    def add_leader_job(self, name: str, work: Callable[[Term], object], every_seconds: float) -> BackgroundJob:
        """Before `start`. It runs only while this scheduler leads, and must write through the term that it gets."""
        return self._jobs.add(name, partial(self._as_leader, name, work), every_seconds)

    def _as_leader(self, name: str, work: Callable[[Term], object]) -> None:
        with self._watch.using_state(name):
            if term := self._election.term:
                work(term)

    def start(self) -> None:
        """Raises `ThrottlewatchError` for a SQL rule whose query is wrong."""
        check_queries(self._store, self._evaluator.rules.rules, self._settings.rules)
        for warning in route_warnings(self._settings.routes, self._evaluator.rules.rules):
            log.warning("%s", warning)
        self._evaluator.scans.wake = self.wake
        self.campaign()
        self._store.counters.on_stored = self._evaluating.wake
        self._jobs.start()

    def stop(self) -> None:
        """Waits for the work in hand. Undelivered notifications stay in the outbox."""
        self._jobs.stop()
        self._own.close()
        self._evaluator.scans.close()
        self._election.resign()
        self.state.close()

    def faults(self) -> list[Fault]:
        """What keeps this scheduler from alerting on a breach at the moment."""
        obstacles = self._evaluator.obstacles if self._election.term else []
        return self._watch.faults() or [fault.since(self._now_ms()) for fault in obstacles]

    def wake(self) -> None:
        """Have the next evaluation start now, or as soon as the one under way is over. From any thread."""
        self._pacer.wake()
        self._evaluating.wake()

    def campaign(self) -> Term | None:
        """Lead if no other scheduler does, or go on leading."""
        with self._watch.using_state("the election", quick=True):
            before, term = self._election.term, self._election.campaign()
            if term and term is not before:
                log.info("this scheduler leads")
                self.wake()
            elif not term and not self._standing_by:
                log.warning("another scheduler is using %s; this one stands by", self.state.place)
            self._standing_by = not term
        return self._election.term

    def evaluate(self) -> bool:
        """Evaluate once, unless standing by. Returns whether all went well."""
        with self._watch.evaluating():
            self.direct.archive(self.state)
            if not (term := self._election.term or self.campaign()):
                self._evaluator.rules.refresh()  # Taking over with older rules would resolve the alerts of newer ones.
            elif self._evaluator.evaluate(term, self._now_ms()):
                self._went_well.set()
                return True
        return False

    def _evaluate_if_due(self) -> None:
        if self._pacer.is_due(early=self._election.term is not None):
            with self._pacer.evaluating():
                self._next_evaluation = self._jobs.clock() + self._every_seconds
                self.evaluate()
            for delivery in self._deliveries.values():
                delivery.wake()
            if self._evaluator.is_behind and self._election.term:
                self.wake()
        self._evaluating.run_within(self._next_evaluation - self._jobs.clock())

    def deliver(self, name: str) -> None:
        """Send a receiver its due notifications, up to the first failure."""
        self._as_leader(f"a delivery to {name}", partial(self._send_due, name))

    def _send_due(self, name: str, term: Term) -> None:
        """Each evaluation wakes this. Only notifications that wait for a retry bring it on between those."""
        with self.state.reading() as db:
            if all(each.receiver != name for each in notifications.pending(db)):
                return
        while term.is_current and not self._jobs.stopping.is_set() and self._senders[name].send_next(term):
            pass
        self._deliveries[name].run_within(TICK_SECONDS)

    def ping_watchdog(self) -> None:
        """Ping, if an evaluation has gone well since the last time, and a breach would be seen and alerted on."""
        has_waited = abs(self._now_ms() - self._pinged_at_ms) >= self._settings.evaluate_every
        if self._settings.watchdog and self._went_well.is_set() and has_waited:
            self._went_well.clear()
            if self.faults() or (self._monitor and not self._monitor.sees_everything):
                return
            self._pinged_at_ms = self._now_ms()
            try:
                receivers.ping(self._settings.watchdog.get_secret_value())
            except receivers.DeliveryError as error:
                log.warning("the watchdog was not pinged: %s", error)

    def _now_ms(self) -> int:
        return round(self._clock() * SECOND_MS)
