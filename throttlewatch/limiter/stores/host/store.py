"""The store of a policy file that names none: a lone process's own memory, or a file that a server's workers share."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from hashlib import blake2s

from throttlewatch.limiter.policies.policy import Claim, Policy
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.limiter.stores.host import server
from throttlewatch.limiter.stores.host.directory import open_directory
from throttlewatch.limiter.stores.host.lender import FileLender
from throttlewatch.limiter.stores.memory import MemoryStore, TableStore
from throttlewatch.limiter.stores.protocol import Action, Argument, Lender, Result

log = logging.getLogger("throttlewatch.limiter")

FORMAT = 2
"""Workers of two releases can meet in a graceful restart. Raise this with any change to the file's layout."""

_limiters_made: Counter[tuple[str, str]] = Counter()


class HostStore(TableStore):
    """A process learns at its first request whose worker it is. Until then this store stands in as its own lender."""

    poll_seconds = 0.02

    def __init__(self, config: LimiterConfig, lock: threading.Lock, clock: Callable[[], float]) -> None:
        self._lock, self._clock = lock, clock
        self._file_name = _file_name(config)
        self._reset(may_be_worker=server.may_be_worker())

    def _reset(self, *, may_be_worker: bool) -> None:
        self.lender: Lender | None = self if may_be_worker else None
        self._tables: FileLender | MemoryStore = MemoryStore(self._lock, self._clock)
        self._opening = threading.Lock()
        self._cannot_open = self._failed = self._has_logged = False

    @property
    def name(self) -> str:
        return "memory" if self.lender is None else "host"

    def update(self, action: Action[Argument, Result], argument: Argument, claims: Sequence[Claim]) -> Result:
        if self.lender is self:
            self._open()
        return self._tables.update(action, argument, claims)

    def borrow(self, charges: Sequence[tuple[Policy, int]], key: str) -> None:
        if (lender := self._open()) is None:
            self._lock.acquire()
        else:
            lender.borrow(charges, key)

    def hand_back(self) -> None:
        if self.lender is None:
            self._lock.release()
        else:
            self.lender.hand_back()

    def _open(self) -> Lender | None:
        with self._opening:
            if self.lender is self:
                lender = None
                try:
                    if (pid := server.server_pid()) is not None:
                        stem = open_directory(pid) / self._file_name
                        self._tables = lender = FileLender(stem, self._lock, self._clock, self._report)
                except OSError as error:
                    self._cannot_open = True
                    self._report(error)
                self.lender = lender
            return self.lender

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
        if isinstance(self._tables, FileLender):
            self._tables.close()  # A lock belongs to the open file, so parent and child must not have the same one.
        self._reset(may_be_worker=True)

    def close(self) -> None:
        """The files stay open, since requests in flight still have slots to give back."""


def _file_name(config: LimiterConfig) -> str:
    """Limiters of one process never share counters. So those alike in service and a policy's name go by their order."""
    names = [(config.service, policy) for policy in config.policies]
    number = max((_limiters_made[name] for name in names), default=0)
    for name in names:
        _limiters_made[name] = number + 1
    return f"v{FORMAT}-{blake2s(config.service.encode(), digest_size=8).hexdigest()}-{number}"
