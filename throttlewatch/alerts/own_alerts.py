"""Sends the scheduler's own faults from memory, and sees each of those alerts to its end, through restarts too."""

import fcntl
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from throttlewatch import ThrottlewatchError
from throttlewatch.alerts.paging.direct import DirectNotifier, DirectRule
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.health.checks import CHECKS
from throttlewatch.health.monitor import Monitor
from throttlewatch.health.scheduler_watch import SchedulerWatch
from throttlewatch.state.leadership import Term
from throttlewatch.state.tables import alerts

log = logging.getLogger(__name__)

_FILE, _FILE_BYTES = "direct-outbox", 64 * 1024
_RULES = [DirectRule(name, check.description) for name, check in CHECKS.items() if check.is_direct]


class OwnAlerts:
    """The outbox has two copies, since either place may be the one that fails.

    One is in the data directory, for this process's successor. The other is in this process's report, for the leader
    to find if the directory goes with the process.
    """

    def __init__(
        self,
        settings: AlertSettings,
        watch: SchedulerWatch,
        monitor: Monitor | None,
        data: Path,
        clock_ms: Callable[[], int],
    ) -> None:
        self._settings, self._watch, self._monitor, self._clock_ms = settings, watch, monitor, clock_ms
        self._file = _claim(data / _FILE)
        saved = b"" if self._file is None else os.read(self._file, os.fstat(self._file).st_size)
        self._saved = b"" if saved.startswith(b"\0") else saved
        self.direct = self._resume(self._saved)
        self._adopted: dict[bytes, DirectNotifier | None] = {}

    def report(self) -> None:
        """An alert ends only once an evaluation has finished, so a restart alone does not end it."""
        found = {fault.rule: fault.summary for fault in self._watch.faults(lasting=True)}
        for rule in _RULES:
            if found or self._watch.is_well:
                self.direct.report(rule, found.get(rule.name))

    def deliver(self, receiver: str) -> None:
        for notifier in filter(None, [self.direct, *self._adopted.values()]):
            notifier.deliver(receiver)

    def save(self) -> None:
        snapshot = self.direct.snapshot()
        if self._monitor:
            self._monitor.carry(snapshot)
        if snapshot != self._saved and self._file is not None:
            with suppress(OSError):
                os.pwrite(self._file, snapshot.ljust(_FILE_BYTES, b"\0"), 0)  # In place, which a full disk allows.
                self._saved = snapshot

    def adopt(self, term: Term) -> None:
        """End the alerts that schedulers which are gone have left firing."""
        if not (self._monitor and self._watch.is_well):
            return
        for process in self._monitor.status().processes:
            if (snapshot := process.direct_outbox) and not process.is_running and snapshot not in self._adopted:
                left = self._resume(snapshot)
                unknown = left.alert_ids() - self.direct.alert_ids()
                with term.state.reading() as db:
                    self._adopted[snapshot] = left if any(not alerts.get(db, one) for one in unknown) else None
        for notifier in filter(None, self._adopted.values()):
            for rule in _RULES if notifier.alert_ids() else ():
                notifier.report(rule, None)
            notifier.archive(term.state)

    def close(self) -> None:
        self.save()
        file, self._file = self._file, None
        if file is not None:
            os.close(file)

    def _resume(self, snapshot: bytes) -> DirectNotifier:
        try:
            return DirectNotifier(self._settings, self._clock_ms, snapshot, _RULES)
        except ThrottlewatchError as error:
            log.warning("an earlier scheduler's own alerts cannot be read, so they will not be resolved: %s", error)
            return DirectNotifier(self._settings, self._clock_ms)


def _claim(path: Path) -> int | None:
    """None if another scheduler has it, or there is no room for it."""
    file = None
    try:
        file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.fstat(file).st_size:
            os.pwrite(file, bytes(_FILE_BYTES), 0)
    except OSError:
        if file is not None:
            os.close(file)
        return None
    return file
