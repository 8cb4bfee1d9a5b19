"""Live evaluation, from stored events to what a webhook hears."""

import pytest

from tests.alerts.test_sql_rules import BUSY_PATHS
from tests.ingest.logs.test_follow import Following
from tests.support.alerting import at, responder
from tests.support.events import rejection, snapshot
from throttlewatch.alerts.rules.kinds.count import CountRule
from throttlewatch.analytics.user_sql.guard import run_query

RATE, CLIENT = "sustained-429-rate", "client-throttles"


def test_a_rate_alert_is_pending_then_fires_then_resolves_and_no_restart_pages_again(watch, hook):
    watch.traffic([26] * 4)
    watch.run(4, beat=True)
    watch.start()
    assert [(one.rule, one.since) for one in watch.alert_api.pending()] == [(RATE, at(0))]
    assert hook.heard() == []
    watch.traffic([40] + [25] * 5, first=4)
    watch.run(5, beat=True)
    [alert] = watch.alert_api.firing()
    assert (alert.labels, alert.fired_at, alert.value) == ({"service": "shop", "policy": "login"}, at(5), 0.4)
    assert not alert.late
    assert watch.alert_api.pending() == []
    watch.start()
    watch.run(9, beat=True)
    assert watch.alert_api.firing() == [alert]
    assert hook.heard() == [("firing", RATE)]
    watch.run(10, beat=True)
    assert hook.heard() == [("firing", RATE), ("resolved", RATE)]
    assert hook.messages()[1]["alerts"][0]["endsAt"] == "2026-06-01T12:10:00Z"

    watch.traffic([50] * 2, first=9)  # Late data that continues a resolved alert reopens it.
    watch.run(11, beat=True)
    assert [status for status, _ in hook.heard()] == ["firing", "resolved", "firing"]
    assert [one.id for one in watch.alerts(RATE)] == [alert.id]


def test_a_flapping_rate_is_one_alert(watch, hook):
    watch.traffic([26] * 5 + [26, 24, 26, 24, 24, 24, 24, 26])
    for minute in (5, 7, 12, 13):
        watch.run(minute, beat=True)
    assert hook.heard() == [("firing", RATE)]
    assert [alert.state for alert in watch.alerts(RATE)] == ["firing"]


def test_the_101st_refusal_fires_at_once_and_one_from_a_clock_that_is_ahead_when_its_time_comes(watch, hook):
    with watch.one_insert():
        watch.refuse(100)
        watch.refuse(101, minutes=10, every=0, client="ahead")
    watch.run(0, 10)
    assert hook.heard() == []
    watch.write([rejection(ts=at(0, 11.5), service="api", policy="token")])
    watch.run(0, 11.5)
    assert hook.heard() == [("firing", CLIENT)]
    assert [alert.fired_at for alert in watch.alert_api.firing()] == [at(0, 11.5)]
    watch.run(11)
    assert [message["commonLabels"]["client"] for message in hook.messages()] == ["acme", "ahead"]


def test_each_service_s_minute_waits_for_its_sources_but_not_for_ever(watch, hook):
    def paged(seconds):
        watch.run(5, seconds)
        return {alert["labels"].get("service") for message in hook.messages() for alert in message["alerts"]}

    def beat(service, minutes, seconds=0, source=""):
        watch.beat(minutes, seconds, source or service, service)

    with watch.one_insert():
        for service in ("prompt", "slow", "dead", "skewed"):
            watch.traffic([40] * 5, source=service, service=service)
            beat(service, 5)
        watch.traffic([20] * 4, source="slow-2", service="slow")
        beat("slow", 4, 50, "slow-2")
        beat("dead", 4, 50, "dead-2")
        beat("skewed", -55, source="wrong-clock")
        watch.write([snapshot(ts=at(n, 40), requests=10, rejected=5, service="no-beats") for n in range(5)])
        watch.write([snapshot(ts=at(0, n), requests=50, rejected=50, service="twenty-seconds") for n in (0, 10)])
    assert paged(5) == {"prompt", "skewed"}
    assert paged(10) == {"prompt", "skewed", "no-beats"}
    with watch.one_insert():
        watch.traffic([0], first=4, source="slow-2", service="slow")
        beat("slow", 5, source="slow-2")
    assert paged(30) == {"prompt", "skewed", "no-beats"}
    beat("dead", 6)
    assert paged(60) == {"prompt", "skewed", "no-beats", "dead"}
    assert [alert.fired_at for alert in watch.alert_api.firing()] == [at(5)] * 4


