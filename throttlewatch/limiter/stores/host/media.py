"""Two ways to lock, read and write a file that processes share. The kernel frees either lock when its holder dies.

No call here lets go of the GIL, as Python's own and the bindings of LMDB and SQLite do. A worker with busy threads
would then keep all the others waiting for its lock while it queued to get the GIL back.
"""

import ctypes
import errno
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from fcntl import LOCK_EX, LOCK_NB, LOCK_UN
from functools import partial
from typing import Any, cast

MAGIC = int.from_bytes(b"Tw03")
"""A file's first word. A mapped file then has its number of words and its mutex, within 256 bytes."""
OVERWRITABLE_BYTES = 2048

_libc, _libc_with_errno = ctypes.PyDLL(None), ctypes.PyDLL(None, use_errno=True)
_lseek, _mmap, _pread = (getattr(_libc, f"{name}64", getattr(_libc, name)) for name in ("lseek", "mmap", "pread"))
_pwrite = getattr(_libc_with_errno, "pwrite64", _libc_with_errno.pwrite)
_lseek.restype, _mmap.restype = ctypes.c_int64, ctypes.c_ssize_t
yield_processor = _libc.sched_yield
_long = ctypes.c_int64.from_param
_JOURNAL_START, _JOURNAL_SIZE, _JOURNAL = 254, 255, 1024
"""Two words that say where a write is under way, and the byte at which its copy lies."""
_PROCESS_SHARED = _ROBUST = 1  # As Linux numbers them.


class DamagedFile(Exception):
    """It cannot be repaired, and must be replaced."""


class _Content:
    """A file's bytes by slice, and its words of four bytes by number, as a mapping gives them."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._buffer = descriptor, ctypes.create_string_buffer(4096)
        self._word = (ctypes.c_uint32 * 1)()

    def __getitem__(self, place: slice | int) -> Any:
        if type(place) is int:
            if _pread(self._descriptor, self._word, 4, _long(4 * place)) != 4:
                raise DamagedFile
            return self._word[0]
        start, size = place.start, place.stop - place.start  # type: ignore[union-attr]
        buffer = self._buffer if size <= 4096 else ctypes.create_string_buffer(size)
        size = _pread(self._descriptor, buffer, size, _long(start))
        return buffer[:size] if size > 0 else b""

    def __setitem__(self, place: slice | int, value: Any) -> None:
        start, content = (place.start, value) if type(place) is slice else (4 * place, value.to_bytes(4, sys.byteorder))
        self.write(start, content)

    def write(self, start: int, content: bytes) -> None:
        if (written := _pwrite(self._descriptor, content, len(content), _long(start))) != len(content):
            code = ctypes.get_errno() if written < 0 else errno.ENOSPC
            raise OSError(code, os.strerror(code))


class PlainFile:
    """Each step is a system call, which is safe on any file system.

    While it is locked, slices of `reading` and `writing` are its bytes, and `words` its words.
    """

    unlock: Callable[[], object]
    """It does nothing without the lock. It is no Python function, so no signal handler runs before it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._content = descriptor, _Content(descriptor)
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.reading = self.writing = self.words = cast(Any, self._content)
        self.read_bytes = 1024
        """So many cost no more to read than one."""
        self.size: Callable[[], int] = partial(_lseek, descriptor, _long(0), os.SEEK_END)
        self._try_lock: Callable[[], int] = partial(_libc.flock, descriptor, LOCK_EX | LOCK_NB)
        self.unlock = partial(_libc.flock, descriptor, LOCK_UN)

    def initialise(self) -> None:
        self._content[0] = MAGIC

    def try_lock(self) -> bool:
        """It may raise `DamagedFile`."""
        return not self._try_lock()

    def extend(self, at: int, content: bytes) -> None:
        """Raises `OSError` on a full file system. Under a mapping, a hole would kill the process at its first use."""
        self._content.write(at, content)

    def overwrite(self, start: int, content: bytes) -> None:
        """All or nothing, for up to `OVERWRITABLE_BYTES` within a page."""
        self._content.write(start, content)


