"""Decides which receiver is sent what. No I/O and no clock."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from throttlewatch.alerts.settings import SEVERITIES, AlertSettings
from throttlewatch.notify.settings import Receiver
from throttlewatch.state.records import Labels, NotificationKind, NotSent, Silence, StoredAlert, StoredNotification
from throttlewatch.times import MINUTE_MS, SECOND_MS

STORM, STORM_LULL_MS, LONGEST_GROUP_WAIT_MS = 5, 3 * SECOND_MS, 10 * SECOND_MS
"""This many new alerts of one rule wait for the rest of their storm, so that it makes one notification."""
BURST, BURST_PERIOD_MS, GROUP_INTERVAL_MS = 10, 5 * MINUTE_MS, MINUTE_MS
"""Past `BURST` alerts of one rule and kind in the period, or for people as many pages, one goes out each interval."""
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
    queue: str
    kind: NotificationKind
    thread: str
    late: bool
    alerts: list[StoredAlert]  # The worst first.
    told: "Told"


class Told(NamedTuple):
    """What a notification tells people of its incident. It is empty for any other."""

    cause: str = ""
    severity: str = ""
    worse: str = ""  # Why they are paged again.


@dataclass
class Plan:
    notifications: list[PlannedNotification] = field(default_factory=list)
    joined: dict[int, list[str]] = field(default_factory=dict)  # By earlier page, the new alerts that it stands for.
    settled: list[str] = field(default_factory=list)  # The resolved alerts about which nothing is left to send.
    not_sent: dict[str, NotSent] = field(default_factory=dict)  # Those whose reason for having no notification changes.


class _Group(NamedTuple):
    queue: str  # The rule of its alerts, or of the one that began its thread.
    kind: NotificationKind
    thread: str
    late: bool  # Catching up on late events must not make a live alert wait.
    incident: str = ""  # For people: the one that it announces, unless it gathers many.
    told: Told = Told()


_Groups = dict[_Group, list[StoredAlert]]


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
    silenced = {one.id for one, *_ in alerts if any(silence.covers(one) for silence in silences)}
    routes = {one.id: settings.receivers_for(one.all_labels) for one, *_ in alerts}
    planned, awaited = Plan(), set()
    for name, receiver in settings.receivers.items():
        last = {alert_id: sent[name] for alert_id, sent in latest.items() if name in sent}
        routed = {alert_id for alert_id, names in routes.items() if name in names}
        planner = _ReceiverPlanner(name, receiver, alerts, last, recent, settings.remind_every, now_ms)
        planned.notifications += planner.notifications(routed, silenced)
        planned.joined |= planner.joined
        awaited |= planner.awaited
    queued = {alert.episode.id for notification in planned.notifications for alert in notification.alerts}
    queued.update(*planned.joined.values())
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


def _level(severity: str) -> int:
    return SEVERITIES.index(severity)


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
    joined: dict[int, list[str]] = field(default_factory=dict)

    def notifications(self, routed: set[str], silenced: set[str]) -> list[PlannedNotification]:
        groups: _Groups = defaultdict(list)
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
                    if last and kind != "firing":
                        groups[_Group(last.queue, kind, last.thread, False, told=Told(last.cause))].append(alert)
                    else:
                        groups[_Group(episode.rule, kind, "", episode.late)].append(alert)
        if self.receiver.is_for_people:
            groups = self._by_incident(groups, routed - silenced)
        timely = [group for group, members in groups.items() if any(self._is_time(group.kind, one) for one in members)]
        due = {group for group in timely if not self._must_wait(group, groups[group])}
        announcing = {group.queue for group in due if group.kind == "firing"}
        due |= {group for group in timely if group.kind == "resolved" and group.queue in announcing}
        ordered = sorted(due, key=lambda group: (group.queue, _ORDER.index(group.kind), group.late, group))
        return [self._notification(group, groups[group]) for group in ordered]

    def _by_incident(self, by_rule: "_Groups", wanted: set[str]) -> "_Groups":
        """In place of each rule's new alerts, a page for each incident that is new or worse."""
        new = {one.episode.id for group, own in by_rule.items() if group.kind == "firing" for one in own}
        incidents: dict[str, list[StoredAlert]] = defaultdict(list)
        for alert in self.alerts:
            if (id := alert.episode.id) in new or (self._knows_as_firing(id) and self.last[id].cause):
                incidents[alert.episode.incident_id].append(alert)
        pages = dict(filter(None, (self._page(members, new, wanted) for members in incidents.values())))
        paged = {one.episode.id for own in pages.values() for one in own}
        groups: _Groups = defaultdict(list)
        for group, own in by_rule.items():
            if group.kind != "firing" and (rest := [one for one in own if one.episode.id not in paged]):
                groups[group] = rest
        alike = Counter((group.queue, group.late, group.told) for group in pages if not group.thread)
        for group, own in pages.items():
            is_storm = self._are_too_many(group, alike[group.queue, group.late, group.told])
            groups[group._replace(incident="") if is_storm and not group.thread else group] += own
        return groups

    def _page(
        self, members: list[StoredAlert], new: set[str], wanted: set[str]
    ) -> tuple[_Group, list[StoredAlert]] | None:
        """For one incident. A new alert that makes it no worse joins the last page, and so keeps that thread open."""
        fresh = [one for one in members if one.episode.id in new]
        firing = [one for one in members if one.episode.id in wanted - new and not one.episode.resolved]
        if not (fresh or firing):
            return None
        lead = min((one.episode for one in fresh + firing), key=lambda one: (-_level(one.severity), one.fired_at_ms))
        told, late = Told(lead.cause, lead.severity), all(one.episode.late for one in fresh or members)
        if not (sent := {self.last[one.episode.id] for one in members if one.episode.id not in new}):
            return _Group(lead.rule, "firing", "", late, lead.incident_id, told), fresh
        known = [one for one in sent if lead.cause in (one.cause, "unknown")]
        last, highest = max(known or sent), max((one.severity for one in sent), key=_level)
        told = told._replace(severity=max(highest, lead.severity, key=_level))
        is_taken = any(one.episode.is_takeover for one in fresh)
        if not known or told.severity != highest:
            worse = "takeover" if is_taken else "severity" if known else "cause"
            fresh += [one for one in firing if self.last[one.episode.id].thread == last.thread or not known]
        elif is_taken or (fresh and last.outcome == "failed") or any(one.episode.id in self.last for one in fresh):
            worse = "takeover" if is_taken else ""
        else:
            self.joined.setdefault(last.id, []).extend(one.episode.id for one in fresh)
            return None
        return _Group(last.queue, "firing", last.thread, late, lead.incident_id, told._replace(worse=worse)), fresh

    def _knows_as_firing(self, alert_id: str) -> bool:
        return alert_id in self.last and self.last[alert_id].kind != "resolved"

    def _news(self, alert: StoredAlert, routed: bool, silenced: bool) -> NotificationKind | None:
        """An alert that is over before anything was sent is still announced."""
        last = self.last.get(alert.episode.id)
        if last is None or (last.kind == "resolved" and not alert.episode.resolved):
            return "firing" if routed and not silenced else None
        if alert.episode.resolved:
            has_end = not (alert.episode.cause == "quota" and self.receiver.is_for_people)
            return "resolved" if has_end and self.receiver.send_resolved and last.kind != "resolved" else None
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
        if group.told.worse in ("severity", "cause"):
            return False
        if group.kind == "firing" and not group.incident and self._storm_is_growing(members):
            return True
        rule = next(one.rule for one, *_ in members if one.is_takeover) if group.told.worse else members[0].episode.rule
        if group.kind == "firing" and self.receiver.is_pagerduty and self._has_enough_incidents(rule, group.late):
            return True
        alike = self._alike(group)
        return self._is_in_burst(alike) and self.now_ms - max(one.created_at_ms for one in alike) < GROUP_INTERVAL_MS

    def _are_too_many(self, group: _Group, count: int) -> bool:
        """Whether so many new incidents of one rule go out in one page."""
        is_full = self.receiver.is_pagerduty and count + len(self._open_pages[group.queue, group.late]) > OPEN_INCIDENTS
        return count >= STORM or is_full or self._is_in_burst(self._alike(group))

    def _alike(self, group: _Group) -> list[StoredNotification]:
        """The recent notifications that count towards its burst. The ends of people's threads are mostly skipped."""
        own = [
            one for one in self.recent if (one.receiver, one.kind) == (self.name, group.kind) != (self.name, "reminder")
        ]
        return [
            one
            for one in own
            if (one.queue, one.late) == (group.queue, group.late) and group.thread in ("", one.thread)
        ]

    def _is_in_burst(self, alike: Sequence[StoredNotification]) -> bool:
        return sum(notification.alert_count for notification in alike) >= BURST

    def _storm_is_growing(self, members: Sequence[StoredAlert]) -> bool:
        ages_ms = [self.now_ms - alert.episode.fired_at_ms for alert in members]
        return len(members) >= STORM and min(ages_ms) < STORM_LULL_MS and max(ages_ms) < LONGEST_GROUP_WAIT_MS

    @cached_property
    def _open_pages(self) -> dict[tuple[str, bool], set[StoredNotification]]:
        """By rule, and by whether they are late."""
        pages = defaultdict(set)
        for one, *_ in self.alerts:
            if not one.resolved and self._knows_as_firing(one.id):
                pages[one.rule, one.late].add(self.last[one.id])
        return pages

    def _has_enough_incidents(self, rule: str, late: bool) -> bool:
        """Adding to an open PagerDuty incident would page nobody once it is acknowledged, so the news waits."""
        known = self._open_pages[rule, late]
        return len(known) >= OPEN_INCIDENTS and any(
            one.kind == "firing" and self.now_ms - one.created_at_ms < INCIDENT_INTERVAL_MS for one in known
        )

    def _notification(self, group: _Group, members: Sequence[StoredAlert]) -> PlannedNotification:
        ids = sorted(alert.episode.id for alert in members)
        following = " ".join(f"{one}:{self.last[one].id if one in self.last else 0}" for one in ids)
        key, told = uuid.uuid5(_KEYS, f"{self.name} {group.kind} {following}"), group.told
        if group.kind != "firing":
            told = told._replace(severity=max(self.last[one] for one in ids).severity)
        thread = group.thread or (key.hex[:12] if told.cause else "")
        return PlannedNotification(
            str(key), self.name, group.queue, group.kind, thread, group.late, worst_first(members), told
        )
