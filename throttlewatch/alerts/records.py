"""What the alert API tells the dashboard and the command line. Times are in UTC; label values come from callers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, TypeVar

from throttlewatch.health.checks import CHECKS
from throttlewatch.state.people_records import AuditEntry
from throttlewatch.state.records import (
    Block,
    Cause,
    DeliveryAttempt,
    Episode,
    Finding,
    NotificationKind,
    NotSent,
    Outcome,
    Outline,
    StoredAlert,
    matchable,
)
from throttlewatch.times import to_milliseconds, to_time

CALLER_LABELS = ("client", "user", "ip", "ip_prefix")
DeliveryStatus = Literal["queued", "retrying", "grouped", Outcome]

NOT_SENT: dict[NotSent, str] = {
    "silenced": "Not sent, because it was silenced.",
    "unrouted": "Not sent, because the first of the routes that it matches names no receiver.",
    "no_receivers": "Not sent, because the settings file names no receiver.",
    "grouping": "Not sent yet. It will go out together with other alerts of its rule.",
}
_TROUBLE = ("failed", "retrying")
_EXPLANATIONS = {
    "failed": "The receiver never got this notification.",
    "resent": "The receiver refused this notification, and someone had it sent again.",
    "held": "A silence held this notification back.",
    "skipped": "Other alerts of its incident were still firing.",
    "grouped": "The receiver had been paged for its incident, and this alert made it no worse.",
}


@dataclass(frozen=True)
class Delivery:
    """One notification about an alert to one receiver."""

    receiver: str
    notice: NotificationKind
    status: DeliveryStatus
    attempts: int
    delivered_at: datetime | None
    error: str
    queued_at: datetime
    next_attempt_at: datetime | None
    idempotency_key: str
    attempt_log: list[DeliveryAttempt] = field(compare=False)  # Only when one alert is asked for.

    @property
    def explanation(self) -> str:
        return _EXPLANATIONS.get(self.status, "")


def troubled_first(deliveries: Iterable[Delivery]) -> list[Delivery]:
    return sorted(deliveries, key=lambda one: one.status not in _TROUBLE)


def statuses_of(deliveries: Iterable[Delivery]) -> dict[str, DeliveryStatus]:
    """One word for each receiver, those in trouble first. A later success does not hide a notification that failed."""
    made = [one for one in deliveries if one.status not in ("skipped", "resent")]
    made.sort(key=lambda one: (one.receiver, one.status == "retrying", one.status == "failed"))
    return {one.receiver: one.status for one in troubled_first({one.receiver: one for one in made}.values())}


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
    top: dict[str, list[tuple[str, int]]] = field(default_factory=dict)  # The commonest values, by field.
    acknowledged_at: datetime | None = None
    acknowledged_by: str = ""
    acknowledged_note: str = ""
    silenced: bool = False
    deliveries: list[Delivery] = field(default_factory=list)  # Every notification, by receiver and then oldest first.
    not_sent: NotSent = ""
    blocks: list[Block] = field(default_factory=list)  # Those of a rule with an `action`.
    incident: str = ""  # Its id.
    cause: Cause = "unknown"

    @property
    def finding(self) -> Finding | None:
        """`as_alert` sets it. It is no field, and so in no JSON."""
        return vars(self).get("_finding")

    @property
    def fired_at_ms(self) -> int:
        return to_milliseconds(self.fired_at)

    @property
    def resolved_at_ms(self) -> int | None:
        return to_milliseconds(self.resolved_at) if self.resolved_at else None

    @property
    def acknowledged(self) -> bool:
        return self.acknowledged_at is not None

    @property
    def all_labels(self) -> dict[str, str]:
        return matchable(self.rule, self.severity, self.labels, self.incident, self.cause)

    @property
    def delivery_statuses(self) -> dict[str, DeliveryStatus]:
        return statuses_of(self.deliveries)

    def blocks_in_words(self, quote: Callable[[str], str] = str, most: int = 5) -> list[str]:
        """The latest, those that were made first. `quote` is for a caller's text."""
        did, did_not = (
            ("Would have blocked", "Would not have blocked") if self.history else ("Blocked", "Did not block")
        )
        ordered = sorted(self.blocks, key=lambda block: (not block.until_ms, -block.at_ms))
        sentences = [
            f"{did} {quote(block.value)} until {to_time(block.until_ms):%Y-%m-%d %H:%M:%S} UTC."
            if block.until_ms
            else f"{did_not} {quote(block.value) or 'anyone'}: {block.why_not.replace('`', '')}."
            for block in ordered[:most]
        ]
        return sentences + ([f"And {len(ordered) - most:,} more."] if len(ordered) > most else [])

    @property
    def why_not_sent(self) -> str:
        """Empty if it has a notification."""
        if self.history:
            return "Not sent, because imported and replayed history pages nobody."
        return NOT_SENT.get(self.not_sent, "" if self.deliveries else "This state database has no notification of it.")


Listed = Alert | Outline
"""An alert in a list that may be long. `AlertReader.whole` gives the rest of those that are shown."""
AnyAlert = TypeVar("AnyAlert", bound=Listed)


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
    thresholds: list[float | None] = field(default_factory=list)  # One for each time, where the threshold moves.


@dataclass(frozen=True)
class Action:
    """What anyone who sees alerts may know of the audit's entries about them."""

    at: datetime
    by: str
    action: str  # acknowledge, unacknowledge, silence or expire
    subject: str  # The id of the alert, the incident or the silence.
    detail: str


def as_action(entry: AuditEntry) -> Action:
    detail = entry.particulars if entry.action == "silence" else entry.detail
    return Action(entry.at, entry.actor.signature, entry.action, entry.subject, detail)


def as_alert(source: Episode | StoredAlert, **more: Any) -> Alert:
    stored = source if isinstance(source, StoredAlert) else StoredAlert(source)
    episode = stored.episode
    alert = Alert(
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
        blocks=episode.blocks,
        incident=episode.incident_id,
        cause="pipeline" if episode.rule in CHECKS else episode.cause,
        acknowledged_at=stored.acknowledged_at,
        acknowledged_by=stored.acknowledged_by,
        not_sent=stored.not_sent,
        **more,
    )
    vars(alert)["_finding"] = episode.finding
    return alert
