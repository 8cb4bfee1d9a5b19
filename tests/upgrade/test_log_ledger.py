"""The release knew a line with its wrapping, and could not read some that are read now."""

import json

import msgspec
import pytest

from tests.support.logs import access, import_log, write
from tests.upgrade.release import FROZEN
from throttlewatch.ingest.logs import files, log_import
from throttlewatch.ingest.logs.changes import PieceChange

LEDGERS = json.loads((FROZEN / "log_ledger.json").read_text())


@pytest.mark.parametrize("name", LEDGERS)
def test_a_log_that_the_release_imported_does_not_count_twice(store, tmp_path, monkeypatch, name):
    for table in ("log_pieces", "log_refusals"):
        store.insert(table, "\n".join(map(json.dumps, LEDGERS[name][table])).encode())
    lines = LEDGERS[name]["lines"]

    def imported(lines, **options):
        counts = import_log(store, write(tmp_path / "log", lines), **options).counts
        return counts.requests, counts.refused

    # What the release could not read is new: the error lines, and a repeat after its last line.
    assert imported(lines) == {"mixed": (0, 12), "skipped": (2, 2)}.get(name, (0, 0))
    monkeypatch.setattr(log_import, "PIECE_RECORDS", 7)
    monkeypatch.setattr(log_import, "CONTEXT_RECORDS", 3)
    monkeypatch.setattr(files, "BLOCK_BYTES", 300)
    assert imported(lines[: len(lines) // 2 + 1]) == (0, 0)
    assert imported([*lines, access(99, 429)]) == (1, 1)
    if name in ("syslog", "cri"):
        assert imported(lines[10:], service="web") == (0, 0)
    if name == "repeated":
        assert imported(lines, replace=True) == (151, 151)


def test_a_journal_that_the_release_left_keeps_its_refusals():
    line = {"in_error_log": True, "second": 1, "request": 2, "log": "a", "line_id": "a:0", "status": 0}
    journal = msgspec.msgpack.encode({"origin": "live", "piece": {}, "sightings": [line]})
    assert msgspec.msgpack.decode(journal, type=PieceChange).logged_refusals[0].line_id == "a:0"