@pytest.mark.long
def test_a_backlog_is_not_judged_while_one_source_is_still_catching_up(watch, hook):
    watch.beat(0, source="slow")
    watch.run(0, beat=True)
    watch.traffic([40] * 10)
    watch.run(10, beat=True)
    for seconds, minute in ((35, 2), (65, 4), (70, 8)):
        watch.traffic([0] * minute, source="slow", endpoint=f"/{minute}")
        watch.beat(minute, source="slow")
        watch.run(10, seconds)
    assert hook.heard(RATE) == []


def test_data_that_stops_resolves_nothing_and_one_alert_says_why(watch, hook):
    watch.traffic([50] * 5)
    watch.refuse(101)
    with watch.one_insert():
        watch.beat(5, source="second", host="web-2")
        watch.beat(5)
    watch.run(5)
    for minute in (6, 7, 8, 30, 120):
        watch.run(minute)
    assert watch.firing() == [CLIENT, "source-silent", RATE]
    assert sorted(hook.heard()) == [("firing", CLIENT), ("firing", "source-silent"), ("firing", RATE)]
    assert "2 sources on web-2 since 2026-06-01T12:05:00Z" in watch.alerts("source-silent")[0].summary
    watch.run(121, beat=True)
    assert watch.firing() == []


@pytest.mark.long
def test_data_that_stops_without_heartbeats_is_explained_too(watch):
    watch.traffic([50] * 5)
    for minute in (5, 11, 12):
        watch.run(minute)
    assert watch.firing() == ["source-silent", RATE]


@pytest.mark.long
def test_a_quiet_service_resolves_by_its_heartbeats_or_by_its_final_one(watch, hook):
    with watch.one_insert():
        for name in ("running", "stopped"):
            watch.refuse(101, client=name, service=name, source=name)
            watch.beat(1, source=name, service=name)
    watch.run(1)
    with watch.one_insert():
        watch.beat(66, source="running", service="running")
        watch.beat(2, source="stopped", service="stopped", final=True)
    watch.run(66)
    assert hook.heard() == [("firing", CLIENT), ("resolved", CLIENT)]
    assert [alert.resolved_at for alert in watch.alerts(CLIENT)] == [at(65)] * 2


def test_events_ten_minutes_late_are_reported_once_and_marked(watch, hook):
    watch.run(15, beat=True)
    watch.traffic([50] * 5)
    watch.refuse(101, minutes=4)
    for minute in (16, 17, 18):
        watch.run(minute, beat=True)
    assert hook.heard(RATE) == [("firing", RATE), ("resolved", RATE)]
    assert hook.heard(CLIENT) == [("firing", CLIENT)]
    for rule, fired_at in ((RATE, "2026-06-01T12:05:00Z"), (CLIENT, "2026-06-01T12:04:10Z")):
        [alert] = hook.messages(rule)[0]["alerts"]
        assert (alert["startsAt"], alert["annotations"]["late"]) == (fired_at, "true")


@pytest.mark.long
def test_one_late_refusal_completes_a_breach_of_days_ago(watch, hook):
    watch.refuse(100)
    watch.run(5000, beat=True)
    watch.refuse(1, minutes=-30)
    watch.run(5001, beat=True)
    [alert] = watch.alerts(CLIENT)
    assert (alert.fired_at, alert.resolved_at, alert.late) == (at(0, 9.9), at(35), True)
    assert hook.heard() == [("firing", CLIENT)]


@pytest.mark.long
def test_an_hour_of_downtime_is_caught_up_on(watch, hook):
    watch.run(0, beat=True)
    watch.traffic([50] * 6, first=10)
    watch.start()
    watch.run(60, beat=True)
    watch.start()
    watch.run(61, beat=True)
    watch.run(62, beat=True)
    assert hook.heard() == [("firing", RATE), ("resolved", RATE)]
    [alert] = watch.alerts(RATE)
    assert (alert.fired_at, alert.resolved_at, alert.late) == (at(15), at(21), True)


