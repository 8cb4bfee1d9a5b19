"""`POST /api/events`."""

import gzip
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import zstandard
from fastapi import FastAPI
from fastapi.testclient import TestClient

from tests.support.events import rejection
from tests.support.services import wait_for
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import encode_lines
from throttlewatch.ingest import intake_memory
from throttlewatch.ingest.bodies import MAX_BODY_BYTES, MAX_LINES
from throttlewatch.ingest.intake import Intake


@pytest.fixture
def intake(store):
    with closing(Intake(EventWriter(store))) as intake:
        yield intake


@pytest.fixture
def post(intake):
    app = FastAPI()
    app.include_router(intake.router)
    with TestClient(app) as client:
        yield lambda body, encoding="": client.post("/api/events", content=body, headers={"Content-Encoding": encoding})


def lines(count=1):
    return encode_lines([rejection() for _ in range(count)])


def stored(store):
    return store.value("SELECT count() FROM rejections")


def test_the_answer_comes_once_events_are_stored_and_names_bad_lines(post, store):
    body = lines(2) + b"{}\n" + lines()
    for _ in range(2):
        assert post(body).json() == {
            "accepted": 3,
            "dead_letters": 1,
            "errors": [{"line": 3, "reason": "Object missing required field `type`"}],
        }
        assert stored(store) == 3
    assert store.query("SELECT place, origin FROM dead_letters") == [("POST from testclient:3", "live")]
    assert post(b"").json()["accepted"] == 0


def test_a_body_may_be_several_compressed_frames(post, store):
    for encoding, compress in (("zstd", zstandard.compress), ("GZIP", gzip.compress), ("identity", bytes)):
        assert post(compress(lines(500)) + compress(lines(500)), encoding).json()["accepted"] == 1000
    assert stored(store) == 3000


def test_posts_that_wait_together_share_one_insert(post, store, intake):
    shared = lines()
    with ThreadPoolExecutor(12) as clients:
        with store.lock("write"):
            answers = [clients.submit(post, lines(5) + shared) for _ in range(12)]
            wait_for(lambda: intake.held_bytes > 11.5 * 6 * len(shared), "the posts to arrive")
            assert post(b"x", "zstd").status_code == 400
            assert not any(answer.done() for answer in answers)
        assert [answer.result().json()["accepted"] for answer in answers] == [6] * 12
    assert stored(store) == 61
    assert store.value("SELECT uniqExact(write_by) FROM rejections") <= 4


def test_while_clickhouse_refuses_the_answer_is_503(post, store):
    body = lines(3)
    store.command("ALTER TABLE rejections MODIFY SETTING max_parts_in_total = 0")
    answer = post(body)
    assert (answer.status_code, answer.headers["Retry-After"], stored(store)) == (503, "2", 0)
    store.command("ALTER TABLE rejections RESET SETTING max_parts_in_total")
    assert (post(body).status_code, stored(store)) == (200, 3)


def test_overload_is_answered_with_503_and_passes(post, store, intake, monkeypatch):
    first, second = lines(100), lines(100)
    monkeypatch.setattr(intake_memory, "MAX_HELD_BYTES", len(first) + 100)
    with ThreadPoolExecutor(1) as client, store.lock("write"):
        waiting = client.submit(post, first)
        wait_for(lambda: intake.held_bytes, "the first post")
        answer = post(second)
    assert (answer.status_code, answer.headers["Retry-After"]) == (503, "2")
    assert (waiting.result().status_code, post(second).status_code) == (200, 200)
    assert (stored(store), intake.held_bytes) == (200, 0)


def test_a_body_that_is_too_large_or_damaged_is_refused_whole(post, store, intake):
    too_much = lines() + b" " * MAX_BODY_BYTES
    for body, encoding, status, message in [
        (too_much, "", 413, "larger than 64 MiB"),
        (iter([too_much]), "", 413, "larger than 64 MiB"),
        (zstandard.compress(too_much), "zstd", 413, "decompresses to more than 64 MiB"),
        (gzip.compress(too_much, 1), "gzip", 413, "decompresses to more than 64 MiB"),
        (lines() + b"\n" * MAX_LINES, "", 413, "more than 500,000 lines"),
        (zstandard.compress(lines(100))[:-5], "zstd", 400, "cut off"),
        (lines(), "gzip", 400, "not valid gzip"),
        (lines(), "br", 415, "zstd, gzip or absent"),
    ]:
        answer = post(body, encoding)
        assert answer.status_code == status
        assert message in answer.json()["detail"]
    assert (stored(store), intake.held_bytes) == (0, 0)
