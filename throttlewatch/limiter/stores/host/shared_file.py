"""Hash maps in a file that several processes map into memory.

No step here lets go of the GIL while the file is locked. The bindings of LMDB and SQLite do so at every call, and a
worker with busy threads then keeps all the others waiting while it queues to get the GIL back.

A process may be killed between any two steps. The kernel frees its lock, and every change becomes visible by the write
of one word, so the worst that it leaves is an unused block.
"""

import errno
import mmap
import os
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from zlib import crc32

from throttlewatch.limiter.stores.host.locks import FileLock, RobustMutex

DIGEST_BYTES = 16

# Places and sizes count words of four bytes. The header has these, the free blocks by size, a mutex and a salt.
_SIZE, _FIRST_UNUSED, ROOT, _HAS_MUTEX, _FREE_LISTS = range(5)
_MUTEX_OFFSET_BYTES = 1024
_HEADER_WORDS = 1024
_SALT_BYTES = 16
_GROWTH_WORDS = 2**16
_MOST_WORDS = 2**32 - 1

# A record is the place of the next in its chain, its value's length in bytes, its key's digest, and its value.
_RECORD_BYTES = 8 + DIGEST_BYTES

HAS_ROBUST_MUTEX = sys.platform == "linux"


class SharedFile:
    """Blocks whose sizes are powers of two. Use it between `lock` and `unlock`, and from one thread at a time."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._close_descriptor = weakref.finalize(self, os.close, self._descriptor)
        self._close_descriptor.atexit = False
        opening = FileLock(self._descriptor)
        opening.wait(opening.try_acquire())
        try:
            if not os.fstat(self._descriptor).st_size:
                os.pwrite(self._descriptor, os.urandom(_SALT_BYTES).rjust(4 * _HEADER_WORDS, b"\0"), 0)
            self._map()
            self.salt = self.bytes[4 * _HEADER_WORDS - _SALT_BYTES : 4 * _HEADER_WORDS]
            self._lock = self._open_mutex() if HAS_ROBUST_MUTEX else opening
            self.unlock = self._lock.release
        finally:
            opening.release()

    def _open_mutex(self) -> RobustMutex:
        mutex = RobustMutex(self._descriptor, _MUTEX_OFFSET_BYTES)
        if not self.words[_HAS_MUTEX]:
            mutex.initialise()
            self.words[_HAS_MUTEX] = True
        return mutex

    def lock(self) -> None:
        if outcome := self._lock.try_acquire():
            self._lock.wait(outcome)
        if self.words[_SIZE] > len(self.words):
            self._map()

    def close(self) -> None:
        self._close_descriptor()
        self.words.release()
        self.bytes.close()

    def _map(self) -> None:
        self.bytes = mmap.mmap(self._descriptor, 0)
        self.words = memoryview(self.bytes).cast("I")

    def allocate(self, size_bytes: int) -> int:
        """Raises `OSError` if there is no room. It may replace `words` and `bytes`."""
        words, power = self.words, (size_bytes - 1).bit_length()
        if place := words[_FREE_LISTS + power]:
            words[_FREE_LISTS + power] = words[place]
            return place
        place = words[_FIRST_UNUSED] or _HEADER_WORDS
        end = place + 2**power // 4
        while self.words[_SIZE] < end:
            self._grow()
        self.words[_FIRST_UNUSED] = end
        return place

    def free(self, place: int, size_bytes: int) -> None:
        words, free_list = self.words, _FREE_LISTS + (size_bytes - 1).bit_length()
        words[place] = words[free_list]
        words[free_list] = place

    def _grow(self) -> None:
        """Written zeros fail here on a full file system. A hole would kill the process at its first use."""
        size = self.words[_SIZE] or _HEADER_WORDS
        if size + _GROWTH_WORDS > _MOST_WORDS:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        self.words[_SIZE] = size + os.pwrite(self._descriptor, bytes(4 * _GROWTH_WORDS), 4 * size) // 4
        self._map()


class SharedMap:
    """Bytes by digest, in chains that hang from `buckets` words of a locked file, the first of them at `place`."""

    def __init__(self, file: SharedFile, place: int, buckets: int) -> None:
        self._file, self._place, self.buckets = file, place, buckets
        self._found_digest: bytes | None = None
        self._found_link = 0

    def get(self, digest: bytes) -> bytes | None:
        """A `put` or `delete` of the same digest must follow this under one hold of the lock."""
        words, data = self._file.words, self._file.bytes
        link, self._found_digest = self._place + crc32(digest) % self.buckets, digest
        while record := words[link]:
            start = 4 * record + _RECORD_BYTES
            if data[start - DIGEST_BYTES : start] == digest:
                self._found_link = link
                return data[start : start + words[record + 1]]
            link = record
        self._found_link = link
        return None

    def put(self, digest: bytes, value: bytes) -> bool:
        """Returns whether the digest is new. On `OSError` nothing has changed."""
        if digest is not self._found_digest:
            self.get(digest)
        file, link, size = self._file, self._found_link, _RECORD_BYTES + len(value)
        new = file.allocate(size)
        words = file.words
        old = words[link]
        file.bytes[4 * new + 8 : 4 * new + size] = digest + value
        words[new], words[new + 1] = old and words[old], len(value)
        words[link] = new
        if old:
            file.free(old, _RECORD_BYTES + words[old + 1])
        return not old

    def delete(self, digest: bytes) -> None:
        if digest is not self._found_digest:
            self.get(digest)
        words, link, self._found_digest = self._file.words, self._found_link, None
        if old := words[link]:
            words[link] = words[old]
            self._file.free(old, _RECORD_BYTES + words[old + 1])

    def digests_in(self, bucket: int) -> Iterator[bytes]:
        record = self._place + bucket
        while record := self._file.words[record]:
            yield self._file.bytes[4 * record + 8 : 4 * record + _RECORD_BYTES]

    def place_of_value(self) -> int:
        """Where the value that was last got or put begins. It stays there until it is put again."""
        return self._file.words[self._found_link] + _RECORD_BYTES // 4