@pytest.mark.long
@pytest.mark.parametrize("origin", ["import", pytest.param("replay", marks=pytest.mark.long)])
def test_history_pages_nobody_but_is_listed(watch, hook, origin):
    watch.start(BUSY_PATHS)
    watch.run(4)
    watch.traffic([50] * 5, origin=origin)
    watch.refuse(101, origin=origin)
    watch.run(6)
    assert hook.heard() == watch.alert_api.firing() == []
    assert [(alert.rule, alert.history) for alert in watch.alert_api.alerts(at(0), at(6))] == [
        (RATE, True),
        (CLIENT, True),
    ]


def test_a_followed_log_pages_for_what_it_gains_alone(watch, hook, tmp_path):
    def lines(address):
        return f'{address} - - [01/Jun/2026:12:00:00 +0000] "GET /login HTTP/1.1" 429 0 "-" "curl"\n' * 101

    (log := tmp_path / "access.log").write_text(lines("203.0.113.7"))
    with Following(watch.store, log) as following:
        with log.open("a") as file:
            file.write(lines("203.0.113.8"))
        following.poll()
    watch.run(1)
    assert [message["commonLabels"]["client"] for message in hook.messages()] == ["203.0.113.8"]


@pytest.mark.long
def test_five_thousand_clients_are_one_message_and_all_are_listed(watch, hook):
    watch.store.command(
        """INSERT INTO rejections (source, seq, ts, service, policy, enforced, endpoint, client)
           SELECT 'flood', number, '2026-06-01 12:00:00', 'shop', 'login', true, '/login',
               concat('client-', toString(if(number < 505000, number % 5000, 77))) FROM numbers(505100)"""
    )
    watch.run(0)
    watch.run(0, 10)
    [message] = hook.messages()
    assert message["alerts"][0]["labels"]["client"] == "client-77"
    assert len(message["alerts"]) + message["truncatedAlerts"] == 5000
    assert "5,000 alerts" in message["commonAnnotations"]["title"]
    assert len(watch.alert_api.firing()) == watch.store.value("SELECT count() FROM alerts") == 5000


@pytest.mark.long
def test_sql_users_see_each_alert_once(watch):
    watch.refuse(101)
    watch.run(1)
    watch.alert_api.acknowledge(watch.alert_api.firing()[0].id, responder())
    watch.run(2)
    watch.run(70, beat=True)
    result = run_query(watch.store, "SELECT rule, labels['client'], state, acknowledged_by, value FROM alerts")
    assert result.rows == [[CLIENT, "acme", "resolved", "on call", 101]]


@pytest.mark.long
def test_a_lockdown_pages_on_every_refusal(watch, hook):
    watch.start("rules: {lockdown: {kind: count, where: {policy: token}, above: 0, window: 1s, resolve_after: 0}}")
    for minute in (1, 2):
        watch.write([rejection(ts=at(minute), policy="token"), rejection(ts=at(minute, 3), policy="login")])
        watch.run(minute, 10, beat=True)
    assert [alert.fired_at for alert in watch.alerts("lockdown")] == [at(1), at(2)]
    assert hook.heard().count(("firing", "lockdown")) == 2


def test_rules_are_reloaded_and_a_broken_file_leaves_the_last_ones_in_force(watch, hook):
    watch.start("rules:")
    watch.refuse(20)
    watch.run(0)
    watch.rules_file.write_text("rules: {client-throttles: {above: 10}}")
    watch.run(0, 10)
    watch.run(0, 15)
    assert watch.firing() == [CLIENT]
    watch.rules_file.write_text("rules: {client-throttles: {abov: 10}}")
    for minute in (1, 2, 3):
        watch.run(minute)
    assert watch.firing() == [CLIENT, "rule-failing"]
    assert "abov: unknown key" in watch.alerts("rule-failing")[0].summary
    watch.rules_file.write_text("rules:\n  a: 1\n - b")
    for seconds in (10, 15):
        watch.run(3, seconds)
    assert "expected \u2039block end\u203a, but found" in watch.alerts("rule-failing")[0].summary
    watch.rules_file.write_text("rules: {client-throttles: {enabled: false}}")
    watch.run(4)
    watch.run(5)
    assert hook.heard(CLIENT) == [("firing", CLIENT), ("resolved", CLIENT)]


