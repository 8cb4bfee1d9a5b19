"""Decides which receiver is sent what. No I/O and no clock."""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.notify.settings import Receiver
from throttlewatch.state.records import Labels, NotificationKind, NotSent, Silence, StoredAlert, StoredNotification
from throttlewatch.times import MINUTE_MS, SECOND_MS

STORM, STORM_LULL_MS, LONGEST_GROUP_WAIT_MS = 5, 3 * SECOND_MS, 10 * SECOND_MS
"""This many new alerts of one rule wait for the rest of their storm, so that it makes one notification."""
BURST, BURST_PERIOD_MS, GROUP_INTERVAL_MS = 10, 5 * MINUTE_MS, MINUTE_MS
"""Past `BURST` alerts of one rule and kind in the period, the rest are gathered into one notification each interval."""
OPEN_INCIDENTS, INCIDENT_INTERVAL_MS = 4, 15 * MINUTE_MS
"""Each firing notification to PagerDuty opens an incident. Past this many for one rule, there is one each interval."""
ALERTMANAGER_REFRESH_MS = 2 * MINUTE_MS
"""Alertmanager drops an alert that is not sent again, and says nothing of one that resolves as soon as it comes."""

_KEYS = uuid.UUID("b1f0c6a2-7d43-4c58-9e1a-429429429429")
_ORDER = ("resolved", "firing", "reminder")  # An offender who is back must not be last heard of as resolved.

LatestNotifications = Mapping[str, Mapping[str, StoredNotification]]
"""By alert id, and then by receiver."""


class PlannedNotification(NamedTuple):
    key: str  # The same news has the same key, whichever scheduler plans it and however often.
    receiver: str
    rule: str
    kind: NotificationKind
    incident: str
    late: bool
    alerts: list[StoredAlert]  # The worst first.


@dataclass
class Plan:
    notifications: list[PlannedNotification] = field(default_factory=list)
    settled: list[str] = field(default_factory=list)  # The resolved alerts about which nothing is left to send.
    not_sent: dict[str, NotSent] = field(
        default_factory=dict
    )  # The alerts whose reason for having no notification changes.


class _Group(NamedTuple):
    rule: str
    kind: NotificationKind
    incident: str
    late: bool  # Catching up on late events must not make a live alert wait.


def plan(
    alerts: Sequence[StoredAlert],
    latest: LatestNotifications,
    recent: Sequence[StoredNotification],
    silences: Sequence[Silence],
    settings: AlertSettings,
    now_ms: int,
) -> Plan:
    """The notifications that are due, in the order in which they must go.

    `alerts` are the unsettled ones, and `recent` the notifications of the last `BURST_PERIOD_MS`.
    """
    labels = {alert.episode.id: alert.episode.all_labels for alert in alerts}
    silenced = {alert_id for alert_id, own in labels.items() if any(silence.covers(own) for silence in silences)}
    routes = {alert_id: settings.receivers_for(own) for alert_id, own in labels.items()}
    planned, awaited = Plan(), set()
    for name, receiver in settings.receivers.items():
        last = {alert_id: sent[name] for alert_id, sent in latest.items() if name in sent}
        routed = {alert_id for alert_id, names in routes.items() if name in names}
        planner = _ReceiverPlanner(name, receiver, alerts, last, recent, settings.remind_every, now_ms)
        planned.notifications += planner.notifications(routed, silenced)
        awaited |= planner.awaited
    queued = {alert.episode.id for notification in planned.notifications for alert in notification.alerts}
    for alert in alerts:
        alert_id = alert.episode.id
        if alert.episode.resolved and alert_id not in awaited:
            planned.settled.append(alert_id)
        reason: NotSent = ""
        if not (latest.get(alert_id) or alert_id in queued):
            unrouted: NotSent = "unrouted" if settings.receivers else "no_receivers"
            reason = "silenced" if alert_id in silenced else "grouping" if routes[alert_id] else unrouted
        if reason != alert.not_sent:
            planned.not_sent[alert_id] = reason
    return planned


def worst_first(alerts: Iterable[StoredAlert]) -> list[StoredAlert]:
    return sorted(alerts, key=lambda alert: (-alert.episode.value, alert.episode.fired_at_ms, alert.episode.id))


