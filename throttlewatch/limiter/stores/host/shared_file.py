"""A hash map in a file, which several processes read and write while they hold its lock.

A process may be killed between any two steps. Every change takes effect at once, so the worst that it leaves is
an unused block. Places count words of four bytes.
"""

import errno
import os
import struct
from collections.abc import Callable
from zlib import adler32

from throttlewatch.limiter.stores.host.media import MAGIC, OVERWRITABLE_BYTES, DamagedFile, PlainFile

DIGEST_BYTES = 16

# The file is a header, a link for each bucket, and blocks whose sizes are powers of two.
_SALT, _BUCKETS, _CHECKSUM, _KEYS, _KEYS_PASSED, _NEXT_BUCKET, _SWEEP_AT, _FREE_LISTS = range(64, 72)
_PAGE_WORDS = 1024
_GROWTH_BYTES = 16_384

# A record is the place of the next in its chain, its value's length and checksum, its key's digest, and its value.
_RECORD = struct.Struct(f"III{DIGEST_BYTES}s")
_pack, _unpack = _RECORD.pack, _RECORD.unpack_from
_FREE = struct.Struct("III")
"""A free block has the place of the next, no length, and its size's power."""
_CHECKED_BYTES = 512  # Checking all of a long value would cost more than the decision.
_LONGEST_CHAIN, _LONGEST_VALUE = 1000, 2**26 - 1
_LONGEST_IN_PLACE = OVERWRITABLE_BYTES - 28
_NOTHING = (b"", 0, 0, 0, 0, 0)
_SWEEP_BATCH = 128
_FIRST_SWEEP_KEYS = 8192


