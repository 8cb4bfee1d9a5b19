"""What is wrong at present, for the Health page: what the scheduler last found, and what this process sees itself."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from throttlewatch.alerts.api import AlertApi
from throttlewatch.alerts.evaluation.progress import Progress, load_progress
from throttlewatch.alerts.rules.loading import load_rules
from throttlewatch.alerts.scheduler_health import EVALUATION_STALLED
from throttlewatch.alerts.settings import SEVERITIES
from throttlewatch.config.yaml_file import ConfigError
from throttlewatch.health.faults import NEXT_STEP, Fault
from throttlewatch.state import StateUnavailable
from throttlewatch.state.records import Labels
from throttlewatch.times import MINUTE_MS, to_milliseconds, to_time

SCHEDULER_MISSED_MS = 2 * MINUTE_MS

_DROPPED = "Events were dropped lately. The counts are under Losses"
_NO_ALERTS = "No alert fires or resolves. What is stored meanwhile is evaluated afterwards."
_NO_SCHEDULER = Fault(
    EVALUATION_STALLED.name,
    "No scheduler is evaluating the rules",
    "start `throttlewatch serve` with its alerts part and the same `state`; if it runs, check its /readyz",
)


@dataclass(frozen=True)
class PresentFault:
    rule: str
    labels: dict[str, str]
    severity: str
    since: datetime
    what: str
    cost: str
    next_step: str
    alert: str | None
    """The id of its alert, once that fires."""


def present_faults(api: AlertApi, own: Iterable[tuple[Fault, int]], now_ms: int) -> list[PresentFault]:
    """The worst first. `own` has each fault that this process sees, and since when. No fault makes this fail."""
    own, progress, firing = list(own), Progress(), {}
    try:
        with api.state.reading() as db:
            progress = load_progress(db)
        firing = {(alert.rule, tuple(alert.labels.items())): alert for alert in api.firing()}
    except StateUnavailable as error:
        step = "check the `state` setting and its database, or the disk of the data directory"
        own.append((Fault("state-unavailable", "The state database cannot be read", step, str(error)), now_ms))
    else:
        if now_ms - (progress.evaluated_at_ms or 0) > SCHEDULER_MISSED_MS:
            if not any(fault.rule in ("clickhouse-unreachable", "state-unavailable") for fault, _ in own):
                own.insert(0, (_NO_SCHEDULER, progress.evaluated_at_ms or now_ms))
            progress = Progress()

    found: dict[tuple[str, Labels], tuple[int, str, str]] = {}
    for name, rule_progress in progress.rules.items():
        for labels, since_ms, summary in rule_progress.faults:
            what, _, next_step = summary.rpartition(NEXT_STEP)
            found[name, labels] = since_ms, what, next_step
    for (name, labels), alert in firing.items():
        if name == "events-dropped":  # A drop is over as soon as it is seen, so it stays for as long as its alert.
            found[name, labels] = to_milliseconds(alert.fired_at), _DROPPED, alert.summary.rpartition(NEXT_STEP)[2]
    for fault, since_ms in own:
        earlier_ms = found.get((fault.rule, fault.labels), (since_ms,))[0]
        found[fault.rule, fault.labels] = min(since_ms, earlier_ms), fault.what, fault.next_step

    rules = {rule.name: rule for rule in load_rules(None)}
    with suppress(ConfigError):
        rules |= {rule.name: rule for rule in api.rules()}
    faults = []
    for (name, labels), (since_ms, what, next_step) in found.items():
        severity, cost = (rules[name].severity, rules[name].description) if name in rules else ("critical", _NO_ALERTS)
        alert_id = firing[name, labels].id if (name, labels) in firing else None
        faults.append(PresentFault(name, dict(labels), severity, to_time(since_ms), what, cost, next_step, alert_id))
    return sorted(faults, key=lambda fault: (-SEVERITIES.index(fault.severity), fault.since))