@dataclass
class _ReceiverPlanner:
    name: str
    receiver: Receiver
    alerts: Sequence[StoredAlert]
    last: Mapping[str, StoredNotification]  # By alert id.
    recent: Sequence[StoredNotification]
    remind_every_ms: int
    now_ms: int
    awaited: set[str] = field(default_factory=set)  # The alerts of which it has yet to hear something.

    def notifications(self, routed: set[str], silenced: set[str]) -> list[PlannedNotification]:
        groups: dict[_Group, list[StoredAlert]] = defaultdict(list)
        firing = [alert.episode for alert in self.alerts if not alert.episode.resolved]
        successors: dict[tuple[str, Labels], str] = {(one.rule, one.labels): one.id for one in firing}
        for alert in self.alerts:
            episode, last = alert.episode, self.last.get(alert.episode.id)
            successor = successors.get((episode.rule, episode.labels)) if episode.resolved else None
            if successor and self.receiver.alertmanager:
                continue  # It knows an alert by its labels, so this one's end would end the other.
            if kind := self._news(alert, episode.id in routed, episode.id in silenced):
                self.awaited.add(episode.id)
                if not (kind == "resolved" and successor and self._knows_as_firing(successor)):  # They end together.
                    incident = last.incident if last and kind != "firing" else ""
                    groups[_Group(episode.rule, kind, incident, episode.late and kind == "firing")].append(alert)
        timely = [group for group, members in groups.items() if any(self._is_time(group.kind, one) for one in members)]
        due = {group for group in timely if not self._must_wait(group, groups[group])}
        announcing = {group.rule for group in due if group.kind == "firing"}
        due |= {group for group in timely if group.kind == "resolved" and group.rule in announcing}
        ordered = sorted(due, key=lambda group: (group.rule, _ORDER.index(group.kind), group.late, group.incident))
        return [self._notification(group, groups[group]) for group in ordered]

    def _knows_as_firing(self, alert_id: str) -> bool:
        return alert_id in self.last and self.last[alert_id].kind != "resolved"

    def _news(self, alert: StoredAlert, routed: bool, silenced: bool) -> NotificationKind | None:
        """An alert that is over before anything was sent is still announced."""
        last = self.last.get(alert.episode.id)
        if last is None or (last.kind == "resolved" and not alert.episode.resolved):
            return "firing" if routed and not silenced else None
        if alert.episode.resolved:
            return "resolved" if self.receiver.send_resolved and last.kind != "resolved" else None
        wanted = (alert.acknowledged_at is None and not silenced) or self.receiver.alertmanager
        return "reminder" if routed and wanted and last.finished_at_ms is not None else None

    def _is_time(self, kind: NotificationKind, alert: StoredAlert) -> bool:
        last = self.last.get(alert.episode.id)
        if last is None or kind == "firing":
            return True
        if last.finished_at_ms is None:
            return not self.receiver.alertmanager
        age_ms = self.now_ms - last.finished_at_ms
        if self.receiver.alertmanager:
            return age_ms >= ALERTMANAGER_REFRESH_MS or (kind, last.kind) == ("resolved", "reminder")
        return kind == "resolved" or 0 < self.remind_every_ms <= age_ms

    def _must_wait(self, group: _Group, members: Sequence[StoredAlert]) -> bool:
        if group.kind == "firing" and (self._storm_is_growing(members) or self._has_enough_incidents(group)):
            return True
        alike = [
            one
            for one in self.recent
            if one.receiver == self.name and _Group(one.queue, one.kind, group.incident, one.late) == group
        ]
        in_burst = group.kind != "reminder" and sum(notification.alert_count for notification in alike) >= BURST
        return in_burst and self.now_ms - max(notification.created_at_ms for notification in alike) < GROUP_INTERVAL_MS

    def _storm_is_growing(self, members: Sequence[StoredAlert]) -> bool:
        ages_ms = [self.now_ms - alert.episode.fired_at_ms for alert in members]
        return len(members) >= STORM and min(ages_ms) < STORM_LULL_MS and max(ages_ms) < LONGEST_GROUP_WAIT_MS

    def _has_enough_incidents(self, group: _Group) -> bool:
        """Adding to an open incident would page nobody once it is acknowledged, so the news waits for its own."""
        alike = (one.id for one, *_ in self.alerts if (one.rule, one.late) == (group.rule, group.late))
        known = [self.last[one] for one in alike if self._knows_as_firing(one) and self.last[one].incident]
        return len({notification.incident for notification in known}) >= OPEN_INCIDENTS and any(
            notification.kind == "firing" and self.now_ms - notification.created_at_ms < INCIDENT_INTERVAL_MS
            for notification in known
        )

    def _notification(self, group: _Group, members: Sequence[StoredAlert]) -> PlannedNotification:
        ids = sorted(alert.episode.id for alert in members)
        following = " ".join(f"{one}:{self.last[one].id if one in self.last else 0}" for one in ids)
        key = uuid.uuid5(_KEYS, f"{self.name} {group.kind} {following}")
        incident = key.hex[:12] if self.receiver.is_pagerduty and group.kind == "firing" else group.incident
        return PlannedNotification(
            str(key), self.name, group.rule, group.kind, incident, group.late, worst_first(members)
        )