class MappedFile(PlainFile):
    """In memory, with a robust mutex, which Linux alone has.

    Touching a part that has been truncated would kill the process, so `try_lock` first asks for the file's size.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self._size, self._word_count, self.read_bytes = 0, 0, 128
        self._mapping: Any = b""
        self._mutex = self._map(8, 256)  # A mapping of its own, since the kernel knows a held mutex by its address.
        self._try_lock = partial(_libc.pthread_mutex_trylock, mutex := ctypes.byref(self._mutex))
        self.unlock = partial(_libc.pthread_mutex_unlock, mutex)

    def initialise(self) -> None:
        attributes = ctypes.create_string_buffer(128)
        code = (
            _libc.pthread_mutexattr_init(attributes)
            or _libc.pthread_mutexattr_setpshared(attributes, _PROCESS_SHARED)
            or _libc.pthread_mutexattr_setrobust(attributes, _ROBUST)
            or _libc.pthread_mutex_init(self._mutex, attributes)
        )
        if code:
            raise OSError(code, os.strerror(code))
        super().initialise()

    def try_lock(self) -> bool:
        size, try_lock = self.size, self._try_lock
        if size() != self._size:
            self.follow()
        try:
            if outcome := try_lock() if self.words[0] == MAGIC else errno.EINVAL:
                if outcome == errno.EBUSY:
                    return False
                if outcome != errno.EOWNERDEAD:
                    self.unlock = int
                    raise DamagedFile
                self._finish_write()
                _libc.pthread_mutex_consistent(self._mutex)
        except BaseException:  # A dead holder's mutex that is unlocked without this can never be locked again.
            _libc.pthread_mutex_consistent(self._mutex)
            raise
        if self.words[1] > self._word_count:  # Another worker has extended it since.
            self.follow()
        return True

    def extend(self, at: int, content: bytes) -> None:
        super().extend(at, content)
        self.follow()
        self.words[1] = self._word_count

    def overwrite(self, start: int, content: bytes) -> None:
        """A process can be killed within one copy, so it first leaves another for the next holder of the lock."""
        words, writing, size = self.words, self.writing, len(content)
        writing[_JOURNAL : _JOURNAL + size] = content
        words[_JOURNAL_START] = start >> 2
        words[_JOURNAL_SIZE] = size
        writing[start : start + size] = content
        words[_JOURNAL_SIZE] = 0

    def _finish_write(self) -> None:
        self.follow()
        start, size = 4 * self.words[_JOURNAL_START], self.words[_JOURNAL_SIZE]
        if size <= OVERWRITABLE_BYTES and 4096 <= start <= self._size - size:
            self.writing[start : start + size] = self.reading[_JOURNAL : _JOURNAL + size]
        self.words[_JOURNAL_SIZE] = 0

    def follow(self) -> None:
        if (size := self.size()) < 256:
            self.unlock = int
        if size < max(self._size, 256):
            raise DamagedFile
        if size > len(self._mapping):  # With room to grow, since each page of a new mapping costs a fault.
            self._mapping = self._map(0, 4 * size)
        view = memoryview(self._mapping).cast("B")[: size - size % 4]
        self.reading, self.writing, self.words = (ctypes.c_char * len(view)).from_buffer(view), view, view.cast("I")
        self._size, self._word_count = size, size // 4

    def _map(self, start: int, end: int) -> Any:
        """Python's `mmap` would take another descriptor each time."""
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if (address := _mmap(None, _long(end), access, mmap.MAP_SHARED, self.descriptor, _long(0))) == -1:
            raise OSError(errno.ENOMEM, "it cannot be mapped into memory")
        mapping = (ctypes.c_char * (end - start)).from_address(address + start)
        weakref.finalize(mapping, _libc.munmap, ctypes.c_void_p(address), _long(end)).atexit = False
        return mapping
