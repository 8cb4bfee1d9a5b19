"""Looking at alerts and acting on them."""

import pytest

from tests.support.alerting import Watch, also_on_postgresql, at, responder
from tests.support.events import rejection, snapshot
from tests.support.manual import blocks, page
from tests.support.postgres import on_both_databases
from throttlewatch import NotFound
from throttlewatch.alerts.api import AlertApi, AlertApiError
from throttlewatch.alerts.erasure import forget_everywhere
from throttlewatch.alerts.rules import kinds, loading
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.analytics.admin.person import Name
from throttlewatch.analytics.engine.store import EventStore


def test_an_alert_has_its_leaders_and_its_chart(watch):
    watch.traffic([10, 30, 40, 50, 60, 70])
    with watch.one_insert():
        watch.refuse(90, minutes=1, every=1, ip="203.0.113.7")
        watch.refuse(30, minutes=3, every=1, endpoint="/token")
        watch.refuse(5, minutes=3, client="other")
    watch.run(6, beat=True)
    rate, client = watch.alert_api.firing()
    assert rate.top["client"] == [("acme", 120), ("other", 5)]
    assert client.top["endpoint"] == [("/login", 90), ("/token", 30)]
    assert watch.alert_api.get(client.id) == client

    chart = watch.alert_api.chart(rate)
    assert (chart.unit, chart.threshold, chart.times[-1]) == ("ratio", 0.25, at(5))
    assert chart.values[-7:] == [None, 0.1, 0.3, 0.4, 0.5, 0.6, 0.7]
    chart = watch.alert_api.chart(client)
    step = chart.times[1] - chart.times[0]
    times = [row[0] for row in watch.store.query("SELECT ts FROM rejections WHERE client = 'acme'")]
    assert chart.values == [sum(time < start + step for time in times) for start in chart.times]


def test_history_follows_what_is_imported(watch):
    assert watch.alert_api.alerts(at(0), at(60)) == []
    watch.refuse(101, origin="import", ip="203.0.113.7")
    [alert] = watch.alert_api.alerts(at(0), at(60))
    assert (alert.history, alert.state, alert.resolved_at) == (True, "resolved", at(65))
    assert watch.alert_api.alerts(at(65), at(70)) == watch.alert_api.alerts(at(0), at(60), {"client": "other"}) == []
    assert watch.alert_api.get(alert.id).top["ip"] == [("203.0.113.7", 101)]
    assert max(watch.alert_api.chart(alert).values) == 101
    with pytest.raises(NotFound):
        watch.alert_api.acknowledge(alert.id, responder())


def test_a_backtest_joins_its_passes_and_finds_when_a_long_alert_began(watch, monkeypatch):
    monkeypatch.setattr("throttlewatch.alerts.evaluation.backtest.ROWS_PER_PASS", 1500)
    watch.write([rejection(ts=at(0, 30 * number)) for number in range(2 * 60 * 40)])
    with watch.one_insert():
        watch.traffic([50] * 5)
        watch.write([snapshot(ts=at(minute), requests=2, rejected=1) for minute in range(8, 2000, 4)])
    whole = watch.alert_api.backtest()
    assert [(alert.fired_at, alert.resolved_at) for alert in whole] == [(at(5), at(2002)), (at(50), None)]
    assert watch.alert_api.backtest(at(1990)) == whole
    assert [alert.resolved_at for alert in watch.alert_api.backtest(at(0), at(40))] == [None]
    with pytest.raises(AlertApiError, match="not before its end"):
        watch.alert_api.backtest(at(1), at(0))


def test_a_backtest_counts_the_minute_in_which_the_data_ends(watch):
    watch.write([snapshot(ts=at(minute), requests=2, rejected=1) for minute in range(5)])
    watch.now = at(4, 30)
    assert watch.alert_api.backtest() == []
    watch.now = at(500)
    assert [alert.fired_at for alert in watch.alert_api.backtest()] == [at(5)]


def test_a_ratio_that_names_no_policy_counts_each_request_once(watch):
    watch.start("rules: {overall: {kind: ratio, group_by: [], above: 10%, window: 1m}}")
    with watch.one_insert():
        watch.write([snapshot(policy=policy, requests=100, rejected=20 * (policy != "b")) for policy in "ab*"])
        watch.write([snapshot(policy="*", requests=None, rejected=900)])
    watch.run(1)
    watch.run(2)
    [alert] = watch.alert_api.firing()
    assert (alert.labels, alert.value) == ({}, 0.2)


