"""One file on its way in: passing over the lines that the ledger knows, and storing the rest in pieces."""

import io
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec

from throttlewatch.analytics.writing.log_ledger import Piece
from throttlewatch.events import Origin
from throttlewatch.ingest.logs.blocks import LineBlock, WaitingLines, block_of, marks_of
from throttlewatch.ingest.logs.changes import ChangeBuilder, ImportCounts, PieceChange
from throttlewatch.ingest.logs.entries import LogError
from throttlewatch.ingest.logs.formats import nginx_error
from throttlewatch.ingest.logs.formats.base import Format
from throttlewatch.ingest.logs.importer import Importer
from throttlewatch.ingest.logs.overlaps import OverlapFinder, known_lines, ranges, time_spans
from throttlewatch.ingest.logs.pieces import START, Chain
from throttlewatch.ingest.logs.reader import LogReader

PIECE_RECORDS = 100_000
PIECE_CHARACTERS = 32 * 1024 * 1024
CONTEXT_RECORDS = 1_000
"""How far past each end of a piece to look, since an overlap with another log may only just reach into it."""


class LogImport:
    """`read` the file's lines in order, and `store` what has been read."""

    def __init__(self, importer: Importer, reader: LogReader) -> None:
        self.importer, self.reader = importer, reader
        self.origin: Origin = "import"
        self.counts = ImportCounts()
        self.known = 0
        """Records that had been imported before."""
        self.other_terms = ""
        """The options of an earlier import of them, if those were different."""
        self.replaced = False
        self.caught_up = False
        """A follower has read to the log's end."""
        self._by_format: dict[str, _FormatImport] = {}
        self._read: list[LineBlock] = []
        self._records = self._characters = 0

    @property
    def logs(self) -> list[str]:
        """The ledger's names for the file: one for each format."""
        return [each.chain.last.log for each in self._by_format.values() if each.chain.last is not START]

    @property
    def defers_rejections(self) -> bool:
        """History can wait for a retraction, which is slow but right even if the access log lacks a line."""
        return self.importer.access_log_follows and (bool(self.importer.destination.name) or self.origin == "live")

    def run(self, stream: io.BufferedIOBase) -> None:
        """Import a whole log."""
        statuses = self.importer.suspect_statuses
        self.run_on([block_of(lines, statuses) for lines in read] for read in self.reader.blocks(stream))

    def run_on(self, blocks: Iterable[list[LineBlock]]) -> None:
        """Import all that is read of a log, storing each piece while the next is being read."""
        with ThreadPoolExecutor(1) as executor:
            storing: Future[None] = executor.submit(self._store, False)
            executor.submit(self.importer.ledger.open)  # If that fails, so does the first piece.
            for block in blocks:
                if self._add(block):
                    storing.result()
                    self._take_read()
                    storing = executor.submit(self._store, False)
            storing.result()
        self.store(ended=True)
        self.reader.require_readable(mostly=not self.importer.options.ignore_unreadable)

    def read(self, lines: list[str]) -> bool:
        """Returns whether there is now enough to store."""
        return self._add([block_of(each, self.importer.suspect_statuses) for each in self.reader.read(lines)])

    def _add(self, blocks: list[LineBlock]) -> bool:
        self._read += blocks
        self._records += sum(block.digest.lines for block in blocks)
        self._characters += sum(len(block.digest.text) for block in blocks)
        return self._records >= PIECE_RECORDS or self._characters >= PIECE_CHARACTERS

    def store(self, *, ended: bool = False) -> None:
        """Store what is new. After an error, it can be called again."""
        self._take_read()
        self._store(ended)

    def is_known(self) -> bool:
        """Whether what has been read begins as a log that was imported before."""
        self._take_read()
        self._pass_known()
        return bool(self.logs)

    def _take_read(self) -> None:
        for name, format in {block.format.name: block.format for block in self._read}.items():
            if name not in self._by_format:
                self._by_format[name] = _FormatImport(self, format)
            self._by_format[name].waiting += (block for block in self._read if block.format.name == name)
        self._read, self._records, self._characters = [], 0, 0

    def _pass_known(self) -> None:
        with self.importer.locked():
            for each in self._by_format.values():
                each.pass_known()

    def _store(self, ended: bool) -> None:
        parts = [each for each in self._by_format.values() if each.waiting]
        if len(parts) > 1 and self.importer.following:
            self._pass_known()  # Any one of them may show that the file was followed before.
        defers = self.defers_rejections
        for each in sorted(parts, key=lambda each: each.is_error_log != defers):
            goes_first = defers and each.is_error_log and len(parts) > 1
            each.store(ended, 0 if ended or self.caught_up or goes_first else CONTEXT_RECORDS)


