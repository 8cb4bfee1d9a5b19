"""A notification about an incident, for people."""

from collections.abc import Iterator

from throttlewatch.alerts.incidents.incident import Incident, incidents_of
from throttlewatch.alerts.paging import messages
from throttlewatch.alerts.paging.messages import LISTED_IN_TEXT, TIME, AlertNotification, incident_link
from throttlewatch.alerts.records import Alert, as_alert
from throttlewatch.notify.markup import escape_markup
from throttlewatch.notify.notification import Message
from throttlewatch.state.database import Transaction
from throttlewatch.state.records import StoredNotification
from throttlewatch.state.tables import alerts, notifications
from throttlewatch.text import counted

_LISTED_ALERTS = 5
_WORSE = {
    "takeover": "An account has been taken.",
    "severity": "It has become worse.",
    "cause": "Its cause has changed.",
}


class IncidentNotification(AlertNotification, tag="incidents"):
    """About one incident or, in a storm, several. It is worded as it is sent, so it stores none of their sentences."""

    cause: str = ""
    level: str = ""
    worse: str = ""

    def stored(self, now_ms: int) -> StoredNotification:
        return super().stored(now_ms)._replace(alert_count=1, cause=self.cause, severity=self.level)

    def prepare(self, db: Transaction, queued: StoredNotification) -> None:
        super().prepare(db, queued)
        carried = alerts.with_ids(db, notifications.alert_ids(db, queued.id))
        self.members = [as_alert(one) for one in alerts.of_incidents(db, (one.incident_id for one, *_ in carried))]

    def message(self, public_url: str) -> Message:
        """The links come early, because some services cut a long message short."""
        first, *others = incidents_of(vars(self).get("members") or self.alerts, escape_markup)
        lines = [*self._about(first, public_url)]
        lines += [f"Also: {one.summary}. {incident_link(one.id, public_url)}" for one in others[:LISTED_IN_TEXT]]
        lines += [f"All {len(others) + 1:,}: {public_url.rstrip('/')}/incidents"] if others else []
        what = counted(len(others) + 1, "incident") if others else first.subject
        title = f"{self.headline} ({self.level}) {first.cause}: {what}"
        return self._message(title, "\n".join(filter(None, lines)), self.level)

    def _about(self, incident: Incident, public_url: str) -> Iterator[str]:
        is_over = self.kind == "resolved"
        yield _WORSE.get(self.worse, "")
        if is_over:
            yield (
                "This is over. It was:" if incident.resolved_at else "The alerts that you were paged for are over, in:"
            )
        yield f"{incident.summary}."
        yield incident.affected and f"Affected: {incident.affected}."
        yield f"Incident: {incident_link(incident.id, public_url)}"
        for offer in () if is_over else incident.offers:
            yield f"- {offer.title}" + (f": {public_url.rstrip('/')}{offer.link}" if offer.link else ".")
        yield from dict.fromkeys(f"Runbook: {one.runbook}" for one in incident.alerts if one.runbook)
        late = " (reported late)" if self.late else ""
        ended = f" until {incident.resolved_at:{TIME}}" if incident.resolved_at else ""
        yield f"{'From' if ended else 'Since'} {incident.started_at:{TIME}}{ended}{late}."
        news = {one.id for one in self.alerts}
        listed = sorted(incident.alerts, key=lambda one: one.id not in news)[:_LISTED_ALERTS]
        yield from map(_line, listed)
        yield f"And {counted(more, 'more alert')}." if (more := len(incident.alerts) - len(listed)) else ""
        yield f"From: {locations}" if (locations := messages.locations_of(listed[0])) else ""
        if not (is_over or incident.resolved_at):
            yield f"Acknowledge or silence it on its page, or run: throttlewatch alerts acknowledge {incident.id}"


def _line(alert: Alert) -> str:
    name = f"{alert.rule} {messages.subject(alert)}".rstrip()
    return f"Alert {name}" + (
        "." if alert.cause == "pipeline" else f": {alert.summary}. {messages.blocks(alert)}".rstrip()
    )
