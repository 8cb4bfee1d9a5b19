"""A ClickHouse server that is killed, hangs, or refuses some of what it is asked."""

from contextlib import contextmanager

import pytest

from tests.support.deployment import EVERY_JOB, paused
from tests.support.services import wait_for


@contextmanager
def altered(store, change, undo):
    store.command(change)
    yield
    store.command(undo)


def test_a_server_that_is_killed_and_then_one_that_hangs(deployment):
    clickhouse = deployment.start_clickhouse()
    server = deployment.serve()
    deployment.send(server.url)
    deployment.assert_exact_counts()

    clickhouse.kill()
    deployment.send(server.url)
    deployment.assert_blind(server, "clickhouse-unreachable", "Connection refused", "`clickhouse` setting")
    assert "clickhouse-unreachable" in [fault["rule"] for fault in server.faults()]
    clickhouse.start()
    deployment.assert_recovers(server, "clickhouse-unreachable")

    with paused(clickhouse):
        deployment.hanging = EVERY_JOB
        deployment.send(server.url)
        deployment.assert_blind(server, "evaluation-stalled", "ClickHouse cannot be read", "no answer in")
    deployment.assert_recovers(server, "evaluation-stalled")


@pytest.mark.long
def test_one_table_that_refuses_inserts_and_then_one_that_is_gone(deployment):
    deployment.constants["health.monitor._RETRIED_WITHIN_SECONDS"] = 600  # Steps do not wait for the sender to retry.
    deployment.start_clickhouse()
    server, store = deployment.serve(), deployment.store

    table = "ALTER TABLE rejections"
    with altered(store, f"{table} MODIFY SETTING max_parts_in_total = 0", f"{table} RESET SETTING max_parts_in_total"):
        deployment.send(server.url)
        wait_for(lambda: server.metrics()["write_failures_total",], "a refusal")
        deployment.assert_blind(server, "ingest-stalled", "ClickHouse refuses them", "Too many parts")
    deployment.assert_recovers(server, "ingest-stalled")

    with altered(store, "RENAME TABLE snapshots TO mislaid", "RENAME TABLE mislaid TO snapshots"):
        deployment.send(server.url)
        deployment.assert_blind(server, "clickhouse-unreachable", "snapshots")
    deployment.assert_recovers(server, "clickhouse-unreachable")
