"""The bounded queue on disk that every event passes through, shared by all processes with the same destination.

A segment is two files of zstd frames, `<writer>-<number>.a.zst` with rejections and attempts, and `.b.zst` with the
rest, so that the first can be dropped alone. Whoever appends to a file, sends it or drops it holds its lock. Any
process may send any file, but only a writer's oldest, which keeps each source in order and needs no hand-over when
a process dies. What the directory refuses goes to a fallback directory, which the next process also looks in; what
all refuse waits in memory, behind the files.

What is first in line may have arrived unacknowledged. It is never dropped, or it could be both stored and counted.
"""

import logging
import os
import secrets
import stat
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import zstandard

from throttlewatch.events.delivery.file_claims import claim, remove

log = logging.getLogger("throttlewatch.limiter.delivery")

REJECTIONS_SUFFIX, OTHERS_SUFFIX = ".a.zst", ".b.zst"
MEMORY_BYTES = 16 * 2**20
FALLBACK_BYTES = 32 * 2**20  # Such a directory may be in memory, and small.
_SEGMENT_BYTES = 512 * 1024  # Under the megabyte to which proxies often limit a body.
_SEGMENT_PLAIN_BYTES = 4 * 2**20
_OVERDRAFT_BYTES = 2**20  # For heartbeats, which report the drops.


@dataclass(frozen=True)
class SpooledBatch:
    """Event lines of one source."""

    compressed: bytes

    @cached_property
    def lines(self) -> bytes:
        return zstandard.ZstdDecompressor().stream_reader(self.compressed, read_across_frames=True).readall()

    @classmethod
    def salvage(cls, content: bytes) -> "SpooledBatch":
        """The whole frames at the start of a file that a crash may have cut off."""
        rest, decompressor = content, zstandard.ZstdDecompressor()
        with suppress(zstandard.ZstdError):
            while rest:
                frame = decompressor.decompressobj()
                frame.decompress(rest)
                if not frame.eof:
                    break
                rest = frame.unused_data
        if rest:
            log.warning("skipping %d damaged bytes at the end of a spool file", len(rest))
        return cls(content[: len(content) - len(rest)])


@dataclass(frozen=True, eq=False)
class _SpoolFrame:
    suffix: str
    source: str
    compressed: bytes
    plain_bytes: int


