"""A log that a second process reads is the same log, with the same events."""

import gzip
import json
from datetime import UTC

import pytest

from tests.support.logs import access, caddy, empty, error, import_log, pleasanter, text, totals, write
from throttlewatch.ingest.logs.blocks import WaitingLines, block_of
from throttlewatch.ingest.logs.entries import LogError
from throttlewatch.ingest.logs.importer import Importer
from throttlewatch.ingest.logs.log_import import LogImport
from throttlewatch.ingest.logs.read_ahead import parsing_ahead
from throttlewatch.ingest.logs.reader import LogReader
from throttlewatch.ingest.logs.rejections import ImportOptions

REQUESTS = [access(n, (200, 429, 503)[n % 3], path=f"/café/{n}") for n in range(30)]
WINDOW = {"WindowStartedAt": "2026-03-02T10:00:00Z", "WindowEndedAt": "2026-03-02T10:01:00Z"}
MIXED = [
    *REQUESTS,
    error(2, path="/café/2"),
    "nonsense",
    f"Mar  2 10:00:40 web1 nginx: message repeated 3 times: [ {access(40, 429)}]",
    json.dumps({"log": caddy().replace(", ", ",\n", 1) + "\n"}),
    pleasanter(RequestPath="/items/3", Method="GET", RetryAfterSeconds=2),
    pleasanter("RateLimitMetricsSnapshot", Counts={"General_user_On": 9}, **WINDOW),
]


def job_for(store, path):
    importer = Importer(store, ImportOptions(zone=UTC))
    return LogImport(importer, importer.reader(path))


def run_ahead(job):
    with parsing_ahead(job.reader, job.importer.suspect_statuses, lambda size: None) as blocks:
        job.run_on(blocks)
    return job


def contents(store):
    return [sorted(map(repr, store.query(f"SELECT * FROM {table}"))) for table in ("rejections", "snapshots")]


def test_both_ways_of_reading_store_the_same_and_know_each_others_lines(store, tmp_path):
    log = write(tmp_path / "mixed.log", MIXED)
    here, expected = import_log(store, log), contents(store)
    assert len(here.reader.formats) == 4
    assert run_ahead(job_for(store, log)).known == len(MIXED) - 1
    empty(store)
    ahead = run_ahead(job_for(store, log))
    assert (ahead.counts, ahead.reader.unreadable) == (here.counts, here.reader.unreadable)
    assert contents(store) == expected


def test_a_file_that_breaks_off_is_named(store, tmp_path):
    (log := tmp_path / "cut.log.gz").write_bytes(gzip.compress(text(REQUESTS).encode())[:-20])
    with pytest.raises(LogError, match="damaged or unfinished"):
        run_ahead(job_for(store, log))
    assert totals(store) == (0, 0)


@pytest.mark.parametrize("places", [slice(None), slice(3, 7), slice(7, 14), slice(5, 23), slice(-9, None), slice(0)])
def test_a_slice_of_blocks_is_that_of_their_lines(places):
    [lines], statuses = LogReader("").read(REQUESTS), {429}
    waiting = WaitingLines(lines.format, statuses, [block_of(lines[at : at + 7], statuses) for at in range(0, 30, 7)])
    assert waiting[places].whole == lines[places]
    assert waiting[places].requests() == block_of(lines[places], statuses).digest.requests
