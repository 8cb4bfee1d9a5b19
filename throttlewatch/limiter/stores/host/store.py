"""The store of a policy file that names none.

Quotas are on disk. Other counters are in a lone process's own memory, or in files that a server's workers share.
"""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from hashlib import blake2s
from math import floor
from operator import methodcaller
from time import monotonic, sleep
from typing import Any

from throttlewatch.events.delivery.sink import spool_root
from throttlewatch.limiter.algorithms import microseconds
from throttlewatch.limiter.cache import Cache
from throttlewatch.limiter.policies.policy import Claim, PolicyRate
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.limiter.stores.degradation import StoreFault
from throttlewatch.limiter.stores.host import server
from throttlewatch.limiter.stores.host.counters import FileCounters, Hashed, file_names
from throttlewatch.limiter.stores.host.directory import IN_MEMORY, CounterDirectory, server_directory
from throttlewatch.limiter.stores.host.media import DamagedFile, PlainFile, yield_processor
from throttlewatch.limiter.stores.host.quotas import quota_directory
from throttlewatch.limiter.stores.host.shared_file import SharedMap
from throttlewatch.limiter.stores.memory import MemoryCounters, MemoryStore
from throttlewatch.limiter.stores.protocol import Action, Argument, Result
from throttlewatch.limiter.ticker import Ticker

log = logging.getLogger("throttlewatch.limiter")

FORMAT = 4
"""Of the files. Quotas outlast a release, so a new format must carry them over."""
UPKEEP_SECONDS = 0.25

_TRIES_IN_A_ROW, _TRIES_BEFORE_SLEEP = 4, 16
_KEYS_SHARED_AT_ONCE = 5000
_MOST_HASHES = 16_384
_MOST_OPEN_FILES = 256
_unlock = methodcaller("unlock")
_STUCK = StoreFault(
    "A worker has held a lock on the shared counters for over {} s, so the others count by themselves",
    "resume or end the worker that is paused",
)

_limiters_made: Counter[tuple[str, str]] = Counter()


