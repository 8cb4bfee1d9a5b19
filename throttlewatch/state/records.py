"""What the tables of alerts take and return. Loads no database library, so pure logic can use these too."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

import msgspec

from throttlewatch.text import fold

Labels = tuple[tuple[str, str], ...]
NotificationKind = Literal["firing", "reminder", "resolved"]
Outcome = Literal["delivered", "failed", "held", "skipped", "resent"]
NotSent = Literal["", "silenced", "unrouted", "no_receivers", "grouping"]


def matchable(rule: str, severity: str, labels: dict[str, str]) -> dict[str, str]:
    """The labels that routes and silences match."""
    return labels | {"rule": rule, "alertname": rule, "severity": severity}


def matched_forms(label: str, values: Sequence[str]) -> list[str]:
    """What these values of a filter match. The limiter normalizes a person's name, and people write any form."""
    folded = map(fold, values) if label in ("client", "user", "target") else ()
    return list(dict.fromkeys([*values, *folded]))


class Block(msgspec.Struct, frozen=True):
    """What a rule did about an `ip` or a `client`: it blocked it up to `until_ms`, or else says `why_not`."""

    field: str
    value: str
    at_ms: int
    until_ms: int = 0
    why_not: str = ""


class Episode(msgspec.Struct):
    """One alert. It resolves at `resolves_at_ms`, unless a breach or a gap in data comes first.

    It is stored as JSON: a new field needs a default, and a renamed one keeps its stored name.
    """

    id: str
    rule: str
    labels: Labels
    severity: str
    threshold: float
    runbook: str
    fired_at_ms: int = msgspec.field(name="fired_at")
    breached_until_ms: int = msgspec.field(name="breached_until")
    resolves_at_ms: int = msgspec.field(name="quiet_at")
    value: float
    summary: str
    resolved: bool = False
    late: bool = False
    top: dict[str, list[tuple[str, int]]] = {}
    measure_digest: str = ""  # Of what its rule measured when it fired.
    blocks: list[Block] = []

    @property
    def all_labels(self) -> dict[str, str]:
        return matchable(self.rule, self.severity, dict(self.labels))

    @property
    def services(self) -> set[str]:
        named = dict(self.labels).get("service")
        return {named} if named else {service for service, _ in self.top.get("service", ())}


class StoredAlert(NamedTuple):
    episode: Episode
    acknowledged_at: datetime | None = None
    acknowledged_by: str = ""
    uncopied_changes: int = 0  # That ClickHouse has not had.
    not_sent: NotSent = ""  # Why it has no notification.


class StoredNotification(NamedTuple):
    """A notification, without its body. It is pending until it has an `outcome`."""

    id: int
    receiver: str
    queue: str  # A receiver gets those of one queue in order. Each rule has its own.
    kind: NotificationKind
    created_at_ms: int
    idempotency_key: str = ""
    incident: str = ""  # For PagerDuty: the one that it opens or belongs to.
    alert_count: int = 1
    late: bool = False  # It announces alerts that were raised from late events.
    attempts: int = 0
    next_attempt_at_ms: int = 0
    finished_at_ms: int | None = None
    outcome: Outcome | None = None
    error: str = ""  # Of the last attempt.


class LedgerEntry(NamedTuple):
    """One notification about one alert."""

    notification: StoredNotification
    held: bool


@dataclass(frozen=True)
class DeliveryAttempt:
    at: datetime
    error: str  # Empty if the receiver took the notification.


@dataclass(frozen=True)
class Silence:
    id: str
    matchers: dict[str, str]
    reason: str
    created_by: str
    created_at: datetime
    expires_at: datetime

    def covers(self, labels: dict[str, str]) -> bool:
        return all(labels.get(name) in matched_forms(name, [value]) for name, value in self.matchers.items())
