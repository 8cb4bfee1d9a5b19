"""Which alerts form one incident. No I/O and no clock."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf

from msgspec.structs import replace

from throttlewatch.state.records import Episode, Finding, counterpart
from throttlewatch.times import MINUTE_MS

LULL_MS = 30 * MINUTE_MS
"""A cause that is back within this reopens its incident."""
_ONE_FAULT_MS = 2 * MINUTE_MS
"""A fault can last for days. One of the same rule that begins later than this after it is news."""
_CLARITY = {"unknown": 0, "one-caller": 1, "shared-address": 1, "growth": 2}


def _clarity(finding: Finding) -> float:
    """Of two related findings, the clearer stands."""
    return _CLARITY.get(finding.cause, 3) - finding.is_doubtful / 2


def _end(alert: Episode) -> float:
    return alert.resolves_at_ms if alert.resolved else inf


@dataclass(eq=False)
class _Incident:
    id: str
    finding: Finding
    start: int
    end: float = -inf
    alerts: list[Episode] = field(default_factory=list)

    def takes(self, alert: Episode, finding: Finding) -> bool:
        if finding.cause == "pipeline" and abs(alert.fired_at_ms - self.start) > _ONE_FAULT_MS:
            return False
        is_across = [one.cause in ("growth", "release") for one in (finding, self.finding)]
        if sum(is_across) == 1 and finding.names.get("policy") != self.finding.names.get("policy"):
            return False
        is_related = self.finding.key in (finding.key, *finding.related) or finding.key in self.finding.related
        lull = LULL_MS if self.finding.key == finding.key and finding.cause != "pipeline" else 0
        return is_related and self.start < _end(alert) + lull and alert.fired_at_ms < self.end + lull


class _Incidents:
    def __init__(self) -> None:
        self._by_id: dict[str, _Incident] = {}
        self._by_key: dict[str, dict[_Incident, None]] = defaultdict(dict)
        self._by_related: dict[str, dict[_Incident, None]] = defaultdict(dict)

    def add(self, incident_id: str, alert: Episode, finding: Finding) -> None:
        alert.incident, alert.finding = incident_id, finding
        if not (incident := self._by_id.get(incident_id)):
            incident = self._by_id[incident_id] = _Incident(incident_id, finding, alert.fired_at_ms)
        incident.start, incident.end = min(incident.start, alert.fired_at_ms), max(incident.end, _end(alert))
        incident.alerts.append(alert)
        if (_clarity(finding), finding.until_ms) >= (_clarity(incident.finding), incident.finding.until_ms):
            incident.finding = finding
            self._by_key[finding.key][incident] = None
            for key in finding.related:
                self._by_related[key][incident] = None

    def place(self, alert: Episode, finding: Finding) -> None:
        near = self._by_related[finding.key] | self._by_key[finding.key]
        for key in finding.related:
            near |= self._by_key[key]
        found = [one for one in near if one.takes(alert, finding)]
        if not found:
            ids = alert.incident, counterpart(alert.id), _another_id(alert, finding)
            return self.add(next(id for id in ids if id and id not in self._by_id), alert, finding)
        home = min(found, key=lambda one: (-_clarity(one.finding), one.finding.key != finding.key, one.start))
        if _clarity(home.finding) >= _clarity(finding) and home.finding.key != finding.key:
            finding = _adopted(home.finding, finding)
        for vaguer in (one for one in found if _clarity(one.finding) < _clarity(finding)):
            moved = [one for one in vaguer.alerts if _end(one) > alert.fired_at_ms]
            vaguer.alerts, vaguer.end = [one for one in vaguer.alerts if _end(one) <= alert.fired_at_ms], -inf
            for one in moved:
                self.add(home.id, one, _adopted(finding, one.finding or finding))
        return self.add(home.id, alert, finding)


def _adopted(clearer: Finding, own: Finding) -> Finding:
    times = {"until_ms": own.until_ms, "raised_ms": own.raised_ms}
    return replace(clearer, sign=own.sign, attackers=own.attackers, **times)


def _another_id(alert: Episode, finding: Finding) -> str:
    """For an alert that leaves the incident which it opened."""
    return hashlib.blake2b(f"{alert.id} {finding.key} {finding.until_ms}".encode(), digest_size=8).hexdigest()


def group(alerts: Iterable[Episode], findings: dict[str, Finding]) -> None:
    """Give each alert in `findings` its incident, among those of the others. A clearer cause can move those too.

    An alert that is looked into again keeps its incident's id unless its cause now belongs elsewhere.
    """
    incidents, unplaced = _Incidents(), []
    for alert in sorted(alerts, key=lambda one: (one.fired_at_ms, one.id)):
        if alert.id in findings:
            unplaced.append(alert)
        elif alert.finding:
            incidents.add(alert.incident, alert, alert.finding)
    for alert in unplaced:
        incidents.place(alert, findings[alert.id])
