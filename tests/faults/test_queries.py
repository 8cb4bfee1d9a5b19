"""Nothing that a user's query does stops ingest, alerts or shutdown."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from tests.support.manual import blocks, page
from tests.support.pipeline import TOKENS, run
from tests.support.queries import UNINTERRUPTIBLE, busy_sandbox, ended
from tests.support.services import Process, wait_for

COUNT = "SELECT count() FROM rejections"
GREEDY = "SELECT arrayMap(x -> [[[]]]::Array(Array(Array(UInt8))), range(100000)) FROM numbers(60)"
LONG_CONDITION = f"path NOT IN ('{'x' * 65_000}')"


def serve(deployment):
    """No time limit comes to the help of these tests."""
    limits = "analytics.user_sql.guard.MAX_SECONDS", "analytics.queries.alerting.sql_rules.MAX_SQL_SECONDS"
    deployment.constants |= dict.fromkeys(limits, 600)
    server = deployment.serve()
    return server, psutil.Process(server.popen.pid)


def suspended_sandbox(process, other_than=()):
    """It stays as busy as it was to everyone else, and leaves the machine free."""
    (sandbox := busy_sandbox(process, other_than)).suspend()
    return sandbox


def snapshots(deployment):
    return list(deployment.data.glob("clickhouse/shadow/query_*"))


@contextmanager
def asking(server, sql):
    """A caller who leaves when the block ends."""
    head = f"POST /api/sql HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {TOKENS['THROTTLEWATCH_VIEWER_TOKEN']}"
    with socket.create_connection(("127.0.0.1", server.port)) as caller:
        caller.sendall(f"{head}\r\nContent-Length: {len(sql)}\r\n\r\n{sql}".encode())
        yield


@pytest.mark.long
def test_two_queries_and_a_rule_that_cannot_be_interrupted_hold_up_nothing(deployment):
    # It is quick over no events, as when `serve` checks it.
    sql = "SELECT sum(editDistance(repeat('a', 30000) || toString(seq), repeat('b', 30000))) AS value FROM rejections"
    deployment.rules["slow"] = {"sql": f"{sql} WHERE {LONG_CONDITION}", "window": "10m", "every": "10s"}
    server, process = serve(deployment)
    deployment.post(server, deployment.refusals(100, client="guesser")).raise_for_status()
    deployment.step()
    of_rule = suspended_sandbox(process)
    answer = ThreadPoolExecutor(1).submit(server.viewer.post, "/api/sql", content=UNINTERRUPTIBLE, timeout=None)
    staying = suspended_sandbox(process, other_than=[of_rule])
    with asking(server, UNINTERRUPTIBLE):
        leaving = suspended_sandbox(process, other_than=[of_rule, staying])
        deployment.post(server, deployment.refusals(1, client="guesser")).raise_for_status()
        deployment.await_notification("client-throttles", "101 refusals")
    wait_for(lambda: ended(leaving), "the query of the caller who left to end")
    deployment.assert_recovers(server)
    assert (ended(of_rule), ended(staying)) == (False, False)

    assert server.stop() == 0
    assert "Throttlewatch is stopping" in answer.result().json()["detail"]
    assert (ended(of_rule), ended(staying), snapshots(deployment)) == (True, True, [])
    assert deployment.alerts("rule-failing") == []
    assert [word for word in ("Traceback", "the rule slow failed") if word in server.output()] == []


@pytest.mark.long
def test_a_greedy_query_is_refused_and_a_killed_serve_leaves_no_query_behind(deployment):
    server, process = serve(deployment)
    deployment.post(server, deployment.refusals(1)).raise_for_status()
    before = process.memory_info().rss
    refusal = server.viewer.post("/api/sql", content=GREEDY)
    assert (refusal.status_code, "GiB of memory" in refusal.json()["detail"]) == (400, True)
    assert process.memory_info().rss < before + 2**30
    deployment.assert_recovers(server)

    with asking(server, f"{UNINTERRUPTIBLE} WHERE number NOT IN (SELECT status FROM rejections)"):
        sandbox = busy_sandbox(process)
        assert snapshots(deployment)
        server.kill()
    wait_for(lambda: ended(sandbox), "the orphan to exit")
    assert snapshots(deployment) == []


def test_a_long_query_from_the_command_and_the_manual_s_script_work_beside_serve(deployment, tmp_path):
    server = deployment.serve()
    deployment.post(server, deployment.refusals(3, client="guesser")).raise_for_status()
    sql = ["sql", "-", "--format", "json", "--data", deployment.data]
    assert json.loads(run(*sql, input=f"{COUNT} WHERE {LONG_CONDITION}").stdout) == [{"count()": 3}]
    assert "line 2, column 7: " in run(*sql, input=f"{COUNT}\nWHERE nope", status=1).stderr

    [script] = blocks(page("how-to/query.md"), "python")
    command = [sys.executable, "-c", script.replace("8429", str(server.port))]
    with Process(command, tmp_path / "script.log", env={"TOKEN": TOKENS["THROTTLEWATCH_VIEWER_TOKEN"]}) as reader:
        assert reader.popen.wait() == 0, reader.output()
        assert reader.output().split()[-2:] == ["guesser", "3"]


def test_a_dashboard_with_no_store_to_show_does_not_start(tmp_path, monkeypatch):
    for name, token in TOKENS.items():
        monkeypatch.setenv(name, token)
    refusal = run("serve", "--only", "dashboard", "--port", 0, status=1, cwd=tmp_path, timeout=120)
    assert "there is no store in throttlewatch-data" in refusal.stderr
    assert not (tmp_path / "throttlewatch-data" / "clickhouse").exists()
