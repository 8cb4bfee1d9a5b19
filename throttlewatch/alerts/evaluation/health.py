"""From the faults that checks have found to the alerts of health rules. No I/O."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from throttlewatch.alerts.evaluation.episodes import fold
from throttlewatch.alerts.evaluation.progress import Progress
from throttlewatch.alerts.rules.rule import Breach, Rule
from throttlewatch.health.faults import Fault
from throttlewatch.state.records import Episode


def advance(
    rules: Iterable[Rule],
    found: Mapping[str, list[Fault]],
    progress: Progress,
    episodes: Mapping[str, list[Episode]],
    now_ms: int,
) -> None:
    """Move each health rule on. One that is not in `found` could not be checked, and stays as it is."""
    before, progress.faults = progress.faults, []
    for rule in rules:
        earlier = {fault.labels: fault for fault in before if fault.rule == rule.name}
        if rule.name not in found:
            progress.faults += earlier.values()
            continue
        own = progress.rules[rule.name]
        firing = {episode.labels: episode for episode in episodes[rule.name] if not episode.resolved}
        began = dict(own.pending) | {labels: fault.since_ms for labels, fault in earlier.items() if not fault.is_over}
        present = {
            fault.labels: fault.since(began.get(fault.labels, now_ms))
            for fault in found[rule.name]
            if not rule.excludes(fault.labels)
        }
        own.pending, breaches = [], []
        for labels, fault in present.items():
            if episode := firing.get(labels):
                breaches.append(Breach(labels, episode.breached_until_ms, now_ms + 1, None, fault.value, fault.summary))
            elif now_ms - fault.since_ms >= rule.window:
                breaches.append(Breach(labels, now_ms, now_ms + 1, now_ms, fault.value, fault.summary))
            else:
                own.pending.append((labels, fault.since_ms))
        episodes[rule.name].extend(fold(rule, firing.values(), breaches))
        for labels, episode in firing.items():
            episode.resolved = episode.resolves_at_ms <= now_ms
            if not episode.resolved and labels in earlier:
                present.setdefault(labels, replace(earlier[labels], is_over=True))
        progress.faults += present.values()


def obstacles(found: Mapping[str, list[Fault]], unheard: bool) -> list[Fault]:
    """Those of an evaluation's own faults that leave a breach unalerted. `unheard` says that every receiver fails."""
    receivers = [replace(fault, cause="No receiver takes notifications") for fault in found["receiver-failing"]]
    return found.get("clickhouse-unreachable", []) + found.get("rule-failing", []) + receivers * unheard
