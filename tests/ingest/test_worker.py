"""The emitter's sink and the worker, on a real broker."""

import logging
import secrets
import threading
from contextlib import closing, contextmanager
from urllib.parse import quote

import pytest
from kafka import KafkaAdminClient, KafkaProducer, TopicPartition
from kafka.errors import CoordinatorLoadInProgressError, CoordinatorNotAvailableError, NotCoordinatorError
from kafka.protocol.producer import ProduceRequest

from tests.support.events import NOON, rejection
from tests.support.kafka import PASSWORD, USER
from tests.support.services import wait_for
from tests.support.variants import long
from throttlewatch.analytics.writing.pipeline_health import read_health, read_lag
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import encode_lines
from throttlewatch.events.delivery import open_sink
from throttlewatch.events.delivery.kafka_url import KafkaUrl
from throttlewatch.ingest.partitions import GroupMember, create_topic
from throttlewatch.ingest.settings import IngestSettings
from throttlewatch.ingest.worker import KafkaWorker


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("throttlewatch.ingest.worker._LINGER_SECONDS", 0.02)
    monkeypatch.setattr("throttlewatch.ingest.worker._RETRY_SECONDS", 0.1)


@pytest.fixture
def early_refusal(monkeypatch):
    monkeypatch.setattr("throttlewatch.events.delivery.kafka_url._CONNECT_MS", 700)


class Topic:
    """One partition, seen as another client would see it."""

    def __init__(self, url):
        self.url, self._parsed = url, KafkaUrl.parse(url)
        self.name, self.partition = self._parsed.topic, TopicPartition(self._parsed.topic, 0)
        self.admin = KafkaAdminClient(**self._parsed.client_options)
        self.create()

    def create(self):
        create_topic(self._parsed, 1)

    def produce(self, *records):
        with closing(KafkaProducer(**self._parsed.client_options, enable_idempotence=False)) as producer:
            for record in records:
                producer.send(self.name, record, b"test").get(30)

    def committed(self):
        group = f"throttlewatch-{self.name}"
        try:
            found = self.admin.list_group_offsets(group)[group].get(self.partition)
        except (CoordinatorLoadInProgressError, CoordinatorNotAvailableError, NotCoordinatorError):
            return None  # A new broker has no groups yet.
        return found and found.offset


@pytest.fixture
def topic(kafka_url):
    topic = Topic(kafka_url)
    with closing(topic.admin):
        yield topic


@contextmanager
def working(store, url, batch_lines=1000, **settings):
    worker = KafkaWorker(store, IngestSettings(kafka=url, **settings), batch_lines)
    thread = threading.Thread(target=worker.run)
    thread.start()
    try:
        yield
    finally:
        worker.stop.set()
        thread.join()


def records(count, events=10):
    return [encode_lines([rejection() for _ in range(events)]) for _ in range(count)]


def await_rows(store, count):
    wait_for(lambda: store.value("SELECT count() FROM rejections") >= count, f"{count} rejections")
    assert store.query("SELECT count(), uniqExact(source, seq) FROM rejections") == [(count, count)]


def test_workers_create_the_topic_and_share_its_partitions(server_store, kafka_url, caplog):
    store = server_store  # On a server, only their partitions keep workers apart.

    def shares():
        latest = {each.thread: each.partitions for each in caplog.records if each.msg == "reading partitions"}
        return sorted(latest.values())

    caplog.set_level(logging.INFO, "throttlewatch")
    with working(store, kafka_url, kafka_partitions=4), working(store, kafka_url, kafka_partitions=4):
        wait_for(lambda: shares() == [[0, 1], [2, 3]], "the workers to share")
        with closing(open_sink(kafka_url)) as sink:
            for source in range(8):
                sink.send([rejection(source=f"source-{source}") for _ in range(100)])
            await_rows(store, 800)


def test_a_flood_is_cut_into_records_that_the_broker_takes(store, topic):
    with closing(open_sink(topic.url)) as sink, working(store, topic.url):
        sink.send([rejection(path=secrets.token_urlsafe(300)) for _ in range(6000)])
        await_rows(store, 6000)