class _FormatImport:
    """A file's lines of one format."""

    def __init__(self, job: LogImport, format: Format) -> None:
        self.chain = Chain(job.importer.ledger)
        self.waiting = self._before = WaitingLines(format, job.importer.suspect_statuses)
        self.is_error_log = format is nginx_error.FORMAT
        self._job, self._importer, self._format = job, job.importer, format

    def store(self, ended: bool, held_back: int) -> None:
        while self.waiting:
            with self._importer.locked():
                if self._importer.options.replace and self.chain.last is START:
                    self._remove_earlier_import()
                self.pass_known()
                if not self.waiting:
                    return
                if enclosing := self.chain.enclosing(self.waiting):
                    if ended:
                        self._pass(enclosing, len(self.waiting))
                    return
                if len(self.waiting) > held_back:
                    self._store_piece(len(self.waiting) - held_back, ended)
                if len(self.waiting) <= held_back:
                    return

    def pass_known(self) -> None:
        for piece, count in self.chain.pass_known(self.waiting):
            self._pass(piece, count)
            if piece.followed and self._importer.following:
                self._job.origin = "live"  # What the log gained while its follower was down is late, but no history.
            if self.is_error_log and (self._importer.following or self._job.defers_rejections):
                self._importer.deferring.append(piece)

    def _pass(self, piece: Piece, count: int) -> None:
        self._job.known += count
        if piece.terms != self._importer.terms:
            self._job.other_terms = piece.terms
        self._drop(count)

    def _drop(self, count: int) -> None:
        self._before = (self._before + self.waiting[max(0, count - CONTEXT_RECORDS) : count].blocks)[-CONTEXT_RECORDS:]
        self.waiting = self.waiting[count:]

    def _remove_earlier_import(self) -> None:
        chain = Chain(self._importer.ledger)
        passed = chain.pass_known(self.waiting)
        if earlier := passed[0][0] if passed else chain.enclosing(self.waiting) or chain.resembled(self.waiting):
            self._importer.remove(earlier.log)
            self._job.replaced = True

    def _in_other_logs(self, spans: list[tuple[int, int]]) -> set[int]:
        """The places of the waiting lines that were imported as part of another file."""
        importer, last, before = self._importer, self.chain.last, len(self._before)
        spans = spans + time_spans(self._before.seconds()) if before else spans
        pieces = importer.ledger.contemporaries(importer.options.service, spans, self.chain.reached)
        same_file = set(self._job.logs) - {last.log}
        known = list(known_lines([piece for piece in pieces if piece.log not in same_file]))
        if not known:
            return set()
        lines = (self._before + self.waiting.blocks).whole
        open_before = last.first_record + last.records == before or any(end == last.records for _, end in last.borrowed)
        shared: set[int] = set()
        for texts in [lines.texts] if lines.texts == lines.as_written else [lines.texts, lines.as_written]:
            finder = OverlapFinder(
                texts, lines.records, marks_of(texts), open_before=open_before, generic=self._format.is_nginx_access_log
            )
            for each in known:
                # What another log borrowed may be the very lines that a replacement has just removed.
                shared.update(finder.shared_with(each, trust_borrowed=not importer.options.replace))
        return {at - before for at in shared if at >= before}

    def _refuse_an_edited_copy(self, shared: int, ended: bool) -> None:
        original = self.chain.resembled(self.waiting)
        if not original or original.terms != self._importer.terms:
            return
        if not shared or (ended and shared < min(original.records, len(self.waiting))):
            raise LogError(
                f"{self._job.reader.name} is an edited copy of a log that was imported before, so its lines would "
                "count twice. Pass --replace to put it in that log's place, or, if it is another server's, its own "
                "--service"
            )

    def _store_piece(self, most: int, ended: bool) -> None:
        job, importer = self._job, self._importer
        # A line may stand for many requests, and a piece's events are all held at once.
        count = min(most, self.waiting.count_within(PIECE_RECORDS))
        spans = time_spans(self.waiting.seconds())
        shared = self._in_other_logs(spans)
        self._refuse_an_edited_copy(len(shared), ended)
        lines, borrowed = self.waiting[:count], {at for at in shared if at < count}
        piece = msgspec.structs.replace(
            self.chain.next_piece(lines),
            terms=importer.terms,
            followed=job.caught_up or job.origin == "live",
            service=importer.options.service,
            first_second=spans[0][0],
            last_second=spans[-1][1],
            borrowed=ranges(borrowed),
        )
        builder = ChangeBuilder(
            importer.ledger,
            importer.rejections,
            self._format,
            PieceChange(job.origin, piece),
            can_retract=not importer.destination.name,
            access_log_follows=job.defers_rejections,
            same_file=job.logs,
        )
        change = builder.build(lines.without(borrowed))
        importer.commit(change)
        if any(line.deferred for line in change.logged_refusals):
            importer.deferring.append(msgspec.structs.replace(change.piece, marks=""))
        self.chain.move_past(change.piece)
        job.known += len(borrowed)
        self._drop(count)
        job.counts += builder.counts