def test_a_kind_of_rule_is_one_new_module(watch, tmp_path, monkeypatch):
    [example] = (block for block in blocks(page("architecture.md"), "py") if "(Rule)" in block)
    (tmp_path / "busy_hour.py").write_text(
        "from typing import *\nfrom throttlewatch.alerts.rules.rule import *\n"
        f"from throttlewatch.analytics.queries.alerting.arrivals import stored_hours\n{example}"
    )
    monkeypatch.setattr(kinds, "__path__", [*kinds.__path__, str(tmp_path)])
    monkeypatch.setattr(loading, "KINDS", dict(loading._find_kinds()))
    watch.start("rules: {mine: {kind: busy-hour, above: 2, window: 1h}}")
    watch.refuse(3)
    watch.run(60)
    [alert] = watch.alert_api.firing()
    assert (alert.fired_at, alert.summary, watch.alert_api.chart(alert)) == (at(60), "3 refusals in an hour", None)
    assert watch.hook.heard() == [("firing", "mine")]
    assert [one.id for one in watch.alert_api.backtest(at(0), at(90))] == [alert.id]


def test_odd_text_is_matched_exactly(watch):
    odd = "o'neil\\ {x:String} %s 顧客"
    watch.start(f"rules:\n  client-throttles:\n    where:\n      client: |-\n        {odd}\n")
    with watch.one_insert():
        watch.refuse(101, client=odd, ip="203.0.113.7")
        watch.refuse(101, client="o'neil")
    watch.run(1)
    [alert] = watch.alert_api.firing()
    assert (alert.labels, max(watch.alert_api.chart(alert).values)) == ({"client": odd}, 101)


@pytest.mark.long
def test_a_dashboard_on_another_host_reads_the_copy(server_store, hook, tmp_path):
    watch = Watch(server_store, hook)
    watch.refuse(101)
    watch.run(1)
    [alert] = watch.alert_api.firing()
    watch.service.stop()
    with EventStore(tmp_path / "elsewhere", server_store.url) as store:
        alert_api = AlertApi(store, AlertSettings(), watch.clock)
        [copy] = alert_api.firing()
        assert (copy.id, copy.labels, copy.fired_at, copy.value) == (alert.id, alert.labels, alert.fired_at, 101)
        assert alert_api.alerts(at(0), at(1)) == [alert_api.get(alert.id)] == [copy]
        assert alert_api.silences() == alert_api.pending() == alert_api.actions() == []
        with pytest.raises(AlertApiError, match="no alert scheduler is using"):
            alert_api.silence({"client": "acme"}, "1h", "load test", responder())


@also_on_postgresql
def test_forgetting_a_client_leaves_no_trace(watch, hook):
    hook.answers = [(503, {})]
    watch.traffic([50] * 5)
    with watch.one_insert():
        watch.refuse(101, client="wishes-to-go")
        watch.refuse(101, client="stays")
    watch.run(5, beat=True)
    watch.alert_api.silence({"client": "wishes-to-go"}, "1h", "asked", responder())
    assert forget_everywhere(watch.store, watch.alert_api.state, Name("wishes-to-go"))["alerts"] == 1
    hook.calls.clear()
    watch.run(6, beat=True)
    assert len(hook.calls) == len(watch.alert_api.firing()) == watch.store.value("SELECT count() FROM alerts") == 2
    traces = [call.body for call in hook.calls] + [
        file.read_bytes() for file in watch.store.data.glob("alerts.sqlite*")
    ]
    assert b"wishes-to-go" not in b"".join(traces)


@pytest.mark.long
def test_forgetting_a_customer_spares_the_service_and_the_rule_of_that_name(watch):
    watch.traffic([50] * 5)
    watch.refuse(101)
    watch.run(5, beat=True)
    api = watch.alert_api
    api.silence({"service": "shop", "severity": "critical"}, "1h", "a release", responder())
    before = api.firing(), api.silences(), api.actions()
    assert {alert.labels.get("service") for alert in api.firing()} == {"shop", None}
    for name in ("Shop", "critical"):
        assert not +forget_everywhere(watch.store, api.state, Name(name))
    assert (api.firing(), api.silences(), api.actions()) == before
    assert watch.store.value("SELECT count() FROM alerts") == 2


