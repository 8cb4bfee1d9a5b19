import socket
import threading

import pytest

from tests.support.events import rejection, snapshot
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.user_sql import allow_list, guard
from throttlewatch.analytics.user_sql.errors import place_of
from throttlewatch.analytics.user_sql.guard import TABLES, QueryBusy, QueryRefused, run_query
from throttlewatch.analytics.writing.writer import EventWriter


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    with EventStore(tmp_path_factory.mktemp("data")) as store:
        events = [rejection(client=f"c{n % 3}", user="ann", ip="203.0.113.7") for n in range(30)]
        EventWriter(store).write_events([*events, *(snapshot(policy="*") for _ in range(30))], "live")
        store.command("CREATE DATABASE other")
        store.command("CREATE TABLE other.secrets ENGINE = Memory AS SELECT 'hunter2' AS value")
        yield store


@pytest.mark.parametrize(
    ("sql", "rows"),
    [
        ("select COUNT(*) from rejections; -- all of them", [[30]]),
        ("\ufeffSELECT count()\r\nFROM throttlewatch.rejections;\r\n", [[30]]),
        ("SELECT sum(requests) FROM traffic", [[30]]),
        ("SELECT DISTINCT user, r.user FROM rejections r", [["ann", "ann"]]),
        (
            "SELECT countIf(client = 'c0'), uniqExactIf(client, enforced), median(status) FROM rejections",
            [[10, 3, 429]],
        ),
        ("WITH a AS (SELECT client FROM rejections) SELECT count() FROM a JOIN a AS b USING client", [[300]]),
        ("WITH a AS (SELECT 1 AS n) SELECT n FROM a UNION ALL SELECT n FROM a", [[1], [1]]),
        ("WITH a AS (SELECT 'c1') SELECT count() FROM rejections WHERE client IN a", [[10]]),
        ("SELECT max(n) FROM (SELECT row_number() OVER (PARTITION BY client ORDER BY seq) n FROM rejections)", [[10]]),
        ("SELECT lag(number) OVER (ORDER BY number), rank() OVER (ORDER BY number) FROM numbers(1)", [[0, 1]]),
        (
            "SELECT min(ts), toString(min(ts)) FROM rejections",
            [["2026-06-01T12:00:00.000Z", "2026-06-01 12:00:00.000"]],
        ),
        ("SELECT count() FROM rejections WHERE ts > now() - INTERVAL 100 YEAR OR ip LIKE '203.%'", [[30]]),
        (
            "SELECT CASE 1 WHEN 1 THEN 'a' END, EXISTS (SELECT 1), arrayMap(x -> x + 1, [1]), 1::Int8",
            [["a", 1, [2], 1]],
        ),
        ("SELECT isIPAddressInRange('203.0.113.7', '203.0.113.0/24'), extract(year FROM toDate(0))", [[1, 1970]]),
        ("SELECT 'file(x); DROP {a:b} %s', toUInt64(9007199254740993)", [["file(x); DROP {a:b} %s", 2**53 + 1]]),
        ("SELECT 1 INTERSECT SELECT 1", [[1]]),
        ("SELECT unhex('ff')", [["\ufffd"]]),
        ("SELECT client FROM rejections WHERE 0", []),
        ("SELECT count(throttlewatch.rejections.ts) FROM throttlewatch.rejections", [[30]]),
        ("SELECT count() FROM alerts", [[0]]),
        ("SELECT count() FROM rejections WHERE ts > '2026-06-01T11:59:59.999Z'", [[30]]),
        ("SELECT count() FROM rejections WHERE ts > '2026-06-01T12:00:00.000Z'", [[0]]),
        ("SELECT count() FROM rejections WHERE ts IN ('2026-06-01T12:00:00Z', '2026-06-01T13:00:00Z')", [[30]]),
        ("SELECT count() FROM traffic WHERE toStartOfHour(ts) = '2026-06-01T14:00+02:00'", [[30]]),
        (
            "WITH '2026-06-01T12:00:00.000Z' AS noon SELECT count() FROM rejections "
            "WHERE ts BETWEEN noon AND parseDateTimeBestEffort('2026-06-01T13:00:00Z')",
            [[30]],
        ),
        (
            "SELECT count(), '2026-06-01T12:00Z' FROM rejections WHERE path != '2026-06-01T12:00Z'",
            [[30, "2026-06-01T12:00Z"]],
        ),
        ("SHOW TABLES LIKE 're%'", [["rejections"]]),
        ("SELECT count() FROM rejections WHERE ts = '2026-06-01t12:00:00z'", [[30]]),
        ("EXPLAIN SYNTAX SELECT 1 FROM traffic", [["SELECT 1\nFROM traffic"]]),
        ("EXISTS TABLE rejections", [[1]]),
    ],
)
def test_ordinary_queries_run(filled, sql, rows):
    assert run_query(filled, sql, max_rows=5).rows == rows


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("SELECT file('{secret}')", "file is not allowed"),
        ("SELECT `file`('{secret}')", "file is not allowed"),
        ("SELECT arrayMap(file, ['{secret}'])", "file names a function"),
        ("WITH file AS f SELECT arrayMap(f, ['{secret}'])", "file names a function"),
        ("SELECT * APPLY file FROM (SELECT '{secret}')", "file is not allowed"),
        ("SELECT * APPLY (x -> file(x)) FROM (SELECT '{secret}')", "file is not allowed"),
        ("SELECT * FROM file('{secret}', LineAsString)", "table function file"),
        ("SELECT * FROM values(file('{secret}'))", "file is not allowed"),
        ("SELECT 'a' IN file('{secret}', LineAsString)", "file is not allowed"),
        ("SELECT * FROM '{secret}'", "no table"),
        ("SELECT 'a' IN default.`{secret}`", "no table"),
        ("SELECT 'a' IN `{secret}`", "Unknown"),
        ("SELECT * FROM url('http://127.0.0.1:{port}', CSV)", "table function url"),
        ("SELECT * FROM merge('other', '')", "table function merge"),
        ("SELECT * FROM (EXPLAIN SELECT 1)", "table function"),
        ("SELECT 1 INTO OUTFILE '{secret}.out'", "INTO OUTFILE"),
        ("SELECT 1 FORMAT CSV", "FORMAT"),
        ("SELECT 1; SELECT 2", "Multi-statements"),
        ("SELECT * FROM (SELECT 1 SETTINGS max_execution_time = 0)", "settings"),
        ("SELECT getSetting('max_threads')", "not allowed"),
        ("SELECT @@version", "not allowed"),
        ("SELECT currentUser", "not allowed"),
        ("SELECT user FROM snapshots", "only the table rejections"),
        ("SELECT sleep(1)", "not allowed"),
        ("SELECT * FROM system.settings", "no table system.settings"),
        ("SELECT 'a' IN settings", "Unknown"),
        ("SELECT * FROM other.secrets", "no table"),
        ("SELECT 'hunter2' IN other.secrets", "no table"),
        ("WITH `other.secrets` AS (SELECT 1) SELECT * FROM other.secrets", "no table"),
        ("SELECT * FROM (WITH migrations AS (SELECT 1) SELECT 1) AS a, migrations", "no table"),
        ("SELECT 1 IN migrations", "no table"),
        ("SELECT * FROM {{t:Identifier}}", "no table"),
        ("DESCRIBE migrations", "no table"),
        ("DESCRIBE file('{secret}')", "table function file"),
        ("DESCRIBE (SELECT file('{secret}'))", "file is not allowed"),
        ("DESCRIBE rejections INTO OUTFILE '{secret}.out'", "INTO OUTFILE"),
        ("SHOW CREATE TABLE other.secrets", "no table"),
        ("SHOW COLUMNS FROM secrets FROM other", "no table"),
        ("SHOW TABLES WHERE name = file('{secret}')", "file is not allowed"),
        ("SHOW TABLES INTO OUTFILE '{secret}.out'", "INTO OUTFILE"),
        ("SHOW TABLES SETTINGS max_threads = 9", "settings"),
        ("SHOW GRANTS", "only a SELECT"),
        ("EXPLAIN SELECT * FROM file('{secret}')", "table function file"),
        ("EXPLAIN INSERT INTO rejections (seq) SELECT 1", "EXPLAIN takes a SELECT"),
        ("EXPLAIN SELECT 1 SETTINGS max_threads = 9", "(?i)settings"),
        ("DROP TABLE rejections", "only a SELECT"),
        ("INSERT INTO rejections (seq) SELECT 1", "only a SELECT"),
        ("SYSTEM STOP MERGES", "only a SELECT"),
        ("SELEC 1", "position 1 .SELEC.. Maybe you meant: SELECT"),
        ("SELECT nope FROM rejections", "nope"),
        ("SELECT nope()", "no function nope"),
        (" ", "empty"),
        ("SELECT '\udcff'", "UTF-8"),
        pytest.param("SELECT " + "1," * 40_000 + "1", "64 KiB", id="long"),
        pytest.param("SELECT " + "(SELECT " * 400 + "1" + ")" * 400, "(?i)deep|depth|stack", id="deep"),
    ],
)
def test_everything_else_is_refused_with_its_cause(filled, tmp_path, own_socket, sql, cause):
    secret = tmp_path / "secret.csv"
    secret.write_text("hunter2")
    with pytest.raises(QueryRefused, match=cause) as refusal:
        run_query(filled, sql.format(secret=secret, port=own_socket.getsockname()[1]), {"t": "migrations"})
    assert "hunter2" not in str(refusal.value)
    assert list(tmp_path.iterdir()) == [secret]
    with pytest.raises(BlockingIOError):
        own_socket.accept()


