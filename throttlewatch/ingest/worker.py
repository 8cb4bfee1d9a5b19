"""Moves events from Kafka to ClickHouse. One batch is read and parsed while the one before it is inserted.

Offsets are committed only after their insert. Whenever something goes wrong with Kafka, the worker forgets what it
holds and joins the group again: the writer skips whatever it then reads twice.
"""

import logging
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from kafka import TopicPartition
from kafka.errors import KafkaError

from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.writing.pipeline_health import write_health
from throttlewatch.analytics.writing.writer import BadLine, Batch, EventWriter, WriteReport
from throttlewatch.events.delivery.kafka_url import KafkaUrl
from throttlewatch.ingest.partitions import GroupMember, TopicRecreated, create_topic
from throttlewatch.ingest.settings import IngestSettings
from throttlewatch.ingest.unreadable_batches import Unreadable
from throttlewatch.text import counted

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_LINGER_SECONDS = 0.4
_LAG_EVERY_SECONDS = 10
_RETRY_SECONDS = 1.0


@dataclass
class _Uncommitted:
    """Records that have been read, and are not yet known to be stored."""

    batch: Batch
    first_read: float = field(default_factory=time.monotonic)
    next_offsets: dict[TopicPartition, int] = field(default_factory=dict)
    produced_at: dict[TopicPartition, float] = field(default_factory=dict)

    def add(self, partition: TopicPartition, records: list[Any]) -> None:
        place = f"{partition.topic}/{partition.partition}@"
        for each in records:
            if isinstance(each.value, Unreadable):
                first, count = each.value.first_offset, each.offset + 1 - each.value.first_offset
                reason = f"{counted(count, 'Kafka record')} in a batch that cannot be read: {each.value.cause}"
                self.batch.bad_lines.append(BadLine(f"{place}{first}", reason))
            elif each.value:
                self.batch.add_lines(each.value, f"{place}{each.offset}")
        self.next_offsets[partition] = records[-1].offset + 1
        self.produced_at.setdefault(partition, records[0].timestamp / 1000)


class KafkaWorker:
    """`run` blocks until `stop` is set, through any outage of Kafka or ClickHouse."""

    def __init__(self, store: EventStore, settings: IngestSettings, batch_lines: int = 0) -> None:
        assert settings.kafka
        self.stop = threading.Event()
        self.last_error = ""
        """What stops it at present, if it knows."""
        self._url = KafkaUrl.parse(settings.kafka.get_secret_value())
        self._store, self._settings, self._writer = store, settings, EventWriter(store)
        self._batch_lines = batch_lines or self._writer.backlog_lines
        self._inserter = ThreadPoolExecutor(1, "kafka-insert")
        self._reading: _Uncommitted | None = None
        self._writing: tuple[_Uncommitted, Future[WriteReport]] | None = None
        self._next_lag = 0.0
        self._behind: dict[TopicPartition, tuple[int, float]] = {}
        self._last_warning = ""
        self._member: GroupMember

    def run(self) -> None:
        with self._inserter:
            while not self.stop.is_set():
                try:
                    create_topic(self._url, self._settings.kafka_partitions)
                    self._member = GroupMember(self._url, self._settings, self._store, self._discard_uncommitted)
                    with closing(self._member):
                        self._consume()
                except (KafkaError, StoreError, TopicRecreated, OSError) as error:
                    self._warn_once(f"cannot read {self._url}: {error}")
                except Exception as error:
                    self.last_error = f"the worker fails with {type(error).__name__}: {error}"
                    log.exception("the Kafka worker failed, and starts again")
                self.stop.wait(_RETRY_SECONDS)

    def _consume(self) -> None:
        try:
            while not self.stop.is_set():
                for partition, records in self._member.poll(_POLL_SECONDS).items():
                    self._reading = self._reading or _Uncommitted(self._writer.batch())
                    self._reading.add(partition, records)
                if self._writing and self._writing[1].done():
                    self._finish_writing()
                held = self._reading
                if held and (held.batch.is_full(self._batch_lines) or self._has_lingered(held)):
                    held.batch.tables()
                    self._finish_writing()
                    self._start_writing(held)
                    self._reading = None
                self._report_lag()
            self._finish_writing()
        finally:
            self._discard_uncommitted()

    def _has_lingered(self, held: _Uncommitted) -> bool:
        return not self._writing and time.monotonic() - held.first_read >= _LINGER_SECONDS

    def _start_writing(self, held: _Uncommitted) -> None:
        if not self.stop.is_set():
            self._writing = (
                held,
                self._inserter.submit(self._writer.write, held.batch, "live", self._member.commit()),
            )

    def _finish_writing(self) -> None:
        """Wait for the insert, repeating it for as long as ClickHouse refuses, and then commit."""
        while self._writing:
            held, insert = self._writing
            try:
                report = insert.result()
            except StoreError as error:
                self._warn_once("paused until ClickHouse takes events", f": {error}")
                self._report_lag()
                self._writing = None
                self.stop.wait(_RETRY_SECONDS)
                self._start_writing(held)
                continue
            self._writing = None
            self._member.stored.update(held.next_offsets)
            self._member.commit()
            if report.bad_lines:
                first = report.bad_lines[0]
                details = {
                    "lines": sum(bad.count for bad in report.bad_lines),
                    "first": first.place,
                    "reason": first.reason,
                }
                log.warning("set bad lines aside in dead_letters", extra=details)
            self.last_error = ""
            if self._last_warning:
                log.info("storing events again")
                self._last_warning = ""

    def _discard_uncommitted(self) -> None:
        if self._writing:
            held, insert = self._writing
            if not insert.exception():
                self._member.stored.update(held.next_offsets)
        self._reading = self._writing = None
        self._next_lag, self._store.counters.kafka_lag = 0, {}

    def _report_lag(self) -> None:
        if self._member.stored and time.monotonic() >= self._next_lag:
            self._next_lag = time.monotonic() + _LAG_EVERY_SECONDS
            waiting_since = dict(self._reading.produced_at) if self._reading else {}
            waiting_since |= self._writing[0].produced_at if self._writing else {}
            lag = self._member.measure_lag(waiting_since, self._behind)
            self._store.counters.kafka_lag = {(each.place,): each.count for each in lag}
            with suppress(StoreError):
                write_health(self._store, lag)

    def _warn_once(self, what: str, detail: str = "") -> None:
        if what != self._last_warning:
            log.warning("%s%s", what, detail)
        self._last_warning, self.last_error = what, what + detail
