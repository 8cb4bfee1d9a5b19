"""Users' queries run apart from the engine that stores events, and can always be ended."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.events import rejection
from tests.support.queries import ENDLESS, UNINTERRUPTIBLE, busy_sandbox, sandboxes
from tests.support.services import wait_for
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.user_sql import guard
from throttlewatch.analytics.user_sql.guard import QueryCancelled, QueryRefused, run_query
from throttlewatch.analytics.user_sql.jobs import cancelled_by, while_wanted
from throttlewatch.analytics.user_sql.sandbox.snapshots import remaining_snapshots
from throttlewatch.analytics.writing.maintenance import delete_rows
from throttlewatch.analytics.writing.writer import EventWriter

COUNT = "SELECT count() FROM rejections"


@pytest.fixture
def embedded(tmp_path, migrated_engine):
    shutil.copytree(migrated_engine, tmp_path / "clickhouse", symlinks=True)
    with EventStore(tmp_path) as store:
        yield store


def test_each_query_sees_every_earlier_change_and_leaves_the_store_as_it_was(embedded):
    for total in (1, 2):
        EventWriter(embedded).write_events([rejection(client=f"c{total}")], "live")
        assert run_query(embedded, COUNT).rows == [[total]]
    embedded.command("OPTIMIZE TABLE rejections FINAL")
    assert delete_rows(embedded, "rejections", "client = 'c1'") == 1
    assert run_query(embedded, "SELECT client FROM rejections").rows == [["c2"]]
    embedded.command("ALTER TABLE rejections ADD COLUMN later UInt8 DEFAULT 7")
    assert run_query(embedded, "SELECT later FROM rejections").rows == [[7]]
    check = "CHECK TABLE rejections SETTINGS check_query_single_value_result = 1"
    assert embedded.call(lambda client: client.command(check)) == 1


def test_queries_share_a_snapshot_until_rows_change_and_none_outlives_its_use(embedded):
    EventWriter(embedded).write_events([rejection()], "live")
    abandoned = embedded.engine_directory / "shadow" / "query_abandoned"
    (abandoned / "store").mkdir(parents=True)
    run_query(embedded, COUNT)
    assert not abandoned.exists()
    [first] = remaining_snapshots(embedded)
    run_query(embedded, "SELECT ip FROM rejections")
    assert remaining_snapshots(embedded) == {first}
    embedded.close()
    assert not first.exists()


def ending_queries_early(store, seconds):
    return while_wanted(store, 0.3 if seconds == 29 else seconds)


def test_a_query_that_the_engine_cannot_interrupt_is_over_at_its_limit(embedded, monkeypatch):
    # On a busy machine the engine would meet a short limit before the query began, and stop it after all.
    monkeypatch.setattr("throttlewatch.analytics.user_sql.sandbox.process.while_wanted", ending_queries_early)
    with pytest.raises(QueryRefused, match="limit of 29 s"):
        run_query(embedded, UNINTERRUPTIBLE, seconds=29)
    assert not remaining_snapshots(embedded)
    assert run_query(embedded, COUNT).rows == [[0]]


def test_memory_that_the_engine_does_not_count_is_bounded_too(embedded, monkeypatch):
    monkeypatch.setattr(guard, "MAX_MEMORY_BYTES", 2**25)
    with pytest.raises(QueryRefused, match="the result needs more"):
        run_query(embedded, "SELECT arrayMap(x -> [[[]]]::Array(Array(Array(UInt8))), range(1000)) FROM numbers(100)")
    monkeypatch.setattr("throttlewatch.analytics.user_sql.sandbox.process._ENGINE_BYTES", 0)
    with pytest.raises(QueryRefused, match="the query needs more"):
        run_query(embedded, UNINTERRUPTIBLE)


@pytest.mark.long
def test_a_sandbox_that_dies_costs_one_query(embedded):
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(run_query, embedded, UNINTERRUPTIBLE)
        busy_sandbox(psutil.Process()).kill()
        with pytest.raises(QueryRefused, match="process ended"):
            answer.result()
    assert run_query(embedded, COUNT).rows == [[0]]
    for idle in sandboxes(psutil.Process()):
        idle.kill()
        wait_for(lambda idle=idle: idle.status() == psutil.STATUS_ZOMBIE and idle.num_threads() == 1)
    assert run_query(embedded, COUNT).rows == [[0]]


def test_a_query_on_a_server_is_killed_there_when_its_caller_leaves(server_store):
    running = "SELECT count() FROM system.processes WHERE startsWith(Settings['log_comment'], 'throttlewatch')"
    left = threading.Event()

    def ask():
        with cancelled_by(left):
            run_query(server_store, f"SELECT {{n:UInt8}}, * FROM ({ENDLESS})", {"n": 1}, seconds=600)

    with ThreadPoolExecutor() as threads:
        answer = threads.submit(ask)
        wait_for(lambda: server_store.value(running))
        left.set()
        with pytest.raises(QueryCancelled):
            answer.result()
    wait_for(lambda: not server_store.value(running))


def test_a_server_answers_long_queries_and_parameters_and_shows_only_our_schema(server_store):
    EventWriter(server_store).write_events([rejection(client="it's")], "live")
    clients = ", ".join(f"'client-{number}\\n'" for number in range(3800))
    sql = f"{COUNT} WHERE client NOT IN ({clients}) AND client IN {{names:Array(String)}} AND ts > '2026-01-01T00:00Z'"
    assert 60_000 < len(sql) < guard.MAX_QUERY_BYTES
    assert run_query(server_store, sql, {"names": ["it's"]}).rows == [[1]]
    assert [name for [name] in run_query(server_store, "SHOW TABLES").rows] == sorted(guard.TABLES)
    assert run_query(server_store, "DESCRIBE rejections").rows[0][0] == "source"
