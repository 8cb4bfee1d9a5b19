"""When to evaluate: on schedule, as soon as events are stored, and when asked to."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.queries.alerting.arrivals import event_count

SHORTEST_INTERVAL_SECONDS = 0.75


class Pacer:
    """It asks the store whether it has grown, so it makes no difference which process stores the events."""

    def __init__(self, store: EventStore, every_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._store, self._every_seconds, self._clock = store, every_seconds, clock
        self._began = self._ended = -math.inf
        self._events: int | None = None
        self._woken = threading.Event()

    def wake(self) -> None:
        self._woken.set()

    def is_due(self, *, early: bool = True) -> bool:
        """Before new events bring an evaluation on `early`, the machine rests for as long as the last one took."""
        now = self._clock()
        if self._woken.is_set() or now >= self._began + self._every_seconds:
            return True
        if not early or now < max(self._began + SHORTEST_INTERVAL_SECONDS, 2 * self._ended - self._began):
            return False
        try:
            before, self._events = self._events, event_count(self._store)
        except StoreError:  # The next scheduled evaluation reports it.
            return False
        return self._events != before

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._woken.clear()
        self._began = self._clock()
        try:
            yield
        finally:
            self._ended = self._clock()
