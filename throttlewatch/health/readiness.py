"""Whether this process can do its job."""

from collections.abc import Callable

from throttlewatch.health.checks import blinding, faults_in
from throttlewatch.health.faults import Fault
from throttlewatch.health.monitor import Monitor

_STARTING = Fault("The first checks have not ended", "wait a few seconds", rule="starting")


class Readiness:
    """`scheduler_faults` gives those that keep this process's scheduler from alerting."""

    def __init__(self, monitor: Monitor, scheduler_faults: Callable[[], list[Fault]] = list) -> None:
        self.monitor, self._scheduler_faults = monitor, scheduler_faults

    def obstacles(self, part: str | None = None) -> list[Fault]:
        """What keeps one part of this process, or any, from its job. Alerts need every intake, and pages none."""
        parts, monitor = [part] if part else self.monitor.parts, self.monitor
        if "alerts" in parts:
            found, has_started = self._scheduler_faults() + blinding(monitor.faults()), monitor.status().is_proven
        else:
            found = blinding(faults_in(monitor.own_status())) if "ingest" in parts or monitor.store_error else []
            has_started = monitor.has_checked
        return list({fault.key: fault for fault in found}.values()) or ([] if has_started else [_STARTING])

    def known_faults(self) -> list[Fault]:
        """All that this process knows of without the state database."""
        return self._scheduler_faults() + self.monitor.faults()
