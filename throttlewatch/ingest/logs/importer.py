"""Importing logs so that each line counts once, through repeats, crashes and several processes.

Each new piece is one change: its events, its retractions and its entry in the ledger. The change is written to a
journal before any of it is applied, and whoever next takes the lock finishes a change that it finds there.
"""

import hashlib
import io
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import astuple
from itertools import accumulate, takewhile
from pathlib import Path

import msgspec

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.log_ledger import LogLedger, Piece
from throttlewatch.analytics.writing.maintenance import delete_sources
from throttlewatch.events import Origin
from throttlewatch.ingest.logs.changes import SOURCE_PREFIXES, Change, ChangeBuilder, Figures
from throttlewatch.ingest.logs.describing import Describer, ImportOptions
from throttlewatch.ingest.logs.destinations import Destination, StoreDestination
from throttlewatch.ingest.logs.entries import Entry, LogError, Record
from throttlewatch.ingest.logs.files import blocks_of_lines
from throttlewatch.ingest.logs.formats import combined
from throttlewatch.ingest.logs.overlaps import Window, ranges, stretches, time_spans
from throttlewatch.ingest.logs.pieces import START, Chain, marks_of
from throttlewatch.ingest.logs.reader import LogReader

PIECE_RECORDS = 100_000
PIECE_CHARACTERS = 32 * 1024 * 1024
CONTEXT_RECORDS = 1_000
"""How far past each end of a piece to look, since an overlap with another log may only just reach into it."""


