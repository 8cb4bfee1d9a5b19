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

_libc, _libc_with_errno = ctypes.PyDLL(None), ctypes.PyDLL(None, use_errno=True)
_lseek, _mmap, _pread = (getattr(_libc, f"{name}64", getattr(_libc, name)) for name in ("lseek", "mmap", "pread"))
_pwrite = getattr(_libc_with_errno, "pwrite64", _libc_with_errno.pwrite)
_lseek.restype, _mmap.restype = ctypes.c_int64, ctypes.c_ssize_t
_long = ctypes.c_int64.from_param
_PROCESS_SHARED = _ROBUST = 1  # As Linux numbers them.


class DamagedFile(Exception):
    """It cannot be repaired, and must be replaced."""


class _Content:
    """A file's bytes by slice, and its words of four bytes by number, as a mapping gives them."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._buffer = descriptor, ctypes.create_string_buffer(4096)

    def __getitem__(self, place: slice | int) -> Any:
        start, size = (place.start, place.stop - place.start) if type(place) is slice else (4 * place, 4)
        buffer = self._buffer if size <= 4096 else ctypes.create_string_buffer(size)
        content: Any = buffer[: max(0, _pread(self._descriptor, buffer, size, _long(start)))]
        if type(place) is slice:
            return content
        if len(content) < 4:
            raise DamagedFile
        return int.from_bytes(content, sys.byteorder)

    def __setitem__(self, place: slice | int, value: Any) -> None:
        start, content = (place.start, value) if type(place) is slice else (4 * place, value.to_bytes(4, sys.byteorder))
        if (written := _pwrite(self._descriptor, content, len(content), _long(start))) != len(content):
            code = ctypes.get_errno() if written < 0 else errno.ENOSPC
            raise OSError(code, os.strerror(code))


class PlainFile:
    """Each step is a system call, which is safe on any file system.

    While it is locked, slices of `reading` and `writing` are its bytes, and `words` its words.
    """

    overwritable_bytes = 4096
    """A block of this size can be written in place, all or nothing."""
    unlock: Callable[[], object]
    """It does nothing without the lock. It is no Python function, so no signal handler runs before it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._content = descriptor, _Content(descriptor)
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.reading = self.writing = self.words = cast(Any, self._content)
        self.size: Callable[[], int] = partial(_lseek, descriptor, _long(0), os.SEEK_END)
        self.unlock = partial(_libc.flock, descriptor, LOCK_UN)

    def initialise(self) -> None:
        self._content[0] = MAGIC

    def try_lock(self) -> bool:
        """Raises `DamagedFile`."""
        if self.words[0] != MAGIC:
            raise DamagedFile
        return not _libc.flock(self.descriptor, LOCK_EX | LOCK_NB)

    def extend(self, at: int, content: bytes) -> None:
        """Raises `OSError` on a full file system. Under a mapping, a hole would kill the process at its first use."""
        self._content[at : at + len(content)] = content


class MappedFile(PlainFile):
    """In memory, with a robust mutex, which Linux alone has.

    Touching a part that has been truncated would kill the process, so `try_lock` first asks for the file's size.
    """

    overwritable_bytes = 0

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self._size = 0
        self._mutex = self._map(8, 256)  # A mapping of its own, since the kernel knows a held mutex by its address.
        self._try_lock = partial(_libc.pthread_mutex_trylock, self._mutex)
        self.unlock = partial(_libc.pthread_mutex_unlock, self._mutex)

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
        if self.size() != self._size:
            self.follow()
        try:
            if outcome := self._try_lock() if self.words[0] == MAGIC else errno.EINVAL:
                if outcome == errno.EBUSY:
                    return False
                if outcome != errno.EOWNERDEAD:
                    self.unlock = int
                    raise DamagedFile
                _libc.pthread_mutex_consistent(self._mutex)  # It is ours now, and what it guards is always whole.
        except BaseException:  # A dead holder's mutex that is unlocked without this can never be locked again.
            _libc.pthread_mutex_consistent(self._mutex)
            raise
        if self.words[1] > self._size >> 2:  # Another worker has extended it since.
            self.follow()
        return True

    def extend(self, at: int, content: bytes) -> None:
        super().extend(at, content)
        self.follow()
        self.words[1] = self._size >> 2

    def follow(self) -> None:
        if (size := self.size()) < 256:
            self.unlock = int
        if size < max(self._size, 256):
            raise DamagedFile
        mapping = self._map(0, size - size % 4)
        view = memoryview(mapping).cast("B")
        self.reading, self.writing, self.words, self._size = mapping, view, view.cast("I"), size

    def _map(self, start: int, end: int) -> Any:
        """Python's `mmap` would take another descriptor each time."""
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if (address := _mmap(None, _long(end), access, mmap.MAP_SHARED, self.descriptor, _long(0))) == -1:
            raise OSError(errno.ENOMEM, "it cannot be mapped into memory")
        mapping = (ctypes.c_char * (end - start)).from_address(address + start)
        weakref.finalize(mapping, _libc.munmap, ctypes.c_void_p(address), _long(end)).atexit = False
        return mapping
