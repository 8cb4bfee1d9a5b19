"""The rules on login attempts and on history, evaluated live. Their timelines are in examples/alerts."""

import random
from datetime import timedelta

import pytest

from tests.support.alerting import at
from tests.support.events import attempt, rejection, snapshot
from tests.support.geoip import write_databases
from throttlewatch.alerts.testing.timelines import run_timelines

DAY_MINUTES = 1440


def spray(minutes=0, addresses=150):
    return [
        attempt(ts=at(minutes, n / 10), ip=f"203.0.113.{n % addresses}", target=f"user{n}")
        for n in range(2 * addresses)
    ]


def wave(count, minutes, **fields):
    return [rejection(ts=at(minutes, n / 10), client=f"client-{n}", **fields) for n in range(count)]


def test_a_spray_and_its_success_are_paged_with_where_they_come_from(watch, tmp_path):
    watch.store.geoip_files = write_databases(tmp_path)
    stuffing = [attempt(ts=at(0, n), ip="198.51.100.1", target=f"stuffed{n}") for n in range(20)]
    watch.write([*spray(), *stuffing, attempt(ts=at(0, 31), ip="203.0.113.7", target="user7", refunded=True)])
    for minute in (1, 2):
        watch.run(minute)
    assert watch.firing() == ["credential-stuffing", "login-after-attack", "password-spray"]
    [sprayed], [taken] = watch.hook.messages("password-spray"), watch.hook.messages("login-after-attack")
    text = sprayed["commonAnnotations"]["text"]
    assert "299 accounts with failed logins in 1h, with no earlier day to compare with; the threshold is 30" in text
    assert "From: NO (299); AS64496 Example %3CHosting%3E (299)\n" in text
    assert taken["commonLabels"].items() >= {"target": "user7", "ip": "203.0.113.7", "severity": "critical"}.items()
    assert "Secure this account" in taken["commonAnnotations"]["text"]
    assert "Refused" not in taken["commonAnnotations"]["text"]
    charts = {alert.rule: watch.alert_api.chart(alert) for alert in watch.alert_api.firing()}
    assert (max(charts["password-spray"].values), set(charts["password-spray"].thresholds)) == (299, {30})
    assert max(charts["login-after-attack"].values) == 2


def test_a_thousand_addresses_are_one_message_with_the_worst_and_a_total(watch):
    watch.write(
        [
            attempt(ts=at(0, n), ip=f"198.18.{bot // 256}.{bot % 256}", target=f"user-{bot}-{n}")
            for bot in range(1000)
            for n in range(25 if bot == 700 else 11)
        ]
    )
    watch.run(2)
    [message] = watch.hook.messages()
    text = message["commonAnnotations"]["text"]
    assert message["commonAnnotations"]["title"] == "FIRING (critical) credential-stuffing: 1,000 alerts"
    assert text.startswith("Worst: ip=198.18.2.188\n")
    assert "25 accounts with refusals or failed logins in 1h" in text
    assert "From:" not in text


def test_an_office_is_given_time_to_log_in_however_often_it_is_evaluated(watch):
    for seconds, refunded in [(0, False), (20, True)]:
        watch.write([attempt(ts=at(0, seconds), ip="192.0.2.1", target=f"u{n}", refunded=refunded) for n in range(30)])
        watch.run(0, seconds + 1)
    watch.run(2)
    watch.run(61)
    assert watch.hook.heard() == []


def test_another_limiter_s_refusals_raise_the_two_main_rules(watch):
    watch.traffic([30] * 5, policy="application")
    watch.refuse(101, policy="application")
    watch.run(5)
    assert watch.firing() == ["client-throttles", "sustained-429-rate"]


def test_a_surge_is_quiet_until_late_history_arrives_and_is_charted_against_it(watch):
    watch.write(wave(500, 0))
    watch.run(2)
    assert watch.firing() == []
    watch.write([event for day in (1, 2, 3) for event in wave(40 * day, -day * DAY_MINUTES - 30)])
    watch.run(3)
    [alert] = watch.alert_api.firing()
    assert alert.summary == "500 refusals in 15m, with a usual 80 in these hours; the threshold is 320"
    chart = watch.alert_api.chart(alert)
    assert (alert.threshold, chart.thresholds[-1], chart.values[-1]) == (320, 320, 500)
    assert [(one.rule, one.fired_at) for one in watch.alert_api.backtest(at(-60))] == [("rejection-surge", at(1))]


