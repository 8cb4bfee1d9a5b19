"""Locks between processes, which the kernel frees when their holder dies. They are called without dropping the GIL."""

import ctypes
import errno
import mmap
import os
from collections.abc import Callable
from fcntl import LOCK_EX, LOCK_NB, LOCK_UN
from functools import partial
from time import sleep

MUTEX_BYTES = 128
"""More than any C library's mutex takes."""

_libc = ctypes.PyDLL(None, use_errno=True)
_TRIES_BEFORE_SLEEP = 16  # About as long as a decision takes.
_PROCESS_SHARED = _ROBUST = 1  # As Linux numbers them.


class Lock:
    """`try_acquire` returns 0 on success. Pass anything else to `wait`, which returns with the lock held."""

    try_acquire: Callable[[], int]
    release: Callable[[], object]

    def wait(self, outcome: int) -> None:
        """It polls, since a thread that woke with the lock would hold it until its turn for the GIL came."""
        tries = 0
        while outcome and self._is_busy(outcome):
            if (tries := tries + 1) > _TRIES_BEFORE_SLEEP:
                sleep(min(0.00001 * (tries - _TRIES_BEFORE_SLEEP), 0.001))
            outcome = self.try_acquire()

    def _is_busy(self, outcome: int) -> bool:
        raise NotImplementedError


class FileLock(Lock):
    def __init__(self, descriptor: int) -> None:
        self.try_acquire = partial(_libc.flock, descriptor, LOCK_EX | LOCK_NB)
        self.release = partial(_libc.flock, descriptor, LOCK_UN)

    def _is_busy(self, outcome: int) -> bool:
        if (code := ctypes.get_errno()) != errno.EWOULDBLOCK:
            raise OSError(code, os.strerror(code))
        return True


class RobustMutex(Lock):
    """Linux alone has it. Unlike a file lock, it takes no system call."""

    def __init__(self, descriptor: int, offset: int) -> None:
        # A mapping of its own, since the kernel knows a held mutex by its address.
        self._mutex = (ctypes.c_char * MUTEX_BYTES).from_buffer(mmap.mmap(descriptor, offset + MUTEX_BYTES), offset)
        self.try_acquire = partial(_libc.pthread_mutex_trylock, self._mutex)
        self.release = partial(_libc.pthread_mutex_unlock, self._mutex)

    def initialise(self) -> None:
        attributes = ctypes.create_string_buffer(MUTEX_BYTES)
        code = (
            _libc.pthread_mutexattr_init(attributes)
            or _libc.pthread_mutexattr_setpshared(attributes, _PROCESS_SHARED)
            or _libc.pthread_mutexattr_setrobust(attributes, _ROBUST)
            or _libc.pthread_mutex_init(self._mutex, attributes)
        )
        if code:
            raise OSError(code, os.strerror(code))

    def _is_busy(self, outcome: int) -> bool:
        if outcome == errno.EOWNERDEAD:  # It is ours now, and what it guards is whole at every step.
            _libc.pthread_mutex_consistent(self._mutex)
        elif outcome != errno.EBUSY:
            raise OSError(outcome, os.strerror(outcome))
        return outcome == errno.EBUSY