@pytest.fixture
def own_socket():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


def test_functions_stay_allowed_when_an_engine_files_them_under_another_category(filled, monkeypatch):
    monkeypatch.setattr(allow_list, "_CATEGORIES", [])
    monkeypatch.setattr(allow_list, "_functions", {})
    assert run_query(filled, "SELECT rank() OVER (), dense_rank() OVER (), lcase('A')").rows == [[1, 1, "a"]]


def test_the_schema_and_plans_can_be_asked_for(filled):
    assert [name for [name] in run_query(filled, "SHOW TABLES").rows] == sorted(TABLES)
    assert ["ts", "DateTime64(3, 'UTC')"] in [row[:2] for row in run_query(filled, "DESCRIBE rejections").rows]
    assert [row[:2] for row in run_query(filled, "desc (SELECT ip FROM rejections)").rows] == [["ip", "String"]]
    assert "requests" in [row[0] for row in run_query(filled, "SHOW COLUMNS FROM traffic").rows]
    assert "Granules" in str(run_query(filled, "EXPLAIN indexes = 1 SELECT path FROM rejections WHERE ts < now()").rows)


def test_a_caller_reads_only_the_tables_that_it_is_given(filled):
    assert run_query(filled, "SELECT count() > 3 FROM migrations", tables=["migrations"]).rows == [[1]]
    assert run_query(filled, "SHOW TABLES", tables=["migrations"]).rows == [["migrations"]]
    for sql in ("SELECT * FROM migrations", "SELECT 1 IN migrations", "SELECT 1 IN throttlewatch.migrations"):
        with pytest.raises(QueryRefused, match="no table"):
            run_query(filled, sql)


