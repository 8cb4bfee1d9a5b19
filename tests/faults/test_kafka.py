"""Kafka that is unavailable, or not read."""

import threading
from contextlib import closing

import pytest
from kafka import KafkaAdminClient, KafkaConsumer
from kafka.admin import ACL, ACLFilter, ACLOperation, ACLPermissionType, ResourcePattern, ResourceType

from tests.support.deployment import await_kafka, serve_with_kafka
from tests.support.kafka import Broker
from tests.support.services import free_port, wait_for
from throttlewatch.events.delivery.kafka_url import KafkaUrl

ANY = ACLOperation.ANY, ACLPermissionType.ANY


@pytest.mark.long
def test_a_broker_that_is_killed(deployment):
    broker = deployment.cleanup.enter_context(Broker(deployment.directory / "kafka"))
    url = f"kafka://{broker.address}/events"
    deployment.settings |= {"kafka": url, "kafka_partitions": 2}
    server = serve_with_kafka(deployment, 2)
    deployment.send(url)
    deployment.assert_exact_counts()

    broker.kill()
    deployment.await_probes()
    deployment.hanging = ["probe of kafka"]
    deployment.send(url)
    alert = deployment.assert_blind(server, "ingest-stalled", "Kafka fails", broker.address, "`kafka` setting")
    assert alert["labels"]["intake"] == "kafka"
    assert deployment.post(server, deployment.refusals(5)).status_code == 200
    broker.start()
    await_kafka(deployment, 2)
    deployment.assert_recovers(server, "ingest-stalled")
    assert "Traceback" not in server.output()


def test_a_broker_that_cannot_be_reached(deployment):
    deployment.settings["kafka"], deployment.hanging = f"kafka://127.0.0.1:{free_port()}/events", ["probe of kafka"]
    server = deployment.serve(ready=False)
    alert = deployment.assert_blind(server, "ingest-stalled", "Kafka fails", "127.0.0.1", "`kafka` setting")
    assert alert["labels"]["intake"] == "kafka"
    assert deployment.post(server, deployment.refusals(5)).status_code == 200


@pytest.mark.long
def test_an_account_that_may_not_write_probes(deployment, kafka, kafka_url):
    deployment.settings |= {"kafka": kafka_url, "kafka_partitions": 1, "kafka_group": kafka_url[-12:]}
    server = serve_with_kafka(deployment, 1)
    deployment.await_probes()
    with closing(KafkaAdminClient(bootstrap_servers=kafka)) as admin:
        topic = ResourcePattern(ResourceType.TOPIC, KafkaUrl.parse(kafka_url).topic)
        rules = {ACLOperation.ALL: ACLPermissionType.ALLOW, ACLOperation.WRITE: ACLPermissionType.DENY}
        admin.create_acls([ACL("User:*", "*", *rule, topic) for rule in rules.items()])
        wait_for(lambda: len(admin.describe_acls(ACLFilter(None, None, *ANY, topic))[0]) == 2, "the ACLs to hold")
    assert deployment.await_notification("intake-unprobed", "Write on its topic")["labels"]["severity"] == "info"
    assert "kafka" not in server.health()["probe_ages_seconds"]
    deployment.assert_recovers(server)
    assert deployment.alerts("ingest-stalled") == []
    assert "Traceback" not in server.output()


@pytest.mark.long
def test_a_stranger_in_the_consumer_group_who_takes_a_partition(deployment, kafka_url):
    def take_and_discard():
        with closing(KafkaConsumer(url.topic, enable_auto_commit=False, **group, **url.client_options)) as stranger:
            while not leave.is_set():
                stranger.poll(200)
                taken[:] = [each.partition for each in stranger.assignment()]

    url, leave, group = KafkaUrl.parse(kafka_url), threading.Event(), {"group_id": kafka_url[-12:]}
    deployment.settings |= {"kafka": kafka_url, "kafka_partitions": 2, "kafka_group": group["group_id"]}
    server = serve_with_kafka(deployment, 2)
    assert server.health()["probe_ages_seconds"]["kafka"] is not None

    taken, thread = [], threading.Thread(target=take_and_discard)
    thread.start()
    try:
        deployment.await_probes(1 - wait_for(lambda: taken[:], "the stranger's partition")[0])
        deployment.assert_blind(server, "ingest-stalled", "do not read every partition", "`kafka_group`")
        for number in range(8):
            deployment.send(kafka_url, source=f"source-{number}")
    finally:
        leave.set()
        thread.join()
    await_kafka(deployment, 2)
    deployment.assert_recovers(server, "ingest-stalled")

    for table in ("heartbeats", "snapshots", "dead_letters"):
        assert deployment.store.value(f"SELECT count() FROM {table}") == 0
    assert server.viewer.post("/api/sql", content="SELECT * FROM probes").status_code == 400
    assert [key for key in server.metrics() if key[0] == "events_stored_total"] == [
        ("events_stored_total", "rejections")
    ]
