"""Whether this process can do its job."""

from collections.abc import Callable

from throttlewatch.health.faults import Fault
from throttlewatch.health.monitor import Monitor

_STARTING = Fault("starting", "The first checks have not ended", "wait a few seconds")


class Readiness:
    """`scheduler_faults` gives those of this process's scheduler, each with the time at which it began."""

    def __init__(self, monitor: Monitor, scheduler_faults: Callable[[], list[tuple[Fault, float]]] = list) -> None:
        self.monitor, self._scheduler_faults = monitor, scheduler_faults

    def obstacles(self, part: str | None = None) -> list[Fault]:
        """What keeps one part of this process, or any, from its job. Alerts need every intake, and pages none."""
        parts = [part] if part else self.monitor.parts
        if "alerts" in parts:
            found = [fault for fault, _ in self._scheduler_faults()]
            found += [fault for fault in self.monitor.faults() if fault.is_blinding]
        elif "ingest" in parts:
            found = self.monitor.own_faults()
        else:
            found = [fault for fault in self.monitor.own_faults() if fault.rule == "clickhouse-unreachable"]
        distinct = list({(fault.rule, fault.labels): fault for fault in found}.values())
        has_started = self.monitor.is_proven if "alerts" in parts else self.monitor.has_checked
        return distinct or ([] if has_started else [_STARTING])

    def known_faults(self) -> list[tuple[Fault, float]]:
        """All that this process knows of without the state database, each with the time at which it began."""
        return [*self._scheduler_faults(), *((fault, self.monitor.since(fault)) for fault in self.monitor.faults())]
