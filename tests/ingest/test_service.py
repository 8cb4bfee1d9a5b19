"""`serve` as its operator meets it, with the commands of docs/operations.md and docs/kafka.md."""

import json
import re
import shlex
from contextlib import closing, contextmanager

import pytest

from tests.support.events import rejection
from tests.support.manual import page
from tests.support.pipeline import TOKENS, api, rows, run
from tests.support.services import THROTTLEWATCH, Process, free_port, listening, wait_for
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.events import encode_lines
from throttlewatch.events.delivery import check_destination, open_sink

MANUAL = page("operations.md") + page("kafka.md")
INGEST_TOKEN = TOKENS["THROTTLEWATCH_INGEST_TOKEN"]


def shown(heading):
    """The commands under a heading."""
    section = MANUAL.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return [shlex.split(line) for line in re.findall(r"^\$ throttlewatch (.*)", section, re.MULTILINE)]


@contextmanager
def serving(directory, arguments=("serve",), **environment):
    port = free_port()
    command = [*THROTTLEWATCH, *arguments, "--port", port]
    with Process(command, directory / "serve.log", port=port, env=TOKENS | environment, cwd=directory) as server:
        server.url = f"http://127.0.0.1:{port}"
        yield server


def send(url, count, client="acme"):
    with closing(open_sink(url)) as sink:
        sink.send([rejection(client=client) for _ in range(count)])
        wait_for(lambda: sink.wait_delivered(5), "delivery")


def await_rows(server, count):
    with api(server.url) as client:
        wait_for(lambda: rows(client, "SELECT count() FROM rejections")[0][0] >= count, f"{count} rejections")
        assert rows(client, "SELECT count() FROM rejections") == [[count]]


@pytest.mark.long
def test_an_operator_moves_to_kafka_backs_up_restores_and_moves_to_a_server(
    tmp_path, monkeypatch, kafka_url, clickhouse_url
):
    monkeypatch.setenv("THROTTLEWATCH_INGEST_TOKEN", INGEST_TOKEN)
    with serving(tmp_path) as server:
        send(server.url, 100)
        assert server.stop() == 0

    [setting] = re.findall(r"```yaml\n +(kafka: )kafka://\S+\n", MANUAL)
    (tmp_path / "throttlewatch.yaml").write_text(setting + kafka_url)
    backup, restore, serve = shown("Backup and restore")
    with serving(tmp_path) as server:
        wait_for(lambda: "reading partitions" in server.output(), "the worker")
        send(kafka_url, 20)
        send(server.url, 3, "ann@example.org")
        await_rows(server, 123)
        run(*shown("Erasing one person")[0], cwd=tmp_path)
        run(*backup, cwd=tmp_path)
        send(kafka_url, 4000)
        await_rows(server, 4120)
        assert server.stop() == 0

    run(*restore, cwd=tmp_path)
    with serving(tmp_path, serve, THROTTLEWATCH_KAFKA_GROUP="restored") as server:
        await_rows(server, 4120)
        assert server.stop() == 0

    backup, restore, serve = shown("Moving to a ClickHouse server")
    run(*backup, cwd=tmp_path)
    send(kafka_url, 5)
    monkeypatch.setenv("THROTTLEWATCH_CLICKHOUSE", clickhouse_url)
    run(*restore, cwd=tmp_path)
    with serving(tmp_path, serve) as server:
        await_rows(server, 4125)
        assert server.stop() == 0
    assert "Traceback" not in server.output()


def test_sigterm_lets_a_post_under_way_be_stored_and_answered(tmp_path, clickhouse_url):
    def body():
        yield encode_lines([rejection()])
        with api(server.url) as other:
            other.get("/healthz").raise_for_status()  # By now the server has read the start of the post.
        server.popen.terminate()
        wait_for(lambda: not listening(server.port), "the server to stop listening")
        yield encode_lines([rejection()])

    with serving(tmp_path, THROTTLEWATCH_CLICKHOUSE=clickhouse_url) as server, api(server.url, INGEST_TOKEN) as client:
        client.get("/healthz")
        assert client.post("/api/events", content=body()).json()["accepted"] == 2
        assert server.popen.wait(60) == 0
    with EventStore(tmp_path / "audit", clickhouse_url) as store:
        assert store.value("SELECT count() FROM rejections") == 2


@pytest.mark.long
def test_ingest_starts_without_clickhouse_or_kafka_and_logs_json_with_no_password(tmp_path):
    away = {
        "THROTTLEWATCH_CLICKHOUSE": f"http://ann:hunter2@127.0.0.1:{free_port()}/events",
        "THROTTLEWATCH_KAFKA": f"kafka://ann:hunter2@127.0.0.1:{free_port()}/events",
    }
    with serving(tmp_path, ["serve", "--only", "ingest"], **away) as server, api(server.url, INGEST_TOKEN) as client:
        assert client.post("/api/events", content=encode_lines([rejection()])).status_code == 503
        wait_for(lambda: "cannot read kafka://" in server.output(), "the worker's warning")
        assert server.stop() == 0
    logs = [json.loads(line) for line in server.output().splitlines() if line.startswith("{")]
    refused = [log for log in logs if log["logger"] == "throttlewatch.ingest.intake"]  # The post, and the probes.
    assert {(*log, log["level"]) for log in refused} == {("time", "level", "logger", "message", "posts", "warning")}
    assert "Connection refused at 127.0.0.1" in refused[0]["message"]
    assert "hunter2" not in server.output()
    assert "Traceback" not in server.output()


def test_the_manual_s_kafka_urls_are_valid():
    urls = re.findall(r"kafka://[\w:@.-]+:\d+/[^\s`]+", MANUAL)
    assert len(urls) == 9
    for url in urls:
        check_destination(url)
