"""Replicas and grants, as far as the embedded engine can stand in for a server.

It checks the statements that create replicated tables, but cannot write to one, or create a replicated database.
"""

import re
import socket
from ipaddress import ip_network
from types import SimpleNamespace

import pytest
from clickhouse_connect.driver.exceptions import DatabaseError

from tests.support.clickhouse import StandIn
from tests.support.commands import command
from tests.support.events import rejection
from tests.support.manual import blocks, page
from tests.support.maven import java
from tests.support.queries import ENDLESS
from tests.support.services import ROOT, Process, free_port, wait_for
from tests.support.variants import long
from throttlewatch.analytics.admin.forget import forget, forget_in_copies
from throttlewatch.analytics.admin.person import ErasedAddress, Name
from throttlewatch.analytics.engine import store as store_module
from throttlewatch.analytics.engine.connecting import connect_server
from throttlewatch.analytics.engine.grants import missing_grants, needed_grants
from throttlewatch.analytics.engine.replication import Replication, read_replication
from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.user_sql.guard import QueryRefused, run_query
from throttlewatch.analytics.writing.maintenance import repair, set_retention
from throttlewatch.analytics.writing.writer import EventWriter

ZOOKEEPER = (
    "org.apache.zookeeper:zookeeper:3.9.3",
    "io.dropwizard.metrics:metrics-core:4.1.12.1",
    "org.xerial.snappy:snappy-java:1.1.10.5",
)


def replication_of(engine, cloud):
    answer = SimpleNamespace(result_rows=[(engine, cloud, "26.11.1.1")])
    return read_replication(SimpleNamespace(query=lambda *_: answer, server_settings={}), "any")


@pytest.mark.parametrize(
    ("engine", "cloud", "options", "settings"),
    [
        ("Atomic", False, "", ["0", "0", "1"]),
        ("Replicated", False, "", ["1", "auto", "0"]),
        ("Replicated", False, "?insert_quorum=2&select_sequential_consistency=0", ["0", "2", "0"]),
        ("Shared", True, "", ["1", "0", "1"]),
    ],
)
def test_every_statement_on_replicas_asks_to_see_earlier_inserts(
    tmp_path, clickhouse_url, monkeypatch, engine, cloud, options, settings
):
    monkeypatch.setattr(store_module, "read_replication", lambda *_: replication_of(engine, cloud))
    names = ["select_sequential_consistency", "insert_quorum", "insert_quorum_parallel"]
    with EventStore(tmp_path, clickhouse_url + options) as store:
        in_force = dict(store.query(f"SELECT name, value FROM system.settings WHERE name IN {names}"))
        assert [in_force[name] for name in names] == settings


@pytest.mark.parametrize("database", ["replicated_26_8", *long("replicated_newest")])
def test_an_upgrade_a_repair_and_forget_finish_while_a_replica_is_down(tmp_path, clickhouse_server, database):
    with EventStore(tmp_path, f"{clickhouse_server}/{database}") as store:
        EventWriter(store).write_events([rejection(client="ann"), rejection(client="bob")], "live")
        store.command("INSERT INTO rejections SELECT * FROM rejections")
        assert repair(store) == 2
        assert forget(store, Name("ann"))["rejections"] == 1
        assert store.query("SELECT client FROM rejections") == [("bob",)]
        set_retention(store, {"rejections": 30})
        store.command(f"DROP DATABASE {database}")


def test_we_send_no_setting_and_call_no_function_that_is_newer_than_the_oldest_version(store):
    [oldest] = re.findall(r"ClickHouse (\d+\.\d+) or newer", page("clickhouse.md"))
    is_newer = f"arrayMap(toUInt8OrZero, arraySlice(splitByChar('.', version), 1, 2)) > [{oldest.replace('.', ', ')}]"
    newer = store.query(
        f"""SELECT name FROM (SELECT name, introduced_in AS version FROM system.functions) WHERE {is_newer}
            UNION ALL SELECT change.1 FROM system.settings_changes ARRAY JOIN changes AS change
            WHERE {is_newer} AND change.4 ILIKE '%new%setting%'"""
    )
    paths = (ROOT / "throttlewatch/analytics").rglob("*")
    source = "".join(path.read_text("utf-8") for path in paths if path.suffix in (".py", ".sql"))
    assert len(newer) > 50
    assert {name for (name,) in newer} & set(re.findall(r"\w+(?=\(| = \d|\":)", source)) == set()


def test_only_a_replicated_database_outside_the_cloud_changes_the_engines():
    statement = "CREATE TABLE a (b Int8) ENGINE = ReplacingMergeTree(b) ORDER BY b"
    assert "ENGINE = ReplicatedReplacingMergeTree(b) " in replication_of("Replicated", False).adapt(statement)
    assert {replication_of(*kind).adapt(statement) for kind in [("Atomic", False), ("Replicated", True)]} == {statement}


def is_serving(zookeeper_port):
    with socket.create_connection(("127.0.0.1", zookeeper_port)) as connection:
        connection.sendall(b"srvr")
        return connection.recv(9) == b"Zookeeper"


