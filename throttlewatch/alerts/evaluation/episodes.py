"""How breaches become alerts. No I/O and no clock; times are milliseconds since the epoch.

A breach only ever starts or extends an episode. Folding the same breach in twice, or in pieces, changes nothing,
which is what lets a range be evaluated again after late data, a failure or a crash.
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from throttlewatch.alerts.records import Alert, matchable, to_time
from throttlewatch.alerts.rules import HealthRule, RatioRule, Rule

Labels = tuple[tuple[str, str], ...]


class Breach(NamedTuple):
    """A rule's threshold was exceeded from `start` up to `end`.

    `fires_at` is None for one too short to raise an alert. It still keeps an existing alert from resolving.
    """

    labels: Labels
    start: int
    end: int
    fires_at: int | None
    value: float
    summary: str = ""


class Episode(msgspec.Struct):
    """One alert. It resolves at `quiet_at`, unless another breach comes first or the data stops before then."""

    id: str
    rule: str
    labels: Labels
    severity: str
    threshold: float
    runbook: str
    fired_at: int
    breached_until: int
    quiet_at: int
    value: float
    summary: str
    resolved: bool = False
    late: bool = False
    top: dict[str, list[tuple[str, int]]] = {}

    @property
    def all_labels(self) -> dict[str, str]:
        return matchable(self.rule, self.severity, dict(self.labels))

    @property
    def services(self) -> set[str]:
        named = dict(self.labels).get("service")
        return {named} if named else {service for service, _ in self.top.get("service", ())}

    def as_alert(self, **more: Any) -> Alert:
        return Alert(
            id=self.id,
            rule=self.rule,
            labels=dict(self.labels),
            severity=self.severity,
            state="resolved" if self.resolved else "firing",
            fired_at=to_time(self.fired_at),
            resolved_at=to_time(self.quiet_at) if self.resolved else None,
            summary=self.summary,
            value=self.value,
            threshold=self.threshold,
            late=self.late,
            runbook=self.runbook,
            top=self.top,
            **more,
        )


def fold(rule: Rule, episodes: Iterable[Episode], breaches: Iterable[Breach]) -> list[Episode]:
    """Extend `episodes` in place with the breaches that continue them, and return the episodes that others start."""
    by_labels: dict[Labels, list[Episode]] = defaultdict(list)
    for episode in sorted(episodes, key=lambda episode: episode.fired_at):
        by_labels[episode.labels].append(episode)
    started = []
    for breach in sorted(breaches, key=lambda breach: breach.start):
        own = by_labels[breach.labels]
        if touched := _touched(rule, own, breach):
            _extend(rule, touched, breach)
        elif breach.fires_at is not None:
            started.append(_start(rule, breach, breach.fires_at))
            own.append(started[-1])
            if len(own) > 1 and own[-2].fired_at > breach.fires_at:
                own.sort(key=lambda episode: episode.fired_at)
    return started


def _touched(rule: Rule, episodes: list[Episode], breach: Breach) -> list[Episode]:
    """The episodes that a breach belongs to, latest first. Late data can join two that were raised apart."""
    touched = []
    for episode in reversed(episodes):
        if breach.start >= episode.quiet_at and breach.start > episode.breached_until:
            break
        leads_up_to_it = breach.fires_at is not None and breach.end + rule.resolve_after > _began(rule, episode)
        if breach.end >= episode.fired_at or leads_up_to_it:
            touched.append(episode)
    return touched


def _began(rule: Rule, episode: Episode) -> int:
    return episode.fired_at - (rule.window if isinstance(rule, RatioRule) else 0)


def _extend(rule: Rule, touched: list[Episode], breach: Breach) -> None:
    latest, earliest = touched[0], touched[-1]
    if breach.fires_at is not None:
        earliest.fired_at = min(earliest.fired_at, breach.fires_at)
    for later, earlier in itertools.pairwise(touched):
        earlier.breached_until = max(earlier.breached_until, min(breach.end, later.fired_at))
        earlier.quiet_at = min(earlier.breached_until + rule.resolve_after, later.fired_at)
    if breach.end > latest.breached_until:
        latest.breached_until, latest.quiet_at = breach.end, breach.end + rule.resolve_after
    if isinstance(rule, HealthRule) or breach.value > latest.value:
        latest.value, latest.summary = breach.value, _summary(rule, breach)


def _start(rule: Rule, breach: Breach, fired_at: int) -> Episode:
    identity = msgspec.json.encode([rule.name, breach.labels, fired_at])
    return Episode(
        id=hashlib.blake2b(identity, digest_size=8).hexdigest(),
        rule=rule.name,
        labels=breach.labels,
        severity=rule.severity,
        threshold=float(rule.above),
        runbook=rule.runbook or "",
        fired_at=fired_at,
        breached_until=breach.end,
        quiet_at=breach.end + rule.resolve_after,
        value=breach.value,
        summary=_summary(rule, breach),
    )


def _summary(rule: Rule, breach: Breach) -> str:
    return breach.summary if isinstance(rule, HealthRule) else rule.summarize(breach.value)


def merge_ranges(ranges: Iterable[tuple[int, int]], gap: int = 0) -> list[tuple[int, int]]:
    """The fewest `[start, end)` ranges, in order, that hold all of these. Ranges within `gap` become one."""
    merged: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1] + gap:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        elif start < end:
            merged.append((start, end))
    return merged