def test_an_event_that_the_worker_would_refuse_does_not_block_the_emitter(store, topic):
    with closing(open_sink(topic.url)) as sink, working(store, topic.url):
        sink.send([rejection(retry_after=1e12), rejection()])
        await_rows(store, 1)
        wait_for(lambda: store.value("SELECT count() FROM dead_letters"), "the dead letter")


def test_records_stored_but_not_committed_are_not_stored_again(store, topic):
    sent = records(30)
    topic.produce(*sent)
    EventWriter(store).write_lines(b"".join(sent[:17]), "live", "a worker that was killed before its commit")
    with working(store, topic.url, batch_lines=70):
        wait_for(lambda: topic.committed() == 30, "the commit")
    await_rows(store, 300)
    assert store.counters.read("duplicates") == {(): 170}


def test_bad_records_are_set_aside_with_their_offset(store, topic):
    first, second = records(2, events=1)
    topic.produce(first + b"\xff\n", None, b"{\n" + second)
    with working(store, topic.url):
        wait_for(lambda: topic.committed() == 3, "the commit")
    await_rows(store, 2)
    places = store.query("SELECT place FROM dead_letters ORDER BY place")
    assert places == [(f"{topic.name}/0@0:2",), (f"{topic.name}/0@2:1",)]


@pytest.mark.long
def test_offsets_stay_while_clickhouse_refuses_and_all_arrives_later(store, topic):
    store.command("ALTER TABLE rejections MODIFY SETTING max_parts_in_total = 0")
    topic.produce(*records(5))
    with working(store, topic.url):
        wait_for(lambda: store.counters.read("failures").get((), 0) >= 2, "a second attempt")
        assert (topic.committed(), read_lag(store).records) == (0, 5)
        store.command("ALTER TABLE rejections RESET SETTING max_parts_in_total")
        wait_for(lambda: topic.committed() == 5, "the commit")
    await_rows(store, 50)


@pytest.mark.parametrize("when", ["running", *long("stopped")])
def test_a_recreated_topic_is_read_from_its_start(store, topic, when):
    def recreate():
        topic.admin.delete_topics([topic.name])
        wait_for(lambda: topic.name not in topic.admin.list_topics(), "the topic to go")
        topic.create()
        topic.produce(*records(8))

    topic.produce(*records(5))
    with working(store, topic.url, kafka_partitions=1):
        wait_for(lambda: topic.committed() == 5, "the commit")
        if when == "running":
            recreate()
            await_rows(store, 130)
    if when == "stopped":
        recreate()
        with working(store, topic.url):
            await_rows(store, 130)
    assert read_health(store, NOON).gaps == []


@pytest.mark.long
@pytest.mark.parametrize("when", ["paused", *long("stopped")])
def test_records_that_kafka_removed_unread_are_reported(store, topic, when):
    def expire(offset):
        topic.admin.delete_records({topic.partition: offset})

    topic.produce(*records(2))
    with working(store, topic.url):
        wait_for(lambda: topic.committed() == 2, "the commit")
        if when == "paused":
            store.command("ALTER TABLE rejections MODIFY SETTING max_parts_in_total = 0")
            topic.produce(*records(1))
            wait_for(lambda: store.counters.read("failures"), "the worker to pause")
            topic.produce(*records(1))  # For the fetch that was under way.
            topic.produce(*records(6))
            expire(8)
            store.command("ALTER TABLE rejections RESET SETTING max_parts_in_total")
            wait_for(lambda: topic.committed() == 10, "the commit")
    if when == "stopped":
        topic.produce(*records(8))
        expire(8)
        with working(store, topic.url):
            wait_for(lambda: topic.committed() == 10, "the commit")
    [gap] = read_health(store, NOON).gaps
    assert gap.place == f"{topic.name}/0"
    await_rows(store, (10 - gap.count) * 10)


