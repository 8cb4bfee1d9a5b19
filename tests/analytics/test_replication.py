"""Replicas and grants, as far as the embedded engine can stand in for a server.

It checks the statements that create replicated tables, but cannot write to one, or create a replicated database.
"""

import re
from types import SimpleNamespace

import pytest

from tests.support.clickhouse import StandIn
from tests.support.commands import command
from tests.support.events import rejection
from tests.support.manual import blocks, page
from tests.support.maven import java
from tests.support.queries import ENDLESS
from tests.support.services import ROOT, Process, free_port
from throttlewatch.analytics.engine import store as store_module
from throttlewatch.analytics.engine.connecting import connect_server
from throttlewatch.analytics.engine.grants import missing_grants, needed_grants
from throttlewatch.analytics.engine.migrate import MIGRATIONS
from throttlewatch.analytics.engine.replication import Replication, read_replication
from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.user_sql.guard import QueryRefused, run_query
from throttlewatch.analytics.writing.maintenance import repair
from throttlewatch.analytics.writing.writer import EventWriter

ZOOKEEPER = (
    "org.apache.zookeeper:zookeeper:3.9.3",
    "io.dropwizard.metrics:metrics-core:4.1.12.1",
    "org.xerial.snappy:snappy-java:1.1.10.5",
)


def replication_of(engine, cloud):
    return read_replication(SimpleNamespace(query=lambda *_: SimpleNamespace(result_rows=[(engine, cloud)])), "any")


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
    server_store, monkeypatch, engine, cloud, options, settings
):
    server_store.value("SELECT 1")
    monkeypatch.setattr(store_module, "read_replication", lambda *_: replication_of(engine, cloud))
    names = ["select_sequential_consistency", "insert_quorum", "insert_quorum_parallel"]
    with EventStore(server_store.data, server_store.url + options) as store:
        in_force = dict(store.query(f"SELECT name, value FROM system.settings WHERE name IN {names}"))
        assert [in_force[name] for name in names] == settings
        assert EventWriter(store).write_events([rejection()], "live").stored == 1


def test_only_a_replicated_database_outside_the_cloud_changes_the_engines():
    statement = "CREATE TABLE a (b Int8) ENGINE = ReplacingMergeTree(b) ORDER BY b"
    assert "ENGINE = ReplicatedReplacingMergeTree(b) " in replication_of("Replicated", False).adapt(statement)
    assert {replication_of(*kind).adapt(statement) for kind in [("Atomic", False), ("Replicated", True)]} == {statement}


def test_clickhouse_takes_every_table_as_a_replicated_one(tmp_path):
    port = free_port()
    main = ["-Dzookeeper.admin.enableServer=false", "org.apache.zookeeper.server.ZooKeeperServerMain"]
    (tmp_path / "zoo.cfg").write_text(f"dataDir={tmp_path}/zoo\nclientPort={port}\nclientPortAddress=127.0.0.1\n")
    (tmp_path / "config.xml").write_text(
        f"<clickhouse><zookeeper><node><host>127.0.0.1</host><port>{port}</port></node></zookeeper>"
        "<default_replica_path>/tables/{database}/{table}</default_replica_path>"
        "<default_replica_name>one</default_replica_name></clickhouse>"
    )
    schema = "".join(MIGRATIONS[version].read_text() for version in sorted(MIGRATIONS))
    creates = re.findall(r"^CREATE TABLE .*?(?=;\s*$)", schema, re.MULTILINE | re.DOTALL)
    creates.append("CREATE TABLE restoring_log_pieces AS log_pieces ENGINE = MergeTree ORDER BY ()")
    with (
        Process([*java("zookeeper-3.9.3", *ZOOKEEPER), *main, tmp_path / "zoo.cfg"], tmp_path / "zoo.log", port=port),
        StandIn(tmp_path / "server", tmp_path / "config.xml") as server,
        connect_server(server.url, {}) as client,
    ):
        for statement in creates:
            client.command(Replication("Replicated").adapt(statement))
        paths = client.query("SELECT DISTINCT zookeeper_path FROM system.replicas").result_rows
        assert len(paths) == len(creates) > 10


def account(directory, grants):
    """A server whose only account has just these grants."""
    directory.mkdir()
    listed = "".join(f"<query>{grant}</query>" for grant in grants)
    (directory / "users.xml").write_text(
        "<clickhouse><profiles><default/></profiles><users><default><password/><profile>default</profile>"
        f"<grants>{listed}</grants></default></users></clickhouse>"
    )
    (directory / "config.xml").write_text(
        f"<clickhouse><users_config>{directory}/users.xml</users_config></clickhouse>"
    )
    return StandIn(directory, directory / "config.xml")


def documented_grants():
    [statements] = [block for block in blocks(page("clickhouse.md"), "sql") if "TO throttlewatch" in block]
    # The stand-in reads an insert's rows from a file, which a server does not.
    return [*re.findall(r"^(GRANT .*) TO throttlewatch;", statements, re.MULTILINE), "GRANT READ ON FILE"]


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