class Spool:
    """One thread may `add` while another calls `deliver_next`. Neither waits for the other's destination."""

    def __init__(self, directory: Path, max_bytes: int, fallbacks: Sequence[Path] = ()) -> None:
        self.dropped_rejections = self.dropped_attempts = self.dropped_snapshots = 0
        self._directory, self._max_bytes = directory, max_bytes
        self._fallbacks, self._in_use = fallbacks, directory
        self._undeletable: set[str] = set()
        self._writer = secrets.token_hex(8)
        self._compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
        self._lock = threading.Lock()
        self._in_memory: deque[_SpoolFrame] = deque()
        self._memory_bytes = 0
        self._waiting_in = ""
        self._segment, self._segment_source, self._segment_plain_bytes = 0, "", 0
        self._room = 0

    def add(self, suffix: str, source: str, lines: bytes, *, past_bound: bool = False) -> None:
        """Queue lines, or count them as dropped. Never raises for want of a disk."""
        with self._lock:
            frame = _SpoolFrame(suffix, source, self._compressor.compress(lines), len(lines))
            fits = self._room > -_OVERDRAFT_BYTES if past_bound else self._make_room(suffix, len(frame.compressed))
            if fits:
                self._in_memory.append(frame)
                self._memory_bytes += len(frame.compressed)
                self._move_to_disk()
            else:
                self._count_dropped(lines)
            if not past_bound:
                self._bound_memory()

    def reserve(self, size: int) -> None:
        """Do now whatever dropping it takes to `add` this much `past_bound`."""
        with self._lock:
            self._make_room(OTHERS_SUFFIX, size)
            self._bound_memory()

    def deliver_next(self, deliver: Callable[[SpooledBatch], None], *, own: bool) -> bool:
        """Pass on the oldest batch of this process, or else of another. It is removed unless `deliver` raises."""
        with self._lock:
            names = self._files()
            is_due = own and self._in_memory and not any(name.startswith(self._writer) for name in names)
            frame = self._in_memory[0] if is_due else None
        if frame:
            return self._deliver_from_memory(frame, deliver)
        for writer, name in _oldest_by_writer(list(names)).items():
            if (writer == self._writer) == own and self._deliver_file(names[name], deliver, own):
                return True
        return False

    def holds_own(self) -> bool:
        with self._lock:
            return bool(self._in_memory) or any(name.startswith(self._writer) for name in self._files())

    def sync(self) -> bool:
        """Make this process's batches outlast a power cut. False if some are only in memory."""
        with self._lock:
            self._move_to_disk()
            own = [path for name, path in self._files().items() if name.startswith(self._writer)]
            directories = {path.parent for path in own} if hasattr(os, "O_DIRECTORY") else set()
            for path in (*own, *directories):
                with suppress(FileNotFoundError):
                    descriptor = os.open(path, os.O_RDONLY if path in directories else os.O_RDWR)
                    try:
                        os.fsync(descriptor)
                    finally:
                        os.close(descriptor)
            return not self._in_memory

    def in_memory(self) -> bytes:
        """The lines that would end with this process."""
        with self._lock:
            return SpooledBatch(b"".join(frame.compressed for frame in self._in_memory)).lines

    def _deliver_from_memory(self, frame: _SpoolFrame, deliver: Callable[[SpooledBatch], None]) -> bool:
        deliver(SpooledBatch(frame.compressed))
        with self._lock:
            if frame in self._in_memory:  # Otherwise the disk has taken it meanwhile, and it is sent twice.
                self._forget(frame)
        return True

    def _deliver_file(self, path: Path, deliver: Callable[[SpooledBatch], None], own: bool) -> bool:
        with claim(path, "rb") as file:
            if not file:
                return False
            if (
                path.name.endswith(OTHERS_SUFFIX)
                and path.name.replace(OTHERS_SUFFIX, REJECTIONS_SUFFIX) in self._files()
            ):
                return True  # Rejections came after the listing, and go first.
            batch = SpooledBatch(file.readall()) if own else SpooledBatch.salvage(file.readall())
            if batch.compressed:
                deliver(batch)
            try:
                remove(file)
            except OSError:  # The disk has become read-only. Sending this for ever would hold up all the rest.
                with self._lock:
                    self._undeletable.add(path.name)
                    self._segment_source = ""
            return True

    def _move_to_disk(self) -> None:
        cause = ""
        for directory in (self._directory, *self._fallbacks):
            try:
                while self._in_memory:
                    self._append(self._in_memory[0], directory)
                    self._forget(self._in_memory[0])
                break
            except OSError as error:
                cause = cause or error.strerror or str(error)
        place = "memory" if self._in_memory else str(self._in_use) if cause else ""
        if place and place != self._waiting_in:
            log.warning(
                "cannot write to the spool %s (%s), so events wait in %s; THROTTLEWATCH_SPOOL_DIR moves it",
                self._directory,
                cause,
                place,
            )
        self._waiting_in = place

    def _append(self, frame: _SpoolFrame, directory: Path) -> None:
        if directory in self._fallbacks:
            directory.mkdir(mode=0o700, exist_ok=True)
            if not is_private(directory):
                raise PermissionError(f"{directory} is another user's")
        elif not directory.is_dir():
            directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            directory.mkdir(mode=0o700, exist_ok=True)
        room = max(0, min(_SEGMENT_BYTES, self._max_bytes // 16) - len(frame.compressed))
        reusable = frame.source == self._segment_source and self._segment_plain_bytes < _SEGMENT_PLAIN_BYTES
        segment = self._segment + (not reusable or directory != self._in_use)
        while True:
            with claim(directory / f"{self._writer}-{segment:012}{frame.suffix}", "ab") as file:
                if file and (size := file.seek(0, os.SEEK_END)) <= room:
                    try:
                        rest = memoryview(frame.compressed)
                        while rest:
                            rest = rest[file.write(rest) :]
                    except OSError:
                        file.truncate(size) if size else remove(file)
                        raise
                    if segment != self._segment:
                        self._segment, self._segment_source, self._segment_plain_bytes = segment, frame.source, 0
                    self._segment_plain_bytes += frame.plain_bytes
                    self._in_use = directory
                    return
            segment += 1

    def _make_room(self, suffix: str, size: int) -> bool:
        """New rejections displace nothing. The rest displace the newest rejections, and then the oldest of the rest."""
        if size > self._room:
            sizes, files = {}, self._files()
            for name, path in files.items():
                with suppress(FileNotFoundError):
                    status = path.stat()
                    sizes[name] = (status.st_mtime_ns, status.st_size)
            free = self._max_bytes - sum(size for _, size in sizes.values())
            if self._in_use != self._directory:
                sizes = {name: each for name, each in sizes.items() if files[name].parent == self._in_use}
                free = min(free, FALLBACK_BYTES - sum(size for _, size in sizes.values()))
            if suffix == OTHERS_SUFFIX and free < size:
                unsent = _behind_the_oldest_segments(list(sizes))
                by_age = sorted(unsent, key=lambda name: (sizes[name][0], name))
                rejections = [name for name in reversed(by_age) if name.endswith(REJECTIONS_SUFFIX)]
                for name in rejections + [name for name in by_age if name.endswith(OTHERS_SUFFIX)]:
                    if free < size and self._drop_file(files[name]):
                        free += sizes[name][1]
            # Other processes write here too, so look again well before the free space is used up.
            self._room = min(free, size + self._max_bytes // 256)
        if size > self._room:
            return False
        self._room -= size
        return True

    def _drop_file(self, path: Path) -> bool:
        with suppress(OSError), claim(path, "rb") as file:
            if file:
                lines = SpooledBatch.salvage(file.readall()).lines
                remove(file)
                self._count_dropped(lines)
                return True
        return False

    def _bound_memory(self) -> None:
        while self._memory_bytes > min(MEMORY_BYTES, self._max_bytes) and len(self._in_memory) > 1:
            first, second = self._in_memory[0], self._in_memory[1]
            newest_rejections = (each for each in reversed(self._in_memory) if each.suffix == REJECTIONS_SUFFIX)
            frame = next((each for each in newest_rejections if each is not first), second)
            self._forget(frame)
            self._count_dropped(SpooledBatch(frame.compressed).lines)

    def _forget(self, frame: _SpoolFrame) -> None:
        self._in_memory.remove(frame)
        self._memory_bytes -= len(frame.compressed)

    def _count_dropped(self, lines: bytes) -> None:
        if not self.dropped_rejections + self.dropped_attempts + self.dropped_snapshots:
            log.error("the spool %s is full: dropping events, rejections first", self._directory)
        self.dropped_rejections += count_events(lines, "rejection")
        self.dropped_attempts += count_events(lines, "attempt")
        self.dropped_snapshots += count_events(lines, "snapshot") + count_events(lines, "usage")

    def _files(self) -> dict[str, Path]:
        """By name, in order."""
        found: dict[str, Path] = {}
        for directory in (self._directory, *filter(is_private, self._fallbacks)):
            with suppress(OSError), os.scandir(directory) as entries:
                names = (entry.name for entry in entries if entry.name.endswith((REJECTIONS_SUFFIX, OTHERS_SUFFIX)))
                found |= {name: directory / name for name in names if name not in self._undeletable}
        return dict(sorted(found.items()))


def count_events(lines: bytes, kind: str) -> int:
    """Callers' text cannot match: inside a JSON string the quotes would be escaped, and no label is a number."""
    return lines.count(b'"type":"%s","v":1' % kind.encode())


def is_private(directory: Path) -> bool:
    """Anyone can make a directory in /tmp, and would then read our events or have us send theirs."""
    try:
        status = directory.lstat()
    except OSError:
        return False
    is_ours = not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o077)
    return stat.S_ISDIR(status.st_mode) and is_ours


def _oldest_by_writer(sorted_names: list[str]) -> dict[str, str]:
    return {name.partition("-")[0]: name for name in reversed(sorted_names)}


def _behind_the_oldest_segments(sorted_names: list[str]) -> list[str]:
    oldest = {name.partition(".")[0] for name in _oldest_by_writer(sorted_names).values()}
    return [name for name in sorted_names if name.partition(".")[0] not in oldest]
