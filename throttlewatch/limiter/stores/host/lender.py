"""Lends the counters in a server's files to the policies' tables, for one decision at a time."""

import threading
from collections.abc import Callable, Sequence
from hashlib import blake2s
from pathlib import Path
from typing import Any

from throttlewatch.limiter.algorithms import Table, microseconds
from throttlewatch.limiter.policies.policy import Claim, Policy
from throttlewatch.limiter.stores.host.counters import SHARDS, SharedCounters, SharedSlots
from throttlewatch.limiter.stores.host.shared_file import DIGEST_BYTES, SharedFile
from throttlewatch.limiter.stores.protocol import Action, Argument, Result

_MOST_DIGESTS = 16_384


class Shard(SharedFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.counters: dict[str, SharedCounters] = {}


class _Digests(dict[str, bytes]):
    """Salted, so that callers can choose neither a shard nor a bucket."""

    def __init__(self, salt: bytes) -> None:
        self._salt = salt

    def __missing__(self, key: str) -> bytes:
        if len(self) >= _MOST_DIGESTS:
            self.clear()
        text = self._salt + key.encode("utf-8", "surrogatepass")
        digest = self[key] = blake2s(text, digest_size=DIGEST_BYTES).digest()
        return digest


class FileLender:
    """The clock is read under the files' locks, so that the workers' times for a key come in order.

    What finds no room in a file stays in its table, where this process goes on counting it, and `report` is told why.
    """

    def __init__(
        self, stem: Path, lock: threading.Lock, clock: Callable[[], float], report: Callable[[OSError], None]
    ) -> None:
        self._lock, self._clock, self._report = lock, clock, report
        self._shards = [Shard(stem.with_name(f"{stem.name}-{number}")) for number in range(SHARDS)]
        self._digests = _Digests(self._shards[0].salt)
        self._locked: Sequence[Shard] = ()
        self._loans: list[tuple[SharedCounters, Table[Any], str, bytes, bytes | None]] = []
        self._now_us = 0

    def borrow(self, charges: Sequence[tuple[Policy, int]], key: str) -> None:
        if not charges:  # A request that is only counted for the snapshots.
            self._lock.acquire()
            self._locked = ()
            return
        digest = self._digests[key]
        shard = self._shards[digest[0] % SHARDS]
        self._lock.acquire()
        try:
            self._locked = (shard,)
            shard.lock()
            self._now_us = microseconds(self._clock())
            for policy, _ in charges:
                self._lend(shard, policy, key, digest)
        except BaseException:
            self.hand_back()
            raise

    def update(self, action: Action[Argument, Result], argument: Argument, claims: Sequence[Claim]) -> Result:
        digests = [self._digests[claim.key] for claim in claims]
        # Every worker locks in one order, so none can deadlock.
        shards = [self._shards[number] for number in sorted({digest[0] % SHARDS for digest in digests})]
        self._lock.acquire()
        try:
            self._locked = shards
            for shard in shards:
                shard.lock()
            self._now_us = microseconds(self._clock())
            for claim, digest in zip(claims, digests):  # noqa: B905
                self._lend(self._shards[digest[0] % SHARDS], claim.policy, claim.key, digest)
            return action(claims, self._now_us, argument)
        finally:
            self.hand_back()

    def hand_back(self) -> None:
        try:
            for counters, table, key, digest, record in self._loans:
                try:
                    counters.take_back(table, key, digest, record, self._now_us)
                except OSError as error:
                    self._report(error)
                    counters.sweep(table, self._now_us)
        finally:
            self._loans.clear()
            for shard in self._locked:
                shard.unlock()
            self._lock.release()

    def _lend(self, shard: Shard, policy: Policy, key: str, digest: bytes) -> None:
        if counters := shard.counters.get(policy.counter_name) or self._join(shard, policy):
            table = policy.table
            self._loans.append((counters, table, key, digest, counters.lend(table, key, digest, self._now_us)))

    def _join(self, shard: Shard, policy: Policy) -> SharedCounters | None:
        """The first worker to come brings along what its table had counted before the fork."""
        table, kind = policy.table, SharedSlots if policy.concurrent else SharedCounters
        try:
            counters = shard.counters[policy.counter_name] = kind(shard, policy.counter_name, table.max_keys)
            for key in list(table.states):
                if self._shards[(digest := self._digests[key])[0] % SHARDS] is not shard:
                    continue
                if counters.is_new:
                    counters.take_back(table, key, digest, counters.lend(table, key, digest, 0), self._now_us)
                else:
                    table.forget(key)
        except OSError as error:
            self._report(error)
        return shard.counters.get(policy.counter_name)

    def close(self) -> None:
        for shard in self._shards:
            shard.close()
