"""Whether the scheduler can use its state database."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from throttlewatch.alerts.paging.direct import DirectRule
from throttlewatch.state import StateUnavailable
from throttlewatch.state.database import StateDatabase
from throttlewatch.state.leadership import LEASE_MS, LeadershipLost

STATE_UNAVAILABLE = DirectRule(
    "state-unavailable",
    "A scheduler cannot use the state database, so it raises and sends no alerts. It catches up afterwards.",
)

log = logging.getLogger(__name__)


class StateHealth:
    """Each job is followed by itself, since a full disk still lets the ones that only read succeed. Thread-safe."""

    def __init__(self, state: StateDatabase, clock_ms: Callable[[], int]) -> None:
        self.is_shared = state.shared
        self._state, self._clock_ms = state, clock_ms
        self._failures: dict[str, tuple[int, str]] = {}  # By job: since when, and the last error.
        self._waiting_since_ms: dict[str, int] = {}
        self._changing = threading.Lock()

    @contextmanager
    def watching(self, job: str, *, quick: bool = False) -> Iterator[None]:
        """Take in the block's failure to use the state. If the block is `quick`, hanging is a failure too."""
        started_ms = self._clock_ms()
        if quick:
            with self._changing:
                self._waiting_since_ms.setdefault(job, started_ms)
        failure = None
        try:
            yield
        except LeadershipLost as error:
            log.warning("%s was not saved: %s", job, error)
        except StateUnavailable as error:
            failure = str(error)
        finally:
            with self._changing:
                self._waiting_since_ms.pop(job, None)
                since_ms, earlier = self._failures.pop(job, (started_ms, None))
                self._failures |= {job: (since_ms, failure)} if failure else {}
            if failure and failure != earlier:
                log.warning("%s failed, and will be retried: %s", job, failure)

    def failure(self) -> tuple[int, str] | None:
        """Since when the state cannot be used, and why."""
        now_ms = self._clock_ms()
        with self._changing:
            faults = list(self._failures.values()) + [
                (since_ms, f"the state in {self._state.place} does not answer")
                for since_ms in self._waiting_since_ms.values()
                if now_ms - since_ms >= LEASE_MS
            ]
        return min(faults, default=None)
