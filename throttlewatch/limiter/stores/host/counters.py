"""One policy's keys in one shared file. They are lent to the policy's own table, which does all of the arithmetic."""

import marshal
import os
from array import array
from hashlib import blake2s
from typing import Any

from throttlewatch.limiter.algorithms import FIRST_SWEEP_KEYS, Table
from throttlewatch.limiter.stores.host.server import is_running
from throttlewatch.limiter.stores.host.shared_file import DIGEST_BYTES, ROOT, SharedFile, SharedMap

SHARDS = 8
"""Keys are spread over this many files, each with its own lock, so that workers seldom wait for each other."""

_SWEEP_BATCH = 128
_FIRST_SWEEP_KEYS = FIRST_SWEEP_KEYS // SHARDS
_KEYS_PER_BUCKET = 16
_MARSHAL_VERSION = 2  # The last that writes equal values as equal bytes.

# A policy's own record is these words, then its buckets.
_KEYS, _SWEEP_AT, _NEXT_BUCKET, _BUCKETS, _FIRST_BUCKET = range(5)


class SharedCounters:
    """Use it with the file locked. The file holds digests of keys, never their text."""

    def __init__(self, file: SharedFile, name: str, max_keys: int) -> None:
        policies, digest = SharedMap(file, ROOT, 1), blake2s(name.encode(), digest_size=DIGEST_BYTES).digest()
        self.is_new = policies.get(digest) is None
        if self.is_new:
            buckets = 2 ** min(19, (max_keys // SHARDS // _KEYS_PER_BUCKET + 32).bit_length()) - 16  # Fills its block.
            policies.put(digest, array("I", [0, _FIRST_SWEEP_KEYS, 0, buckets]).tobytes() + bytes(4 * buckets))
        self._file, self._place = file, policies.place_of_value()
        self._map = SharedMap(file, self._place + _FIRST_BUCKET, file.words[self._place + _BUCKETS])

    def lend(self, table: Table[Any], key: str, digest: bytes, now_us: int) -> bytes | None:
        """Put a key's state into `table`, and return its record. One that is there already is newer than the file's."""
        record = self._map.get(digest)
        if record is None or key in table.states:
            return None
        self._decode(table, key, record, now_us)
        return record

    def take_back(self, table: Table[Any], key: str, digest: bytes, lent: bytes | None, now_us: int) -> None:
        """Move a key's state from `table` to the file. On `OSError` it stays in `table`."""
        if key not in table.states:
            if lent is not None:
                self._delete(digest)
            return
        record = self._encode(table, key)
        is_new = record != lent and self._map.put(digest, record)
        table.forget(key)
        if is_new:
            words, place = self._file.words, self._place
            words[place + _KEYS] = keys = words[place + _KEYS] + 1
            if keys >= words[place + _SWEEP_AT] or keys > table.max_keys // SHARDS:
                self.sweep(table, now_us)

    def sweep(self, table: Table[Any], now_us: int) -> None:
        """Have `table` choose what to drop from the next few keys."""
        words, place = self._file.words, self._place
        digests: dict[str, bytes] = {}
        bucket = words[place + _NEXT_BUCKET]
        end, wrapped = bucket + self._map.buckets, False
        while len(digests) < _SWEEP_BATCH and bucket < end:
            digests.update((digest.hex(), digest) for digest in self._map.digests_in(bucket % self._map.buckets))
            bucket += 1
            wrapped = bucket >= self._map.buckets
        for name, digest in digests.items():
            self._decode(table, name, self._map.get(digest) or b"", now_us)
        table.evict(digests, now_us, words[place + _KEYS] - table.max_keys // SHARDS)
        for name, digest in digests.items():
            if name in table.states:
                table.forget(name)
            else:
                self._delete(digest)
        keys = words[place + _KEYS]
        words[place + _SWEEP_AT] = max(2 * keys, _FIRST_SWEEP_KEYS) if wrapped else keys + _SWEEP_BATCH // 4
        words[place + _NEXT_BUCKET] = bucket % self._map.buckets

    def _delete(self, digest: bytes) -> None:
        self._map.delete(digest)
        self._file.words[self._place + _KEYS] = max(0, self._file.words[self._place + _KEYS] - 1)

    def _decode(self, table: Table[Any], key: str, record: bytes, now_us: int) -> None:
        state, refused, version = marshal.loads(record)
        table.states[key] = table.unpack(state, now_us)
        if refused:
            table.refused.add(key)
        if version:
            table.versions[key] = version

    def _encode(self, table: Table[Any], key: str) -> bytes:
        fields = table.pack(table.states[key]), key in table.refused, table.versions.get(key)
        return marshal.dumps(fields, _MARSHAL_VERSION)


class SharedSlots(SharedCounters):
    """A record is the process id of each request in flight, so that a dead worker's slots are free at the next look."""

    def __init__(self, file: SharedFile, name: str, max_keys: int) -> None:
        super().__init__(file, name, max_keys)
        self._others: dict[str, list[int]] = {}
        """For each key that is lent, the slots of the other living workers."""

    def take_back(self, table: Table[Any], key: str, digest: bytes, lent: bytes | None, now_us: int) -> None:
        try:
            super().take_back(table, key, digest, lent, now_us)
        finally:
            self._others.pop(key, None)

    def sweep(self, table: Table[Any], now_us: int) -> None:
        lent = self._others.copy()
        super().sweep(table, now_us)
        self._others = lent

    def _decode(self, table: Table[Any], key: str, record: bytes, now_us: int) -> None:
        own, holders = os.getpid(), array("I", record)
        living = {pid for pid in set(holders) if pid != own and is_running(pid, as_this_user=True)}
        self._others[key] = others = [pid for pid in holders if pid in living]
        if in_flight := len(others) + holders.count(own):
            table.states[key] = in_flight

    def _encode(self, table: Table[Any], key: str) -> bytes:
        others = self._others.get(key, [])
        return array("I", others + [os.getpid()] * (table.states[key] - len(others))).tobytes()
