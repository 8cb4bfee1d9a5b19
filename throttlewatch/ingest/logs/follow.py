"""Following live logs through rotation, truncation and restarts.

No position is saved. A follower that starts reads each log from its beginning, and the ledger says what is new.
"""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Protocol

from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.engine.store import StoreUnavailable
from throttlewatch.events import Heartbeat, Origin
from throttlewatch.ingest.logs.destinations import DestinationUnavailable
from throttlewatch.ingest.logs.formats import combined, nginx_error
from throttlewatch.ingest.logs.importer import Importer, LogImport
from throttlewatch.ingest.logs.reader import LogReader
from throttlewatch.ingest.logs.tail import Tail

POLL_SECONDS = 1
HEARTBEAT_SECONDS = 10


class Watcher(Protocol):
    """Told what a follower does."""

    def polled(self, jobs: Sequence[LogImport], caught_up: bool) -> None: ...

    def ended(self, job: LogImport, error: ThrottlewatchError | None) -> None: ...

    def held_up(self, error: ThrottlewatchError) -> None: ...


class Follower:
    """What a log holds when it is first followed is history, and what it gains from then on is live."""

    def __init__(
        self, importer: Importer, paths: Sequence[Path], watcher: Watcher, clock: Callable[[], float] = time.time
    ) -> None:
        importer.following = True
        self._importer, self._watcher, self._clock = importer, watcher, clock
        self._tails = [
            Tail(path, importer.state_file("followed", str(path.absolute())), self._new_job, watcher.ended, clock())
            for path in paths
        ]
        self._source, self._seq = secrets.token_hex(12), count(1)
        self._beat_at = self._complete_until = 0.0
        self._interrupted = False

    def run(self, stop: threading.Event) -> None:
        """Until `stop` is set. While the store or the destination is away, lines wait in the log."""
        while not stop.is_set():
            try:
                if not self.poll():
                    continue
            except (StoreUnavailable, DestinationUnavailable) as error:
                self._watcher.held_up(error)
            stop.wait(POLL_SECONDS)
        self.poll()
        self.close()

    def poll(self) -> bool:
        """Store what the logs have gained, or a first part of it. Returns whether that was all.

        nginx writes a refusal's error line before its access line. Error logs are read last and stored first, so no
        access line is stored before its partner.
        """
        now, resuming = self._clock(), self._interrupted
        self._interrupted = True
        if not resuming:  # Otherwise the lines that were read last time are still held.
            for tail in self._tails:
                tail.look(now)
                for file in tail.files:
                    file.read(now)
        self._store_error_logs(now)
        for tail in self._tails:
            tail.catch_up(now)
            for file in tail.files:
                file.store()
        self._interrupted = False
        files = [file for tail in self._tails for file in tail.files]
        caught_up = not resuming and all(file.at_end for file in files)
        if caught_up:
            for reader in (file.job.reader for file in files):
                if reader.unreadable.count and not self._complete_until:
                    reader.require_a_readable_line()
            self._complete_until = now - POLL_SECONDS
            if now // HEARTBEAT_SECONDS != self._beat_at // HEARTBEAT_SECONDS:
                self._beat(final=False)
                self._beat_at = now
        self._watcher.polled([file.job for file in files], caught_up)
        return caught_up

    def close(self) -> None:
        if self._complete_until:
            self._beat(final=True)
        for tail in self._tails:
            tail.close()

    def _store_error_logs(self, now: float) -> None:
        for tail in self._tails:
            if tail.format is None:
                for file in tail.files:
                    file.read(now)
        formats = {tail.format for tail in self._tails}
        self._importer.has_error_log = nginx_error.FORMAT.name in formats
        # A remote destination takes nothing back, so there a log that is still empty is taken for the access log.
        remote = bool(self._importer.destination.name)
        self._importer.access_log_follows = combined.FORMAT.name in formats or (remote and None in formats)
        for tail in self._tails:
            if tail.format == nginx_error.FORMAT.name:
                tail.catch_up(now)
                for file in tail.files:
                    file.store()
                    file.at_end = False
                    while not file.at_end:
                        file.read(now)
                        file.store()

    def _new_job(self, path: Path, origin: Origin) -> LogImport:
        options = self._importer.options
        job = LogImport(self._importer, LogReader(path, options.format, options.zone))
        job.origin = origin
        return job

    def _beat(self, *, final: bool) -> None:
        moment = datetime.fromtimestamp(self._complete_until, UTC)
        heartbeat = Heartbeat(
            v=1,
            source=self._source,
            seq=next(self._seq),
            ts=moment,
            service=self._importer.options.service,
            complete_until=moment,
            seconds=HEARTBEAT_SECONDS,
            final=final,
            host=socket.gethostname(),
            pid=os.getpid(),
        )
        self._importer.destination.write([heartbeat], "live")
