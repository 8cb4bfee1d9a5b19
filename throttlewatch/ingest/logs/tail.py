"""The files that have, or had, a followed log's name."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from throttlewatch.events import Origin
from throttlewatch.ingest.logs.entries import EmptyLog, LogError
from throttlewatch.ingest.logs.files import (
    BLOCK_BYTES,
    LineSplitter,
    blocks_of_lines,
    open_log,
    read_errors,
)
from throttlewatch.ingest.logs.formats.base import Format
from throttlewatch.ingest.logs.log_import import PIECE_RECORDS, LogImport
from throttlewatch.ingest.logs.wrapping import COMPRESSED_SUFFIXES, DECOMPRESSORS

LINGER_SECONDS = 120
"""How long a renamed file is still read after it last grew, since old workers may go on writing to it."""

_BEGAN_EMPTY = b"began empty"
_COMPARED_BYTES = 1024


class OpenFile:
    def __init__(self, path: Path, job: LogImport, now: float) -> None:
        self.job, self.grew_at = job, now
        self.at_end = False
        self.file = path.open("rb", buffering=0)
        self._splitter = LineSplitter()
        self._last_bytes = b""

    def read(self, now: float) -> None:
        """Read to the end, or until there is enough to store. An unfinished line waits for its end."""
        self.at_end = False
        with read_errors(self.job.reader.path):
            while (data := self.file.read(BLOCK_BYTES)) and not self.truncated(before=len(data)):
                if not self._last_bytes and data.startswith(tuple(DECOMPRESSORS)):
                    raise LogError(f"{self.job.reader.name} is compressed, so it cannot be followed")
                self._last_bytes, self.grew_at = (self._last_bytes + data)[-_COMPARED_BYTES:], now
                if self.job.read(self._splitter.feed(data)):
                    return
            self.file.seek(-len(data), os.SEEK_CUR)
        self.at_end = self.job.caught_up = True
        self.job.reader.times.reached = now

    def store(self) -> None:
        self.job.store()
        if self.job.caught_up:
            self.job.origin = "live"

    def truncated(self, before: int = 0) -> bool:
        """Whether the bytes read last are gone, which also shows when the file has regrown since."""
        size = len(self._last_bytes)
        return os.pread(self.file.fileno(), size, self.file.tell() - before - size) != self._last_bytes

    def is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(path.stat(), os.fstat(self.file.fileno()))
        except FileNotFoundError:
            return False

    def read_last_line(self) -> None:
        self.job.read(self._splitter.finish())


def _rotated_names(log: Path) -> re.Pattern[str]:
    """As logrotate, Docker and the kubelet name a copy, and as Caddy and Traefik do, with the time before `.log`."""
    stem, suffix = re.escape(log.stem), re.escape(log.suffix)
    stamp = r"(?:-\d{8}[\d-]*|-\d{4}-\d\d-\d\d[\d.T-]*(?:-[a-z]+)?)"
    compressed = "|".join(map(re.escape, COMPRESSED_SUFFIXES))
    return re.compile(rf"{stem}(?:{suffix}[.-]\d[\d._T-]*|{stamp}{suffix})(?:{compressed})?")


class Tail:
    """`on_end` is told of each file that is finished with, and of the error, if any, that cut it short.

    The file `note` dates from when the log was first followed. A restart needs it if no line has been stored since.
    """

    def __init__(
        self,
        path: Path,
        note: Path,
        new_job: Callable[[Path, Origin], LogImport],
        on_end: Callable[[LogImport, LogError | None], object],
        now: float,
    ) -> None:
        self._path, self._new_job, self._on_end = path, new_job, on_end
        with read_errors(path):
            if path.exists() and not path.is_file():
                raise LogError(f"{path} is not a regular file, so it cannot be followed")
            self._current: OpenFile | None = OpenFile(path, new_job(path, "import"), now)
            empty = not path.stat().st_size
        try:
            if not note.exists():
                note.write_bytes(_BEGAN_EMPTY if empty else b"")
            self._followed_since_ns, self._began_empty = note.stat().st_mtime_ns, note.read_bytes() == _BEGAN_EMPTY
        except OSError as error:
            raise LogError(f"cannot write {note}: {error.strerror}") from None
        self._renamed: list[OpenFile] = []
        self._formats: set[Format] = set()
        self._lost_track = True
        self._renamed_at_ns: int | None = None

    @property
    def files(self) -> list[OpenFile]:
        return [*self._renamed, *([self._current] if self._current else [])]

    @property
    def formats(self) -> set[Format]:
        """Those of the last files that had a readable line."""
        readers = [file.job.reader for file in self.files if file.job.reader.format]
        if readers:
            self._formats = {each for reader in readers for each in (reader.format, *reader.formats.values()) if each}
        return self._formats

    def look(self, now: float) -> None:
        """Notice a rotation, and let go of renamed files that have stopped growing."""
        for file in [file for file in self._renamed if file.at_end and now - file.grew_at > LINGER_SECONDS]:
            if file.file.tell() >= os.fstat(file.file.fileno()).st_size:
                file.read_last_line()
                file.job.store(ended=True)
                self._renamed.remove(file)
                self._end(file)
        if current := self._current:
            if current.truncated():
                current.job.store(ended=True)
                self._current, self._lost_track = None, True
                self._end(current)
            elif not current.is_at(self._path):
                current.grew_at = now
                self._renamed.append(current)
                self._current = None
                self._renamed_at_ns = self._renamed_at_ns or os.fstat(current.file.fileno()).st_mtime_ns
        if not self._current:
            # For a moment after a rotation the file may be missing, or not yet have its owner and mode.
            with read_errors(self._path), suppress(FileNotFoundError, PermissionError):
                self._current = OpenFile(self._path, self._new_job(self._path, "live"), now)

    def catch_up(self, now: float) -> None:
        """Read what went into rotated copies unseen: while the follower was down or stalled, or before a truncation."""
        if not self._lost_track and self._renamed_at_ns is None:
            return
        copies = self._copies()
        origin: Origin = "live"
        if self._lost_track:
            probes = ((at, self._probe(copies[at][1])) for at in reversed(range(len(copies))))
            newest_known, probe = next(((at, job) for at, job in probes if job), (0, None))
            if probe:
                copies, origin = copies[newest_known:], probe.origin
            else:
                copies = [copy for copy in copies if copy[0] > self._followed_since_ns]
                origin = "live" if self._began_empty else "import"
        else:
            copies = [copy for copy in copies if copy[0] >= (self._renamed_at_ns or 0)]
        for modified_ns, path in copies:
            job = self._new_job(path, origin)
            try:
                if path.suffix not in COMPRESSED_SUFFIXES and now - modified_ns / 1e9 < LINGER_SECONDS:
                    with read_errors(path):
                        self._renamed.append(OpenFile(path, job, now))
                else:
                    with open_log(path) as stream:
                        job.run(stream)
                    self._on_end(job, None)
            except LogError as error:
                self._on_end(job, None if isinstance(error, EmptyLog) else error)
        if origin == "live" and self._current:
            self._current.job.origin = "live"
        self._lost_track, self._renamed_at_ns = False, None

    def close(self) -> None:
        for file in self.files:
            self._end(file)

    def _end(self, file: OpenFile) -> None:
        file.file.close()
        self._on_end(file.job, None)

    def _copies(self) -> list[tuple[int, Path]]:
        """Rotated copies that are not open, with the times of their last lines, the oldest first."""
        found = []
        # Kubernetes gives a container's log as a link, and rotates it where the link leads.
        for log in {self._path.parent.resolve() / self._path.name, self._path.resolve()}:
            names = _rotated_names(log)
            with suppress(PermissionError, FileNotFoundError):
                for path in log.parent.iterdir():
                    if names.fullmatch(path.name) and not any(file.is_at(path) for file in self.files):
                        with suppress(FileNotFoundError):
                            found.append((path.stat().st_mtime_ns, path))
        # Of two with the same time, the higher number is the older.
        return sorted(sorted(found, key=lambda copy: copy[1], reverse=True), key=lambda copy: copy[0])

    def _probe(self, path: Path) -> LogImport | None:
        """An import that has passed the start of a copy, if that was imported before."""
        job = self._new_job(path, "import")
        with suppress(LogError), open_log(path) as stream:
            for lines in blocks_of_lines(stream, path):
                if job.read(lines) and job.is_known():
                    return job
                if job.reader.records > 2 * PIECE_RECORDS:
                    return None
            return job if job.is_known() else None
        return None
