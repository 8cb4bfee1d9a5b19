"""Chooses the one scheduler that works, among all that use a state database."""

import fcntl
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import inf
from typing import IO

from throttlewatch import ThrottlewatchError
from throttlewatch.state import StateUnavailable
from throttlewatch.state.database import PostgresState, SqliteState, StateDatabase, Transaction
from throttlewatch.state.tables import leases
from throttlewatch.times import SECOND_MS

LEASE_MS = 10 * SECOND_MS
_LEASE = "scheduler"


class LeadershipLost(ThrottlewatchError):
    """Another scheduler leads now. Nothing of the transaction is stored."""


class Term:
    """One unbroken spell of leading. What was read during a term is written through it, or not at all."""

    def __init__(self, state: StateDatabase, token: int | None = None) -> None:
        self.state, self.token = state, token
        self.ends_at_seconds = inf  # On the monotonic clock, and never after the lease expires.

    @property
    def is_current(self) -> bool:
        return time.monotonic() < self.ends_at_seconds

    @contextmanager
    def writing(self) -> Iterator[Transaction]:
        """A lease changes hands only in a writing transaction, so it cannot do so during this one."""
        with self.state.writing() as db:
            if self.token is not None and leases.token(db, _LEASE) != self.token:
                self.ends_at_seconds = -inf
                raise LeadershipLost("another scheduler has taken over")
            yield db


class Election(ABC):
    """One process's part in it. Thread-safe."""

    def __init__(self) -> None:
        self._term: Term | None = None
        self._changing = threading.Lock()

    @property
    def term(self) -> Term | None:
        """The term under way, if this process leads."""
        term = self._term
        return term if term and term.is_current else None

    def campaign(self) -> Term | None:
        """Lead if nobody does, or go on leading. Call it every second or so. Raises `StateUnavailable`."""
        with self._changing:
            self._term = self._campaign()
        return self.term

    def resign(self) -> None:
        with self._changing:
            if term := self._term:
                self._term, term.ends_at_seconds = None, -inf
                self._resign(term)

    @abstractmethod
    def has_scheduler(self) -> bool:
        """Whether what is written to the state will be read by a scheduler, in any process."""

    @abstractmethod
    def _campaign(self) -> Term | None: ...

    @abstractmethod
    def _resign(self, term: Term) -> None: ...


class _FileElection(Election):
    """SQLite is on one host, whose kernel ends a lock with its process and never before."""

    def __init__(self, state: SqliteState) -> None:
        super().__init__()
        self._state, self._path = state, state.path.with_suffix(".lock")
        self._held: IO[bytes] | None = None

    def has_scheduler(self) -> bool:
        if not self._path.exists():
            return False
        probe = self._lock(fcntl.LOCK_SH)
        if probe:
            probe.close()
        return not probe

    def _campaign(self) -> Term | None:
        if self._term:
            return self._term
        self._state.migrate()
        self._held = self._lock(fcntl.LOCK_EX)
        return Term(self._state) if self._held else None

    def _resign(self, term: Term) -> None:
        assert self._held
        fcntl.flock(self._held, fcntl.LOCK_UN)  # Closing is not enough: a fork may have copied the descriptor.
        self._held.close()

    def _lock(self, mode: int) -> IO[bytes] | None:
        try:
            file = self._path.open("ab")
        except OSError as error:
            raise StateUnavailable(f"cannot use {self._path}: {error.strerror}") from None
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        return file


class _LeaseElection(Election):
    def __init__(self, state: PostgresState) -> None:
        super().__init__()
        self._state = state

    def has_scheduler(self) -> bool:
        """Every scheduler reads this same database, so one that is restarting or taking over counts."""
        with self._state.reading() as db:
            return leases.token(db, _LEASE) is not None

    def _campaign(self) -> Term | None:
        asked_at_seconds = time.monotonic()
        term = self._term if self._term and self._renew(self._term, LEASE_MS) else self._acquire()
        if term:
            term.ends_at_seconds = asked_at_seconds + LEASE_MS / SECOND_MS
        return term

    def _acquire(self) -> Term | None:
        with self._state.reading() as db:
            if leases.is_held(db, _LEASE):
                return None
        with self._state.writing() as db:
            token = leases.acquire(db, _LEASE, LEASE_MS)
        return None if token is None else Term(self._state, token)

    def _renew(self, term: Term, length_ms: int) -> bool:
        assert term.token is not None
        with self._state.autocommitting() as db:  # It must not wait behind the leader's own long transaction.
            return leases.renew(db, _LEASE, term.token, length_ms)

    def _resign(self, term: Term) -> None:
        with suppress(StateUnavailable):  # Then the lease runs out by itself.
            self._renew(term, 0)


def election(state: StateDatabase) -> Election:
    if isinstance(state, PostgresState):
        return _LeaseElection(state)
    assert isinstance(state, SqliteState)
    return _FileElection(state)
