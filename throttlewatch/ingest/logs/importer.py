"""Importing logs so that each line counts once, through repeats, crashes and several processes.

Each new piece is one change: its events, its retractions and its entry in the ledger. The change is written to a
journal before any of it is applied, and whoever next takes the lock finishes a change that it finds there.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.log_ledger import LogLedger, Piece
from throttlewatch.analytics.writing.maintenance import delete_sources
from throttlewatch.analytics.writing.reconciler import Reconciler
from throttlewatch.events import Rejection
from throttlewatch.ingest.logs.changes import SOURCE_PREFIXES, PieceChange
from throttlewatch.ingest.logs.destinations import Destination, StoreDestination
from throttlewatch.ingest.logs.entries import LogError
from throttlewatch.ingest.logs.formats import nginx_error
from throttlewatch.ingest.logs.pairing import MAX_LAG_SECONDS, NGINX_STATUSES, joined
from throttlewatch.ingest.logs.reader import LogReader
from throttlewatch.ingest.logs.rejections import ImportOptions, RejectionBuilder


class Importer:
    """What the logs of one command share."""

    def __init__(self, store: EventStore, options: ImportOptions, destination: Destination | None = None) -> None:
        self.options = options
        self.ledger = LogLedger(store)
        self.reconciler = Reconciler(store)
        self.rejections = RejectionBuilder(options)
        self.suspect_statuses = self.rejections.statuses | NGINX_STATUSES
        """With which an access line may be a refusal."""
        self.destination = destination or StoreDestination(store)
        self.following = False
        self.has_error_log = False
        self.access_log_follows = False
        """An nginx access log is read along with the error log, and always after it."""
        self.deferring: list[Piece] = []
        """Of error logs: pieces whose rejections may be waiting for their access lines."""
        self._store = store
        self._journal = self.state_file("journal")

    def reader(self, path: str | Path) -> LogReader:
        return LogReader(path, self.options.format, self.options.zone, self.options.fields)

    def state_file(self, kind: str, subject: str = "") -> Path:
        """In the data directory. Each destination has its own."""
        digest = hashlib.sha256(os.fsencode(self.destination.name + subject)).hexdigest()[:16]
        return self._store.data / f"import-{digest}.{kind}"

    @property
    def terms(self) -> str:
        """The options that decide what a line becomes, as they would be typed."""
        options = self.options
        terms = [f"--service {options.service}", *(f"--status {status}" for status in sorted(self.rejections.statuses))]
        terms += [f"--trusted-proxy {network}" for network in sorted(options.trusted_proxies)]
        terms += [f"--field {name}={key}" for name, key in sorted(options.fields.items())]
        terms += [f"--timezone {options.zone}"] if options.zone else []
        return " ".join(terms + ([f"--to {self.destination.name}"] if self.destination.name else []))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Have the ledger alone, with no change half applied."""
        self.destination.settle()
        with self._store.lock("import"):
            if self._journal.exists():
                self._apply(msgspec.msgpack.decode(self._journal.read_bytes(), type=PieceChange))
            yield

    def commit(self, change: PieceChange) -> None:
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

    def _apply(self, change: PieceChange) -> None:
        for taken_back in change.retractions:
            start = datetime.fromtimestamp(change.piece.first_second - 2 * MAX_LAG_SECONDS, UTC)
            end = datetime.fromtimestamp(change.piece.last_second + 2 * MAX_LAG_SECONDS, UTC)
            table = "rejections" if taken_back.rejections else "snapshots"
            self.reconciler.retract(table, taken_back.source, taken_back.seqs, start, end)
        self._write_for_error_logs(change.completed)
        self.destination.write(change.events, change.origin)
        self.ledger.add(change.piece, change.logged_refusals)
        self._journal.unlink()
        if change.origin != "live":
            self.reconciler.run()

    def write_deferred(self, pieces: Sequence[Piece]) -> None:
        """Write the rejections of these pieces whose access lines never came. A second time changes nothing."""
        if not pieces:
            return
        places = {f"{piece.stem}:{piece.first_record}" for piece in pieces}
        start, end = min(piece.first_second for piece in pieces), max(piece.last_second for piece in pieces)
        with self.locked():
            unpaired = self.ledger.unpaired(True, start, end, MAX_LAG_SECONDS)
            waiting = [
                (line, joined(line, line, line.method, line.path))
                for line in unpaired
                if line.deferred and line.line_id.partition("+")[0] in places
            ]
            self.rejections.endpoints(entry for _, entry in waiting)
            policy, status = nginx_error.FORMAT.policy, self.rejections.assumed_status
            self._write_for_error_logs(
                self.rejections.build(entry, line.source, line.rejection_seq, policy, status) for line, entry in waiting
            )

    def _write_for_error_logs(self, rejections: Iterable[Rejection]) -> None:
        by_source = defaultdict(list)
        for rejection in rejections:
            by_source[rejection.source].append(rejection)
        for source, own in by_source.items():
            self.destination.write(own, "live" if source.startswith(SOURCE_PREFIXES["live"]) else "import")

    def remove(self, log: str) -> None:
        stems = self.ledger.stems(log)
        delete_sources(self._store, [prefix + stem for stem in stems for prefix in SOURCE_PREFIXES.values()])
        self.ledger.forget(log)
