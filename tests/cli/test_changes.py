"""From limiters and marks to the table `changes`, and what becomes of it."""

import json
from datetime import UTC, datetime

import pytest

from tests.support.limiter import Clock, Collector
from tests.support.pipeline import TOKENS, api, rows, run
from tests.support.services import THROTTLEWATCH, Process, free_port, wait_for
from throttlewatch.analytics.admin.backup import backup, restore
from throttlewatch.analytics.admin.forget import forget
from throttlewatch.analytics.admin.person import Name
from throttlewatch.analytics.writing.changes import add_mark
from throttlewatch.analytics.writing.maintenance import read_retention
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.caller_limits import policies_at
from throttlewatch.events import PolicyReport, encode_lines
from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.ingest.settings import IngestSettings
from throttlewatch.limiter import Limiter, LimiterConfig
from throttlewatch.limiter.reporting.versions import policy_report
from throttlewatch.replay.storing import store_replay

TEXTS = "SELECT text FROM changes ORDER BY ts, text"


def policy_file(limit, **keys):
    return {"service": "shop", "policies": {"api": {"limit": limit}}, **keys}


@pytest.mark.long
def test_workers_edits_and_marks_reach_sql(tmp_path, monkeypatch):
    port, file = free_port(), tmp_path / "limits.yaml"
    url, token = f"http://127.0.0.1:{port}", TOKENS["THROTTLEWATCH_INGEST_TOKEN"]
    monkeypatch.setenv("THROTTLEWATCH_INGEST_TOKEN", token)
    with (
        Process([*THROTTLEWATCH, "serve", "--port", port], tmp_path / "log", port=port, env=TOKENS, cwd=tmp_path),
        api(url) as viewer,
        api(url, token) as deploy,
    ):
        mark = {"text": "deployed", "at": "2020-01-01T00:00:00Z"}
        deploy.post("/api/changes", json=mark).raise_for_status()
        run("mark", "new", "CDN", "--at", "1h", cwd=tmp_path)

        file.write_text(json.dumps(policy_file("9/minute", events=url)))
        with Limiter.from_file(file) as one, Limiter.from_file(file) as other:
            assert all(worker.hit("api", "ann") for worker in (one, other))
            file.write_text(json.dumps(policy_file("2/minute", events=url, release="v2")))
            one.reload()
            other.reload()
        expected = [["deployed"], ["new CDN"], ["api: limit 9/minute → 2/minute"]]
        wait_for(lambda: rows(viewer, TEXTS) == expected, "the changes")


def test_a_reload_is_reported_with_its_time_and_a_mark_needs_the_servers_directory(tmp_path):
    clock, sink, file = Clock(), Collector(), tmp_path / "limits.yaml"
    file.write_text(json.dumps(policy_file("9/minute")))
    with Limiter.from_file(file, clock=clock, sink=sink) as limiter:
        clock.advance(0.5)
        file.write_text(json.dumps(policy_file("2/minute")))
        limiter.reload()
    assert [(each.since.microsecond, "2/minute" in each.config) for each in sink.of(PolicyReport)[:2]] == [
        (0, False),
        (500_000, True),
    ]
    assert "`serve` has not run in" in run("mark", "new CDN", cwd=tmp_path, status=1).stderr


def test_a_report_holds_no_secret_and_outlasts_retention_while_its_version_runs(store):
    clock, sink = Clock(), Collector()
    clock.advance(0.5)
    started = datetime.fromtimestamp(clock(), UTC)
    secrets = {"store": "redis://:hunter2@127.0.0.1:1", "events": "kafka://me:hunter2@127.0.0.1:1/t"}
    config = LimiterConfig(**policy_file("9/minute", release=7, exclude={"users": "hunter2"}, **secrets))
    assert b"hunter2" not in encode_lines([policy_report(config, "web", 1, 0)])
    with Limiter(policy_file("9/minute", release=7, store="memory"), clock=clock, sink=sink) as limiter:
        for _ in range(4):
            limiter.hit("api", "ann")
            limiter.flush()
            clock.advance(4 * 3600)
        first, repeat = sink.of(PolicyReport)[:2]
    assert (first.ts, repeat.since, sink.of(PolicyReport)[-1].final) == (started, started, True)
    EventWriter(store, clock).write_events([repeat], "live")
    [version] = policies_at(store, started)
    assert (repeat.release, str(version.config.policies["api"].limit)) == ("7", "9/minute")


def test_changes_are_replayed_backed_up_erased_and_expired(store, tmp_path):
    def replay(line, time, limit):
        entries = [Entry(time, "GET", "/", "192.0.2.1", "", 200)]
        store_replay(store, [entries], [line], LimiterConfig(**policy_file(limit)))

    add_mark(store, "moved ann@example.org", datetime(2020, 1, 1, tzinfo=UTC))
    replay("monday", 1_700_000_000, "9/minute")
    replay("tuesday", 1_700_086_400, "5/minute")
    replay("tuesday", 1_700_086_400, "2/minute")
    expected = [("moved ann@example.org",), ("api: limit 9/minute → 2/minute",)]
    assert store.query(TEXTS) == expected

    backup(store, tmp_path / "copy.zip")
    for table in "policy_reports", "change_entries":
        store.command(f"TRUNCATE TABLE {table}")
    assert restore(store, tmp_path / "copy.zip", {})["policy_reports"] == 4
    assert store.query(TEXTS) == expected
    forget(store, Name("ann@example.org"))
    assert store.query(TEXTS) == expected[1:]
    assert {"policy_reports", "change_entries"} < IngestSettings(snapshot_retention_days=9).retention().keys()
    assert {"policy_reports", "change_entries"} < read_retention(store).keys()
