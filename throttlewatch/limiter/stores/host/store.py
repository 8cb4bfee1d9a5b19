"""The store of a policy file that names none: a lone process's own memory, or files that a server's workers share."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from hashlib import blake2s
from math import floor
from operator import methodcaller
from time import monotonic, sleep
from typing import Any

from throttlewatch.limiter.policies.policy import Claim, PolicyRate
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.limiter.stores.host import server
from throttlewatch.limiter.stores.host.counters import FileCounters
from throttlewatch.limiter.stores.host.directory import IN_MEMORY, CounterDirectory, server_directory
from throttlewatch.limiter.stores.host.media import DamagedFile, PlainFile
from throttlewatch.limiter.stores.host.shared_file import SharedMap
from throttlewatch.limiter.stores.memory import MemoryCounters, MemoryStore
from throttlewatch.limiter.stores.protocol import Action, Argument, Result
from throttlewatch.limiter.ticker import Ticker

FORMAT = 3
"""Workers of two releases can meet in a graceful restart. Raise this with any change to the files' layout."""
UPKEEP_SECONDS = 0.25

_TRIES_BEFORE_SLEEP = 4
_KEYS_SHARED_AT_ONCE = 5000
_MOST_OPEN_FILES = 256
_unlock = methodcaller("unlock")
_STUCK = (
    "Another worker has held the lock on the shared counters for %s s, as a paused one does. "
    "Until it lets go, this worker counts by itself."
)

_limiters_made: Counter[tuple[str, str]] = Counter()


class HostStore(MemoryStore):
    """A process learns at its first decision whose worker it is."""

    def __init__(self, config: LimiterConfig, clock: Callable[[], float]) -> None:
        super().__init__(clock)
        self._stem, self._timeout_seconds = _stem(config), config.store_timeout
        self._upkeep = Ticker("throttlewatch-counters", UPKEEP_SECONDS, self._keep_up)
        self._begin()

    def _begin(self) -> None:
        self._inherited, self.counters = self.counters, {}
        self._directory: CounterDirectory | None = None
        self.name, self.poll_seconds = "host" if server.may_be_worker() else "memory", 0.02
        self.update = self._update_shared  # type: ignore[method-assign]

    def open(self, rate: PolicyRate) -> Any:
        with self.lock:
            if self._directory is None and self.name == "host":
                if (pid := server.server_pid()) is None:
                    self.name = "memory"
                else:
                    self._directory = CounterDirectory(server_directory(pid), self._stem, IN_MEMORY, self.degradation)
                    self.start()
            if self._directory is None:
                vars(self).pop("update", None)
            if (counters := self.counters.get(rate.counter)) is None:
                counters = self._inherited.get(rate.counter) or MemoryCounters(self)
                if self._directory is not None:
                    counters = FileCounters(self, rate, self._directory, counters.states)
                self.counters[rate.counter] = counters
            return counters

    def configure(self, rates: Collection[PolicyRate], max_keys: int) -> None:
        with self.lock:
            before = self.counters
            super().configure(rates, max_keys)
            self._inherited = {rate.counter: self._inherited.get(rate.counter) for rate in rates}
            for name in before.keys() - self.counters.keys():
                for file_name in before[name].names if type(before[name]) is FileCounters else ():
                    before[name].directory.remove(file_name)

    def _update_shared(self, action: Action[Argument, Result], argument: Argument, claims: Sequence[Claim]) -> Result:
        """It takes all of its locks or none, so a worker that waits holds up no other, and none can deadlock."""
        tries, deadline = 0, 0.0
        while True:
            locked: list[PlainFile] = []
            unlocking = map(_unlock, locked)
            with self.lock:
                try:
                    if isinstance(found := self._lock_and_load(claims, locked, tries), tuple):
                        result = action(claims, now_us := found[0], argument)
                        for counters, claim, hashed, shared, value in found[1]:
                            counters.save(claim, hashed, shared, value, now_us)
                        return result
                finally:
                    list(unlocking)  # One call, so that no signal handler runs between two locks.
            tries, deadline = tries + 1, deadline or monotonic() + self._timeout_seconds
            if found is not None and tries % _TRIES_BEFORE_SLEEP == 0:
                # It polls, since a thread that woke with the lock would hold it until its turn for the GIL came.
                if (seconds_left := deadline - monotonic()) > 0:
                    sleep(min(0.00001 * tries, 0.002, seconds_left))
                else:
                    found.is_stuck = True
                    self.degradation.report(_STUCK, self._timeout_seconds)

    def _lock_and_load(self, claims: Sequence[Claim], locked: list[PlainFile], tries: int) -> Any:
        """The time and what `save` needs; or the map to wait for; or None if a file has failed."""
        parts: list[Any] = []
        loaded = []
        try:
            for claim in claims:
                counters = self.counters.get(claim.rate.counter) or self.open(claim.rate)
                if type(counters) is MemoryCounters:
                    parts.append((counters, claim, None, None))
                    continue
                hashed = counters.hashes.get(claim.key) or counters.hash(claim.key)
                shared = counters.maps.get(hashed[1]) or self._open_map(counters, hashed[1])
                if shared is not None and (file := shared.file) not in locked:
                    locked.append(file)
                    if file.try_lock():
                        shared.is_stuck = False
                    elif not shared.is_stuck:
                        return shared
                parts.append((counters, claim, hashed, shared))
            now_us = floor(self.clock() * 1e6 + 0.5)
            for counters, claim, hashed, shared in parts:
                if hashed is None:
                    claim.state = counters.states.get(claim.key) or counters.add(claim.rate, claim.key, now_us)
                else:
                    loaded.append((counters, claim, hashed, shared, counters.load(claim, hashed, shared, now_us)))
        except (OSError, DamagedFile) as error:
            if type(counters) is MemoryCounters or getattr(error, "errno", 0) is None:
                raise
            counters.fail(hashed[1], error)
            if tries:
                counters.maps[hashed[1]] = None
            return None
        return now_us, loaded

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
        if self._directory is not None:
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
        self._keep_up()


def _stem(config: LimiterConfig) -> str:
    """Limiters of one process never share counters. So those alike in service and a policy's name go by their order."""
    names = [(config.service, policy) for policy in config.policies]
    number = max((_limiters_made[name] for name in names), default=0)
    for name in names:
        _limiters_made[name] = number + 1
    return f"v{FORMAT}-{blake2s(config.service.encode(), digest_size=8).hexdigest()}-{number}"