def test_a_broker_with_no_zstd_is_named_and_takes_another_codec(store, topic, monkeypatch, caplog):
    """A real broker refuses zstd in a request of version 6, as one that lacks the codec does."""

    def version_6(**fields):
        return ProduceRequest(**fields | {"max_version": 6})

    version_6.TopicProduceData = ProduceRequest.TopicProduceData
    monkeypatch.setattr("kafka.producer.sender.ProduceRequest", version_6)
    refused = open_sink(topic.url)
    refused.send([rejection()])
    wait_for(lambda: "refuses zstd: add `compression=gzip` or `compression=none`" in caplog.text, "the advice")
    refused.close()
    with working(store, topic.url):
        for count, codec in enumerate(["gzip", "none"], 2):
            with closing(open_sink(f"{topic.url}?compression={codec}")) as sink:
                sink.send([rejection()])
                await_rows(store, count)


def secured(broker, kind, password=PASSWORD):
    topic, trust = f"test-{secrets.token_hex(6)}", f"ssl_cafile={broker.certificate}"
    if kind == "TLS":
        return (
            f"kafka://{broker.tls_address}/{topic}?{trust}&ssl_certfile={broker.certificate}&ssl_keyfile={broker.key}"
        )
    return f"kafka://{USER}:{quote(password, safe='')}@{broker.sasl_address}/{topic}?{trust}&sasl_mechanism={kind}"


@pytest.mark.parametrize("kind", ["TLS", "SCRAM-SHA-512", *long("PLAIN")])
def test_the_emitter_and_the_worker_speak_tls_and_sasl(store, broker, kind):
    url = secured(broker, kind)
    with working(store, url, kafka_partitions=1), closing(open_sink(url)) as sink:
        sink.send([rejection(), rejection()])
        await_rows(store, 2)


@pytest.mark.long
@pytest.mark.parametrize("fault", ["password", *long("certificate")])
@pytest.mark.usefixtures("early_refusal")
def test_a_wrong_password_or_an_unknown_certificate_is_named_and_events_wait(store, broker, caplog, fault):
    url = secured(broker, "PLAIN", "hunter2") if fault == "password" else secured(broker, "PLAIN").partition("?")[0]

    def complaints():
        ours = [each for each in caplog.records if each.name.startswith("throttlewatch")]
        return {each.name for each in ours if fault in each.getMessage().lower()}

    with working(store, url), closing(open_sink(url)) as sink:
        sink.send([rejection()])
        wait_for(lambda: len(complaints()) == 2, "both to name the cause")
        assert not sink.wait_delivered(0)
    assert "hunter2" not in caplog.text


def test_a_rebalance_that_outlasts_its_poll_is_finished(store, topic):
    partitions = GroupMember(KafkaUrl.parse(topic.url), IngestSettings(), store, lambda: None)
    with closing(partitions):
        wait_for(lambda: partitions.poll(0.1) or partitions.stored, "the first partition")
        topic.admin.create_partitions({topic.name: 2})

        def has_begun():
            partitions._cluster.request_update()  # Or else it would ask in ten seconds.
            return partitions.poll(0.001) or not partitions.stored

        wait_for(has_begun, "the rebalance to begin")
        coordinator = partitions._consumer._coordinator
        wait_for(lambda: not coordinator._join_task or coordinator._join_task.is_done, "the broker's answer")
        wait_for(lambda: partitions.poll(0.1) or len(partitions.stored) == 2, "both partitions", 20)


@pytest.mark.long
def test_lag_grows_while_a_record_cannot_be_fetched_and_a_fault_of_ours_loses_nothing(store, topic, monkeypatch):
    def not_installed(_):
        raise NotImplementedError("Snappy codec is not available")

    options = {"compression_type": "snappy", "enable_idempotence": False}
    with closing(KafkaProducer(**KafkaUrl.parse(topic.url).client_options, **options)) as producer:
        producer.send(topic.name, records(1)[0]).get(30)
    with monkeypatch.context() as patch:
        patch.setattr("throttlewatch.ingest.unreadable_batches.snappy_decode", not_installed)
        patch.setattr("throttlewatch.ingest.worker._LAG_EVERY_SECONDS", 0.1)
        patch.setattr("throttlewatch.ingest.worker._POLL_SECONDS", 1)  # Long enough to join and to fetch in one.
        with working(store, topic.url):
            wait_for(lambda: (lag := read_lag(store)) and lag.records == 1 and lag.seconds > 0, "lag to grow", 120)
            patch.undo()
            await_rows(store, 10)
    assert store.value("SELECT count() FROM dead_letters") == 0
