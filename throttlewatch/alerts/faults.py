"""What is wrong at present, for the Health page: what the scheduler last found, and what this process sees itself."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from throttlewatch.alerts.api import AlertApi
from throttlewatch.alerts.evaluation.progress import Progress, load_progress
from throttlewatch.alerts.settings import SEVERITIES
from throttlewatch.config.yaml_file import ConfigError
from throttlewatch.health.checks import CHECKS
from throttlewatch.health.faults import Fault
from throttlewatch.state import StateUnavailable
from throttlewatch.times import MINUTE_MS, to_time

SCHEDULER_MISSED_MS = 2 * MINUTE_MS

_NO_SCHEDULER = Fault(
    "No scheduler is evaluating the rules",
    "start `throttlewatch serve` with its alerts part and the same `state`; if it runs, check its /readyz",
    rule="evaluation-stalled",
)
_NO_STATE = Fault(
    "The state database cannot be read",
    "check the `state` setting and its database, or the disk of the data directory",
    rule="state-unavailable",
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
    is_over: bool
    """It has passed, and its alert has yet to resolve."""


def present_faults(api: AlertApi, own: Iterable[Fault], now_ms: int) -> list[PresentFault]:
    """The worst first. `own` are those that this process sees. No fault makes this fail."""
    own, progress, alert_ids = list(own), Progress(), {}
    try:
        with api.state.reading() as db:
            progress = load_progress(db)
        alert_ids = {(alert.rule, tuple(alert.labels.items())): alert.id for alert in api.firing()}
    except StateUnavailable as error:
        own.append(replace(_NO_STATE, detail=str(error), since_ms=now_ms))
    else:
        if now_ms - (progress.evaluated_at_ms or 0) > SCHEDULER_MISSED_MS:
            if not any(fault.rule in ("clickhouse-unreachable", "state-unavailable") for fault in own):
                own.insert(0, _NO_SCHEDULER.since(progress.evaluated_at_ms or now_ms))
            progress = Progress()
    found = {fault.key: fault for fault in progress.faults}
    for fault in own:
        found[fault.key] = fault.since(min(fault.since_ms, found.get(fault.key, fault).since_ms))
    rules = {}
    with suppress(ConfigError):
        rules = {rule.name: rule for rule in api.rules()}
    faults = []
    for fault in (fault for fault in found.values() if fault.rule in CHECKS):  # The scheduler may be a newer one.
        check = CHECKS[fault.rule]
        rule, since, what = rules.get(fault.rule, check), to_time(fault.since_ms), check.headline or fault.what
        shown = rule.severity, since, what, rule.description, fault.next_step, alert_ids.get(fault.key)
        # One that is alerted at first sight is an event, such as a bad line, and matters for as long as its alert.
        faults.append(PresentFault(fault.rule, dict(fault.labels), *shown, fault.is_over and check.window != "0"))
    return sorted(faults, key=lambda fault: (-SEVERITIES.index(fault.severity), fault.since))
