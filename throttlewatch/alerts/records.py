"""What the alert API tells the dashboard and the command line. Times are in UTC; label values come from callers."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Literal

_EPOCH = datetime.fromtimestamp(0, UTC)


def to_time(milliseconds: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=milliseconds)


def to_milliseconds(time: datetime) -> int:
    return (time - _EPOCH) // timedelta(milliseconds=1)


def iso(time: datetime) -> str:
    return time.isoformat(timespec="milliseconds" if time.microsecond else "seconds").replace("+00:00", "Z")


def matchable(rule: str, severity: str, labels: dict[str, str]) -> dict[str, str]:
    """The labels that routes and silences match."""
    return labels | {"rule": rule, "alertname": rule, "severity": severity}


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


@dataclass(frozen=True)
class Silence:
    id: str
    matchers: dict[str, str]
    reason: str
    created_by: str
    created_at: datetime
    expires_at: datetime

    def covers(self, labels: dict[str, str]) -> bool:
        return self.matchers.items() <= labels.items()


@dataclass(frozen=True)
class Action:
    """An entry in the record of what people did."""

    at: datetime
    by: str
    action: str  # acknowledge, silence or expire
    subject: str  # The id of the alert or the silence.
    detail: str
