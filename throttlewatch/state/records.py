"""What the tables of alerts take and return. Loads no database library, so pure logic can use these too."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import ClassVar, Literal, NamedTuple, Protocol

import msgspec

from throttlewatch.text import fold
from throttlewatch.times import to_milliseconds

Labels = tuple[tuple[str, str], ...]
NotificationKind = Literal["firing", "reminder", "resolved"]
Outcome = Literal["delivered", "failed", "held", "skipped", "resent"]
NotSent = Literal["", "silenced", "unrouted", "no_receivers", "grouping"]
Cause = Literal[
    "attack", "one-caller", "shared-address", "limit-changed", "release", "growth", "quota", "pipeline", "unknown"
]
LoginSign = Literal["", "accounts", "addresses", "takeover"]
"""What an alert shows of an attack on logins: many accounts are tried, many addresses try, or one got in."""

_COMPLEMENT = str.maketrans("0123456789abcdef", "fedcba9876543210")


def counterpart(id: str) -> str:
    """The id of the incident that an alert opens, and the other way round. So an old link always finds its alert."""
    return id.translate(_COMPLEMENT)


def matchable(rule: str, severity: str, labels: dict[str, str], incident: str, cause: Cause) -> dict[str, str]:
    """The labels that routes and silences match."""
    return {"incident": incident, "cause": cause} | labels | {"rule": rule, "alertname": rule, "severity": severity}


def matched_forms(label: str, values: Sequence[str]) -> list[str]:
    """What these values of a filter match. The limiter normalizes a person's name, and people write any form."""
    folded = map(fold, values) if label in ("client", "user", "target", "customer") else ()
    return list(dict.fromkeys([*values, *folded]))


class Block(msgspec.Struct, frozen=True):
    """What a rule did about an `ip` or a `client`: it blocked it up to `until_ms`, or else says `why_not`."""

    field: str
    value: str
    at_ms: int
    until_ms: int = 0
    why_not: str = ""


class Finding(msgspec.Struct, frozen=True, omit_defaults=True):
    """Why an alert fired. `summary` and `affected` are our own words, with a `{place}` for each of the `names`."""

    cause: Cause
    key: str  # Alerts with one key that fire together are one incident.
    summary: str = ""
    affected: str = ""
    names: dict[str, str] = {}
    related: list[str] = []  # The keys of findings that may be the same trouble, seen less or more clearly.
    attackers: list[str] = []  # The addresses that may be offered for blocking.
    is_doubtful: bool = False  # A release may explain what looks like scraping.
    sign: LoginSign = ""
    until_ms: int = 0  # The end of its evidence.
    raised_ms: int = 0  # When the scheduler raised its alert.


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
    incident: str = ""  # Empty for one that resolved under an earlier release.
    finding: Finding | None = None

    @property
    def incident_id(self) -> str:
        return self.incident or counterpart(self.id)

    @property
    def cause(self) -> Cause:
        return self.finding.cause if self.finding else "unknown"

    @property
    def is_takeover(self) -> bool:
        return bool(self.finding and self.finding.sign == "takeover")

    @property
    def all_labels(self) -> dict[str, str]:
        return matchable(self.rule, self.severity, dict(self.labels), self.incident_id, self.cause)

    @property
    def services(self) -> set[str]:
        named = dict(self.labels).get("service")
        return {named} if named else {service for service, _ in self.top.get("service", ())}


class _FindingOutline(msgspec.Struct, gc=False):
    cause: Cause


class Outline(msgspec.Struct, gc=False):
    """What it takes to count, order and filter thousands of stored episodes. It reads as the API's `Alert` does."""

    id: str
    rule: str
    severity: str
    value: float
    labels_json: msgspec.Raw = msgspec.field(name="labels")
    fired_at_ms: int = msgspec.field(name="fired_at")
    resolves_at_ms: int = msgspec.field(name="quiet_at")
    resolved: bool = False
    top_json: msgspec.Raw = msgspec.field(name="top", default=msgspec.Raw(b"{}"))
    stored_incident: str = msgspec.field(name="incident", default="")
    finding: _FindingOutline | None = None
    history: ClassVar[bool] = False

    @property
    def cause(self) -> Cause:
        return self.finding.cause if self.finding else "unknown"

    @property
    def labels(self) -> dict[str, str]:
        return dict(_LABELS.decode(self.labels_json))

    @property
    def top(self) -> dict[str, list[tuple[str, int]]]:
        return _TOP.decode(self.top_json)

    @property
    def incident(self) -> str:
        return self.stored_incident or counterpart(self.id)

    @property
    def state(self) -> str:
        return "resolved" if self.resolved else "firing"

    @property
    def resolved_at_ms(self) -> int | None:
        return self.resolves_at_ms if self.resolved else None


_LABELS, _TOP = msgspec.json.Decoder(Labels), msgspec.json.Decoder(dict[str, list[tuple[str, int]]])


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
    thread: str = ""  # For people: what ties a page to its reminders and its end.
    alert_count: int = 1
    late: bool = False  # It announces alerts that were raised from late events.
    attempts: int = 0
    next_attempt_at_ms: int = 0
    finished_at_ms: int | None = None
    outcome: Outcome | None = None
    error: str = ""  # Of the last attempt.
    cause: str = ""  # For people: this and the next are what they have now been told of its incident.
    severity: str = ""


class LedgerEntry(NamedTuple):
    """One notification about one alert."""

    notification: StoredNotification
    held: bool
    joined: bool = False  # The alert came later, to an incident that this notification is about.


@dataclass(frozen=True)
class DeliveryAttempt:
    at: datetime
    error: str  # Empty if the receiver took the notification.


class Silenceable(Protocol):
    @property
    def all_labels(self) -> dict[str, str]: ...

    @property
    def finding(self) -> Finding | None: ...


@dataclass(frozen=True)
class Silence:
    id: str
    matchers: dict[str, str]
    reason: str
    created_by: str
    created_at: datetime
    expires_at: datetime

    def covers(self, alert: Silenceable) -> bool:
        """The silence of an incident does not hide an account that is taken afterwards."""
        labels, finding = alert.all_labels, alert.finding
        taken_ms = finding.raised_ms if finding and finding.sign == "takeover" else 0
        if "incident" in self.matchers and taken_ms > to_milliseconds(self.created_at):
            return False
        return all(labels.get(name) in matched_forms(name, [value]) for name, value in self.matchers.items())
