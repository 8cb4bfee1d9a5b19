"""What only PostgreSQL does: locks among hosts, and waits that end when a host or the server is cut off."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import psycopg
import pytest

from tests.support.events import rejection
from tests.support.relay import Relay
from tests.support.services import wait_for
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing import writer
from throttlewatch.state import StateUnavailable, database, locks
from throttlewatch.state import postgres as driver
from throttlewatch.state.database import PostgresState
from throttlewatch.state.settings import StateSettings
from throttlewatch.state.tables import checkpoints


def shared_locks(url):
    return StateSettings(state=url).open_shared_locks()


@pytest.fixture
def relay(postgres, postgres_url):
    with Relay(postgres.port) as relay:
        relay.url = postgres_url.replace(f":{postgres.port}/", f":{relay.port}/")
        yield relay


def test_two_hosts_that_get_the_same_events_at_once_store_them_once(
    postgres_url, clickhouse_url, tmp_path, monkeypatch
):
    look_up, both_looked = writer.new_rows, threading.Barrier(2)

    def look_up_together(*arguments):
        found = look_up(*arguments)
        with pytest.raises(threading.BrokenBarrierError):
            both_looked.wait(1)
        return found

    monkeypatch.setattr(writer, "new_rows", look_up_together)
    events = [rejection() for _ in range(10)]

    def store_on(host):
        with EventStore(tmp_path / host, clickhouse_url, shared_locks=shared_locks(postgres_url)) as store:
            return writer.EventWriter(store).write_events(events, "live").stored

    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(store_on, ["one", "another"])) == [0, 10]


@pytest.mark.parametrize(
    ("keys", "waits"),
    [(["b", "c"], True), (["c"], False), (None, True), (list(map(str, range(500))), True)],
    ids=["same", "other", "all", "many"],
)
def test_a_lock_holds_up_only_those_who_want_the_same_keys(postgres_url, keys, waits):
    def take():
        with shared.hold("write", keys):
            pass

    with closing(shared_locks(postgres_url)) as shared, ThreadPoolExecutor() as pool:
        with shared.hold("write", ["a", "b"]):
            taken = pool.submit(take)
            assert bool(wait([taken], timeout=0.3 if waits else 60).not_done) == waits
        taken.result()


def test_a_paused_holder_of_a_lock_lets_go(postgres_url, caplog):
    with closing(shared_locks(postgres_url)) as shared, shared.hold("write", None, 0.2), shared.hold("write"):
        assert "going on without" not in caplog.text


def test_a_paused_writer_lets_the_next_one_in_and_cannot_commit(postgres_url, monkeypatch):
    with PostgresState(postgres_url) as state:
        state.migrate()
        monkeypatch.setattr(database, "STALLED_WRITER_MS", 200)

        def pause_while_another_writes():
            with state.writing():
                monkeypatch.setattr(database, "STALLED_WRITER_MS", 60_000)
                with state.writing():
                    pass

        with pytest.raises(StateUnavailable, match="idle-in-transaction timeout"):
            pause_while_another_writes()


def test_events_are_stored_while_postgresql_says_nothing(relay, clickhouse_url, tmp_path, monkeypatch, caplog):
    with EventStore(tmp_path / "data", clickhouse_url, shared_locks=shared_locks(relay.url)) as store:
        writer.EventWriter(store).write_events([rejection()], "live")
        monkeypatch.setattr(locks, "ANSWER_SECONDS", 0.2)
        relay.cut()
        assert [writer.EventWriter(store).write_events([rejection()], "live").stored for _ in range(3)] == [1, 1, 1]
    assert caplog.text.count("going on without the locks of PostgreSQL at 127.0.0.1: no answer") == 1


def test_a_transaction_that_gets_no_answer_ends_and_the_next_one_works(relay, monkeypatch):
    def commit_into_silence():
        with state.writing():
            monkeypatch.setattr(driver.PostgresConnection, "answer_seconds", 0.2)
            relay.cut()

    with PostgresState(relay.url) as state:
        with pytest.raises(StateUnavailable, match=r"no answer in 0\.2 s"):
            commit_into_silence()
        monkeypatch.undo()
        relay.repair()
        with state.reading() as db:
            assert not checkpoints.exist(db)


@pytest.mark.long
def test_a_writer_that_stalls_in_the_middle_of_a_statement_lets_the_next_one_in(postgres_url, monkeypatch):
    with PostgresState(postgres_url) as state, closing(psycopg.connect(postgres_url)) as stalled:
        state.migrate()
        stalled.execute("SELECT pg_advisory_xact_lock(8429, hashtext(current_schema()))")
        stalled.execute("SET LOCAL idle_in_transaction_session_timeout = 500")
        stalled.pgconn.enter_pipeline_mode()  # As in `executemany`, which ends with a sync that never comes here.
        stalled.pgconn.send_query_params(b"SELECT 1", None)
        stalled.pgconn.send_flush_request()
        stalled.pgconn.flush()
        with psycopg.connect(postgres_url, autocommit=True) as watcher:
            long_active = """SELECT 1 FROM pg_stat_activity
                WHERE pid = %s AND state = 'active' AND state_change < clock_timestamp() - interval '1 s'"""
            wait_for(lambda: watcher.execute(long_active, [stalled.info.backend_pid]).fetchone(), timeout=10)
        monkeypatch.setattr(database, "STALLED_WRITER_MS", 1000)
        with state.writing() as db:
            assert not checkpoints.exist(db)