class Importer:
    """What the logs of one command share."""

    def __init__(self, store: EventStore, options: ImportOptions, destination: Destination | None = None) -> None:
        self.options = options
        self.ledger = LogLedger(store)
        self.describer = Describer(options)
        self.destination = destination or StoreDestination(store)
        self.following = False
        self.has_error_log = False
        self.access_log_follows = False
        """An nginx access log is read along with the error log, and always after it."""
        self._store = store
        self._journal = self.state_file("journal")

    def state_file(self, kind: str, subject: str = "") -> Path:
        """In the data directory. Each destination has its own."""
        digest = hashlib.sha256(os.fsencode(self.destination.name + subject)).hexdigest()[:16]
        return self._store.data / f"import-{digest}.{kind}"

    @property
    def terms(self) -> str:
        """The options that decide what a line becomes, as they would be typed."""
        options = self.options
        terms = [f"--service {options.service}", *(f"--status {status}" for status in sorted(self.describer.statuses))]
        terms += [f"--trusted-proxy {network}" for network in sorted(options.trusted_proxies)]
        terms += [f"--timezone {options.zone}"] if options.zone else []
        return " ".join(terms + ([f"--to {self.destination.name}"] if self.destination.name else []))

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Have the ledger alone, with no change half applied."""
        self.destination.settle()
        with self._store.lock("import"):
            if self._journal.exists():
                self._apply(msgspec.msgpack.decode(self._journal.read_bytes(), type=Change))
            yield

    def commit(self, change: Change) -> None:
        draft = self._journal.with_suffix(".draft")
        try:
            with draft.open("wb") as file:
                file.write(msgspec.msgpack.encode(change))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._journal)
        except OSError as error:
            raise LogError(f"cannot write {draft}: {error.strerror}") from None
        self._apply(change)

    def _apply(self, change: Change) -> None:
        self.destination.write(change.events, change.origin)
        for retraction in change.retractions:
            self.ledger.retract(retraction)
        self.ledger.add(change.piece, change.logged_refusals)
        self._journal.unlink()

    def remove(self, log: str) -> None:
        stems = self.ledger.stems(log)
        delete_sources(self._store, [prefix + stem for stem in stems for prefix in SOURCE_PREFIXES.values()])
        self.ledger.forget(log)


class LogImport:
    """One log on its way in: `read` its lines in order, and `store` what has been read."""

    def __init__(self, importer: Importer, reader: LogReader) -> None:
        self.reader = reader
        self.origin: Origin = "import"
        self.figures = Figures()
        self.known = 0
        """Records that had been imported before."""
        self.other_terms = ""
        """The options of an earlier import of them, if those were different."""
        self.replaced = False
        self.caught_up = False
        """A follower has read to the log's end."""
        self.chain = Chain(importer.ledger)
        self._importer = importer
        self._read: tuple[list[str], list[Record]] = ([], [])
        self._characters = 0
        self._lines: list[str] = []
        self._records: list[Record] = []
        self._before: deque[tuple[str, Record]] = deque(maxlen=CONTEXT_RECORDS)

    def run(self, stream: io.BufferedIOBase) -> None:
        """Import a whole log, storing each piece while the next is being read."""
        with ThreadPoolExecutor(1) as executor:
            storing: Future[None] = executor.submit(self._store, False)
            for lines in blocks_of_lines(stream, self.reader.path):
                if self.read(lines):
                    storing.result()
                    self._take_read()
                    storing = executor.submit(self._store, False)
            storing.result()
        self.store(ended=True)
        self.reader.require_a_readable_line()

    def read(self, lines: list[str]) -> bool:
        """Returns whether there is now enough to store."""
        kept, records = self.reader.read(lines)
        self._read[0].extend(kept)
        self._read[1].extend(records)
        self._characters += sum(map(len, kept))
        return len(self._read[0]) >= PIECE_RECORDS or self._characters >= PIECE_CHARACTERS

    def store(self, *, ended: bool = False) -> None:
        """Store what is new. After an error, it can be called again."""
        self._take_read()
        self._store(ended)

    def is_known(self) -> bool:
        """Whether what has been read begins as a log that was imported before."""
        self._take_read()
        with self._importer.turn():
            self._pass_known()
        return self.chain.last is not START

    def _take_read(self) -> None:
        self._lines += self._read[0]
        self._records += self._read[1]
        self._read, self._characters = ([], []), 0

    def _store(self, ended: bool) -> None:
        while self._lines:
            with self._importer.turn():
                if self._importer.options.replace and self.chain.last is START:
                    self._remove_earlier_import()
                self._pass_known()
                if not self._lines:
                    return
                if enclosing := self.chain.enclosing(self._lines):
                    if ended:
                        self._pass(enclosing, len(self._lines))
                    return
                ahead = 0 if ended or self.caught_up else CONTEXT_RECORDS
                if len(self._lines) > ahead:
                    self._store_piece(len(self._lines) - ahead, ended)
                if len(self._lines) <= ahead:
                    return

    def _pass_known(self) -> None:
        for piece in self.chain.pass_known(self._lines):
            self._pass(piece, piece.records)
            if piece.followed and self._importer.following:
                self.origin = "live"  # What the log gained while its follower was down is late, but no history.

    def _pass(self, piece: Piece, count: int) -> None:
        self.known += count
        if piece.terms != self._importer.terms:
            self.other_terms = piece.terms
        self._drop(count)

    def _drop(self, count: int) -> None:
        last = slice(max(0, count - CONTEXT_RECORDS), count)
        self._before.extend(zip(self._lines[last], self._records[last], strict=True))
        del self._lines[:count], self._records[:count]

    def _remove_earlier_import(self) -> None:
        chain = Chain(self._importer.ledger)
        passed = chain.pass_known(self._lines)
        if earlier := passed[0] if passed else chain.enclosing(self._lines) or chain.resembled(self._lines):
            self._importer.remove(earlier.log)
            self.replaced = True

    def _in_other_logs(self, spans: list[tuple[int, int]]) -> set[int]:
        """The places of the waiting lines that were imported as part of another file."""
        importer, last, before = self._importer, self.chain.last, len(self._before)
        spans = spans + time_spans([record for _, record in self._before]) if before else spans
        pieces = importer.ledger.contemporaries(importer.options.service, spans, self.chain.reached)
        if not pieces:
            return set()
        lines = [line for line, _ in self._before] + self._lines
        window = Window(
            lines,
            [record for _, record in self._before] + self._records,
            marks_of(lines),
            open_before=last.first_record + last.records == before
            or any(end == last.records for _, end in last.borrowed),
            generic=self.reader.format is combined.FORMAT,
        )
        # What another log borrowed may be the very lines that a replacement has just removed.
        shared = (window.shared_with(known, trust_borrowed=not importer.options.replace) for known in stretches(pieces))
        return {at - before for places in shared for at in places if at >= before}

    def _refuse_an_edited_copy(self, shared: int, ended: bool) -> None:
        original = self.chain.resembled(self._lines)
        if not original or original.terms != self._importer.terms:
            return
        if not shared or (ended and shared < min(original.records, len(self._lines))):
            raise LogError(
                f"{self.reader.name} is an edited copy of a log that was imported before, so its lines would count "
                "twice. Pass --replace to put it in that log's place, or, if it is another server's, its own --service"
            )

    def _store_piece(self, most: int, ended: bool) -> None:
        importer, format = self._importer, self.reader.format
        assert format
        count = min(most, self._piece_length()) if format.holds == "totals" else most
        spans = time_spans(self._records)
        shared = self._in_other_logs(spans)
        self._refuse_an_edited_copy(len(shared), ended)
        records, borrowed = self._records[:count], {at for at in shared if at < count}
        if borrowed:
            records = [record for at, record in enumerate(records) if at not in borrowed]
        piece = msgspec.structs.replace(
            self.chain.next_piece(self._lines[:count]),
            terms=importer.terms,
            followed=self.caught_up or self.origin == "live",
            service=importer.options.service,
            first_second=spans[0][0],
            last_second=spans[-1][1],
            borrowed=ranges(borrowed),
        )
        remote = bool(importer.destination.name)
        builder = ChangeBuilder(
            importer.ledger,
            importer.describer,
            format,
            Change(self.origin, piece),
            can_retract=not remote,
            # History can wait for a retraction, which is slow but right even if the access log lacks a line.
            access_log_follows=importer.access_log_follows and (remote or self.origin == "live"),
        )
        change = builder.build(records)
        importer.commit(change)
        self.chain.move_past(change.piece)
        self.known += len(borrowed)
        self._drop(count)
        self.figures = Figures(*map(sum, zip(astuple(self.figures), astuple(builder.figures), strict=True)))

    def _piece_length(self) -> int:
        """A line may stand for many refusals, and a piece's events are all held at once."""
        events = accumulate(record.repeats if isinstance(record, Entry) else 1 for record in self._records)
        return max(1, sum(1 for _ in takewhile(lambda total: total <= PIECE_RECORDS, events)))
