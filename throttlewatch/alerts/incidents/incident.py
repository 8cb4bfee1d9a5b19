"""An incident as people see it: what is happening, who else is affected, and what to do. It is made of its alerts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal
from urllib.parse import quote as percent_encoded
from urllib.parse import urlencode

from throttlewatch.alerts.incidents import offers
from throttlewatch.alerts.incidents.offers import Offer, Quote, some
from throttlewatch.alerts.records import CALLER_LABELS, Alert, Delivery, DeliveryStatus, statuses_of
from throttlewatch.alerts.settings import SEVERITIES
from throttlewatch.health.checks import CHECKS
from throttlewatch.health.faults import NEXT_STEP
from throttlewatch.state.people_records import ERASED
from throttlewatch.state.records import Cause, Finding
from throttlewatch.text import counted
from throttlewatch.times import iso, to_time

_NO_FINDING = Finding("unknown", "")


@dataclass(frozen=True)
class Incident:
    id: str
    cause: Cause
    summary: str
    started_at: datetime
    resolved_at: datetime | None
    alerts: list[Alert]  # Oldest first.
    severity: str
    state: Literal["firing", "resolved"]
    subject: str
    affected: str
    offers: list[Offer]
    filters: dict[str, str]  # Those of the dashboard that show its traffic.
    as_of: datetime | None  # The end of the evidence for its sentences.
    history: bool
    acknowledged: bool  # This and the next hold if they do for all of its firing alerts.
    silenced: bool

    @property
    def matchers(self) -> dict[str, str]:
        """Of a silence of it, which a change of its cause then escapes."""
        return {"incident": self.id, "cause": self.cause}

    @property
    def telling_alerts(self) -> list[Alert]:
        """Those to act on. A rate or a surge also counts the innocent who were refused at the same time."""
        named = [one for one in self.alerts if one.labels.keys() & {*CALLER_LABELS} or _finding(one).sign]
        return named or self.alerts

    @property
    def deliveries(self) -> list[Delivery]:
        """Each notification once, oldest first."""
        own = (one for alert in self.alerts for one in alert.deliveries if one.status not in ("grouped", "skipped"))
        return sorted(
            {(one.idempotency_key, one.queued_at): one for one in own}.values(), key=lambda one: one.queued_at
        )

    @property
    def delivery_statuses(self) -> dict[str, DeliveryStatus]:
        return statuses_of(self.deliveries)


def incidents_of(alerts: Iterable[Alert], quote: Quote = str) -> list[Incident]:
    """Oldest first. `quote` is applied to whatever a caller or a sender wrote, except in links and text to copy."""
    members = defaultdict(list)
    for alert in sorted(alerts, key=lambda one: (one.fired_at, one.id)):
        members[alert.incident, alert.history].append(alert)
    return [_Wording(own, quote).incident() for own in members.values()]


def _finding(alert: Alert) -> Finding:
    return alert.finding or _NO_FINDING


class _Wording:
    """The latest finding speaks for the incident. An attack on logins is told from the figures of all its alerts."""

    def __init__(self, alerts: list[Alert], quote: Quote) -> None:
        self._alerts, self._quote = alerts, quote
        self._firing = [one for one in alerts if one.state == "firing"]
        self._lead = max(self._firing or alerts, key=lambda one: _finding(one).until_ms)
        self._finding = finding = _finding(self._lead)
        self._quoted = defaultdict(str, {name: quote(value) for name, value in finding.names.items()})
        self._names = {name: value for name, value in finding.names.items() if value != ERASED}
        self._attackers = list(dict.fromkeys(name for one in alerts for name in _finding(one).attackers))
        self._taken = list(dict.fromkeys(one.labels["target"] for one in self._showing("takeover")))
        self._is_on_logins = finding.cause == "attack" and not finding.summary
        self._ended = None if self._firing else max(one.resolved_at or one.fired_at for one in alerts)

    def incident(self) -> Incident:
        alerts, lead, present = self._alerts, self._lead, self._firing or self._alerts
        return Incident(
            id=lead.incident,
            cause=lead.cause,
            summary=self._summary(),
            started_at=alerts[0].fired_at,
            resolved_at=self._ended,
            alerts=alerts,
            severity=max((one.severity for one in alerts), key=SEVERITIES.index),
            state="firing" if self._firing else "resolved",
            subject=self._subject(),
            affected=self._affected(),
            offers=list(self._offers()),
            filters=self._place(),
            as_of=to_time(self._finding.until_ms) if self._finding.summary else None,
            history=lead.history,
            acknowledged=all(one.acknowledged for one in present),
            silenced=all(one.silenced for one in present),
        )

    def _showing(self, sign: str) -> list[Alert]:
        """The worst first."""
        return sorted((one for one in self._alerts if _finding(one).sign == sign), key=lambda one: -one.value)

    def _labels(self, alert: Alert) -> str:
        return " ".join(f"{name}={self._quote(value)}" for name, value in alert.labels.items())

    def _subject(self) -> str:
        names = self._quoted
        if self._is_on_logins:
            return f"logins at {names['service']}".removesuffix(" at ")
        if not self._finding.summary:
            return f"{self._lead.rule} {self._labels(self._lead)}".rstrip()
        caller = names["client"] or names["ip"] or names["target"]
        return f"{caller} on " * bool(caller) + f"{names['service']}/{names['policy']}"

    def _summary(self) -> str:
        if self._is_on_logins:
            return f"L{self._subject()[1:]} are under attack: {'; '.join(self._guessing()) or self._guessers()}"
        if self._lead.cause == "pipeline":
            return self._lead.summary.partition(NEXT_STEP)[0]
        if len(self._attackers) > 1 and "ip" in self._names:
            who = some(self._attackers, self._quote)
            return f"{len(self._attackers):,} anonymous callers flood {self._quoted['service']}: {who}"
        return self._finding.summary.format_map(self._quoted) or f"{self._subject()}: {self._lead.summary}"

    def _guessers(self) -> str:
        return f"guesses come from {some(self._attackers, self._quote) or 'an address that others share'}"

    def _guessing(self) -> Iterator[str]:
        by_caller: dict[str, float] = {}
        for alert in self._showing("accounts"):
            caller = next((alert.labels[name] for name in ("ip", "ip_prefix", "client") if name in alert.labels), "")
            by_caller.setdefault(caller, alert.value)
        sprayed, most = by_caller.pop("", 0), max(by_caller.values(), default=0)
        if len(by_caller) > 1:
            yield f"{len(by_caller):,} addresses failed on up to {most:,.0f} accounts each"
        elif by_caller:
            yield f"{some([*by_caller], self._quote)} failed on {most:,.0f} accounts"
        if sprayed:
            yield f"{'other' if by_caller else 'many'} addresses failed on {sprayed:,.0f} accounts between them"
        if aimed := self._showing("addresses"):
            accounts = list(dict.fromkeys(one.labels["target"] for one in aimed))
            yield f"{'up to ' * (len(accounts) > 1)}{aimed[0].value:,.0f} addresses tried {some(accounts, self._quote)}"
        if self._taken:
            yield f"the attacker logged in to {counted(len(self._taken), 'account')}"

    def _affected(self) -> str:
        if check := CHECKS.get(self._lead.rule):
            labels = list(dict.fromkeys(filter(None, map(self._labels, self._alerts))))
            return check.description.rstrip(".") + f". It has been seen for {some(labels)}" * (len(labels) > 1)
        if not self._is_on_logins:
            return self._finding.affected.format_map(self._quoted)
        locks = max(map(_finding, self._alerts), key=lambda one: (bool(one.affected), one.until_ms)).affected
        taken = f"The attacker probably has the password of {some(self._taken, self._quote)}"
        return ". ".join(filter(None, [taken if self._taken else "No account is known to be taken", locks]))

    def _place(self) -> dict[str, str]:
        known = self._lead.labels | self._names
        return {name: known[name] for name in ("service", "policy") if known.get(name)}

    def _page(self, path: str, filters: dict[str, str]) -> str:
        """From the hour before it began. The range stays open while it fires."""
        period = {"from": iso(self._alerts[0].fired_at.replace(microsecond=0) - timedelta(hours=1))}
        if end := self._ended or (self._alerts[-1].fired_at if self._lead.history else None):
            period["to"] = iso(end.replace(microsecond=0) + timedelta(minutes=15))
        return f"{path}?{urlencode(period | filters, safe=':', quote_via=percent_encoded)}"

    def _offers(self) -> Iterator[Offer]:
        cause, names = self._lead.cause, self._names
        if cause == "pipeline":
            yield Offer(f"Next step: {self._lead.summary.partition(NEXT_STEP)[2] or 'see Health'}", "/health")
            return
        if cause == "attack":
            yield from offers.against_attack(self._lead.incident, self._taken, self._is_on_logins, self._quote)
        elif cause in ("one-caller", "shared-address"):
            yield from offers.for_caller(self._alerts[0], cause, names)
        elif cause in ("limit-changed", "release"):
            yield from offers.against_change(cause, names, self._quote)
        elif cause == "growth":
            yield from offers.for_growth(names)
        if caller := {key: names[name] for name, key in (("client", "name"), ("ip", "ip")) if name in names}:
            yield Offer("See the caller", self._page("/caller", caller))
        elif "target" in names:
            yield Offer("See the account", self._page("/events", {"target": names["target"]}))
        else:
            yield Offer("See the traffic", self._page("/", self._place()))
