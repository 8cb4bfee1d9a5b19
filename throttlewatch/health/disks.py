"""How much room is left on the disks that Throttlewatch writes to."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec

Use = Literal["data", "temporary", "clickhouse"]

LOW_SHARE = 0.1
ENOUGH_BYTES = 20 * 2**30
"""So much is never low, however large the disk."""
_FULL_BYTES = 16 * 2**20
_RESERVE_BYTES = 8 * 2**20

NAMES: dict[Use, str] = {
    "data": "The disk of the data directory",
    "temporary": "The disk of the temporary directory (TMPDIR)",
    "clickhouse": "ClickHouse's disk",
}
REMEDIES: dict[Use, str] = {
    "data": "free space or enlarge the disk; to keep less, lower `retention_days` and restart",
    "temporary": "free space, or set `TMPDIR` to a larger disk and restart",
    "clickhouse": "free space or enlarge the disk; to keep less, lower `retention_days` and restart",
}


class Disk(msgspec.Struct, frozen=True):
    use: Use
    path: str
    free_bytes: int
    total_bytes: int
    free_inode_share: float = 1

    @property
    def is_short_of_inodes(self) -> bool:
        return self.free_inode_share < LOW_SHARE / 2

    @property
    def is_low(self) -> bool:
        return self.free_bytes < min(self.total_bytes * LOW_SHARE, ENOUGH_BYTES) or self.is_short_of_inodes

    @property
    def is_full(self) -> bool:
        return self.is_low and (self.free_bytes < _FULL_BYTES or self.free_inode_share < 0.01)

    def describe(self) -> str:
        inodes = f", and {self.free_inode_share:.0%} of its inodes" if self.is_short_of_inodes else ""
        return f"{self.path} has {self.free_bytes // 10**6:,} of {self.total_bytes // 10**6:,} MB free{inodes}"


def local_disks(data: Path) -> Iterator[Disk]:
    with suppress(OSError):
        yield _measure("data", str(data.absolute()))
    with suppress(OSError):
        yield _measure("temporary", tempfile.gettempdir())


@contextmanager
def spending_reserve(data: Path) -> Iterator[bool]:
    """A file holds room back, so that the store can be opened on a full disk. Yields whether it is full.

    Each start spends only a part, in case another program takes that room before the file can again.
    """
    reserve, is_full = data / "reserve", _measure("data", str(data)).is_full
    if is_full:
        with suppress(OSError):
            os.truncate(reserve, max(0, reserve.stat().st_size - _RESERVE_BYTES // 4))
    try:
        yield is_full
    finally:  # Before waiting events can take the room.
        with suppress(OSError, AttributeError):  # macOS cannot allocate.
            reserve.touch(0o600)
            with reserve.open("ab") as file:
                room = file.tell() + _measure("data", str(data)).free_bytes
                os.posix_fallocate(file.fileno(), 0, min(_RESERVE_BYTES, room))


def _measure(use: Use, path: str) -> Disk:
    found = os.statvfs(path)
    inodes = found.f_favail / found.f_files if found.f_files else 1  # Some file systems have no fixed number.
    return Disk(use, path, found.f_bavail * found.f_frsize, found.f_blocks * found.f_frsize, inodes)
