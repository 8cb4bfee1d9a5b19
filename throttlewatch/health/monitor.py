"""One process's watch on the pipeline: it sends probes, reports on itself, and reads what all have reported."""

import logging
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Protocol

import msgspec

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.probes import write_process_report
from throttlewatch.health import diagnosis
from throttlewatch.health.checks import Check
from throttlewatch.health.disks import local_disks
from throttlewatch.health.faults import Fault
from throttlewatch.health.settings import DEFAULT_PROBE_SECONDS
from throttlewatch.health.status import OVERDUE_PROBES, PipelineStatus, ProcessReport, intake_of, read_status

log = logging.getLogger(__name__)

_STOP_SECONDS = 3
_RETRIED_WITHIN_SECONDS = 5
"""Senders and workers repeat a refused batch sooner than this."""


class Prober(Protocol):
    """Sends probes into one intake."""

    address: str
    """Where it sends them, with no credentials."""
    routes: list[str]
    """Those by which its probes should arrive."""
    refusal: str
    """Why it may not send probes, which is no fault of the intake."""

    def send(self) -> None:
        """Raises if the intake does not take them."""

    def intake_error(self) -> str:
        """What the intake itself says is wrong at present."""

    def refused_senders(self) -> list[str]:
        """Those that the intake is turning away for a fault of their own, each with that fault."""

    def close(self) -> None: ...