def initialise(file: PlainFile, max_keys: int) -> None:
    salt, buckets = int.from_bytes(os.urandom(4)) >> 2, min(max_keys // 4096 + 1, 4096) * _PAGE_WORDS - 3
    header = struct.pack("7I", salt, buckets, salt ^ buckets ^ MAGIC, 0, 0, 0, _FIRST_SWEEP_KEYS)
    file.extend(0, (bytes(4 * _SALT) + header).ljust(4 * (_PAGE_WORDS + buckets + 3), b"\0"))
    file.initialise()


def _power(length: int) -> int:
    """Of the size of the block for a value of this length."""
    return (length + 27).bit_length()


class SharedMap:
    """Use it from one thread at a time. It cuts off what is damaged and tells `on_damage`, or raises `DamagedFile`."""

    def __init__(self, file: PlainFile, on_damage: Callable[[], None]) -> None:
        self.file, self._on_damage = file, on_damage
        self.found = _NOTHING
        self.is_stuck = False
        """Whether its lock is no longer waited for."""
        header = os.pread(file.descriptor, 4 * _KEYS, 0).ljust(4 * _KEYS, b"\0")
        self._salt, self._buckets, checksum = struct.unpack_from("3I", header, 4 * _SALT)
        self._first_block = _PAGE_WORDS + self._buckets
        if checksum != self._salt ^ self._buckets ^ MAGIC or file.size() < 4 * self._first_block:
            raise DamagedFile

    def get(self, digest: bytes, number: int, is_locked: bool = True) -> bytes | None:
        """`number` is 30 more bits of the key's hash. It is salted, so that callers cannot choose a bucket.

        Without the lock it repairs nothing, and may miss a record that is being written.
        """
        file, hops = self.file, 0
        link = first = _PAGE_WORDS + (number ^ self._salt) % self._buckets
        place = file.words[link]
        try:
            while place:
                start = 4 * place
                onward, length, checksum, found = _unpack(record := file.reading[start : start + file.read_bytes])
                if found == digest:
                    value: bytes = record[28 : length + 28]
                    if len(value) < length:
                        value = file.reading[start + 28 : start + 28 + (length & _LONGEST_VALUE)]
                    if adler32(value if length <= _CHECKED_BYTES else value[:_CHECKED_BYTES], len(value)) != checksum:
                        break
                    self.found = digest, link, place, onward, length, first
                    return value
                if not length or place < self._first_block or (hops := hops + 1) > _LONGEST_CHAIN:
                    break
                link, place = place, onward
        except struct.error:
            pass
        if file.words[0] != MAGIC:
            raise DamagedFile
        if place and is_locked:
            self._cut(link)
        self.found = digest, link, 0, 0, 0, first
        return None

    def read(self, digest: bytes, number: int) -> bytes | None:
        """`get`, for a caller that has not tried the lock."""
        try:
            return self.get(digest, number, self.file.try_lock())
        finally:
            self.file.unlock()

    def put(self, value: bytes) -> bool:
        """For the key that was last `found`. Returns whether it is new. On `OSError` the old value stays."""
        digest, link, old, onward, old_length, first = self.found
        length = len(value)
        checksum = adler32(value if length <= _CHECKED_BYTES else value[:_CHECKED_BYTES], length)
        record = _pack(onward, length, checksum, digest) + value
        if length <= _LONGEST_IN_PLACE and (length == old_length or (old and _power(length) == _power(old_length))):
            self.file.overwrite(4 * old, record)
            return False
        file, words, self.found = self.file, self.file.words, _NOTHING
        free_list = _FREE_LISTS + (power := _power(length))
        try:
            is_free = (place := words[free_list]) and words[place + 2] == power and not words[place + 1]
        except (IndexError, DamagedFile):
            is_free = False
        if not is_free:
            place, words = self._grow(power), file.words
        words[free_list], start = words[place], 4 * place
        file.writing[start : start + 28 + length] = record
        words[link] = place
        if old:
            self._free(old, _power(old_length))
        else:
            self._count(first - _PAGE_WORDS, 1)
        return not old

    def is_sweep_due(self, max_keys: int) -> bool:
        keys: int = self.file.words[_KEYS]
        return keys > max_keys or keys >= self.file.words[_SWEEP_AT]

    def sweep(self, max_keys: int, choose: Callable[[dict[int, bytes], int], list[int]]) -> None:
        """Look at the next few keys. `choose` takes their values, and how many keys are too many, and names some."""
        words, data, self.found = self.file.words, self.file.reading, _NOTHING
        bucket = first = words[_NEXT_BUCKET] % self._buckets
        links: dict[int, tuple[int, int]] = {}
        values: dict[int, bytes] = {}
        for (place,) in struct.iter_unpack("I", data[4 * (_PAGE_WORDS + first) : 4 * self._first_block]):
            link = _PAGE_WORDS + bucket
            while place:
                onward, length, checksum, _ = _RECORD.unpack(data[4 * place : 4 * place + 28].ljust(28, b"\0"))
                value = data[4 * place + 28 : 4 * place + 28 + (length & _LONGEST_VALUE)]
                if not value or adler32(value[:_CHECKED_BYTES], len(value)) != checksum or place in values:
                    self._cut(link)
                    break
                links[place], values[place], link, place = (link, bucket), value, place, onward
            bucket += 1
            if len(values) >= _SWEEP_BATCH:
                break
        # The last few keys of a round may all be ones that matter, so it takes the next new key to make room.
        dropped = set(choose(values, 0 if first and len(values) < _SWEEP_BATCH else words[_KEYS] - max_keys))
        for place in reversed(values):  # So that the link to each is still where it was found.
            if place in dropped:
                words[links[place][0]] = words[place]
                self._free(place, _power(len(values[place])))
                self._count(links[place][1], -1)
        keys, passed = words[_KEYS], (words[_KEYS_PASSED] + len(values) - len(dropped)) % 2**31
        if first < bucket < self._buckets:
            numbers = keys, passed, bucket, keys + _SWEEP_BATCH // 4
        else:  # The keys have been counted anew, which corrects any drift.
            numbers = passed, 0, 0, max(2 * passed, _FIRST_SWEEP_KEYS)
        self.file.writing[4 * _KEYS : 4 * _FREE_LISTS] = struct.pack("4I", *(number % 2**32 for number in numbers))

    def _cut(self, link: int) -> None:
        self._on_damage()
        self.file.words[link] = 0

    def _count(self, bucket: int, change: int) -> None:
        words = self.file.words
        words[_KEYS] = keys if 0 <= (keys := words[_KEYS] + change) < 2**31 else 0
        if bucket < words[_NEXT_BUCKET]:
            words[_KEYS_PASSED] = keys if 0 <= (keys := words[_KEYS_PASSED] + change) < 2**31 else 0

    def _free(self, place: int, power: int) -> None:
        words = self.file.words
        words[place], words[place + 1], words[place + 2] = words[_FREE_LISTS + power], 0, power
        words[_FREE_LISTS + power] = place

    def _grow(self, power: int) -> int:
        """Add free blocks, none of which lies across pages if one would hold it. Returns the first."""
        if self.file.words[_FREE_LISTS + power]:
            self._on_damage()
        first, size = -(-self.file.size() // 4096) * _PAGE_WORDS, 2**power
        if first < self._first_block:
            raise DamagedFile
        if first + size >= 2**31:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        added_bytes = max(_GROWTH_BYTES, first // 8 // _GROWTH_BYTES * _GROWTH_BYTES)
        links = [first + start // 4 for start in range(size, min(added_bytes, 2**18), size)] + [0]
        self.file.extend(4 * first, b"".join([_FREE.pack(link, 0, power).ljust(size, b"\0") for link in links]))
        return first
