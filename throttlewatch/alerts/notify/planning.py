"""Decides which receiver is sent what. No I/O and no clock."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from throttlewatch.alerts.settings import AlertSettings, Receiver
from throttlewatch.state.records import NoticeKind, Silence, StoredAlert, StoredNotice
from throttlewatch.times import MINUTE_MS

BURST, BURST_PERIOD_MS, GROUP_INTERVAL_MS = 10, 5 * MINUTE_MS, MINUTE_MS
"""Past `BURST` notices of one rule and kind in the period, further alerts are gathered into one each interval."""
ALERTMANAGER_REFRESH_MS = 2 * MINUTE_MS
"""Alertmanager drops an alert that is not sent again, and says nothing of one that resolves as soon as it comes."""


class PlannedNotice(NamedTuple):
    receiver: str
    rule: str
    kind: NoticeKind
    alerts: list[StoredAlert]  # The worst first.
    still_firing: int


class Plan(NamedTuple):
    notices: list[PlannedNotice]
    settled: list[str]  # The ids of the resolved alerts about which nothing is left to send.


def plan(
    alerts: Sequence[StoredAlert],
    latest: Mapping[str, Mapping[str, StoredNotice]],
    recent: Sequence[StoredNotice],
    silences: Sequence[Silence],
    settings: AlertSettings,
    now_ms: int,
) -> Plan:
    """A notice for each receiver, rule and kind that has news.

    `alerts` are the unsettled ones, `latest` their last notices by alert and receiver, and `recent` the notices of
    the last `BURST_PERIOD_MS`.
    """
    news: dict[tuple[str, str, NoticeKind], list[StoredAlert]] = defaultdict(list)
    known_firing: dict[tuple[str, str], set[str]] = defaultdict(set)
    due: set[tuple[str, str, NoticeKind]] = set()
    firing_labels = {frozenset(one.episode.all_labels.items()) for one in alerts if not one.episode.resolved}
    planned = Plan([], [])
    for alert in alerts:
        episode, labels = alert.episode, alert.episode.all_labels
        silenced = any(silence.covers(labels) for silence in silences)
        routed = settings.receivers_for(labels)
        settled = episode.resolved
        for name, receiver in settings.receivers.items():
            last = latest.get(episode.id, {}).get(name)
            if last and last.kind != "resolved":
                known_firing[name, episode.rule].add(episode.id)
            if receiver.alertmanager and episode.resolved and frozenset(labels.items()) in firing_labels:
                continue  # It knows an alert by its labels, so this one's end would end the other.
            if kind := _news(alert, last, receiver, name in routed, silenced):
                settled = False
                news[name, episode.rule, kind].append(alert)
                if not last or _is_time(kind, last, receiver, settings, now_ms):
                    due.add((name, episode.rule, kind))
        if settled:
            planned.settled.append(episode.id)
    for name, rule, kind in sorted(due):  # Firing comes before resolved, so `known_firing` is complete by then.
        if kind != "reminder" and _must_wait(recent, name, rule, kind, now_ms):
            continue
        group = sorted(news[name, rule, kind], key=_worst_first)
        ids, firing = {alert.episode.id for alert in group}, known_firing[name, rule]
        firing = known_firing[name, rule] = firing - ids if kind == "resolved" else firing | ids
        planned.notices.append(PlannedNotice(name, rule, kind, group, len(firing)))
    return planned


def _worst_first(alert: StoredAlert) -> tuple[float, int, str]:
    return -alert.episode.value, alert.episode.fired_at_ms, alert.episode.id


def _news(
    alert: StoredAlert, last: StoredNotice | None, receiver: Receiver, routed: bool, silenced: bool
) -> NoticeKind | None:
    """What a receiver has yet to hear. An alert that is over before anything was sent is still announced."""
    if last is None or (last.kind == "resolved" and not alert.episode.resolved):
        return "firing" if routed and not silenced else None
    if alert.episode.resolved:
        return "resolved" if receiver.send_resolved and last.kind != "resolved" else None
    wanted = (alert.acknowledged_at is None and not silenced) or receiver.alertmanager
    return "reminder" if routed and wanted and last.finished_at_ms is not None else None


def _is_time(kind: NoticeKind, last: StoredNotice, receiver: Receiver, settings: AlertSettings, now_ms: int) -> bool:
    if last.finished_at_ms is None:
        return not receiver.alertmanager or kind == "firing"
    age_ms = now_ms - last.finished_at_ms
    if receiver.alertmanager:
        return kind == "firing" or age_ms >= ALERTMANAGER_REFRESH_MS or (kind, last.kind) == ("resolved", "reminder")
    return kind != "reminder" or 0 < settings.remind_every <= age_ms


def _must_wait(recent: Sequence[StoredNotice], receiver: str, rule: str, kind: NoticeKind, now_ms: int) -> bool:
    times_ms = [one.created_at_ms for one in recent if (one.receiver, one.rule, one.kind) == (receiver, rule, kind)]
    return len(times_ms) >= BURST and now_ms - max(times_ms) < GROUP_INTERVAL_MS
