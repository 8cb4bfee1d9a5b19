"""One membership of the consumer group: where to read, proof of ownership, and how far behind we are."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from datetime import UTC, datetime
from typing import Any

from kafka import ConsumerRebalanceListener, KafkaAdminClient, KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.errors import (
    BrokerResponseError,
    InvalidConfigurationError,
    InvalidReplicationFactorError,
    NoOffsetForPartitionError,
    OffsetOutOfRangeError,
    PolicyViolationError,
    TopicAlreadyExistsError,
)

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.pipeline_health import HealthRecord, write_health
from throttlewatch.events.delivery.kafka_url import KafkaUrl
from throttlewatch.ingest.settings import IngestSettings
from throttlewatch.ingest.unreadable_batches import GuardedRecords
from throttlewatch.workarounds import guard_kafka_fetches, resume_kafka_rejoin

log = logging.getLogger(__name__)

_TIMEOUT_MS = 5000
_REPLICAS = 3
_POLL_BYTES = 4 * 2**20


class TopicRecreated(Exception):
    """The offsets in hand belong to a topic that no longer exists."""


def create_topic(url: KafkaUrl, partitions: int) -> None:
    """Does nothing if the topic exists, and only logs if we may not create it."""
    with closing(url.connect(KafkaAdminClient)) as admin:
        try:
            if url.topic not in admin.list_topics():
                _create(admin, url.topic, partitions)
                log.info("created the topic", extra={"topic": url.topic, "partitions": partitions})
        except TopicAlreadyExistsError:
            pass
        except BrokerResponseError as error:
            log.warning("could not create the topic, so waiting for it: %s", error, extra={"topic": url.topic})


def _create(admin: Any, topic: str, partitions: int) -> None:
    """A broker's default is one copy, with which losing any broker would stop some partitions."""
    plain = {"num_partitions": partitions}
    if len(admin.describe_cluster()["brokers"]) >= _REPLICAS:
        replicated = {"replication_factor": _REPLICAS, "configs": {"min.insync.replicas": str(_REPLICAS - 1)}}
        with suppress(PolicyViolationError, InvalidConfigurationError, InvalidReplicationFactorError):
            admin.create_topics({topic: plain | replicated}, wait_for_metadata=True)
            return
    admin.create_topics({topic: plain}, wait_for_metadata=True)


