"""What processes report of themselves, and one reading of all that the store knows of the pipeline."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from throttlewatch.health.disks import Disk
from throttlewatch.health.faults import HealthEvidence

OVERDUE_PROBES = 4.5
"""A probe or a report is overdue after so many times `probe_every`."""
RECENT_PROBES = 6
"""For so many times `probe_every`, a sender's fault is still news."""
CLOCK_TOLERANCE_SECONDS = 60


class ProcessReport(msgspec.Struct):
    """An intake is `http` or `kafka`. A route is `http`, or `kafka/` and a partition's number."""

    name: str
    parts: list[str]
    probe_seconds: float
    uptime_seconds: float = 0
    routes: list[str] = []
    """Those that it sends probes by."""
    failing: list[str] = []
    """The intakes that it knows not to work."""
    errors: dict[str, str] = {}
    """By intake, its present error. One that is not `failing` may pass before any probe is overdue."""
    unprobed: dict[str, str] = {}
    """By intake, why it may not send probes."""
    refused_senders: list[str] = []
    disks: list[Disk] = []
    direct_outbox: bytes = b""
    """Of a scheduler, while it has alerts that only its memory holds."""
    stopped: bool = False
    age_seconds: float = 0

    @property
    def is_running(self) -> bool:
        return not self.stopped and self.age_seconds < self.probe_seconds * OVERDUE_PROBES


@dataclass(frozen=True)
class PipelineStatus(HealthEvidence):
    processes: list[ProcessReport] = field(default_factory=list)
    probe_ages_seconds: dict[str, float] = field(default_factory=dict)
    kafka_lag: int | None = None
    """Records not yet stored."""
    server_disks: list[Disk] = field(default_factory=list)
    senders_ahead: list[dict[str, Any]] = field(default_factory=list)
    dead_letters: list[dict[str, Any]] = field(default_factory=list)
    own_clock_ahead_seconds: float = 0
    overdue_routes: list[str] = field(default_factory=list)
    is_proven: bool = True
    """Whether a probe has lately come by every route. Just after a start, this is false with no fault."""
    store_error: str = ""
    """Why the store cannot be read. Then little else can be known."""
    write_error: str = ""
    """Why this process cannot store its own report, which is then why others' are missing too."""

    def rules_out(self, rule: str) -> bool:
        return not self.store_error and (self.is_proven or rule != "ingest-stalled")

    @property
    def disks(self) -> list[tuple[str, Disk]]:
        """Each after the words that say where it is."""
        own = [(f"on {process.name}, ", disk) for process in self.running for disk in process.disks]
        return own + [("", disk) for disk in self.server_disks]

    @property
    def running(self) -> list[ProcessReport]:
        return [process for process in self.processes if process.is_running]

    @property
    def overdue_seconds(self) -> float:
        return max((process.probe_seconds for process in self.running), default=0) * OVERDUE_PROBES

    @property
    def routes(self) -> set[str]:
        """Those by which probes must arrive. A process that died is replaced only by one that started after that."""
        ingest = [process for process in self.running if "ingest" in process.parts]
        youngest = min((process.age_seconds + process.uptime_seconds for process in ingest), default=0)
        missed = [process for process in self.processes if not process.stopped and process.age_seconds < youngest]
        return {"http"}.union(*(process.routes for process in ingest + missed))

    @property
    def intake_ages_seconds(self) -> dict[str, float | None]:
        """By intake, how long ago the probe of its slowest route was stored. None while one has never been."""
        ages: dict[str, list[float | None]] = {}
        for route in sorted(self.routes):
            ages.setdefault(intake_of(route), []).append(self.probe_ages_seconds.get(route))
        return {intake: None if None in own else max(filter(None, own), default=0) for intake, own in ages.items()}


def intake_of(route: str) -> str:
    return route.partition("/")[0]
