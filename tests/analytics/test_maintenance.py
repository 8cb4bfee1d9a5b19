"""Retention and repair."""

from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest
import urllib3

from benchmarks.faults import ROLLUPS
from tests.support.events import NOON, attempt, rejection, snapshot
from tests.support.services import wait_for
from throttlewatch.analytics.admin.backup import backup, restore
from throttlewatch.analytics.engine.store import EventStore, StoreUnavailable
from throttlewatch.analytics.writing.maintenance import delete_rows, mutate, read_retention, repair, set_retention
from throttlewatch.analytics.writing.pipeline_health import read_health
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.ingest.settings import IngestSettings


def insert_unchecked(store, events, days_ago=0):
    """As a writer would that had missed another's insert, or had run `days_ago`."""
    batch, now = EventWriter(store).batch(), datetime.now(UTC)
    batch.add_events(events)
    for table, rows in batch.tables().items():
        rows = rows.append_column("stored_at", pa.array([now - timedelta(days=days_ago)] * len(rows)))
        store.insert_arrow(table, rows.append_column("write_by", pa.array([now + timedelta(hours=1)] * len(rows))))


def ages(store, table):
    return [age for (age,) in store.query(f"SELECT age('day', stored_at, now() + 60) FROM {table} ORDER BY 1")]


def rollups_agree(store):
    return all(
        sorted(store.query(query)) == sorted(store.query(query, settings={"optimize_use_projections": 0}))
        for query in ROLLUPS.values()
    )


def test_retention_runs_from_when_a_row_was_stored_and_can_be_shortened(store):
    for days in (0, 20, 100, 500):
        insert_unchecked(store, [make(ts=NOON.replace(year=2005)) for make in (rejection, attempt, snapshot)], days)
    wait_for(lambda: (ages(store, "rejections"), ages(store, "snapshots")) == ([0, 20], [0, 20, 100]), "expiry")

    set_retention(store, IngestSettings(retention_days=7, snapshot_retention_days=30).retention())
    wait_for(lambda: (ages(store, "rejections"), ages(store, "snapshots")) == ([0], [0, 20]), "expiry")
    wait_for(lambda: ages(store, "attempts") == [0], "expiry")
    assert rollups_agree(store)


def test_retention_is_left_alone_when_it_is_unset_or_unchanged(store):
    state = """SELECT engine_full, (SELECT count() FROM system.mutations WHERE database = currentDatabase())
        FROM system.tables WHERE database = currentDatabase() AND name = 'rejections'"""
    set_retention(store, IngestSettings(retention_days=365).retention())
    before = store.query(state)
    set_retention(store, IngestSettings(retention_days=365).retention())
    set_retention(store, IngestSettings().retention())
    assert store.query(state) == before
    assert "toIntervalDay(365)" in before[0][0]


def test_a_restore_into_a_new_store_keeps_rows_older_than_the_default_retention(store, tmp_path):
    set_retention(store, {"rejections": 365, "snapshots": 500})
    insert_unchecked(store, [rejection()], days_ago=200)
    backup(store, tmp_path / "backup.zip")
    store.command("TRUNCATE TABLE rejections")
    set_retention(store, {"rejections": 90})

    restore(store, tmp_path / "backup.zip", {"snapshots": 30})

    assert ages(store, "rejections") == [200]
    assert read_retention(store).items() >= {"rejections": 365, "snapshots": 30}.items()


def test_repair_keeps_one_copy_of_each_event_and_says_what_it_removed(store):
    events = [rejection(source=f"{n % 60}{'😀' * 250}") for n in range(120)] + [snapshot()]
    EventWriter(store).write_events(events, "live")
    insert_unchecked(store, [*events[:60], events[-1], rejection()])
    insert_unchecked(store, events[:5])

    assert repair(store) == 66
    assert store.query("SELECT count(), uniqExact(source, seq) FROM rejections") == [(121, 121)]
    assert store.value("SELECT count() FROM snapshots") == 1
    assert rollups_agree(store)
    assert sum(note.count for note in read_health(store, NOON).repairs) == 66
    assert repair(store) == 0


@pytest.mark.long
def test_repair_removes_more_copies_than_one_statement_can_name(store):
    events = [rejection(source="busy", seq=2**62 + n) for n in range(15_000)]
    insert_unchecked(store, events[::2])
    insert_unchecked(store, events)
    insert_unchecked(store, events[::2])
    assert repair(store) == 15_000
    assert store.query("SELECT count(), uniqExact(seq) FROM rejections") == [(15_000, 15_000)]


def test_an_upgrade_ends_the_failing_mutation_that_the_first_release_could_leave(tmp_path):
    with EventStore(tmp_path) as store:
        event = rejection()
        for _ in range(2):
            insert_unchecked(store, [event])
        store.command(
            "ALTER TABLE rejections DELETE WHERE seq IN (SELECT throwIf(notEmpty(groupUniqArray(write_by))) "
            "FROM throttlewatch.rejections) SETTINGS allow_nondeterministic_mutations = 1, mutations_sync = 0"
        )
        wait_for(lambda: store.value("SELECT max(latest_fail_reason) FROM system.mutations"), "it to fail")
        delete_rows(store, "migrations", "version = 12")
    with EventStore(tmp_path) as store:
        assert repair(store) == 1
        assert store.value("SELECT count() FROM system.mutations WHERE NOT is_done") == 0


def test_an_attempt_is_repaired_and_restored_with_its_labels(store, tmp_path):
    event = attempt(labels={"plan": "free"})
    for _ in range(2):
        insert_unchecked(store, [event, rejection(labels={"plan": "pro"})])
    assert repair(store) == 1
    backup(store, tmp_path / "backup.zip")
    for table in ("attempts", "rejections"):
        store.command(f"TRUNCATE TABLE {table}")
    assert [restore(store, tmp_path / "backup.zip", {})["attempts"] for _ in range(2)] == [1, 0]
    assert store.query("SELECT target, labels FROM attempts") == [("ann", {"plan": "free"})]
    assert store.query("SELECT labels FROM rejections") == [({"plan": "pro"},)] * 2


def test_one_worker_s_pass_spares_the_others_theirs(store):
    event = rejection()
    repair(store)
    for _ in range(2):
        insert_unchecked(store, [event])
    assert repair(store, unless_within_seconds=3600) == 0
    assert repair(store) == 1


@pytest.mark.long
def test_a_mutation_may_outlast_the_driver_s_timeout_and_a_query_may_not(server_store):
    EventWriter(server_store).write_events([rejection()], "live")
    with server_store.client() as client:  # The store has this one connection, and uses it again.
        client.timeout = urllib3.Timeout(read=0.1)
    mutate(server_store, "rejections", "DELETE WHERE sleepEachRow(0.3) = 0")
    with pytest.raises(StoreUnavailable):
        server_store.query("SELECT sleep(3)")
    assert server_store.value("SELECT count() FROM rejections") == 0