@pytest.mark.long
def test_count_rules_can_group_by_several_fields_or_none(watch):
    watch.start("""rules:
      pair: {kind: count, group_by: [client, status], above: 2, window: 5m}
      overall: {kind: count, distinct: client, above: 1, window: 5m}
      rest: {kind: count, above: 2, window: 5m, unless: pair}
    """)
    watch.run(0)
    with watch.one_insert():
        watch.refuse(3, minutes=0.5)
        watch.refuse(2, minutes=0.75, client="other")
    for minute in (1, 2):
        watch.run(minute)
    assert {alert.rule: alert.labels for alert in watch.alert_api.firing()} == {
        "pair": {"client": "acme", "status": "429"},
        "overall": {},
    }
    watch.run(20, beat=True)
    assert [alert.resolved_at for rule in ("pair", "overall") for alert in watch.alerts(rule)] == [
        at(10, 30),
        at(10, 30.2),
    ]


def test_a_half_written_rules_file_is_not_used(watch, hook):
    rules = "rules: {mine: {extends: client-throttles, above: 10}}"
    watch.start(rules)
    watch.refuse(20)
    for seconds, content in enumerate([rules, "", rules, rules], 5):
        watch.rules_file.write_text(content)
        watch.run(0, seconds)
    assert hook.heard() == [("firing", "mine")]


@pytest.mark.long
def test_a_lagging_service_is_not_judged_on_part_of_a_minute(watch, hook):
    watch.traffic([50] * 4)
    watch.beat(4)
    watch.run(14)
    watch.write([snapshot(ts=at(4), requests=10, rejected=10)])
    watch.beat(4, 10)
    watch.run(14, 15)
    assert hook.heard(RATE) == []
    watch.write([snapshot(ts=at(4, 10), requests=20)])
    watch.beat(4, 20)
    watch.run(14, 25)
    watch.beat(5)
    watch.run(15, 5)
    assert [(alert.fired_at, alert.late) for alert in watch.alerts(RATE)] == [(at(5), True)]


@pytest.mark.long
def test_a_source_whose_clock_is_far_ahead_resolves_nothing_once_it_stops(watch, hook):
    watch.refuse(101)
    watch.beat(600)
    for minute in (1, 2, 3, 70):
        watch.run(minute)
    assert watch.firing() == [CLIENT, "source-silent"]


def test_refusals_stored_during_an_evaluation_raise_the_client_alert_alone(watch, hook, monkeypatch):
    with watch.one_insert():
        watch.refuse(90, ip="203.0.113.7")
        watch.refuse(20, ip="192.0.2.1", client="other")  # With fewer rows in all, no rule would be scanned.
    scan = CountRule.scan

    def store_more_after_the_client_rule(rule, *arguments):
        found = list(scan(rule, *arguments))
        if rule.name == CLIENT and watch.store.value("SELECT count() FROM rejections") == 110:
            watch.refuse(20, minutes=0.5, ip="203.0.113.7")
        return found

    monkeypatch.setattr(CountRule, "scan", store_more_after_the_client_rule)
    watch.run(0, 35)
    watch.run(0, 40)
    assert hook.heard() == [("firing", CLIENT)]
    assert watch.alerts(CLIENT)[0].fired_at == at(0, 31)


def test_a_late_event_does_not_make_a_new_rule_page_for_the_past(watch, hook):
    watch.start("rules:")
    watch.traffic([10] * 5)
    watch.run(600, beat=True)
    watch.start("rules: {strict: {extends: sustained-429-rate, above: 1%}}")
    watch.traffic([0], policy="other")
    watch.run(601, beat=True)
    assert hook.heard() == []
    watch.traffic([10] * 5, first=601)
    watch.run(606, beat=True)
    assert hook.heard() == [("firing", "strict")]
