"""The ingest process: HTTP intake, the Kafka worker, and the store's maintenance."""

import logging
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.queries.demand.summaries import summarise
from throttlewatch.analytics.writing.maintenance import repair, set_retention
from throttlewatch.analytics.writing.pipeline_health import HealthRecord, write_health
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events.delivery.kafka_url import KafkaUrl
from throttlewatch.health.monitor import Prober
from throttlewatch.ingest.intake import Intake
from throttlewatch.ingest.probers import HttpProber, KafkaProber
from throttlewatch.ingest.refused_posts import RefusedPosts
from throttlewatch.ingest.settings import IngestSettings

if TYPE_CHECKING:
    from throttlewatch.ingest.worker import KafkaWorker

log = logging.getLogger(__name__)

_MAINTENANCE_SECONDS = 10
_REPAIR_SECONDS = 60
_SUMMARY_SECONDS = 600
_STOP_SECONDS = 20


class IngestService:
    """Starts at once even if ClickHouse or Kafka is away, and catches up when they are back."""

    def __init__(self, store: EventStore, settings: IngestSettings) -> None:
        self._store, self._settings = store, settings
        self._intake = Intake(EventWriter(store))
        self.router = self._intake.router
        self.refused_posts = RefusedPosts()
        self._stopping = threading.Event()
        self._threads = [
            threading.Thread(target=self._maintain, name="maintenance", daemon=True),
            threading.Thread(target=self._summarise_demand, name="demand-summaries", daemon=True),
        ]
        self._worker: KafkaWorker | None = None
        self._duplicates_recorded = 0
        if settings.kafka:
            from throttlewatch.ingest import worker

            self._worker = worker.KafkaWorker(store, settings)
            self._threads.append(threading.Thread(target=self._worker.run, name="kafka-worker", daemon=True))

    def probers(self, own_url: str, token: str) -> dict[str, Prober]:
        """One for each intake."""
        probers: dict[str, Prober] = {"http": HttpProber(own_url, token, self.refused_posts.recent)}
        if (worker := self._worker) and self._settings.kafka:
            url = KafkaUrl.parse(self._settings.kafka.get_secret_value())
            probers["kafka"] = KafkaProber(url, lambda: worker.last_error)
        return probers

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Finishes the inserts under way, commits their offsets and leaves the consumer group."""
        self._stopping.set()
        if self._worker:
            self._worker.stop.set()
        self._intake.close()
        for thread in self._threads:
            if thread.is_alive():
                thread.join(_STOP_SECONDS)

    def _maintain(self) -> None:
        retention_applied, next_repair = False, 0.0
        while True:
            try:
                if not retention_applied:
                    set_retention(self._store, self._settings.retention())
                    retention_applied = True
                self._record_duplicates()
                if time.monotonic() >= next_repair:
                    next_repair = time.monotonic() + _REPAIR_SECONDS
                    if removed := repair(self._store, unless_within_seconds=_REPAIR_SECONDS - _MAINTENANCE_SECONDS):
                        log.warning("removed events that two writers had both stored", extra={"rows": removed})
            except StoreError as error:
                log.warning("maintenance is put off: %s", error)
            if self._stopping.wait(_MAINTENANCE_SECONDS):
                with suppress(StoreError):
                    self._record_duplicates()
                return

    def _summarise_demand(self) -> None:
        wait_seconds = _MAINTENANCE_SECONDS
        while not self._stopping.wait(wait_seconds):
            wait_seconds = _SUMMARY_SECONDS
            try:
                summarise(self._store, time.time(), self._stopping)
            except StoreError as error:
                log.warning("summing up demand is put off: %s", error)

    def _record_duplicates(self) -> None:
        total = self._store.counters.read("duplicates").get((), 0)
        if total > self._duplicates_recorded:
            write_health(
                self._store, [HealthRecord(datetime.now(UTC), "duplicates", count=total - self._duplicates_recorded)]
            )
            self._duplicates_recorded = total
