"""Runs evaluation, on a schedule and as events arrive, and delivery."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler

from throttlewatch.alerts.evaluation.breaches import check_queries
from throttlewatch.alerts.evaluation.evaluator import Evaluator
from throttlewatch.alerts.evaluation.pacing import Pacer
from throttlewatch.alerts.paging.direct import DirectNotifier
from throttlewatch.alerts.rules.matchers import route_warnings
from throttlewatch.alerts.scheduler_health import SchedulerHealth
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.alerts.state_health import StateHealth
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.health.faults import Fault
from throttlewatch.health.monitor import Monitor
from throttlewatch.notify import receivers
from throttlewatch.notify.sender import Sender
from throttlewatch.state.leadership import Term, election
from throttlewatch.times import SECOND_MS

DELIVERY_TICK_SECONDS = 0.25
EVALUATION_TICK_SECONDS = 0.1
CAMPAIGN_SECONDS = 1

log = logging.getLogger(__name__)
_scheduler_log = logging.getLogger(f"{__name__}.scheduler")
_scheduler_log.setLevel(logging.ERROR)  # A tick is skipped, by design, while the one before it is still at work.


class AlertService:
    """Of the services that share a state database, one works and the others stand by until it is gone.

    Each receiver has its own job and thread, so one that hangs holds up nothing else.
    """

    def __init__(
        self,
        store: EventStore,
        settings: AlertSettings,
        clock: Callable[[], float] = time.time,
        monitor: Monitor | None = None,
    ) -> None:
        """Raises `ThrottlewatchError` for a rules file or a receiver that cannot be used."""
        for name, receiver in settings.receivers.items():
            receivers.check_receiver(name, receiver)
        self._store, self._settings, self._clock = store, settings, clock
        self._evaluator = Evaluator(store, settings, monitor)
        self._monitor = monitor
        self.state = settings.open_state_in(store.data)
        self._election = election(self.state)
        self._state_health = StateHealth(self.state, self._now_ms)
        self._health = SchedulerHealth(self._state_health, monitor, settings.evaluate_every / SECOND_MS, clock)
        self._senders = {name: Sender(name, settings, self._now_ms) for name in settings.receivers}
        self.direct = DirectNotifier(settings, self._now_ms)
        self._standing_by = False
        self._pacer = Pacer(store, settings.evaluate_every / SECOND_MS)
        self._pinged_at_ms = 0
        self._went_well = threading.Event()
        self._stopping = threading.Event()
        self._scheduler: BackgroundScheduler | None = None

    def start(self) -> None:
        """Raises `ThrottlewatchError` for a SQL rule whose query is wrong."""
        check_queries(self._store, self._evaluator.rules.rules, self._settings.rules)
        for warning in route_warnings(self._settings.routes, self._evaluator.rules.rules):
            log.warning("%s", warning)
        self._evaluator.sql_scans.wake = self.wake
        self.campaign()
        jobs = [
            (self.campaign, [], CAMPAIGN_SECONDS),
            (self._evaluate_if_due, [], EVALUATION_TICK_SECONDS),
            (self.report_own_faults, [], CAMPAIGN_SECONDS),
            *((self.direct.deliver, [name], CAMPAIGN_SECONDS) for name in self._settings.receivers),
            *((self.deliver, [name], DELIVERY_TICK_SECONDS) for name in self._settings.receivers),
            *([(self.ping_watchdog, [], DELIVERY_TICK_SECONDS)] if self._settings.watchdog else []),
        ]
        logging.getLogger("apscheduler.executors.alerts").setLevel(logging.ERROR)
        self._stopping.clear()
        self._scheduler = BackgroundScheduler(
            executors={"alerts": ThreadPoolExecutor(len(jobs))},
            job_defaults={"coalesce": True, "max_instances": 1, "misfire_grace_time": None},
            timezone=UTC,
            logger=_scheduler_log,
        )
        for job, arguments, seconds in jobs:
            self._scheduler.add_job(
                job, "interval", arguments, seconds=seconds, next_run_time=datetime.now(UTC), executor="alerts"
            )
        self._scheduler.start()

    def stop(self) -> None:
        """Waits for the work in hand. Undelivered notifications stay in the outbox."""
        self._stopping.set()
        if self._scheduler:
            self._scheduler.shutdown()
            self._scheduler = None
        self._evaluator.sql_scans.close()
        self._election.resign()
        self.state.close()

    def faults(self) -> list[tuple[Fault, float]]:
        """What keeps this scheduler from telling of a breach at the moment, each with the time at which it began."""
        obstacles = self._evaluator.obstacles if self._election.term else []
        return self._health.faults() or [(fault, self._clock()) for fault in obstacles]

    def wake(self) -> None:
        """Have the next evaluation start now, or as soon as the one under way is over. From any thread."""
        self._pacer.wake()

    def campaign(self) -> Term | None:
        """Lead if no other scheduler does, or go on leading."""
        with self._state_health.watching("the election", quick=True):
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
        with self._health.evaluating(), self._state_health.watching("an evaluation"):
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
                self.evaluate()
            if self._evaluator.is_behind and self._election.term:
                self.wake()

    def deliver(self, name: str) -> None:
        """Send a receiver its due notifications, up to the first failure."""
        with self._state_health.watching(f"a delivery to {name}"):
            while (term := self._election.term) and not self._stopping.is_set() and self._senders[name].send_next(term):
                pass

    def report_own_faults(self) -> None:
        self._health.report(self.direct)

    def ping_watchdog(self) -> None:
        """Ping, if an evaluation has gone well since the last time, and a breach would be seen and told."""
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
