"""What the alert API tells the dashboard and the command line. Times are in UTC; label values come from callers."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from throttlewatch.state.records import Episode, StoredAlert, matchable
from throttlewatch.times import to_time


@dataclass(frozen=True)
class Delivery:
    """The latest notice about one alert to one receiver."""

    receiver: str
    notice: str  # firing, reminder or resolved
    status: str  # queued, retrying, delivered or failed
    attempts: int
    delivered_at: datetime | None
    error: str


@dataclass(frozen=True)
class Alert:
    id: str
    rule: str
    labels: dict[str, str]
    severity: str
    state: Literal["firing", "resolved"]
    fired_at: datetime
    resolved_at: datetime | None
    summary: str
    value: float  # The highest so far. A ratio is a fraction of 1.
    threshold: float
    late: bool = False
    history: bool = False  # What the rules would have raised on stored rows. It paged nobody.
    runbook: str = ""
    top: dict[str, list[tuple[str, int]]] = field(default_factory=dict)  # By client, ip, endpoint, service, policy.
    acknowledged_at: datetime | None = None
    acknowledged_by: str = ""
    silenced: bool = False
    deliveries: list[Delivery] = field(default_factory=list)

    @property
    def acknowledged(self) -> bool:
        return self.acknowledged_at is not None

    @property
    def all_labels(self) -> dict[str, str]:
        return matchable(self.rule, self.severity, self.labels)


@dataclass(frozen=True)
class Pending:
    """A condition that holds, but not yet for long enough to fire."""

    rule: str
    labels: dict[str, str]
    since: datetime


@dataclass(frozen=True)
class Chart:
    """What a rule measured around one alert. A value is None where there was nothing to measure."""

    times: list[datetime]
    values: list[float | None]
    threshold: float
    unit: Literal["ratio", "count"]
    title: str


def as_alert(source: Episode | StoredAlert, **more: Any) -> Alert:
    stored = source if isinstance(source, StoredAlert) else StoredAlert(source)
    episode = stored.episode
    return Alert(
        id=episode.id,
        rule=episode.rule,
        labels=dict(episode.labels),
        severity=episode.severity,
        state="resolved" if episode.resolved else "firing",
        fired_at=to_time(episode.fired_at_ms),
        resolved_at=to_time(episode.resolves_at_ms) if episode.resolved else None,
        summary=episode.summary,
        value=episode.value,
        threshold=episode.threshold,
        late=episode.late,
        runbook=episode.runbook,
        top=episode.top,
        acknowledged_at=stored.acknowledged_at,
        acknowledged_by=stored.acknowledged_by,
        **more,
    )
