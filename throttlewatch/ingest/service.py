"""The ingest process: HTTP intake, the Kafka worker, and the store's maintenance."""

import logging
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from throttlewatch.analytics.admin.masking import PasswordMasker
from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.queries.demand.summaries import summarise
from throttlewatch.analytics.writing.changes import record_changes
from throttlewatch.analytics.writing.maintenance import repair, set_retention
from throttlewatch.analytics.writing.pipeline_health import HealthRecord, write_health
from throttlewatch.analytics.writing.reconciler import LONGEST_HOLD_SECONDS, Reconciler
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events.delivery.kafka_url import KafkaUrl
from throttlewatch.health.monitor import Prober
from throttlewatch.ingest.intake import Intake
from throttlewatch.ingest.probers import HttpProber, KafkaProber
from throttlewatch.ingest.refused_posts import RefusedPosts
from throttlewatch.ingest.settings import IngestSettings
from throttlewatch.jobs import Jobs

if TYPE_CHECKING:
    from throttlewatch.ingest.worker import KafkaWorker

log = logging.getLogger(__name__)

_RECONCILE_SECONDS, _BUSY_RECONCILE_SECONDS = 2, 1
_MAINTENANCE_SECONDS = 10
_REPAIR_SECONDS = 60
_SUMMARY_SECONDS = 600
_MASKING_SECONDS = 60
_CHANGES_SECONDS = 30
_STOP_SECONDS = 20


class IngestService:
    """Starts at once even if ClickHouse or Kafka is unavailable, and catches up when they are back."""

    def __init__(self, store: EventStore, settings: IngestSettings, jobs: Jobs | None = None) -> None:
        self._store, self._settings, self._jobs = store, settings, jobs or Jobs()
        self._intake = Intake(EventWriter(store), list(map(str, settings.otlp_trusted_proxies)))
        self.router = self._intake.router
        self.refused_posts = RefusedPosts(self._jobs.clock)
        self._duplicates_recorded, self._is_retention_set = 0, False
        self._reconciler = Reconciler(store)
        self._matching = self._jobs.add("matching logs and traces", self._match, _RECONCILE_SECONDS)
        self._jobs.add("watching the matching", self._watch_matching, _RECONCILE_SECONDS)
        self._jobs.add("the maintenance of retention", self._set_retention, _MAINTENANCE_SECONDS)
        self._jobs.add("the maintenance of counts", self._record_duplicates, _MAINTENANCE_SECONDS)
        self._jobs.add("the repair of duplicates", self._repair, _REPAIR_SECONDS, is_delayed=True)
        self._jobs.add("summing up demand", self._summarise_demand, _SUMMARY_SECONDS, is_delayed=True)
        self._jobs.add("masking passwords", PasswordMasker(store).run, _MASKING_SECONDS, is_delayed=True)
        self._jobs.add("finding changes", self._find_changes, _CHANGES_SECONDS, is_delayed=True)
        self._worker: KafkaWorker | None = None
        self._consuming: threading.Thread | None = None
        if settings.kafka:
            from throttlewatch.ingest import worker

            self._worker = worker.KafkaWorker(store, settings)

    def probers(self, own_url: str, token: str) -> dict[str, Prober]:
        """One for each intake."""
        probers: dict[str, Prober] = {"http": HttpProber(own_url, token, self.refused_posts.recent)}
        if (worker := self._worker) and self._settings.kafka:
            url = KafkaUrl.parse(self._settings.kafka.get_secret_value())
            probers["kafka"] = KafkaProber(url, lambda: worker.last_error)
        return probers

    def start(self) -> None:
        self._jobs.start()
        if self._worker:
            self._consuming = threading.Thread(target=self._worker.run, name="kafka-worker", daemon=True)
            self._consuming.start()

    def stop(self) -> None:
        """Finishes the inserts under way, commits their offsets and leaves the consumer group."""
        if self._worker:
            self._worker.stop.set()
        self._intake.close()
        self._jobs.stop(_STOP_SECONDS)
        if self._consuming:
            self._consuming.join(_STOP_SECONDS)
        with suppress(StoreError):
            self._record_duplicates()

    def _match(self) -> None:
        if self._reconciler.run():
            self._matching.run_within(_BUSY_RECONCILE_SECONDS)

    def _watch_matching(self) -> None:
        """Probes do not pass through the queue, so a pass that hangs must be reported as a write that failed."""
        if self._matching.running_seconds > LONGEST_HOLD_SECONDS:
            self._store.counters.wrote("held_events", TimeoutError("matching logs and traces has not finished"))

    def _set_retention(self) -> None:
        if not self._is_retention_set:
            set_retention(self._store, self._settings.retention())
            self._is_retention_set = True

    def _repair(self) -> None:
        if removed := repair(self._store, unless_within_seconds=_REPAIR_SECONDS - _MAINTENANCE_SECONDS):
            log.warning("removed events that two writers had both stored", extra={"rows": removed})

    def _find_changes(self) -> None:
        """A version may be withdrawn with no new report, and then only heartbeats show it."""
        record_changes(self._store, round(self._jobs.clock() * 1000))

    def _summarise_demand(self) -> None:
        summarise(self._store, time.time(), self._jobs.stopping)

    def _record_duplicates(self) -> None:
        total = self._store.counters.read("duplicates").get((), 0)
        if total > self._duplicates_recorded:
            write_health(
                self._store, [HealthRecord(datetime.now(UTC), "duplicates", count=total - self._duplicates_recorded)]
            )
            self._duplicates_recorded = total
