"""Imports files of event lines."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.reconciler import Reconciler
from throttlewatch.analytics.writing.writer import Batch, EventWriter, WriteReport
from throttlewatch.events import MAX_LINE_BYTES

_READ_BYTES = 2**20


def import_events(store: EventStore, stream: BinaryIO, name: str) -> WriteReport:
    """Store a stream's events as history.

    One batch is parsed while the last is inserted. An import that was cut off can simply be run again.
    """
    writer, report = EventWriter(store), WriteReport()
    writing: Future[WriteReport] | None = None
    with ThreadPoolExecutor(1, "import") as inserter:
        for batch in _batches(writer, stream, name):
            if writing:
                report += writing.result()
            writing = inserter.submit(writer.write, batch, "import")
        if writing:
            report += writing.result()
    Reconciler(store).run()
    return report


def _batches(writer: EventWriter, stream: BinaryIO, name: str) -> Iterator[Batch]:
    batch, number = writer.batch(), 1
    while lines := stream.read(_READ_BYTES) + (rest := stream.readline(MAX_LINE_BYTES + 1)):
        skipped = 0
        while len(rest) > MAX_LINE_BYTES and not rest.endswith(b"\n"):  # Too long to be an event: find its end.
            rest = stream.readline(MAX_LINE_BYTES + 1)
            skipped += len(rest)
        batch.add_lines(lines, name, number)
        number += lines.count(b"\n") + bool(skipped)
        if batch.is_full(writer.backlog_lines):
            batch.tables()
            yield batch
            batch = writer.batch()
    yield batch
