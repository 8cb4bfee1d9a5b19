"""`/clickhouse`, as ClickHouse's own drivers use it."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import clickhouse_connect
import httpx
import psutil
import pytest
from clickhouse_connect.driver.exceptions import DatabaseError

from tests.support.attack import attack
from tests.support.built import go_program
from tests.support.maven import java
from tests.support.queries import UNINTERRUPTIBLE, busy_sandbox
from tests.support.services import wait_for
from throttlewatch.analytics.user_sql.guard import TABLES
from throttlewatch.server.wiring import listen, serving


@pytest.fixture
def port(site):
    site.write(attack())
    with listen("127.0.0.1", 0) as listener, serving(site.app, listener):
        yield listener.getsockname()[1]


def connect(port, password="viewer-token", **options):
    return clickhouse_connect.get_client(
        host="127.0.0.1", port=port, proxy_path="clickhouse", password=password, **options
    )


def test_clickhouse_connect_reads_frames_arrow_and_the_schema(port):
    with connect(port) as client:
        assert client.ping()
        frame = client.query_df("SELECT client, count() AS n, min(ts) AS first FROM rejections GROUP BY 1 ORDER BY n")
        assert dict(zip(frame.client, frame.n, strict=True)) == {"patient": 10, "crawler": 20, "guesser": 300}
        assert frame["first"].min().isoformat()[:19] == "2026-06-01T12:00:00"
        assert len(client.query_df("SELECT * FROM rejections")) == 330
        assert client.query_arrow("SELECT ip FROM rejections").num_rows == 330
        assert client.query("SELECT ip, seq FROM rejections LIMIT 0").column_names == ("ip", "seq")
        assert len(client.query("SELECT number FROM numbers(200000)").result_rows) == 200_000

        sql = "SELECT count() FROM rejections WHERE client IN {names:Array(String)} AND ts >= {since:DateTime}"
        names = ["patient", "it's\t\\", *map(str, range(3000))]  # So many go as a form.
        since = datetime(2026, 6, 1, 12, 5, tzinfo=UTC)
        assert client.query(sql, {"names": names, "since": since}, {"max_execution_time": 20}).result_rows == [(5,)]

        assert client.command("SELECT currentDatabase()") == "throttlewatch"
        assert [name for (name,) in client.query("SHOW TABLES").result_rows] == sorted(TABLES)
        assert "retry_after" in client.query_df("DESCRIBE TABLE rejections").name.tolist()
        for catalog in (
            "SELECT name FROM system.tables WHERE database = 'throttlewatch'",
            "SELECT DISTINCT table_name FROM information_schema.columns WHERE table_schema = 'throttlewatch'",
        ):
            assert {name for (name,) in client.query(catalog).result_rows} == set(TABLES)


@pytest.mark.long
def test_the_jdbc_driver_connects_browses_the_schema_and_reads(port):
    command = java("clickhouse-jdbc-0.11.2", "com.clickhouse:clickhouse-jdbc:0.11.2")
    url = f"jdbc:clickhouse://127.0.0.1:{port}/clickhouse/throttlewatch"
    program = Path(__file__).with_name("JdbcSession.java")
    done = subprocess.run([*command, program, url, "viewer-token"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    seen = dict(line.split("=", 1) for line in done.stdout.splitlines())
    assert (seen["valid"], seen["user"], seen["functions"]) == ("true", "default", "uniqExact")
    assert int(seen["version"].partition(".")[0]) >= 26
    assert "throttlewatch" in seen["schemas"].split(",")
    assert seen["tables"].split(",") == sorted(TABLES)
    assert "alert_versions" not in seen["all tables"]
    assert {"ts", "requests", "rejected"} <= set(seen["columns"].split(","))
    assert "DateTime64" in seen["types"]
    assert seen["guesses"] == "150 2026-06-01T12:05Z"
    assert (seen["sum"], seen["first rows"]) == (str(sum(range(300_000))), "0,1")
    assert "only a SELECT" in seen["drop"]


@pytest.mark.long
def test_clickhouse_go_connects_and_answers_what_grafanas_plugin_asks(port):
    def ask(*queries, token="viewer-token", compression="gzip"):
        command = [go_program("clickhouse_go"), f"127.0.0.1:{port}", token, compression, *queries]
        return list(map(json.loads, subprocess.run(command, capture_output=True, check=True).stdout.splitlines()))

    ping, version, databases, tables, columns, tags, functions, series, everything, many, drop = ask(
        "ping",
        "SELECT version()",
        "SHOW DATABASES",
        'SHOW TABLES FROM "throttlewatch"',
        'DESC TABLE "throttlewatch"."traffic"',
        "SELECT name, type, table FROM system.columns WHERE database IN ('throttlewatch') AND table = 'traffic'",
        "SELECT name, is_aggregate, origin, description, categories FROM system.functions LIMIT 10000",
        """/* grafana_user:ann */ SELECT toStartOfInterval(toDateTime(ts), INTERVAL 3600 second) AS time, count()
           FROM "throttlewatch"."rejections" WHERE ts >= fromUnixTimestamp64Milli(1780315200000) GROUP BY time""",
        "SELECT * FROM rejections",
        "SELECT number, toLowCardinality(toString(number % 7)) FROM numbers(70000)",
        "DROP TABLE rejections",
    )
    assert (ping, int(version[0][0].partition(".")[0]) >= 26, ["throttlewatch"] in databases) == (None, True, True)
    assert [name for (name,) in tables] == sorted(TABLES)
    assert "requests" in {row[0] for row in columns} & {row[0] for row in tags}
    assert "uniqExact" in {row[0] for row in functions}
    assert (series, len(everything), many[-1]) == ([["2026-06-01T12:00:00Z", 330]], 330, [69_999, "6"])
    assert "only a SELECT" in drop
    assert ask("SELECT count() FROM rejections", compression="lz4") == [[[330]]]
    assert "must be a token" in ask("ping", token="wrong")[0]


def test_clickhouse_gos_greeting_is_answered_in_its_revision(site):
    def greet(**options):
        sql = "SELECT displayName(), version(), revision(), timezone()"
        return site.viewer.post("/clickhouse", content=sql, params=options).raise_for_status().content

    assert greet().startswith(b"throttlewatch\t")
    block = greet(default_format="Native", client_protocol_version=54460)
    assert block.startswith(b"\1\0\2\xff\xff\xff\xff\0\4\1\rdisplayName()\6String\0\rthrottlewatch")
    assert b"revision()\6UInt32\0\0\0\0\0\ntimezone()" in block


def test_the_guard_holds_for_drivers(site, tmp_path):
    (secret := tmp_path / "secret").write_text("hunter2")

    def ask(sql, password="viewer-token", **options):
        answer = site.anonymous.post("/clickhouse", content=sql, params=options, auth=("default", password))
        assert "hunter2" not in answer.text
        return answer.status_code, answer.headers.get("X-ClickHouse-Exception-Code")

    assert [ask("SELECT 1", password) for password in ("", "wrong", "ingest-token")] == [(403, "516")] * 3
    assert site.anonymous.get("/clickhouse/?query=SELECT+1", headers={"X-ClickHouse-Key": "admin-token"}).text == "1\n"
    for sql in (
        "DROP TABLE rejections",
        "INSERT INTO rejections (seq) SELECT 1",
        "SET readonly = 0",
        f"SELECT file('{secret}') FROM system.settings",
        "SELECT 1 SETTINGS readonly = 0",
        "SELECT 1 FORMAT CSV SETTINGS readonly = 0",
        "SELECT count() FROM rejections, system.tables",
        "KILL QUERY WHERE 1",
    ):
        assert ask(sql) == (403, "497"), sql
    for setting in ("max_memory_usage", "max_threads", "format_template_resultset", "output_format_schema"):
        assert ask("SELECT 1", **{setting: secret}) == (403, "497")
    for table in ("migrations", "system.parts", "system.processes", "system.users"):
        assert ask(f"SELECT * FROM {table}") == (404, "60")
    assert ask("SELECT 1 FORMAT Template") == ask("SELECT 1", default_format="dataframe") == (404, "73")
    assert ask("SELECT 1", database="system") == (404, "81")
    assert ask("SELECT (") == ask("SELECT " + "1," * 40_000 + "1") == (400, "62")
    assert ask("SELECT 1", decompress=1) == ask("SELECT 1", max_execution_time="soon") == (400, "36")
    assert ask(UNINTERRUPTIBLE, max_execution_time=0.2) == (408, "159")
    readonly = {"query": "SELECT number FROM numbers(1)", "readonly": 0, "password": "viewer-token"}
    assert site.anonymous.get("/clickhouse", params=readonly).text == "0\n"


@pytest.mark.long
def test_only_its_own_caller_can_kill_a_query(port):
    def kill(token):
        sql = "KILL QUERY SYNC WHERE query_id = 'slow'"
        httpx.post(f"http://127.0.0.1:{port}/clickhouse", content=sql, auth=("", token), trust_env=False)

    with connect(port) as client, ThreadPoolExecutor() as threads:
        answer = threads.submit(client.query, UNINTERRUPTIBLE, settings={"query_id": "slow"})
        sandbox = busy_sandbox(psutil.Process())
        kill("admin-token")
        worked = sandbox.cpu_times().user
        wait_for(lambda: sandbox.cpu_times().user > worked + 0.2, "the query to go on")
        kill("viewer-token")
        with pytest.raises(DatabaseError, match="cancelled"):
            answer.result()