def test_an_alert_is_charted_by_the_rule_that_fired(watch):
    watch.start("rules: {mine: {extends: sustained-429-rate, above: 12.5%}}")
    watch.refuse(101)
    watch.traffic([20] * 5)
    watch.run(5)
    before = {
        alert.id: (watch.alert_api.rule_of(alert), watch.alert_api.chart(alert)) for alert in watch.alert_api.firing()
    }
    assert [rule in watch.alert_api.rules() for rule, _ in before.values()] == [True, True]
    watch.start("rules: {client-throttles: {above: 5, window: 1m, group_by: [ip]}}")
    assert {
        alert.id: (watch.alert_api.rule_of(alert), watch.alert_api.chart(alert)) for alert in watch.alert_api.firing()
    } == before


def test_the_headline_of_a_firing_alert_stays_with_the_rule_that_fired(watch):
    watch.start("rules: {longer: {extends: client-throttles}}")
    watch.refuse(101)
    watch.run(1)
    watch.start("rules: {client-throttles: {above: 20}, longer: {extends: client-throttles, above: 100, window: 2h}}")
    watch.refuse(49, minutes=1.5)
    watch.run(2)
    assert {one.rule: (one.summary, watch.alert_api.chart(one).threshold) for one in watch.alert_api.firing()} == {
        "client-throttles": ("150 refusals in 1h; the threshold is 100", 100),
        "longer": ("101 refusals in 1h; the threshold is 100", 100),
    }


@on_both_databases
def test_each_action_is_on_record(pager):
    pager.breach()
    pager.run(1)
    [alert] = pager.alert_api.firing()
    assert pager.alert_api.acknowledge(alert.id, responder("first")).acknowledged_at == pager.now
    assert pager.alert_api.acknowledge(alert.id, responder("second")).acknowledged_by == "first"
    silence = pager.alert_api.silence({"client": "acme"}, "2h", "load test", responder("second"))
    assert pager.alert_api.silences() == [silence]
    pager.alert_api.expire_silence(silence.id, responder("third"))
    assert (pager.alert_api.silences(), len(pager.alert_api.silences(expired=True))) == ([], 1)
    assert [(action.by, action.action, action.subject) for action in pager.alert_api.actions()] == [
        ("third", "expire", silence.id),
        ("second", "silence", silence.id),
        ("first", "acknowledge", alert.id),
    ]
    with pytest.raises(NotFound):
        pager.alert_api.expire_silence(silence.id, responder("third"))


def test_a_bad_silence_is_refused(pager):
    for matchers, duration, reason, cause in [
        ({}, "1h", "why", "from 1 to 20 matchers"),
        ({"client id": "a"}, "1h", "why", "not a label's name"),
        ({"severity": "high"}, "1h", "why", "severity is one of"),
        ({"rule": "client-throtles"}, "1h", "why", "no rule is named 'client-throtles'"),
        ({"client": "a"}, "soon", "why", "a length of time"),
        ({"client": "a"}, "2", "why", "with its unit"),
        ({"clinet": "a"}, "1h", "why", "no alert has the label clinet"),
        ({"rule": "client-throttles", "ip": "192.0.2.1"}, "1h", "why", "no alert of client-throttles has the label ip"),
        ({"client": "a"}, "0", "why", "above 0"),
        ({"client": "a"}, "1h", " ", "the reason is empty"),
        ({"client": "\udc80"}, "1h", "why", "not valid Unicode"),
    ]:
        with pytest.raises(AlertApiError, match=cause):
            pager.alert_api.silence(matchers, duration, reason, responder())
    assert pager.alert_api.silences() == []


def test_a_directory_whose_scheduler_has_gone_takes_a_change_only_when_told_to(pager):
    pager.breach()
    pager.run(1)
    [alert] = pager.alert_api.firing()
    pager.service.stop()
    with pytest.raises(AlertApiError, match="no alert scheduler is using"):
        pager.alert_api.silence({"client": "acme"}, "1h", "load test", responder())
    with pytest.raises(AlertApiError, match="no alert scheduler is using"):
        pager.alert_api.acknowledge(alert.id, responder())
    assert pager.alert_api.firing() == [alert]
    AlertApi(pager.store, pager.settings, pager.clock, offline=True).silence(
        {"client": "acme"}, "1h", "test", responder("ann")
    )
    assert pager.alert_api.firing()[0].silenced
