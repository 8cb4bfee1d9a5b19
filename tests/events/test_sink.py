"""From `send` to a file or an HTTP server. Kafka is tested with the worker, in tests/ingest/test_worker.py."""

import gc
import random
import re
import signal
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
from kafka import KafkaAdminClient
from kafka.errors import KafkaError

from tests.support.alerting import Hook
from tests.support.events import NOON, attempt, rejection, snapshot
from tests.support.services import ROOT, free_port, wait_for
from throttlewatch.events import Attempt, Heartbeat, Rejection, Snapshot, decoder
from throttlewatch.events.delivery import check_destination, open_sink
from throttlewatch.events.delivery.kafka_url import KafkaUrl
from throttlewatch.events.delivery.spool import SpooledBatch

KILLED = """
import os, sys
from tests.support.events import rejection
from throttlewatch.events.delivery import open_sink
open_sink(sys.argv[1]).send([rejection(source=sys.argv[2], seq=seq) for seq in range(100)])
os.kill(os.getpid(), 9)
"""


@pytest.fixture
def blocked(tmp_path):
    """A destination that refuses events until its parent, which is a file, is removed."""
    (tmp_path / "out").touch()
    return tmp_path / "out" / "events.jsonl"


def read(path):
    return decoder.decode_lines(path.read_bytes()) if path.exists() else []


def delivered(sink):
    return wait_for(lambda: sink.wait_delivered(5), "delivery")


def test_closing_delivers_everything_with_the_heartbeat_last(tmp_path):
    path, rejections = tmp_path / "events.jsonl", [rejection() for _ in range(20_000)]
    others = [snapshot(), Heartbeat(1, "test", 10**9, NOON, "shop", NOON)]
    with closing(open_sink(str(path))) as sink:
        sink.send([*others[::-1], *rejections])
    assert read(path) == rejections + others
    assert path.stat().st_mode & 0o777 == 0o600


def test_what_stopped_and_killed_processes_left_is_sent_by_the_next(blocked):
    with closing(open_sink(str(blocked))) as sink:
        sink.send([rejection(source="stopped", seq=seq) for seq in range(100)])
    assert subprocess.run([sys.executable, "-c", KILLED, blocked, "killed"], cwd=ROOT).returncode == -signal.SIGKILL
    blocked.parent.unlink()
    with closing(open_sink(str(blocked))), closing(open_sink(str(blocked))):
        wait_for(lambda: blocked.exists() and blocked.read_bytes().count(b"\n") >= 200, "the spool to be sent")
    assert sorted((event.source, event.seq) for event in read(blocked)) == [
        (source, seq) for source in ("killed", "stopped") for seq in range(100)
    ]


def test_one_destination_s_events_never_reach_another(blocked, tmp_path):
    with closing(open_sink(str(blocked))) as sink:
        sink.send([rejection(client="for the first")])
    with closing(open_sink(str(tmp_path / "other.jsonl"))) as sink:
        sink.send([rejection(client="for the second")])
    assert [event.client for event in read(tmp_path / "other.jsonl")] == ["for the second"]


def noise(number):
    return random.Random(number).randbytes(100).hex()


def test_the_heartbeat_counts_every_drop_even_those_that_made_room_for_it(blocked):
    with closing(open_sink(str(blocked), spool_bytes=20_000)) as sink:
        for start in range(0, 400, 10):
            sink.send([rejection(path=noise(n)) for n in range(start, start + 10)])
        heartbeat = Heartbeat(1, "test", 10**9, NOON, "shop", NOON, dropped_rejections=sink.dropped()[0])
        sink.send([*(snapshot(endpoint=noise(n)) for n in range(30)), heartbeat])
        blocked.parent.unlink()
        delivered(sink)
    *events, last = read(blocked)
    kinds = [type(event) for event in events]
    assert (kinds.count(Rejection) + last.dropped_rejections, kinds.count(Snapshot)) == (400, 30)
    assert last.dropped_rejections > heartbeat.dropped_rejections > 0


def test_dropped_attempts_are_counted_as_attempts_whatever_their_labels_say(blocked):
    with closing(open_sink(str(blocked), spool_bytes=20_000)) as sink:
        for start in range(0, 400, 10):
            sink.send(
                [attempt(path=noise(n), labels={"type": "rejection", "v": "1"}) for n in range(start, start + 10)]
            )
        sink.send([snapshot(), Heartbeat(1, "test", 10**9, NOON, "shop", NOON)])
        blocked.parent.unlink()
        delivered(sink)
    *events, last = read(blocked)
    kinds = [type(event) for event in events]
    assert (kinds.count(Attempt) + last.dropped_attempts, kinds.count(Snapshot)) == (400, 1)
    assert last.dropped_attempts > last.dropped_rejections == 0


