"""How breaches become alerts. No I/O and no clock; times are milliseconds since the epoch.

A breach only ever starts or extends an episode. Folding the same breach in twice, or in pieces, changes nothing,
which is what lets a range be evaluated again after late data, a failure or a crash.
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from throttlewatch.alerts.rules.kinds import HealthRule, RatioRule, Rule, SurgeRule
from throttlewatch.state.records import Episode, Labels


class Breach(NamedTuple):
    """A rule's threshold was exceeded from `start_ms` up to `end_ms`.

    `fires_at_ms` is None for one too short to raise an alert. It still keeps an existing alert from resolving.
    """

    labels: Labels
    start_ms: int
    end_ms: int
    fires_at_ms: int | None
    value: float
    summary: str = ""
    threshold: float | None = None  # Where it is not the rule's `above`.


def fold(rule: Rule, episodes: Iterable[Episode], breaches: Iterable[Breach]) -> list[Episode]:
    """Extend `episodes` in place with the breaches that continue them, and return the episodes that others start."""
    by_labels: dict[Labels, list[Episode]] = defaultdict(list)
    for episode in sorted(episodes, key=lambda episode: episode.fired_at_ms):
        by_labels[episode.labels].append(episode)
    started, measure_digest = [], _measure_digest(rule)
    for breach in sorted(breaches, key=lambda breach: breach.start_ms):
        own = by_labels[breach.labels]
        if touched := _touched(rule, own, breach):
            _extend(rule, touched, breach)
            if touched[0].measure_digest in ("", measure_digest):  # Values of another measure are no peak of this one.
                _raise_peak(rule, touched[0], breach)
        elif breach.fires_at_ms is not None:
            started.append(_start(rule, breach, breach.fires_at_ms, measure_digest))
            own.append(started[-1])
            if len(own) > 1 and own[-2].fired_at_ms > breach.fires_at_ms:
                own.sort(key=lambda episode: episode.fired_at_ms)
    return started


def _touched(rule: Rule, episodes: list[Episode], breach: Breach) -> list[Episode]:
    """The episodes that a breach belongs to, latest first. Late data can join two that were raised apart."""
    touched = []
    for episode in reversed(episodes):
        if breach.start_ms >= episode.resolves_at_ms and breach.start_ms > episode.breached_until_ms:
            break
        leads_up_to_it = breach.fires_at_ms is not None and breach.end_ms + rule.resolve_after > _began(rule, episode)
        if breach.end_ms >= episode.fired_at_ms or leads_up_to_it:
            touched.append(episode)
    return touched


def _began(rule: Rule, episode: Episode) -> int:
    return episode.fired_at_ms - (rule.window if isinstance(rule, RatioRule) else 0)


def _extend(rule: Rule, touched: list[Episode], breach: Breach) -> None:
    latest, earliest = touched[0], touched[-1]
    if breach.fires_at_ms is not None:
        earliest.fired_at_ms = min(earliest.fired_at_ms, breach.fires_at_ms)
    for later, earlier in itertools.pairwise(touched):
        earlier.breached_until_ms = max(earlier.breached_until_ms, min(breach.end_ms, later.fired_at_ms))
        earlier.resolves_at_ms = min(earlier.breached_until_ms + rule.resolve_after, later.fired_at_ms)
    if breach.end_ms > latest.breached_until_ms:
        latest.breached_until_ms, latest.resolves_at_ms = breach.end_ms, breach.end_ms + rule.resolve_after


def _raise_peak(rule: Rule, episode: Episode, breach: Breach) -> None:
    """The summary keeps the threshold with which the alert fired, whatever the rule says now."""
    if isinstance(rule, HealthRule) or breach.value > episode.value:
        episode.threshold = breach.threshold or episode.threshold
        if not isinstance(rule, HealthRule | SurgeRule) and float(rule.above) != episode.threshold:
            rule = rule.model_copy(update={"above": type(rule.above)(episode.threshold)})
        episode.value, episode.summary = breach.value, _summary(rule, breach)


def _measure_digest(rule: Rule) -> str:
    if isinstance(rule, HealthRule):
        return rule.kind
    beside_it = {
        "action",
        "description",
        "severity",
        "runbook",
        "resolve_after",
        *([] if isinstance(rule, SurgeRule) else ["above"]),
    }
    definition = rule.model_dump_json(exclude=beside_it, exclude_defaults=True)
    return hashlib.blake2b(definition.encode(), digest_size=4).hexdigest()


def _start(rule: Rule, breach: Breach, fired_at_ms: int, measure_digest: str) -> Episode:
    identity = msgspec.json.encode([rule.name, breach.labels, fired_at_ms])
    return Episode(
        id=hashlib.blake2b(identity, digest_size=8).hexdigest(),
        rule=rule.name,
        labels=breach.labels,
        severity=rule.severity,
        threshold=float(breach.threshold or rule.above),
        runbook=rule.runbook or "",
        fired_at_ms=fired_at_ms,
        breached_until_ms=breach.end_ms,
        resolves_at_ms=breach.end_ms + rule.resolve_after,
        value=breach.value,
        summary=_summary(rule, breach),
        measure_digest=measure_digest,
    )


def _summary(rule: Rule, breach: Breach) -> str:
    return breach.summary if isinstance(rule, HealthRule | SurgeRule) else rule.summarize(breach.value)


def merge_ranges(ranges: Iterable[tuple[int, int]], gap: int = 0) -> list[tuple[int, int]]:
    """The fewest `[start, end)` ranges, in order, that hold all of these. Ranges within `gap` become one."""
    merged: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1] + gap:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        elif start < end:
            merged.append((start, end))
    return merged