class Monitor:
    """Its answers come from memory, so they are given at once even while ClickHouse, Kafka or a disk hangs."""

    def __init__(
        self,
        store: EventStore,
        name: str,
        parts: Collection[str],
        probers: Mapping[str, Prober],
        probe_seconds: float = DEFAULT_PROBE_SECONDS,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.probe_seconds, self.overdue_seconds = probe_seconds, probe_seconds * OVERDUE_PROBES
        self._store, self._probers, self._clock = store, probers, clock
        self.parts = sorted(parts)
        self._identity = ProcessReport(name, self.parts, probe_seconds)
        self._started = time.monotonic()
        self._status = PipelineStatus()
        self._awaited_since: dict[str, float] = {}
        self._overdue_routes: list[str] = []
        self._since: dict[tuple[object, ...], float] = {}

        def check(asked: str, attempt: Callable[[], bool | None]) -> Check:
            return Check(asked, attempt, probe_seconds, self.overdue_seconds)

        self._probing = {intake: check(prober.address, prober.send) for intake, prober in probers.items()}
        self._measuring, self._reading = check("the disks", self._measure_disks), check("ClickHouse", self._read)
        self._reporting = check("ClickHouse", self._report)
        # A dashboard may be reading a replica that takes no writes.
        self._reports = set(parts) != {"dashboard"}
        self._checks = [self._measuring, *self._probing.values(), *[self._reporting] * self._reports, self._reading]

    def start(self) -> None:
        for check in self._checks:
            check.start()

    def stop(self) -> None:
        deadline = time.monotonic() + _STOP_SECONDS
        for check in self._checks:
            check.stop()
        for intake, check in self._probing.items():
            if check.wait_stopped(deadline):
                self._probers[intake].close()
        self._reading.wait_stopped(deadline)
        if self._reports and self._reporting.wait_stopped(deadline) and not self._reporting.error:
            self._identity.stopped = True
            goodbye = Check("ClickHouse", self._report, _STOP_SECONDS, _STOP_SECONDS)
            goodbye.start(once=True)
            goodbye.wait_stopped(time.monotonic() + _STOP_SECONDS)

    def check_now(self) -> None:
        """One round of every check, on the caller's thread."""
        for check in self._checks:
            check.run_once()

    @property
    def has_checked(self) -> bool:
        return all(check.has_run or check.error for check in self._checks)

    @property
    def is_proven(self) -> bool:
        """Whether a probe has lately come by every route. Just after a start, this is false with no fault."""
        status = self.status()
        ages = status.intake_ages_seconds.values()
        return self.has_checked and all(age is not None and age <= status.overdue_seconds for age in ages)

    @property
    def sees_everything(self) -> bool:
        return self.is_proven and not any(fault.is_blinding for fault in self.faults())

    @property
    def store_error(self) -> str:
        return self._reading.error

    def status(self) -> PipelineStatus:
        """The last reading, with this process as it is now."""
        own = self._own_report()
        others = [process for process in self._status.processes if process.name != own.name]
        return replace(self._status, processes=[own, *others])

    def own_status(self) -> PipelineStatus:
        """Of this process alone."""
        return PipelineStatus([self._own_report()])

    def faults(self) -> list[Fault]:
        """Of the whole pipeline. While the store cannot be read, little else can be known."""
        if error := self.store_error:
            return [diagnosis.store_fault(error), *diagnosis.warnings(self.own_status())]
        status = self.status()
        return [*diagnosis.stalls(status, self._overdue_routes, self._reporting.error), *diagnosis.warnings(status)]

    def own_faults(self) -> list[Fault]:
        """Those that keep this process from reading the store, or from storing events."""
        if error := self.store_error:
            return [diagnosis.store_fault(error)]
        own = self._own_report()
        overdue = [route for route in self._overdue_routes if route in own.routes]
        return list(diagnosis.stalls(replace(self._status, processes=[own]), overdue, self._reporting.error))

    def since(self, fault: Fault) -> float:
        """When this process first saw it, by its clock."""
        return self._since.get((fault.rule, fault.labels), self._clock())

    def _own_report(self) -> ProcessReport:
        errors = {intake: each.intake_error() or self._probing[intake].error for intake, each in self._probers.items()}
        failing = [intake for intake, check in self._probing.items() if check.error]
        # A table may refuse events while probes, which have their own, still get through.
        if self._probers and (refusal := self._store.counters.write_error(_RETRIED_WITHIN_SECONDS)):
            errors["store"], failing = refusal, list(self._probers)
        return msgspec.structs.replace(
            self._identity,
            uptime_seconds=time.monotonic() - self._started,
            routes=[route for prober in self._probers.values() for route in prober.routes],
            failing=failing,
            errors={intake: error[:500] for intake, error in errors.items() if error},
            refused_senders=[sender for prober in self._probers.values() for sender in prober.refused_senders()],
            unprobed={intake: prober.refusal for intake, prober in self._probers.items() if prober.refusal},
        )

    def _measure_disks(self) -> None:
        self._identity.disks = list(local_disks(self._store.data))
        self._log_changes()

    def _report(self) -> None:
        write_process_report(self._store, self._identity.name, msgspec.json.encode(self._own_report()).decode())

    def _read(self) -> bool:
        if self._reading.error:
            self._awaited_since = {}  # No probe could be stored meanwhile, so each gets its time afresh.
        began = time.monotonic()
        self._status = read_status(self._store, self.probe_seconds, self._clock)
        status = self.status()
        # An intake that is known to fail gets its time afresh once it works, and is not then taken for one that lags.
        failing = {intake for process in status.running for intake in process.failing}
        self._awaited_since = {
            route: began if intake_of(route) in failing else self._awaited_since.get(route, began)
            for route in status.routes
        }
        self._overdue_routes = [
            route
            for route, since in self._awaited_since.items()
            if min(began - since, status.probe_ages_seconds.get(route, began - since)) > status.overdue_seconds
        ]
        return self.is_proven or bool(self._overdue_routes or failing)

    def _log_changes(self) -> None:
        present = {(fault.rule, fault.labels): fault for fault in self.faults()}
        for key, fault in present.items():
            if key not in self._since:
                log.warning("%s", fault.what, extra={"rule": fault.rule, "next_step": fault.next_step})
        for rule, _ in self._since.keys() - present.keys():
            log.info("a fault is over", extra={"rule": rule})
        self._since = {key: self._since.get(key, self._clock()) for key in present}
