import io

import pytest

from tests.support.events import rejection
from throttlewatch.analytics.writing import writer
from throttlewatch.events import MAX_LINE_BYTES, encode_lines
from throttlewatch.ingest import event_files


@pytest.mark.parametrize("read_bytes", [1, 1000, 2**20])
def test_line_numbers_and_counts_do_not_depend_on_where_reads_and_batches_end(store, monkeypatch, read_bytes):
    monkeypatch.setattr(event_files, "_READ_BYTES", read_bytes)
    monkeypatch.setattr(writer, "SPLIT_ROWS", 12)
    good = [encode_lines([rejection() for _ in range(20)]) for _ in range(3)]
    content = good[0] + b"x" * 5 * MAX_LINE_BYTES + b"\n" + good[1] + b"\r\n{\r\n" + good[2] + good[0].rstrip()

    report = event_files.import_events(store, io.BytesIO(content), "a.jsonl")

    assert (report.stored, report.duplicates) == (60, 20)
    assert [bad.place for bad in report.bad_lines] == ["a.jsonl:21", "a.jsonl:43"]
    assert store.query("SELECT origin, count() FROM rejections GROUP BY origin") == [("import", 60)]
