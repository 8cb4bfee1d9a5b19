"""Faults in the scheduler itself. It cannot evaluate them as rules, so they are sent with no state and no store."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from throttlewatch.alerts.evaluation.health import summary_of
from throttlewatch.alerts.paging.direct import DirectNotifier, DirectRule
from throttlewatch.alerts.state_health import STATE_UNAVAILABLE, StateHealth
from throttlewatch.health import diagnosis
from throttlewatch.health.faults import Fault
from throttlewatch.health.monitor import Monitor
from throttlewatch.health.settings import DEFAULT_PROBE_SECONDS
from throttlewatch.times import SECOND_MS

EVALUATION_STALLED = DirectRule(
    "evaluation-stalled", "The rules are not being evaluated, so no alert fires or resolves. It catches up afterwards."
)
_STATE_PROBES, _EVALUATION_PROBES = 3, 9
"""So many times `probe_every` pass before each of the two is reported."""
_LONGEST_EVALUATION_SECONDS = 90


class SchedulerHealth:
    """Thread-safe. No method waits for the evaluation, the state or the store."""

    def __init__(
        self, state: StateHealth, monitor: Monitor | None, evaluate_every_seconds: float, clock: Callable[[], float]
    ) -> None:
        self._state, self._monitor, self._clock = state, monitor, clock
        self._probe_seconds = monitor.probe_seconds if monitor else DEFAULT_PROBE_SECONDS
        longest = min(self._probe_seconds * _EVALUATION_PROBES, _LONGEST_EVALUATION_SECONDS)
        self._allowed_seconds = evaluate_every_seconds + longest
        self._finished_at, self._error = time.monotonic(), ""

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """An evaluation that hangs, or that raises, counts as none."""
        try:
            yield
        except Exception as error:
            self._error = f"{type(error).__name__}: {error}"
            raise
        self._finished_at, self._error = time.monotonic(), ""

    def faults(self, state_failing_for_seconds: float = 0) -> list[tuple[Fault, float]]:
        """Each with the time at which it began."""
        if failure := self._state.failure():
            since = failure[0] / SECOND_MS
            is_due = self._clock() - since >= state_failing_for_seconds
            return [(self._state_fault(failure[1]), since)] if is_due else []
        waited = time.monotonic() - self._finished_at
        return [(self._stall(waited), self._clock() - waited)] if waited > self._allowed_seconds else []

    def report(self, notifier: DirectNotifier) -> None:
        found = {fault.rule: summary_of(fault) for fault, _ in self.faults(self._probe_seconds * _STATE_PROBES)}
        for rule in (STATE_UNAVAILABLE, EVALUATION_STALLED):
            notifier.report(rule, found.get(rule.name))

    def _state_fault(self, error: str) -> Fault:
        cause = "The state database cannot be used"
        if self._state.is_shared:
            return Fault(STATE_UNAVAILABLE.name, cause, "check the server that the `state` setting names", error)
        if self._monitor and (full := diagnosis.full_disk(self._monitor.own_status())):
            return Fault(STATE_UNAVAILABLE.name, f"{cause}. {full[0]}", *full[1:])
        return Fault(STATE_UNAVAILABLE.name, cause, "check the disk that holds `data`", error)

    def _stall(self, waited_seconds: float) -> Fault:
        cause = f"No evaluation has finished for {waited_seconds:.0f} s"
        if self._monitor and (error := self._monitor.store_error):
            store = diagnosis.store_fault(error)
            return Fault(EVALUATION_STALLED.name, f"{cause}. {store.cause}", store.next_step, store.detail)
        if self._error:
            return Fault(EVALUATION_STALLED.name, f"{cause}. Each fails", "read the traceback in the log", self._error)
        step = "look for a slow rule in the `rules` file, and at ClickHouse's load; if neither, restart the process"
        return Fault(EVALUATION_STALLED.name, cause, step)
