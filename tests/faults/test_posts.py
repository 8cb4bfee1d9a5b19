"""Senders that misbehave, a sender with no spool, and a balancer in front of ClickHouse that lies."""

import http.client
import socket
import sys
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import zstandard

from tests.support.deployment import INGEST_TOKEN
from tests.support.services import ROOT, Process, wait_for
from throttlewatch.events import encode_lines
from throttlewatch.ingest.bodies import MAX_BODY_BYTES

WORKER = """
import sys, threading
from throttlewatch.events import decoder
from throttlewatch.events.delivery import open_sink
sink = open_sink(sys.argv[1])
sink.send(decoder.decode_lines(open(sys.argv[2], "rb").read()))
if sys.argv[3] == "stays":
    threading.Event().wait()
sink.close()
"""


def stall(server, size):
    """An upload that sends all but its last byte."""
    upload = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    head = f"POST /api/events HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {INGEST_TOKEN}\r\nContent-Length: {size}\r\n"
    with suppress(ConnectionError):
        upload.sendall(f"{head}\r\n".encode() + bytes(size - 1))
    return closing(upload)


@pytest.mark.long
def test_bad_lines_and_stalled_uploads_hold_up_nobody_else(deployment):
    def post_compressed(lines):
        return server.sender.post(
            "/api/events", content=zstandard.compress(lines), headers={"Content-Encoding": "zstd"}
        )

    def assert_a_good_post_is_taken():
        assert deployment.post(server, deployment.refusals(4000)).status_code == 200

    server = deployment.serve()
    good = encode_lines(deployment.refusals(4000))
    with ThreadPoolExecutor(12) as senders:
        floods = [
            senders.submit(post_compressed, b"%d\n" % number * 499_000 + encode_lines(deployment.refusals(1)))
            for number in range(12)
        ]
        wait(floods, return_when=FIRST_COMPLETED)
        assert server.sender.post("/api/events", content=good).status_code == 200
        assert not all(flood.done() for flood in floods)
    answers = [flood.result().json() for flood in floods]
    assert {(answer["accepted"], answer["dead_letters"]) for answer in answers} == {(1, 499_000)}
    assert deployment.store.value("SELECT sum(1 + countSubstrings(line, '\\n')) FROM dead_letters") == 12 * 499_000
    deployment.await_notification("dead-letters")

    refused = post_compressed((b"x" * 130 + b"\n") * 499_000)
    assert (refused.status_code, "more than 8 MiB of the lines" in refused.text) == (400, True)

    for size, count in (MAX_BODY_BYTES, 4), (MAX_BODY_BYTES // 16, 20):
        for _ in range(count):
            deployment.cleanup.enter_context(stall(server, size))
        assert_a_good_post_is_taken()
    deployment.assert_recovers(server, "dead-letters")


def test_workers_that_are_reloaded_with_no_spool_and_no_server_lose_nothing(deployment):
    def worker(then):
        (events := deployment.directory / "events").write_bytes(encode_lines(deployment.refusals(250)))
        command = [sys.executable, "-c", WORKER, server.url, events, then]
        return deployment.cleanup.enter_context(Process(command, deployment.directory / "app.log", env=own, cwd=ROOT))

    (deployment.directory / "a-file").touch()
    (temporary := deployment.directory / "tmp").mkdir()
    own = {"THROTTLEWATCH_SPOOL_DIR": str(deployment.directory / "a-file/spool"), "TMPDIR": str(temporary)}
    own["THROTTLEWATCH_INGEST_TOKEN"] = INGEST_TOKEN
    server = deployment.serve()
    assert server.stop() == 0
    for _ in range(2):
        assert worker("exits").popen.wait(60) == 0
    last = worker("stays")
    server.start()
    deployment.assert_recovers(server)
    assert f"so events wait in {temporary}" in last.output()


class Balancer(BaseHTTPRequestHandler):
    """Answers an insert of rejections with each of the server's `lies`, and passes it on a moment later."""

    def do_POST(self):
        if "chunked" in self.headers.get("Transfer-Encoding", ""):
            body = b""
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        else:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        statement = self.path.encode() + body[:300]
        if self.server.lies and b"INSERT" in statement and b"rejections" in statement:
            self.server.late.append(timer := threading.Timer(0.3, self.pass_on, [body]))
            timer.start()
            status, headers, answer = self.server.lies.pop(), [], b"<html>Bad Gateway</html>"
        else:
            status, headers, answer = self.pass_on(body)
        self.send_response(status)
        for name, value in headers:
            if name.lower().startswith(("x-clickhouse", "content-encoding", "content-type")):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST

    def pass_on(self, body):
        headers = {name: value for name, value in self.headers.items() if name != "Transfer-Encoding"}
        with closing(http.client.HTTPConnection(self.server.upstream, timeout=60)) as connection:
            connection.request(self.command, self.path, body, headers)
            response = connection.getresponse()
            return response.status, response.getheaders(), response.read()

    def log_message(self, *_):
        pass


@pytest.mark.long
def test_an_insert_that_lands_after_a_balancer_said_it_failed_is_stored_once(deployment):
    deployment.constants |= {
        "analytics.writing.writer.INSERT_SECONDS": 1,
        "analytics.writing.writer._SETTLE_SECONDS": 1,
    }
    clickhouse_url = deployment.start_clickhouse().url
    upstream = urlsplit(clickhouse_url).netloc.rpartition("@")[2]
    balancer = deployment.cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Balancer))
    balancer.upstream, balancer.lies, balancer.late = upstream, [], []
    threading.Thread(target=balancer.serve_forever, args=(0.01,), daemon=True).start()
    deployment.cleanup.callback(balancer.shutdown)
    deployment.settings["clickhouse"] = clickhouse_url.replace(upstream, f"127.0.0.1:{balancer.server_port}")
    server = deployment.serve()

    for status in (502, 504):
        balancer.lies.append(status)
        events = deployment.refusals(10)
        wait_for(lambda events=events: deployment.post(server, events).status_code == 200, "the post to be taken")
        balancer.late.pop().join()
        assert deployment.store.value("SELECT count() FROM rejections") == deployment.sent
    deployment.assert_recovers(server)
    assert deployment.store.value("SELECT count() FROM pipeline_health WHERE kind = 'repair'") == 0
