"""Grouping and pacing, on timelines of alerts, with no store and no clock."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from throttlewatch.alerts.paging import planning
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.state.records import Episode, StoredAlert, StoredNotification

WEBHOOK = AlertSettings(receivers={"soc": {"webhook": "http://127.0.0.1/never-called"}})
PAGERDUTY = AlertSettings(receivers={"pager": {"apprise": "pagerduty://integration@key"}})


def alert(number, seconds, late=False):
    at_ms = round(seconds * 1000)
    return StoredAlert(
        Episode(
            f"{number:016x}", "rule", (("ip", str(number)),), "critical", 10, "", at_ms, 0, 0, number, "", late=late
        )
    )


def play(config, alerts, seconds):
    """`(second, notification)` of each, with a plan at each of these times and every notification delivered at once."""
    latest, queued, planned = {}, [], []
    for second in seconds:
        now_ms = second * 1000
        raised = [one for one in alerts if one.episode.fired_at_ms <= now_ms]
        recent = [one for one in queued if one.created_at_ms >= now_ms - planning.BURST_PERIOD_MS]
        for notification in planning.plan(raised, latest, recent, [], config, now_ms).notifications:
            _, receiver, queue, kind, thread, late, alerts_, told = notification
            facts = receiver, queue, kind, now_ms, notification.key, thread, 1 if told.cause else len(alerts_), late
            queued.append(StoredNotification(len(queued) + 1, *facts, 0, 0, now_ms, "delivered", "", *told[:2]))
            latest |= {one.episode.id: {notification.receiver: queued[-1]} for one in notification.alerts}
            planned.append((second, notification))
    return planned


def test_an_attack_from_a_thousand_addresses_is_one_message_with_the_worst_first():
    [(second, notification)] = play(WEBHOOK, [alert(n, 0.5 + n * 0.008) for n in range(1000)], range(30))
    assert (second, len(notification.alerts), notification.alerts[0].episode.value) == (11, 1000, 999)


@pytest.mark.long
def test_a_storm_that_goes_on_is_one_message_a_minute():
    sent = play(WEBHOOK, [alert(n, n / 5) for n in range(1, 1000)], range(1, 260))
    assert [second for second, _ in sent] == [11, 71, 131, 191, 251]


def test_a_lone_offender_is_sent_at_once_even_while_late_events_are_caught_up_on():
    alerts = [alert(n, n // 100 - 0.5, late=True) for n in range(2000)] + [alert(5000, 15)]
    for config in (WEBHOOK, PAGERDUTY):
        assert [second for second, notification in play(config, alerts, range(20)) if not notification.late] == [15]


@settings(max_examples=30)
@given(st.lists(st.integers(0, 1800), min_size=1, max_size=60))
def test_every_offender_opens_an_incident_and_half_an_hour_has_a_handful(seconds):
    sent = play(PAGERDUTY, [alert(*one) for one in enumerate(seconds)], range(0, 2800, 20))
    assert sorted(one.episode.value for _, notification in sent for one in notification.alerts) == list(
        range(len(seconds))
    )
    assert len({notification.thread for _, notification in sent}) == len(sent) <= 7
    assert all(later - earlier >= 900 for (earlier, _), (later, _) in pairwise(sent[3:]))
