"""Kafka that is away, or not read."""

import threading
from contextlib import closing
from pathlib import Path

import pytest
from kafka import KafkaAdminClient, KafkaConsumer
from kafka.admin import ACL, ACLOperation, ACLPermissionType, ResourcePattern, ResourceType

from tests.support.kafka import Broker
from tests.support.pipeline import rows
from tests.support.services import wait_for
from throttlewatch.events.delivery.kafka_url import KafkaUrl

AUTHORIZER = """authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
allow.everyone.if.no.acl.found=true
"""


@pytest.mark.timeout(600)
def test_a_broker_that_is_killed_and_then_takes_no_probes(deployment):
    broker = Broker(deployment.directory / "kafka")
    with Path(broker.command[-1]).open("a") as properties:
        properties.write(AUTHORIZER)
    deployment.cleanup.enter_context(broker)
    url = f"kafka://{broker.address}/events"
    deployment.settings |= {"kafka": url, "kafka_partitions": 2}
    server = deployment.serve()
    deployment.send(url)
    deployment.assert_exact_counts(server)

    broker.kill()
    deployment.send(url)
    alert = deployment.assert_blind(server, "ingest-stalled", "Kafka fails", broker.address, "`kafka` setting")
    assert alert["labels"]["intake"] == "kafka"
    assert deployment.post(server, deployment.refusals(5)).status_code == 200
    broker.start()
    deployment.assert_recovers(server, "ingest-stalled")

    deployment.receiver.calls.clear()
    with closing(KafkaAdminClient(bootstrap_servers=broker.address)) as admin:
        topic = ResourcePattern(ResourceType.TOPIC, "events")
        rules = {ACLOperation.ALL: ACLPermissionType.ALLOW, ACLOperation.WRITE: ACLPermissionType.DENY}
        admin.create_acls([ACL("User:*", "*", *rule, topic) for rule in rules.items()])
    assert deployment.await_notification("intake-unprobed", "Write on its topic")["labels"]["severity"] == "info"
    wait_for(lambda: "kafka" not in server.health()["probe_ages_seconds"], "no probe to be expected")
    deployment.assert_recovers(server)
    assert deployment.alerts("ingest-stalled") == []
    assert "Traceback" not in server.output()


def test_a_stranger_in_the_consumer_group_who_takes_a_partition(deployment, kafka_url):
    def take_and_discard():
        with closing(KafkaConsumer(url.topic, enable_auto_commit=False, **group, **url.client_options)) as stranger:
            while not leave.is_set():
                stranger.poll(200)

    url, leave, group = KafkaUrl.parse(kafka_url), threading.Event(), {"group_id": kafka_url[-12:]}
    deployment.settings |= {"kafka": kafka_url, "kafka_partitions": 2, "kafka_group": group["group_id"]}
    server = deployment.serve()
    wait_for(lambda: server.health()["probe_ages_seconds"].get("kafka") is not None, "a probe from each partition")

    thread = threading.Thread(target=take_and_discard)
    thread.start()
    try:
        deployment.assert_blind(server, "ingest-stalled", "do not read every partition", "`kafka_group`")
        for number in range(8):
            deployment.send(kafka_url, source=f"source-{number}")
    finally:
        leave.set()
        thread.join()
    deployment.assert_recovers(server, "ingest-stalled")

    for table in ("heartbeats", "snapshots", "dead_letters"):
        assert rows(server.viewer, f"SELECT count() FROM {table}") == [[0]]
    assert server.viewer.post("/api/sql", content="SELECT * FROM probes").status_code == 400
    assert [key for key in server.metrics() if key[0] == "events_stored_total"] == [
        ("events_stored_total", "rejections")
    ]
