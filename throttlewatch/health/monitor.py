"""One process's watch on the pipeline: it sends probes, reports on itself, and reads what all have reported."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

import msgspec

from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.writing.probes import write_process_report
from throttlewatch.health.checks import blinding, faults_in
from throttlewatch.health.disks import local_disks
from throttlewatch.health.faults import Fault
from throttlewatch.health.reading import StatusReader
from throttlewatch.health.settings import DEFAULT_PROBE_SECONDS
from throttlewatch.health.status import OVERDUE_PROBES, PipelineStatus, ProcessReport, intake_of
from throttlewatch.jobs import BackgroundJob, Jobs
from throttlewatch.times import SECOND_MS

log = logging.getLogger(__name__)

_STOP_SECONDS, _RETRY_SECONDS, _UNSETTLED_SECONDS = 3, 2, 0.5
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
        """Those that the intake is refusing for a fault of their own, each with that fault."""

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
        jobs: Jobs | None = None,
    ) -> None:
        self.probe_seconds, self.parts = probe_seconds, sorted(parts)
        self._store, self._probers, self._clock, self._jobs = store, probers, clock, jobs or Jobs()
        self._reader = StatusReader(store, probe_seconds, clock, self._jobs.clock)
        self._identity = ProcessReport(name, self.parts, probe_seconds)
        self._started = self._jobs.clock()
        self._status = PipelineStatus()
        self._awaited_since: dict[str, float] = {}
        self._since_ms: dict[tuple[object, ...], int] = {}

        def add(job: str, work: Callable[[], None]) -> BackgroundJob:
            return self._jobs.add(job, work, probe_seconds, retry_seconds=_RETRY_SECONDS)

        add("measuring the disks", self._measure_disks)
        self._probing = {intake: add(f"a probe of {each.address}", each.send) for intake, each in probers.items()}
        # A dashboard may be reading a replica that takes no writes.
        self._reporting = add("this process's report", self._report) if self.parts != ["dashboard"] else None
        self._reading = add("reading the pipeline's status", self._read)

    def start(self) -> None:
        self._jobs.start()

    def stop(self) -> None:
        self._jobs.stop(_STOP_SECONDS)
        for intake, job in self._probing.items():
            if job.wait_idle(0):
                self._probers[intake].close()
        if self._reporting and self._reporting.wait_idle(0) and not self._reporting.error:
            (last_report := threading.Thread(target=self._report_stop, daemon=True)).start()
            last_report.join(_STOP_SECONDS)

    def carry(self, direct_outbox: bytes) -> None:
        """Put it into this process's reports."""
        self._identity.direct_outbox = direct_outbox

    def check_now(self) -> None:
        """One round of every job, on the caller's thread."""
        for job in self._jobs.all:
            job.run()

    @property
    def has_checked(self) -> bool:
        return all(job.has_run or self._error(job) for job in self._jobs.all)

    @property
    def store_error(self) -> str:
        return self._error(self._reading)

    def status(self) -> PipelineStatus:
        """The last reading, with this process as it is now."""
        own = self._own_report()
        others = [process for process in self._status.processes if process.name != own.name]
        status = replace(self._status, processes=[own, *others], write_error=self._error(self._reporting))
        ages = status.intake_ages_seconds.values()
        is_proven = self.has_checked and all(age is not None and age <= status.overdue_seconds for age in ages)
        return replace(status, is_proven=is_proven)

    def evidence(self) -> PipelineStatus:
        """While the store cannot be read, the last reading says nothing of the present."""
        return replace(self.own_status(), is_proven=False) if self.store_error else self.status()

    def own_status(self) -> PipelineStatus:
        """Of this process alone."""
        own = self._own_report()
        overdue = [route for route in self._status.overdue_routes if route in own.routes]
        return replace(
            PipelineStatus([own], kafka_lag=self._status.kafka_lag, server_disks=self._status.server_disks),
            overdue_routes=overdue,
            store_error=self.store_error,
            write_error=self._error(self._reporting),
        )

    def faults(self) -> list[Fault]:
        """Of the whole pipeline, each since this process first saw it."""
        now_ms = round(self._clock() * SECOND_MS)
        return [fault.since(self._since_ms.get(fault.key, now_ms)) for fault in faults_in(self.evidence())]

    @property
    def sees_everything(self) -> bool:
        return self.status().is_proven and not blinding(self.faults())

    def _error(self, job: BackgroundJob | None, asked: str = "ClickHouse") -> str:
        """Why its last run failed, or that the present one hangs."""
        if job and not job.error and (waited := job.running_seconds) > self.probe_seconds * OVERDUE_PROBES:
            return f"no answer in {waited:.0f} s from {asked}"
        return job.error if job else ""

    def _own_report(self) -> ProcessReport:
        probers = self._probers
        unsent = {intake: self._error(self._probing[intake], each.address) for intake, each in probers.items()}
        errors = {intake: each.intake_error() or unsent[intake] for intake, each in probers.items()}
        failing = [intake for intake, error in unsent.items() if error]
        # A table may refuse events while probes, which have their own, still get through.
        if probers and (refusal := self._store.counters.write_error(_RETRIED_WITHIN_SECONDS)):
            errors["store"], failing = refusal, list(probers)
        return msgspec.structs.replace(
            self._identity,
            uptime_seconds=self._jobs.clock() - self._started,
            routes=[route for prober in probers.values() for route in prober.routes],
            failing=failing,
            errors={intake: error[:500] for intake, error in errors.items() if error},
            refused_senders=[sender for prober in probers.values() for sender in prober.refused_senders()],
            unprobed={intake: prober.refusal for intake, prober in probers.items() if prober.refusal},
        )

    def _measure_disks(self) -> None:
        self._identity.disks = list(local_disks(self._store.data))
        present = {fault.key: fault for fault in self.faults()}
        for key, fault in present.items():
            if key not in self._since_ms:
                log.warning("%s", fault.what, extra={"rule": fault.rule, "next_step": fault.next_step})
        for rule, _ in self._since_ms.keys() - present.keys():
            log.info("a fault is over", extra={"rule": rule})
        self._since_ms = {key: fault.since_ms for key, fault in present.items()}

    def _report(self) -> None:
        write_process_report(self._store, self._identity.name, msgspec.json.encode(self._own_report()).decode())

    def _report_stop(self) -> None:
        self._identity.stopped = True
        with suppress(StoreError):
            self._report()

    def _read(self) -> None:
        if self._reading.error:
            self._awaited_since = {}  # No probe could be stored meanwhile, so each gets its time from zero.
        began = self._jobs.clock()
        self._status = replace(self._reader.read(), overdue_routes=self._status.overdue_routes)
        status = self.status()
        # An intake that is known to fail gets its time from zero once it works, and is not taken for one that lags.
        failing = {intake for process in status.running for intake in process.failing}
        self._awaited_since = {
            route: began if intake_of(route) in failing else self._awaited_since.get(route, began)
            for route in status.routes
        }
        overdue = [
            route
            for route, since in self._awaited_since.items()
            if min(began - since, status.probe_ages_seconds.get(route, began - since)) > status.overdue_seconds
        ]
        self._status = replace(self._status, overdue_routes=overdue)
        if not (status.is_proven or overdue or failing):
            self._reading.run_within(_UNSETTLED_SECONDS)