def test_posts_are_compressed_carry_the_token_and_are_repeated_until_taken(monkeypatch, caplog):
    monkeypatch.setenv("THROTTLEWATCH_INGEST_TOKEN", "secret\n")
    events = [rejection() for _ in range(1000)]
    with Hook() as server, closing(open_sink(server.url)) as sink:
        server.answers += [(401, {}), (503, {"Retry-After": "1"}), (302, {"Location": "/elsewhere"})]
        sink.send(events)
        delivered(sink)
    assert [call.path for call in server.calls] == ["/api/events"] * 4
    last = server.calls[-1]
    assert (last.headers["Authorization"], last.headers["Content-Encoding"]) == ("Bearer secret", "zstd")
    assert decoder.decode_lines(SpooledBatch(last.body).lines) == events
    assert len(last.body) < 20 * len(events)
    assert "set THROTTLEWATCH_INGEST_TOKEN" in caplog.text
    assert "secret" not in caplog.text


def test_sending_goes_on_while_the_server_hangs():
    with Hook() as server, closing(open_sink(server.url)) as sink:
        server.answers.append("hang")
        sink.send([rejection(seq=0)])
        wait_for(lambda: server.calls, "the first post")
        sink.send([rejection(seq=1)])
        assert (len(server.calls), sink.sync()) == (1, True)
        server.released.set()
        delivered(sink)
    assert decoder.decode(SpooledBatch(server.calls[-1].body).lines).seq == 1


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("throttlewatch.events.delivery.kafka_url._CONNECT_MS", 1000)


def test_a_broker_that_is_down_holds_up_neither_opening_nor_sending(caplog, impatient):
    with closing(open_sink(f"kafka://ann:hunter2@127.0.0.1:{free_port()}/events")) as sink:
        sink.send([rejection()])
        assert (caplog.text, sink.sync()) == ("", True)  # Both returned before the first attempt had failed.
        wait_for(lambda: "so they are spooled" in caplog.text, "the warning")
    assert "hunter2" not in caplog.text


@pytest.mark.long
def test_a_failed_connection_to_kafka_leaves_no_thread_or_socket_behind(caplog, impatient):
    caplog.set_level("CRITICAL", "kafka")  # Captured records would keep the sockets that they mention.
    url, before = KafkaUrl.parse(f"kafka://127.0.0.1:{free_port()}"), set(threading.enumerate())
    files = len(list(Path("/dev/fd").iterdir()))
    with pytest.raises(KafkaError, match=r"refused|ECONNREFUSED"):
        url.connect(KafkaAdminClient)
    gc.collect()
    assert set(threading.enumerate()) <= before
    assert len(list(Path("/dev/fd").iterdir())) <= files


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("localhost:8429", "needs its scheme"),
        ("ftp://localhost", "unknown scheme"),
        ("http://", "expected a URL"),
        ("http://ann:hunter2@localhost", "THROTTLEWATCH_INGEST_TOKEN"),
        ("/", "is a directory"),
        ("kafka://ann:hunter2@localhost:port/a", "expected a URL"),
        ("kafka://ann:hunter2/x@localhost/a", "expected a URL"),
        ("kafka://localhost/a b", "topic's name"),
        ("kafka://localhost/a?acks=0", "unknown Kafka option `acks`"),
        ("kafka://ann@localhost/a", "needs a password"),
        ("kafka://localhost/a?security_protocol=SASL_SSL", "needs a user"),
        ("kafka://ann:hunter2@localhost/a?security_protocol=ssl", "would ignore"),
        ("kafka://localhost/a?security_protocol=PLAINTEXT&ssl_cafile=ca.pem", "would ignore"),
    ],
)
def test_a_wrong_destination_is_explained_without_its_password(url, message):
    with pytest.raises(ValueError, match=re.escape(message)) as raised:
        check_destination(url)
    assert "hunter2" not in str(raised.value)


def test_a_kafka_password_implies_tls_and_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("THROTTLEWATCH_KAFKA_PASSWORD", "hunter2")
    url = KafkaUrl.parse("kafka://ann@one:9093,two:9093")
    assert (url.security["security_protocol"], url.security["sasl_plain_password"]) == ("SASL_SSL", "hunter2")
    assert str(url) == "kafka://one:9093,two:9093/throttlewatch.events"
    assert "hunter2" not in repr(url)


def test_a_wrong_spool_size_is_explained(monkeypatch):
    monkeypatch.setenv("THROTTLEWATCH_SPOOL_MEGABYTES", "1G")
    with pytest.raises(ValueError, match="THROTTLEWATCH_SPOOL_MEGABYTES is `1G`"):
        check_destination("events.jsonl")
