"""Shares out the memory for posts that are not yet answered. Used only on the event loop."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from throttlewatch.ingest.bodies import LARGE_BODY_BYTES, MAX_BODY_BYTES

MAX_HELD_BYTES = 4 * MAX_BODY_BYTES
"""Past this, intake is overloaded."""

KEPT_FOR_SMALL_POSTS_BYTES = MAX_BODY_BYTES
SLOW_UPLOAD_SECONDS = 5


class Overloaded(Exception):
    """There is no room for a post at present."""


@dataclass(eq=False)
class Reservation:
    """One post's part. While its body is arriving, `upload` can cut that short."""

    size: int = 0
    upload: asyncio.Timeout | None = None
    began_at: float = field(default_factory=time.monotonic)


class IntakeMemory:
    def __init__(self) -> None:
        self.held_bytes = 0
        self._reservations: set[Reservation] = set()

    @contextmanager
    def reserve(self) -> Iterator[Reservation]:
        self._reservations.add(reservation := Reservation())
        try:
            yield reservation
        finally:
            self.resize(reservation, 0)
            self._reservations.remove(reservation)

    def resize(self, reservation: Reservation, size: int) -> None:
        """Uploads that are slow, or large where this post is small, give way to it."""
        is_large = size > LARGE_BODY_BYTES
        missing = self.held_bytes + size - reservation.size - MAX_HELD_BYTES + is_large * KEPT_FOR_SMALL_POSTS_BYTES
        if size > reservation.size and missing > 0:
            slow_before = min(time.monotonic() - SLOW_UPLOAD_SECONDS, reservation.began_at)
            uploads = [
                other
                for other in self._reservations
                if other.upload
                and other is not reservation
                and (other.began_at < slow_before or (not is_large and other.size > size))
            ]
            if sum(other.size for other in uploads) < missing:
                raise Overloaded
            for other in sorted(uploads, key=lambda other: -other.size):
                if missing > 0:
                    missing -= other.size
                    self._cut_short(other)
        self.held_bytes += size - reservation.size
        reservation.size = size

    def _cut_short(self, reservation: Reservation) -> None:
        if reservation.upload and not reservation.upload.expired():
            reservation.upload.reschedule(0)
        reservation.upload = None
        self.resize(reservation, 0)
