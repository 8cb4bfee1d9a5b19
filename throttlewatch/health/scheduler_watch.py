"""Whether the scheduler can use its state database, and finishes its evaluations."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from throttlewatch.health.checks import faults_in
from throttlewatch.health.checks.scheduler import SchedulerStatus
from throttlewatch.health.faults import Fault
from throttlewatch.health.monitor import Monitor
from throttlewatch.health.settings import DEFAULT_PROBE_SECONDS
from throttlewatch.health.status import PipelineStatus
from throttlewatch.state import StateUnavailable
from throttlewatch.state.database import StateDatabase
from throttlewatch.state.leadership import LEASE_MS, LeadershipLost
from throttlewatch.times import SECOND_MS

log = logging.getLogger(__name__)

_STATE_PROBES, _EVALUATION_PROBES = 3, 9
"""So many times `probe_every` pass before each of the two is reported."""
_LONGEST_EVALUATION_SECONDS = 90


class SchedulerWatch:
    """Thread-safe. No method waits for the evaluation, the state or the store."""

    def __init__(
        self,
        state: StateDatabase,
        monitor: Monitor | None,
        evaluate_every_seconds: float,
        clock_ms: Callable[[], int],
        monotonic: Callable[[], float],
    ) -> None:
        self._state, self._monitor, self._clock_ms, self._monotonic = state, monitor, clock_ms, monotonic
        probe_seconds = monitor.probe_seconds if monitor else DEFAULT_PROBE_SECONDS
        self._state_patience_ms = probe_seconds * _STATE_PROBES * SECOND_MS
        longest = min(probe_seconds * _EVALUATION_PROBES, _LONGEST_EVALUATION_SECONDS)
        self._allowed_seconds = evaluate_every_seconds + longest
        self._evaluated_at, self._evaluation_error = monotonic(), ""
        self._has_evaluated = False
        # By job, since a full disk still lets those that only read succeed.
        self._failures: dict[str, tuple[int, str]] = {}  # Since when, and the last error.
        self._waiting_since: dict[str, float] = {}
        self._changing = threading.Lock()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """An evaluation that hangs, or that raises, counts as none."""
        try:
            with self.using_state("an evaluation"):
                yield
        except Exception as error:
            self._evaluation_error = f"{type(error).__name__}: {error}"
            raise
        self._evaluated_at, self._evaluation_error = self._monotonic(), ""
        self._has_evaluated = True

    @property
    def is_well(self) -> bool:
        """Just after a start, this is false with no fault."""
        return self._has_evaluated and not self.faults()

    @contextmanager
    def using_state(self, job: str, *, quick: bool = False) -> Iterator[None]:
        """Take in the block's failure to use the state. If the block is `quick`, hanging is a failure too."""
        began, failure = self._monotonic(), None
        if quick:
            with self._changing:
                self._waiting_since.setdefault(job, began)
        try:
            yield
        except LeadershipLost as error:
            log.warning("%s was not saved: %s", job, error)
        except StateUnavailable as error:
            failure = str(error)
        finally:
            started_ms = self._clock_ms() - round((self._monotonic() - began) * SECOND_MS)  # Less any pause.
            with self._changing:
                self._waiting_since.pop(job, None)
                since_ms, earlier = self._failures.pop(job, (started_ms, None))
                self._failures |= {job: (since_ms, failure)} if failure else {}
            if failure and failure != earlier:
                log.warning("%s failed, and will be retried: %s", job, failure)

    def faults(self, *, lasting: bool = False) -> list[Fault]:
        """With `lasting`, only those that are due an alert."""
        now_ms, now = self._clock_ms(), self._monotonic()
        with self._changing:
            failures = list(self._failures.values()) + [
                (now_ms - waited_ms, f"the state in {self._state.place} does not answer")
                for since in self._waiting_since.values()
                if (waited_ms := round((now - since) * SECOND_MS)) >= LEASE_MS
            ]
        waited = now - self._evaluated_at
        since_ms, state_error = min(failures, default=(now_ms - round(waited * SECOND_MS), ""))
        if state_error and lasting and now_ms - since_ms < self._state_patience_ms:
            return []
        process = self._monitor.own_status() if self._monitor else PipelineStatus()
        stalled_seconds = waited if waited > self._allowed_seconds else 0
        status = SchedulerStatus(process, self._state.shared, state_error, stalled_seconds, self._evaluation_error)
        return [fault.since(since_ms) for fault in faults_in(status)]
