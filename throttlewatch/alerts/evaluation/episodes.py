"""How breaches become alerts. No I/O and no clock; times are milliseconds since the epoch.

A breach only ever starts or extends an episode. Folding the same breach in twice, or in pieces, changes nothing,
which is what lets a range be evaluated again after late data, a failure or a crash.
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from throttlewatch.alerts.rules.rule import Breach, Rule
from throttlewatch.state.records import Episode, Labels


def fold(rule: Rule, episodes: Iterable[Episode], breaches: Iterable[Breach]) -> list[Episode]:
    """Extend `episodes` in place with the breaches that continue them, and return the episodes that others start."""
    by_labels: dict[Labels, list[Episode]] = defaultdict(list)
    for episode in sorted(episodes, key=lambda episode: episode.fired_at_ms):
        by_labels[episode.labels].append(episode)
    started, measure_digest = [], rule.measure_digest
    for breach in sorted(breaches, key=lambda breach: breach.start_ms):
        own = by_labels[breach.labels]
        if own and breach.once_after_ms is not None and own[-1].fired_at_ms > breach.once_after_ms:
            continue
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
        began_ms = episode.fired_at_ms - rule.lead
        leads_up_to_it = breach.fires_at_ms is not None and breach.end_ms + rule.resolve_after > began_ms
        if breach.end_ms >= episode.fired_at_ms or leads_up_to_it:
            touched.append(episode)
    return touched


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
    if not rule.keeps_peak or breach.value > episode.value:
        episode.threshold = breach.threshold or episode.threshold
        episode.value, episode.summary = breach.value, rule.summarize(breach, episode.threshold)


def _start(rule: Rule, breach: Breach, fired_at_ms: int, measure_digest: str) -> Episode:
    threshold = float(breach.threshold or rule.threshold)
    identity = msgspec.json.encode([rule.name, breach.labels, fired_at_ms])
    return Episode(
        id=hashlib.blake2b(identity, digest_size=8).hexdigest(),
        rule=rule.name,
        labels=breach.labels,
        severity=rule.severity,
        threshold=threshold,
        runbook=rule.runbook or "",
        fired_at_ms=fired_at_ms,
        breached_until_ms=breach.end_ms,
        resolves_at_ms=breach.end_ms + rule.resolve_after,
        value=breach.value,
        summary=rule.summarize(breach, threshold),
        measure_digest=measure_digest,
    )
