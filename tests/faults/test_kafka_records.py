"""What other producers write to the topic, what a broker's disk makes of it, and a cluster that loses a broker."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from kafka import KafkaAdminClient, KafkaProducer

from tests.support.deployment import await_kafka, serve_with_kafka
from tests.support.kafka import Broker, produce_with_java
from tests.support.services import free_port, wait_for
from throttlewatch.events import encode_lines
from throttlewatch.events.delivery.kafka_url import KafkaUrl
from throttlewatch.ingest.partitions import create_topic
from throttlewatch.ingest.unreadable_batches import MAX_BATCH_BYTES


class NotUtf8(str):
    def encode(self, *_):
        return b"\xff"


@pytest.mark.long
def test_a_batch_that_cannot_be_read_is_set_aside_and_its_partition_goes_on(deployment, broker, kafka_url):
    def lines(count):
        return encode_lines(deployment.refusals(count))

    def produce(*records):
        """As one batch, and then a good one."""
        for batch in records, [(lines(1), [])]:
            sent = [producer.send(url.topic, value, headers=headers) for value, headers in batch]
            producer.flush()
        return sent

    url = KafkaUrl.parse(kafka_url)
    create_topic(url, 1)
    codecs = "none", "gzip", "snappy", "lz4", "zstd"
    produce_with_java(deployment.directory, broker.address, url.topic, [(codec, lines(500)) for codec in codecs])

    options = {"compression_type": "zstd", "max_request_size": 2**27, "linger_ms": 60_000, "enable_idempotence": False}
    with closing(KafkaProducer(**url.client_options, **options)) as producer:
        produce((lines(1), []), (b"lost", [(NotUtf8("a"), b"")]), (b"lost too", []))
        produce((bytes(MAX_BATCH_BYTES + 1), []))
        log = next(Path(broker.certificate).parent.glob(f"logs/{url.topic}-0/*.log"))
        damaged_at = log.stat().st_size + 70
        produce((b"on a bad disk", []), (b"beside it", []))
        produce((b"x\n" * 100_000 + lines(1), []))
    with log.open("r+b") as file:
        file.seek(damaged_at)
        file.write(b"\xa5\x5a")

    deployment.settings["kafka"] = kafka_url
    server = serve_with_kafka(deployment, 1)
    deployment.await_notification("dead-letters")
    deployment.send(kafka_url)
    deployment.assert_recovers(server, "dead-letters")
    unreadable = deployment.store.query(
        "SELECT place, reason FROM dead_letters WHERE line = '' ORDER BY length(place), place"
    )
    expected = [(6, "2 Kafka records", "utf-8"), (9, "1 Kafka record", "64 MiB"), (11, "2 Kafka records", "checksum")]
    for (place, reason), (offset, count, cause) in zip(unreadable, expected, strict=True):
        assert (place, reason.startswith(count), cause in reason) == (f"{url.topic}/0@{offset}", True, True), reason
    assert deployment.store.value("SELECT sum(countSubstrings(line, 'x')) FROM dead_letters") == 100_000


@pytest.mark.long
def test_three_brokers_that_lose_one(deployment):
    voters = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    with ThreadPoolExecutor(3) as starter:

        def start(node):
            broker = Broker(deployment.directory / f"kafka-{node}", heap="256m", node=node, voters=voters)
            return deployment.cleanup.enter_context(broker)

        brokers = list(starter.map(start, (1, 2, 3)))
    url = f"kafka://{','.join(broker.address for broker in brokers)}/events"
    with closing(KafkaAdminClient(**KafkaUrl.parse(url).client_options)) as admin:
        wait_for(lambda: len(admin.describe_cluster()["brokers"]) == 3, "the cluster")
        deployment.settings |= {"kafka": url, "kafka_partitions": 6}
        server = serve_with_kafka(deployment, 6)
        [topic] = admin.describe_topics(["events"])
        assert [len(partition["replica_nodes"]) for partition in topic["partitions"]] == [3] * 6

    def send_to_every_partition():
        for number in range(18):
            deployment.send(url, 50, source=f"source-{number}")

    send_to_every_partition()
    deployment.assert_exact_counts()
    send_to_every_partition()
    brokers[0].kill()
    send_to_every_partition()
    await_kafka(deployment, 6)
    deployment.assert_recovers(server)

    server.kill()  # A worker also starts with the first of its addresses dead.
    send_to_every_partition()
    deployment.assert_recovers(serve_with_kafka(deployment, 6))