class HostStore(MemoryStore):
    """A process learns at its first decision whose worker it is."""

    def __init__(self, config: LimiterConfig, clock: Callable[[], float], application: str | None) -> None:
        """Quotas are kept on disk under the name `application`, if there is one."""
        super().__init__(clock, should_keep_quotas=application is not None)
        self._service, self._application, self._timeout_seconds = config.service, application, config.store_timeout
        self._number = _number(f"service {config.service}", config)
        self._quota_number = _number(f"application {application}", config) if application else 0
        self._is_quota: dict[str, bool] = {}
        self._hashes: Cache[str, Hashed] = Cache(_MOST_HASHES)
        self._upkeep = Ticker("throttlewatch-counters", UPKEEP_SECONDS, self._keep_up)
        self._begin()

    def _begin(self) -> None:
        self._inherited, self.counters = self.counters, {}
        """Counters from before a fork, or from before a policy became a quota or ceased to be one."""
        self._shared: CounterDirectory | None = None
        self._quotas: CounterDirectory | None = None
        self._has_tried_disk = False
        self.name, self.poll_seconds = "host" if server.may_be_worker() else "memory", 0.02
        self.may_have_files = True

    def _directory(self, is_quota: bool) -> CounterDirectory | None:
        """Where such counters belong. None is this process's memory."""
        if self._shared is None and self.name == "host":
            if (pid := server.server_pid()) is not None:
                # Each test has its own spool, and so its own counters.
                scope = blake2s(f"{self._service} {spool_root()}".encode(errors="replace"), digest_size=8).hexdigest()
                stem = f"v{FORMAT}-{scope}-{self._number}"
                self._shared = CounterDirectory(server_directory(pid), stem, IN_MEMORY, self.degradation)
            else:
                self._inherited, self.name = {} if server.has_own_port() else self._inherited, "memory"
        if is_quota and self._application is not None and not self._has_tried_disk:
            try:
                path, stem = quota_directory(self._application), f"v{FORMAT}-{self._quota_number}"
                self._quotas = CounterDirectory(path, stem, PlainFile, self.degradation)
            except OSError as error:
                log.error("Quotas will not outlast a restart (%s). Set THROTTLEWATCH_SPOOL_DIR to a volume.", error)
            self._has_tried_disk = True
        return (is_quota and self._quotas) or self._shared

    def open(self, rate: PolicyRate) -> Any:
        with self.lock:
            if (counters := self.counters.get(rate.counter)) is None:
                directory, counters = (
                    self._directory(self._is_quota.get(rate.counter, rate.is_quota)),
                    self._inherited.get(rate.counter),
                )
                if directory is not None:
                    is_empty = type(counters) is MemoryCounters and not counters.states
                    counters = FileCounters(self, rate, directory, {} if is_empty else counters or {}, self._hashes)
                    self.may_have_files = True
                    self.start()
                elif self._quotas is None:
                    self.may_have_files = False
                counters = self.counters[rate.counter] = counters or super().open(rate)
            return counters

    def configure(self, rates: Collection[PolicyRate], max_keys: int) -> None:
        """The quotas of a policy that has gone stay on disk, in case it comes back."""
        with self.lock:
            super().configure(rates, max_keys)
            before, self._is_quota = self._is_quota, {rate.counter: rate.is_quota for rate in rates}
            self._inherited = {name: counters for name, counters in self._inherited.items() if name in self._is_quota}
            for rate in rates:
                counters = self.counters.get(rate.counter)
                if counters and getattr(counters, "directory", None) is not self._directory(rate.is_quota):
                    self._inherited[rate.counter] = self.counters.pop(rate.counter)
            for name in (name for counter in before.keys() - self._is_quota for name in file_names(counter)):
                if self._shared is not None:
                    self._shared.remove(name)

    def quotas_since_ms(self) -> int:
        with self.lock:
            directory = self._directory(True) if self.has_quotas else None
        return super().quotas_since_ms() if directory is None else directory.since_ms()

    def update_shared(self, action: Action[Argument, Result], argument: Argument, claims: Sequence[Claim]) -> Result:
        """It takes all of its locks or none, so a worker that waits holds up no other, and none can deadlock."""
        tries, deadline = 0, 0.0
        while True:
            locked: list[PlainFile] = []
            unlocking = map(_unlock, locked)
            with self.lock:
                try:
                    if type(found := self._lock_and_load(claims, locked, tries)) is list:
                        result = action(claims, now_us := floor(self.clock() * 1e6 + 0.5), argument)
                        for counters, claim, hashed, shared, value in found:
                            counters.save(claim, hashed, shared, value, now_us)
                        return result
                finally:
                    list(unlocking)  # One call, so that no signal handler runs between two locks.
            tries, deadline = tries + 1, deadline or monotonic() + self._timeout_seconds
            if found is None or tries % _TRIES_IN_A_ROW != 1:
                continue
            # It polls, since a thread that woke with the lock would hold it until its turn for the GIL came.
            if (seconds_left := deadline - monotonic()) <= 0:
                found.is_stuck = True
                self.degradation.report(_STUCK, self._timeout_seconds)
            elif tries <= _TRIES_BEFORE_SLEEP:
                yield_processor()  # A sleeper would preempt a worker as it woke, often one that holds a lock.
            else:
                sleep(min(0.00001 * tries, 0.002, seconds_left))

    def _lock_and_load(self, claims: Sequence[Claim], locked: list[PlainFile], tries: int) -> Any:
        """What `save` needs; or the map to wait for; or None if a file has failed."""
        loaded = []
        try:
            for claim in claims:
                rate, key = claim.rate, claim.key
                counters = self.counters.get(rate.counter) or self.open(rate)
                if type(counters) is MemoryCounters:
                    claim.state = counters.load(rate, key, microseconds(self.clock()))
                    continue
                hashed = counters.hashes.get(key) or counters.hash(key)
                shared, value = counters.maps.get(hashed[1]) or self._open_map(counters, hashed[1]), None
                if shared is not None:
                    if (file := shared.file) not in locked:
                        locked.append(file)
                        if file.try_lock():
                            shared.is_stuck = False
                        elif not shared.is_stuck:
                            return shared
                    value = shared.get(hashed[0], hashed[2], not shared.is_stuck)
                if value and not (counters.unshared or counters.are_slots):
                    decode = rate.algorithm.decode
                    claim.state = decode(value)
                else:
                    counters.load(claim, shared, value)
                loaded.append((counters, claim, hashed, shared, value))
        except (OSError, DamagedFile) as error:
            if type(counters) is MemoryCounters or getattr(error, "errno", 0) is None:
                raise
            counters.fail(hashed[1], error)
            if tries:
                counters.maps[hashed[1]] = None
            return None
        return loaded

    def _open_map(self, counters: FileCounters, shard: int) -> SharedMap | None:
        if shard in counters.maps:
            return None
        if sum(len(each.maps) for each in self._in_files()) >= _MOST_OPEN_FILES:
            next(each for each in reversed(self._in_files()) if each.maps).maps.popitem()
        return counters.open(shard)

    def _keep_up(self) -> None:
        """Follow files that have been replaced, and add to the files what was counted alone."""
        for counters in self._in_files():
            for shard, shared in counters.maps.copy().items():
                if shared is None or not counters.directory.is_current(counters.names[shard], shared.file.descriptor):
                    counters.maps.pop(shard, None)
                elif shared.is_stuck:
                    self.degradation.report(_STUCK, self._timeout_seconds)
                    with self.lock, suppress(DamagedFile):
                        shared.is_stuck = not shared.file.try_lock()
                        shared.file.unlock()
            counters.is_full = False
            for key, (rate, _) in list(counters.unshared.items())[:_KEYS_SHARED_AT_ONCE]:
                if not (counters.is_full or getattr(counters.maps.get(counters.hash(key)[1]), "is_stuck", False)):
                    self.update(lambda *_: None, None, [rate.claim(key)])

    def _in_files(self) -> list[FileCounters]:
        return [counters for counters in list(self.counters.values()) if type(counters) is FileCounters]

    def start(self) -> None:
        if self._shared or self._quotas:
            self._upkeep.start()

    def after_fork(self) -> None:
        for counters in self._in_files():
            counters.maps.clear()  # A lock belongs to the open file, so parent and child must not have the same one.
        self.counters |= {name: counters for name, counters in self._inherited.items() if name not in self.counters}
        self._upkeep.after_fork()
        super().after_fork()
        self._begin()

    def close(self) -> None:
        """The files stay open, since requests in flight still have slots to give back."""
        self._upkeep.stop()
        if any(counters.unshared for counters in self._in_files()):
            self._keep_up()


def _number(scope: str, config: LimiterConfig) -> int:
    """Limiters of one process never share counters. So those alike in scope and a policy's name go by their order."""
    names = [(scope, policy) for policy in config.policies]
    number = max((_limiters_made[name] for name in names), default=0)
    for name in names:
        _limiters_made[name] = number + 1
    return number