@pytest.mark.long
def test_a_quiet_day_is_history_and_a_weekly_peak_is_usual_but_a_day_whose_rows_have_expired_is_unknown(watch):
    sizes = {7: 400, 3: 10, 2: 10, 1: 10, 0: 500}
    events = [event for day, size in sizes.items() for event in wave(size, -day * DAY_MINUTES, service="weekly")]
    for service, rejected in {"quiet": 0, "expired": 5}.items():
        days = [at(-day * DAY_MINUTES) for day in (1, 2, 3)]
        events += [snapshot(ts=day, service=service, policy="*", requests=100, rejected=rejected) for day in days]
        events += wave(101, 0, service=service)
    watch.write(events)
    watch.run(2)
    assert [alert.labels for alert in watch.alerts("rejection-surge")] == [{"service": "quiet"}]
    assert watch.firing() == ["rejection-surge"]


def test_labels_trace_ids_and_locations_are_fields_of_rules_and_of_their_tests(tmp_path):
    (tmp_path / "rules.yaml").write_text("""rules:
      paying:
        {kind: count, group_by: [labels.plan, country], exclude: {asn: AS7}, distinct: trace_id, above: 1, window: 1m}
    """)
    (tmp_path / "test.yaml").write_text("""rules: rules.yaml\ntests:
      only those with a plan and a country:
        refusals:
          - {count: 2, fields: {label_plan: pro, country: NO, asn: 8, trace_id: "{n}"}}
          - {count: 2, fields: {label_plan: pro, country: DE, asn: 7, trace_id: "{n}"}}
          - {count: 2, fields: {label_plan: free, country: NO, trace_id: same}}
          - {count: 2, fields: {label_plan: pro, trace_id: "{n}"}}
          - {count: 2, fields: {country: NO, trace_id: "{n}"}}
        expect: [{rule: paying, labels: {label_plan: pro, country: NO}}]
    """)
    assert [differences for _, differences in run_timelines(tmp_path / "test.yaml")] == [[]]


@pytest.mark.long
@pytest.mark.parametrize("distinct", ["target", "null"])
def test_forgiving_agrees_with_a_naive_model_live_and_in_a_backtest(watch, distinct):
    dice, window, grace, above = random.Random(distinct), 120, 30, 2
    rows = [
        (10 * dice.randrange(60), f"192.0.2.{n}", dice.choice("abcdefgh"), dice.random() < n / 60)
        for n in range(30)
        for _ in range(20)
    ]

    def breached(ip, now):
        own = [(time, target, success) for time, address, target, success in rows if address == ip and time <= now]
        known = {target for _, target, success in own if success}
        failed = [target for time, target, success in own if not success and now - window < time + grace <= now]
        logins = [target for time, target, success in own if success and now - window - grace < time]
        size = len if distinct == "null" else lambda targets: len(set(targets))
        return size([target for target in failed if target not in known]) > max(above, 3 * size(logins))

    moments = [(ip, now) for ip in {row[1] for row in rows} for now in range(0, 900, 10)]
    expected = {moment for moment in moments if breached(*moment)}
    assert len(moments) / 20 < len(expected) < len(moments) / 2

    def covered(alerts):
        spans = [
            (one.labels["ip"], one.fired_at, one.resolved_at) for one in alerts if one.rule == "credential-stuffing"
        ]
        return {(ip, now) for ip, now in moments if any(ip == own and a <= at(0, now) < b for own, a, b in spans)}

    watch.start(f"rules: {{credential-stuffing: {{above: 2, window: 2m, resolve_after: 0, distinct: {distinct}}}}}")
    events = [attempt(ts=at(0, time), ip=ip, target=target, refunded=success) for time, ip, target, success in rows]
    for minute in (3, 6, 9, 12):
        watch.write([event for event in events if at(minute) - timedelta(minutes=3) <= event.ts < at(minute)])
        watch.run(minute, -0.001)
    watch.run(20, beat=True)
    assert covered(watch.alerts("credential-stuffing")) == covered(watch.alert_api.backtest()) == expected


@pytest.mark.long
def test_takeovers_are_the_same_live_as_in_a_backtest(watch):
    dice = random.Random(1)
    events = [
        attempt(
            ts=at(0, dice.randrange(600)), ip=f"192.0.2.{n}", target=f"user-{n}-{k}", refunded=dice.random() < n / 30
        )
        for n in range(20)
        for k in range(25)
    ]
    watch.start("rules: {credential-stuffing: {above: 3, window: 2m}, login-after-attack: {window: 2m}}")
    for seconds in range(50, 750, 50):
        watch.write([event for event in events if at(0, seconds - 50) <= event.ts < at(0, seconds)])
        watch.run(0, seconds - 0.001)

    def taken(alerts):
        return {(one.labels["target"], one.fired_at) for one in alerts if one.rule == "login-after-attack"}

    assert taken(watch.alerts("login-after-attack")) == taken(watch.alert_api.backtest(at(0), at(0, 700)))
    assert 20 < len(watch.alerts("login-after-attack")) < sum(event.refunded for event in events)