class GroupMember(ConsumerRebalanceListener):  # type: ignore[misc]
    """`before_handover` runs inside `poll`, and must return only when nothing read so far can still be inserted.

    Committed offsets carry the topic's id, which tells them from those of an earlier topic of the same name.
    """

    def __init__(
        self, url: KafkaUrl, settings: IngestSettings, store: EventStore, before_handover: Callable[[], None]
    ) -> None:
        self.stored: dict[TopicPartition, int] = {}
        """For each partition that we own, the offset before which everything is in ClickHouse."""
        self._topic, self._store, self._before_handover = url.topic, store, before_handover
        self._lease_seconds = settings.kafka_session_seconds * 0.6
        self._assigned: list[TopicPartition] = []
        self._topic_id = ""
        self._records_at_once = 8
        self._consumer, self._cluster = url.connect_with_metadata(
            KafkaConsumer,
            group_id=settings.kafka_group or f"throttlewatch-{url.topic}",
            enable_auto_commit=False,
            metrics_enabled=False,
            auto_offset_reset="none",
            allow_auto_create_topics=False,
            session_timeout_ms=settings.kafka_session_seconds * 1000,
            heartbeat_interval_ms=1000,
            metadata_max_age_ms=10_000,
            fetch_max_bytes=4 * 2**20,
            # A fetch for drained partitions holds up the next, for those that have more.
            fetch_max_wait_ms=50,
            isolation_level="read_committed",
        )
        guard_kafka_fetches(self._consumer, GuardedRecords)
        self._consumer.subscribe([url.topic], listener=self)

    def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        self._before_handover()
        self.stored, self._assigned = {}, []

    def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        """Nothing is fetched before the offsets are checked, so that a fetch that fails still leaves lag to report."""
        self._assigned = list(assigned)
        self._consumer.pause(*self._assigned)

    def poll(self, seconds: float) -> dict[TopicPartition, list[Any]]:
        """A few megabytes of records, whether each holds one event or thousands."""
        polled: dict[TopicPartition, list[Any]] = {}
        resume_kafka_rejoin(self._consumer)
        try:
            polled = self._consumer.poll(int(seconds * 1000), self._records_at_once)
        except (NoOffsetForPartitionError, OffsetOutOfRangeError):
            if not self._assigned:  # Retention has overtaken us, or the log was cut back.
                self._check_topic()
                self._assigned = list(self.stored)
                self._before_handover()
                self.commit()
        if self._assigned:
            self._seek_assigned()
            return {}
        self._check_topic()
        if largest := max((len(each.value or b"") for records in polled.values() for each in records), default=0):
            self._records_at_once = max(1, min(_POLL_BYTES // largest, self._records_at_once * 2, 2000))
        return polled

    def commit(self) -> float:
        """Commit `stored`. The broker takes it only from the partitions' owner, and renews its session.

        So nobody else can have them until the `time.monotonic` that this returns.
        """
        owned_until = time.monotonic() + self._lease_seconds
        if self.stored:
            offsets = {each: OffsetAndMetadata(offset, self._topic_id, -1) for each, offset in self.stored.items()}
            self._consumer.commit(offsets, timeout_ms=_TIMEOUT_MS)
        return owned_until

    def measure_lag(
        self, waiting_since: dict[TopicPartition, float], behind: dict[TopicPartition, tuple[int, float]]
    ) -> list[HealthRecord]:
        """`waiting_since` has, by partition, a time no later than that of its oldest record not yet stored.

        For records that cannot even be fetched, `behind` keeps each partition's offset and when it was first seen
        to have records after that. It outlasts a membership.
        """
        now, health_records = datetime.now(UTC), []
        for partition, end in self._consumer.end_offsets(list(self.stored), _TIMEOUT_MS).items():
            # Markers of transactions take up offsets, but are never handed to us.
            caught_up = partition not in waiting_since and self._consumer.position(partition, _TIMEOUT_MS) == end
            records = 0 if caught_up else max(0, end - self.stored[partition])
            offset, since = behind.pop(partition, (-1, 0))
            since = since if offset == self.stored[partition] else now.timestamp()
            if records:
                behind[partition] = self.stored[partition], since
            waited = now.timestamp() - min(since, waiting_since.get(partition, since))
            health_records.append(
                HealthRecord(now, "lag", _place(partition), records, max(0, waited) if records else 0)
            )
        return health_records

    def close(self) -> None:
        self._consumer.close(autocommit=False, timeout_ms=2000)

    def _current_topic_id(self) -> str:
        return str(self._cluster.topic_id(self._topic) or "")

    def _check_topic(self) -> None:
        if self.stored and self._current_topic_id() not in ("", self._topic_id):
            raise TopicRecreated("the topic was recreated, and is read from its start")

    def _seek_assigned(self) -> None:
        """Go to each partition's committed offset, or to its start if it does not have that offset."""
        assigned, self._assigned, self._topic_id = self._assigned, [], self._current_topic_id()
        starts = self._consumer.beginning_offsets(assigned, _TIMEOUT_MS)
        ends = self._consumer.end_offsets(assigned, _TIMEOUT_MS)
        for partition in assigned:
            committed = self._consumer.committed(partition, metadata=True, timeout_ms=_TIMEOUT_MS)
            # An offset with no id was set by hand, with Kafka's own tools.
            offset = committed.offset if committed and committed.metadata in ("", self._topic_id) else 0
            if (missed := starts[partition] - offset) > 0:
                write_health(self._store, [HealthRecord(datetime.now(UTC), "gap", _place(partition), missed)])
                log.error("Kafka removed records unread", extra={"partition": _place(partition), "records": missed})
            self.stored[partition] = offset if starts[partition] <= offset <= ends[partition] else starts[partition]
            self._consumer.seek(partition, self.stored[partition])
        self.commit()
        self._consumer.resume(*assigned)
        log.info(
            "reading partitions", extra={"topic": self._topic, "partitions": sorted(p.partition for p in assigned)}
        )


def _place(partition: TopicPartition) -> str:
    return f"{partition.topic}/{partition.partition}"