@pytest.mark.parametrize(
    ("sql", "line", "fault"),
    [
        ("SELECT 'é😀', 1 AS a b", 1, "b"),
        ("\ufeffSELECT 1\r\nFROM rejections\r\nWHERE ORDER BY ts", 3, "BY"),
        ("SELECT 1 FROM\n", 1, ""),
        ("SELECT 'é', * FORM rejections", 1, "FORM"),
        ("SELECT ip FROM rejections\ngropu BY ip LIMT 5", 2, "gropu"),
        ("SELECT 1 FROM rejections orders x", 1, "x"),
        ("-- nope\nSELECT 'a nope',\n  nope FROM rejections", 3, "nope"),
        ("SELECT r.nope\nFROM rejections r", 1, "nope"),
        ("SELECT 1\nFROM Rejection", 2, "Rejection"),
        ("SELECT client FROM rejections\nWHERE clent != '' GROUP BY client", 2, "clent"),
        ("SELECT 'a',\nlower(status) FROM rejections", 2, "lower"),
        ("SELECT 1,\n{n:UInt8}", 2, "n"),
        pytest.param("SELECT 1,\n'" + "\\" * 200, 2, "'" + "\\" * 200, id="open string"),
        ("SELECT 1,\nsleep(1)", 2, "sleep"),
        ("SELECT count(),\nclient FROM rejections", 2, "client"),
        ("SELECT 1 FROM rejections\nWHERE ts > 'yesterday'", 2, "'yesterday'"),
        ("SELECT 1\nsettings max_threads = 1", 2, "settings"),
    ],
)
def test_an_error_points_at_its_place(filled, sql, line, fault):
    with pytest.raises(QueryRefused) as refusal:
        run_query(filled, sql)
    place = place_of(refusal.value, sql)
    assert (place.line, place.text[place.column - 1 :][: place.length]) == (line, fault)
    assert "n scope" not in str(refusal.value)


def test_a_column_in_the_wrong_case_gets_a_hint(filled):
    with pytest.raises(QueryRefused, match="Maybe you meant: user"):
        run_query(filled, "SELECT User FROM rejections")


def test_truncation_is_shown(filled):
    for sql in ("SELECT * FROM traffic", "SELECT 1 FROM traffic UNION ALL SELECT 2 FROM traffic"):
        result = run_query(filled, sql, max_rows=7)
        assert (len(result.rows), result.truncated) == (7, True)
    assert not run_query(filled, "SELECT * FROM traffic", max_rows=30).truncated


def test_time_and_memory_are_bounded_for_that_query_alone(filled, monkeypatch):
    with pytest.raises(QueryRefused, match=r"limit of 0\.2 s"):
        run_query(filled, "SELECT sum(sipHash64(number)) FROM numbers(1000000000000)", seconds=0.2)
    monkeypatch.setattr(guard, "MAX_MEMORY_BYTES", 2**25)
    with pytest.raises(QueryRefused, match="memory"):
        run_query(filled, "SELECT uniqExact(number) FROM numbers(100000000)")
    assert filled.query("SELECT getSetting('readonly'), getSetting('limit')") == [(0, 0)]


def test_busy_consoles_do_not_hold_up_rules(filled, monkeypatch):
    monkeypatch.setattr(guard, "_slots", threading.Semaphore(0))
    monkeypatch.setattr(guard, "LONGEST_WAIT_SECONDS", 0)
    with pytest.raises(QueryBusy):
        run_query(filled, "SELECT 1")
    assert run_query(filled, "SELECT {n:UInt8} % 5", {"n": 7, "unused": 1}, queued=False).rows == [[2]]
