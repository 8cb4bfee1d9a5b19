"""Connecting, sharing the embedded engine, and migrations."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import httpx
import pytest

from tests.support.events import rejection
from tests.support.services import free_port, wait_for
from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.engine.migrate import MIGRATIONS
from throttlewatch.analytics.engine.store import EventStore, StoreError, StoreUnavailable
from throttlewatch.analytics.writing.writer import TABLES, EventWriter

OWNER = """
import pathlib, sys
from throttlewatch.analytics.engine.store import EventStore
with EventStore(pathlib.Path(sys.argv[1])) as store:
    print(store.value("SELECT 1"), flush=True)
    sys.stdin.read()
"""
COLUMNS = "SELECT table, name, type FROM system.columns WHERE database = currentDatabase() ORDER BY ALL"


@contextmanager
def owner_of(data):
    """Another process that has the engine until its standard input is closed."""
    with subprocess.Popen([sys.executable, "-c", OWNER, data], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline() == b"1\n"
        yield owner


def test_no_statement_fails_when_the_engine_s_owner_exits_meanwhile(tmp_path):
    with owner_of(tmp_path) as owner, EventStore(tmp_path) as guest:
        writer, written = EventWriter(guest), 0
        while written < 2 or owner.poll() is None:
            written += writer.write_events([rejection()], "live").stored
            owner.stdin.close()
        assert guest.value("SELECT count() FROM rejections") == written
    assert owner.returncode == 0


@pytest.mark.long
def test_a_killed_owner_is_replaced_and_nothing_is_lost(tmp_path):
    with owner_of(tmp_path) as owner, EventStore(tmp_path) as guest:
        EventWriter(guest).write_events([rejection()], "live")
        owner.kill()
        owner.wait()
        assert guest.value("SELECT count() FROM rejections") == 1


def test_the_engine_answers_only_those_who_can_read_the_data_directory(tmp_path):
    with EventStore(tmp_path / "data") as store:
        store.value("SELECT 1")
        address = store.data / "engine.url"
        assert (store.data.stat().st_mode & 0o777, address.stat().st_mode & 0o777) == (0o700, 0o600)
        url = address.read_text()
        assert httpx.post(url, content="SELECT 7", trust_env=False).text == "7\n"
        without_password = f"http://127.0.0.1:{urlsplit(url).port}"
        assert httpx.post(without_password, content="SELECT 7", trust_env=False).status_code == 403


def test_an_engine_that_cannot_open_gives_a_clear_error_and_can_be_tried_again(tmp_path):
    (tmp_path / "clickhouse").write_text("not a directory")
    with EventStore(tmp_path) as store:
        with pytest.raises(ThrottlewatchError, match="cannot open the store in"):
            store.value("SELECT 1")
        (tmp_path / "clickhouse").unlink()
        assert store.value("SELECT count() FROM rejections") == 0


@pytest.mark.long
@pytest.mark.parametrize("zone", ["JST-9", "Asia/Tokyo"])
def test_the_engine_opens_in_any_local_time_zone_and_leaves_it_alone(tmp_path, zone):
    script = OWNER.replace('"SELECT 1")', '"SELECT toHour(toDateTime(0))"), __import__("time").localtime(0).tm_hour')
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path], input=b"", capture_output=True, env=os.environ | {"TZ": zone}
    )
    assert done.stdout == b"0 9\n", done.stderr


def test_a_server_that_is_away_differs_from_a_wrong_password_and_neither_error_quotes_it(tmp_path, clickhouse_server):
    server = urlsplit(clickhouse_server)
    for address, kind in (
        (f"127.0.0.1:{free_port()}", StoreUnavailable),
        (f"{server.hostname}:{server.port}", StoreError),
    ):
        with (
            EventStore(tmp_path, f"{server.scheme}://default:hunter2@{address}/x") as store,
            pytest.raises(kind) as raised,
        ):
            store.value("SELECT 1")
        assert raised.type is kind or kind is StoreUnavailable
        assert "hunter2" not in str(raised.value)


def test_the_tables_have_the_event_model_s_fields(store):
    for kind, table in TABLES.items():
        columns = {name for each, name, _ in store.query(COLUMNS) if each == table}
        located = ("country", "asn", "as_name") if "ip" in columns else ()
        assert columns - {"pair_hash", "version", "requests_elsewhere", "rejected_elsewhere"} == {
            *("key" if name == "keys" and table == "usage_entries" else name for name in kind.__struct_fields__),
            *located,
            "origin",
            "stored_at",
            "write_by",
        } - {"v"}


def test_event_tables_are_flushed_to_disk_and_partitioned_by_year_and_month(store):
    tables = store.query("SELECT name, engine_full FROM system.tables WHERE database = currentDatabase()")
    for table in TABLES.values():
        for clause in ("fsync_after_insert = 1", "fsync_part_directory = 1", "PARTITION BY toYYYYMM(ts)"):
            assert clause in dict(tables)[table]


@pytest.mark.long
def test_hosts_that_start_together_migrate_one_server(tmp_path, new_clickhouse_url):
    with ExitStack() as stack, ThreadPoolExecutor(4) as threads:
        stores = [stack.enter_context(EventStore(tmp_path / f"host-{n}", new_clickhouse_url)) for n in range(4)]
        schemas = list(threads.map(lambda store: store.query(COLUMNS), stores))
        assert schemas == [stores[0].query(COLUMNS)] * 4
        assert stores[0].value("SELECT arraySort(groupUniqArray(version)) FROM migrations") == sorted(MIGRATIONS)


def test_a_migration_that_was_cut_off_runs_again_and_keeps_the_data(server_store):
    EventWriter(server_store).write_events([rejection()], "live")
    server_store.command("TRUNCATE TABLE migrations")
    with EventStore(server_store.data, server_store.url) as again:
        assert again.query("SELECT (SELECT count() FROM rejections), count() FROM migrations") == [(1, len(MIGRATIONS))]


def test_no_two_migrations_share_a_number():
    assert len(list(MIGRATIONS[1].parent.glob("*.sql"))) == len(MIGRATIONS)


def test_a_newer_schema_is_refused(server_store):
    server_store.command("INSERT INTO migrations VALUES (9999)")
    with (
        EventStore(server_store.data, server_store.url) as older,
        pytest.raises(ThrottlewatchError, match=r"9999.*upgrade"),
    ):
        older.value("SELECT 1")


def test_the_engine_gives_back_the_threads_of_a_burst_of_queries(store):
    def engine_threads():
        return store.value("SELECT value FROM system.metrics WHERE metric = 'GlobalThread'")

    before = engine_threads()
    store.query("SELECT sum(number) FROM numbers_mt(10000000)", settings={"max_threads": 64, "max_block_size": 1000})
    wait_for(lambda: engine_threads() <= before + 16, "the idle threads to end")