@pytest.mark.long
def test_clickhouse_takes_every_table_and_every_mutation_of_forget_as_replicated(tmp_path, store, monkeypatch):
    port = free_port()
    main = ["-Dzookeeper.admin.enableServer=false", "org.apache.zookeeper.server.ZooKeeperServerMain"]
    (tmp_path / "zoo.cfg").write_text(f"dataDir={tmp_path}/zoo\nclientPort={port}\nclientPortAddress=127.0.0.1\n")
    config = (
        f"<zookeeper><node><host>127.0.0.1</host><port>{port}</port></node></zookeeper>"
        "<default_replica_path>/tables/{database}/{table}</default_replica_path>"
        "<default_replica_name>one</default_replica_name>"
    )
    tables = "SELECT create_table_query FROM system.tables WHERE database = currentDatabase() AND engine != 'View'"
    creates = [create.replace(f"{store.database}.", "") for (create,) in store.query(tables)]
    creates.append("CREATE TABLE restoring_log_pieces AS log_pieces ENGINE = MergeTree ORDER BY ()")
    mutations = []
    query = store.query
    monkeypatch.setattr(  # As if every table had rows to change.
        store, "query", lambda sql, *_, **named: [(1, 1)] if sql.startswith("SELECT count") else query(sql, **named)
    )
    monkeypatch.setattr(store, "long_command", mutations.append)
    for person in Name("ann@example.org"), ErasedAddress(ip_network("2001:db8::1")):
        forget(store, person)
        forget_in_copies(store, person)
    with (
        Process([*java("zookeeper-3.9.3", *ZOOKEEPER), *main, tmp_path / "zoo.cfg"], tmp_path / "zoo.log", port=port),
        StandIn(tmp_path / "server", config) as server,
        connect_server(server.url, {}) as client,
    ):
        wait_for(lambda: is_serving(port), "ZooKeeper")
        for statement in creates:
            client.command(Replication("Replicated").adapt(statement))
        paths = client.query("SELECT DISTINCT zookeeper_path FROM system.replicas").result_rows
        assert len(paths) == len(creates) > 10
        with pytest.raises(DatabaseError, match="deterministic"):
            client.command("ALTER TABLE rejections DELETE WHERE ts < now()")
        assert len(mutations) > 15
        for statement in mutations:  # It checks one before it finds that the table cannot be written.
            with pytest.raises(DatabaseError, match=r"Cannot assign mutation|READ_ONLY"):
                client.command(statement)


def account(directory, grants):
    """A server whose only account has just these grants."""
    directory.mkdir()
    listed = "".join(f"<query>{grant}</query>" for grant in grants)
    (directory / "users.xml").write_text(
        "<clickhouse><profiles><default/></profiles><users><default><password/><profile>default</profile>"
        f"<grants>{listed}</grants></default></users></clickhouse>"
    )
    return StandIn(directory, f"<users_config>{directory}/users.xml</users_config>")


def documented_grants():
    [statements] = [block for block in blocks(page("clickhouse.md"), "sql") if "TO throttlewatch" in block]
    # The stand-in reads an insert's rows from a file, which a server does not.
    return [*re.findall(r"^(GRANT .*) TO throttlewatch;", statements, re.MULTILINE), "GRANT READ ON FILE"]


@pytest.mark.long
def test_the_documented_grants_are_enough(tmp_path, monkeypatch):
    with account(tmp_path / "server", documented_grants()) as server, EventStore(tmp_path, server.url) as store:
        monkeypatch.setenv("THROTTLEWATCH_CLICKHOUSE", server.url)
        monkeypatch.setenv("THROTTLEWATCH_DATA", str(tmp_path))
        assert missing_grants(store) == []
        EventWriter(store).write_lines(b"not an event\n", "live", "a test")
        EventWriter(store).write_events([rejection(client="ann"), rejection(client="bob")], "live")
        assert repair(store) == 0
        command("backup", tmp_path / "backup.zip")
        command("forget", "--client", "ann")
        assert run_query(store, "SELECT client FROM rejections").rows == [["bob"]]
        command("restore", tmp_path / "backup.zip")
        assert run_query(store, "SELECT count(), (SELECT count() FROM alerts) FROM rejections").rows == [[2, 0]]
        assert len(run_query(store, "SHOW TABLES").rows) > 5
        with pytest.raises(QueryRefused, match="limit of"):
            run_query(store, ENDLESS, seconds=0.1)
        with pytest.raises(StoreError, match="No query to kill"):
            store.command("KILL QUERY WHERE startsWith(query, 'none')")


def test_a_missing_grant_is_named(tmp_path):
    grants = [grant.replace("DROP TABLE, ", "") for grant in documented_grants()]
    with account(tmp_path / "server", grants) as server, EventStore(tmp_path, server.url) as store:
        assert missing_grants(store) == ["DROP TABLE ON `throttlewatch`.*"]


def test_each_system_table_that_we_read_is_open_to_all_or_among_the_grants():
    """The embedded engine cannot be made to ask for these grants."""
    source = "".join(path.read_text("utf-8") for path in (ROOT / "throttlewatch").rglob("*.py"))
    read = set(re.findall(r"(?:FROM|JOIN) (system\.\w+)", source))
    guarded = read - {"system.columns", "system.databases", "system.functions", "system.settings", "system.tables"}
    assert {f"SELECT ON {table}" for table in guarded} <= set(needed_grants("any"))
    assert {f"GRANT {grant}" for grant in needed_grants("any") if "system." in grant} <= set(documented_grants())
