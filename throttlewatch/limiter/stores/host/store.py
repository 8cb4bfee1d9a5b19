"""The store of a policy file that names none: a lone process's own memory, or a file that a server's workers share."""

import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import blake2s
from math import floor
from typing import Any

from throttlewatch.limiter.algorithms import Table
from throttlewatch.limiter.policies.policy import Claim, Policy
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.limiter.stores.host import server
from throttlewatch.limiter.stores.host.counters import Loan, SharedCounters, SharedSlots
from throttlewatch.limiter.stores.host.directory import open_directory
from throttlewatch.limiter.stores.host.shared_file import SharedFile
from throttlewatch.limiter.stores.memory import answer, undo
from throttlewatch.limiter.stores.protocol import Action, Argument, GiveBack, Result

log = logging.getLogger("throttlewatch.limiter")

FORMAT = 1
"""Workers of two releases can meet in a graceful restart. Raise this with any change to the file's layout."""

_limiters_made: Counter[tuple[str, str]] = Counter()


class HostStore:
    poll_seconds = 0.02
    is_local = True

    def __init__(self, config: LimiterConfig, lock: threading.Lock, clock: Callable[[], float]) -> None:
        self._lock, self._clock = lock, clock
        self._file_name = _file_name(config)
        self._reset(is_alone=not server.may_be_worker())

    def _reset(self, *, is_alone: bool) -> None:
        self.lender = None if is_alone else self
        self._loans: list[tuple[SharedCounters, Table[Any], Loan]] = []
        self._now_us = 0
        self._opening = threading.Lock()
        self._file: SharedFile | None = None
        self._counters: dict[str, SharedCounters] = {}
        self._cannot_open = self._failed = self._has_logged = False

    @property
    def name(self) -> str:
        return "memory" if self.lender is None else "host"

    def take(self, claims: Sequence[Claim], charge: bool) -> GiveBack | None:
        taken_at_us = self.update(answer, charge, claims)
        return None if taken_at_us is None else partial(self.update, undo, taken_at_us)

    async def atake(self, claims: Sequence[Claim], charge: bool) -> GiveBack | None:
        return self.take(claims, charge)

    def update(self, action: Action[Argument, Result], argument: Argument, claims: Sequence[Claim]) -> Result:
        file = self._enter()
        try:
            for claim in claims if file else ():
                self._lend(claim.policy, claim.key)
            return action(claims, self._now_us, argument)
        finally:
            self.hand_back()

    def borrow(self, charges: Sequence[tuple[Policy, int]], key: str) -> None:
        file = self._enter()
        try:
            for policy, _ in charges if file else ():
                self._lend(policy, key)
        except BaseException:
            self.hand_back()
            raise

    def hand_back(self) -> None:
        loans = self._loans
        try:
            for counters, table, loan in loans:
                try:
                    counters.take_back(table, loan, self._now_us)
                except OSError as error:
                    self._report(error)
                    counters.sweep(table, self._now_us)
        finally:
            loans.clear()
            if self._file is not None:
                self._file.unlock()
            self._lock.release()

    def _enter(self) -> SharedFile | None:
        """Take both locks, then read the clock, so that the workers' times come in order. None if there is no file."""
        if self._file is None and self.lender is not None:
            self._open()
        self._lock.acquire()
        try:
            if (file := self._file) is not None:
                file.lock()
            self._now_us = floor(self._clock() * 1e6 + 0.5)
        except BaseException:
            self.hand_back()
            raise
        return file

    def _lend(self, policy: Policy, key: str) -> None:
        if counters := self._counters.get(policy.counter_name) or self._join(policy):
            self._loans.append((counters, policy.table, counters.lend(policy.table, key, self._now_us)))

    def _open(self) -> None:
        with self._opening:
            if self._file is None and not self._cannot_open:
                if (pid := server.server_pid()) is None:
                    self.lender = None
                    return
                try:
                    self._file = SharedFile(open_directory(pid) / self._file_name)
                    self._close_file = weakref.finalize(self, self._file.close)
                    self._close_file.atexit = False
                except OSError as error:
                    self._cannot_open = True
                    self._report(error)

    def _join(self, policy: Policy) -> SharedCounters | None:
        assert self._file is not None
        kind = SharedSlots if policy.concurrent else SharedCounters
        try:
            counters = kind(self._file, policy.counter_name, policy.table, self._now_us)
        except OSError as error:
            self._report(error)
            return None
        self._counters[policy.counter_name] = counters
        return counters

    def _report(self, error: OSError) -> None:
        if not self._has_logged:
            log.error(
                "This worker cannot write the counters that it shares with the others (%s), so it counts by itself. "
                "Make room in /dev/shm, or lower `max_keys`.",
                error,
            )
        self._failed = self._has_logged = True

    def was_degraded(self) -> bool:
        failed, self._failed = self._failed, self._cannot_open
        return failed

    def after_fork(self) -> None:
        if self._file is not None:
            self._close_file()  # A lock belongs to the open file, so parent and child must not have the same one.
        self._reset(is_alone=False)

    def close(self) -> None:
        """The file stays open, since requests in flight still have slots to give back."""


def _file_name(config: LimiterConfig) -> str:
    """Limiters of one process never share counters. So those alike in service and a policy's name go by their order."""
    names = [(config.service, policy) for policy in config.policies]
    number = max((_limiters_made[name] for name in names), default=0)
    for name in names:
        _limiters_made[name] = number + 1
    return f"{blake2s(config.service.encode(), digest_size=8).hexdigest()}-{number}.v{FORMAT}"
