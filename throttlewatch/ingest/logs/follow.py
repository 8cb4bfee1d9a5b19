"""Following live logs through rotation, truncation and restarts.

No position is saved. A follower that starts reads each log from its beginning, and the ledger says what is new.
"""

import math
import os
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Protocol

from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.engine.store import StoreUnavailable
from throttlewatch.analytics.writing.log_ledger import Piece
from throttlewatch.analytics.writing.reconciler import LONGEST_HOLD_SECONDS
from throttlewatch.analytics.writing.reporters import LOG_PREFIX
from throttlewatch.events import Heartbeat, Origin
from throttlewatch.ingest.logs.destinations import DestinationUnavailable
from throttlewatch.ingest.logs.entries import LogError
from throttlewatch.ingest.logs.formats import nginx_error
from throttlewatch.ingest.logs.importer import Importer
from throttlewatch.ingest.logs.log_import import LogImport
from throttlewatch.ingest.logs.pairing import MAX_LAG_SECONDS
from throttlewatch.ingest.logs.tail import Tail

POLL_SECONDS = 1
HEARTBEAT_SECONDS = 10
FORMAT_CHANGED_AFTER_LINES = 100
"""So many unreadable lines since the last request mean that the log's format has changed."""


class FollowListener(Protocol):
    """Told what a follower does."""

    def polled(self, jobs: Sequence[LogImport], caught_up: bool) -> None: ...

    def ended(self, job: LogImport, error: ThrottlewatchError | None) -> None: ...

    def stalled(self, error: ThrottlewatchError) -> None: ...


class LogFollower:
    """What a log holds when it is first followed is history, and what it gains from then on is live."""

    def __init__(
        self,
        importer: Importer,
        paths: Sequence[Path],
        listener: FollowListener,
        clock: Callable[[], float] = time.time,
    ) -> None:
        importer.following = True
        self._importer, self._listener, self._clock = importer, listener, clock
        self._tails = [
            Tail(path, importer.state_file("followed", str(path.absolute())), self._new_job, listener.ended, clock())
            for path in paths
        ]
        self._source, self._seq = LOG_PREFIX + secrets.token_hex(12), count(1)
        self._beat_at = self._complete_until = 0.0
        self._interrupted = False
        self._deferred: deque[tuple[float, list[Piece]]] = deque()

    def run(self, stop: threading.Event) -> None:
        """Until `stop` is set. While the store or the destination is unavailable, lines wait in the log."""
        while not stop.is_set():
            try:
                if not self.poll():
                    continue
            except (StoreUnavailable, DestinationUnavailable) as error:
                self._listener.stalled(error)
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
        jobs = [file.job for file in files]
        if caught_up:
            self._write_deferred(now, due=now - MAX_LAG_SECONDS - POLL_SECONDS)
            if format_error := self._format_error(jobs):
                self._listener.stalled(format_error)
                return True
            self._complete_until = now - POLL_SECONDS
            if now // HEARTBEAT_SECONDS != self._beat_at // HEARTBEAT_SECONDS:
                self._beat(final=False)
                self._beat_at = now
                self._importer.reconciler.run(LONGEST_HOLD_SECONDS)  # In case no server is running.
        self._listener.polled(jobs, caught_up)
        return caught_up

    def _format_error(self, jobs: Sequence[LogImport]) -> LogError | None:
        """Why the logs get no heartbeat. At the start, that is an error."""
        strict = not self._importer.options.ignore_unreadable
        for reader in (job.reader for job in jobs):
            if reader.unreadable.count and not self._complete_until:
                reader.require_readable(mostly=strict)
            if strict and reader.unreadable.since_request >= FORMAT_CHANGED_AFTER_LINES:
                return LogError(f"the latest lines of {reader.name} cannot be read, so no heartbeats are sent")
        return None

    def _write_deferred(self, now: float, due: float) -> None:
        if self._importer.deferring:
            self._deferred.append((now, self._importer.deferring))
            self._importer.deferring = []
        while self._deferred and self._deferred[0][0] <= due:
            self._importer.write_deferred(self._deferred[0][1])
            self._deferred.popleft()

    def close(self) -> None:
        self._write_deferred(0, due=math.inf)
        if self._complete_until:
            self._beat(final=True)
        for tail in self._tails:
            tail.close()

    def _store_error_logs(self, now: float) -> None:
        for tail in self._tails:
            if not tail.formats:
                for file in tail.files:
                    file.read(now)
        formats = [format for tail in self._tails for format in tail.formats]
        self._importer.has_error_log = nginx_error.FORMAT in formats
        # A remote destination takes nothing back, so there a log that is still empty is taken for the access log.
        awaits_a_log = bool(self._importer.destination.name) and not all(tail.formats for tail in self._tails)
        self._importer.access_log_follows = awaits_a_log or any(format.is_nginx_access_log for format in formats)
        for tail in self._tails:
            if tail.formats == {nginx_error.FORMAT}:
                tail.catch_up(now)
                for file in tail.files:
                    file.store()
                    file.at_end = False
                    while not file.at_end:
                        file.read(now)
                        file.store()

    def _new_job(self, path: Path, origin: Origin) -> LogImport:
        job = LogImport(self._importer, self._importer.reader(path))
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
