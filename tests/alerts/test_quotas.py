"""The rule on quotas."""

from tests.support.alerting import at
from tests.support.events import usage
from throttlewatch.alerts.erasure import forget_in_state
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.analytics.admin.person import Name
from throttlewatch.analytics.writing.writer import EventWriter

RULE = "quota-nearly-used"


def spend(watch, minutes, keys):
    EventWriter(watch.store).write_events([usage(keys, ts=at(minutes), key_kind="auto+api_key")], "live")


def test_it_fires_once_in_a_period_through_late_events_and_a_restart(watch):
    watch.run(0)
    spend(watch, 1, {"user:ann|f00d": 81, "bob|beef": 80})
    watch.run(5)
    [alert] = watch.alerts(RULE)
    assert (alert.labels["customer"], alert.state, alert.not_sent) == ("ann", "resolved", "unrouted")
    [incident] = watch.alert_api.incidents([alert])
    assert incident.summary == "On shop/quota, ann has used 81 of 100 (81%), and runs out on 2026-06-01"
    assert watch.hook.calls == []

    watch.start(routes=[{"match": {"rule": RULE}, "to": "soc"}])
    spend(watch, -60, {"user:ann|f00d": 9, "bob|beef": 1})
    watch.run(10)
    watch.run(23 * 60)
    assert [one.labels["customer"] for one in watch.alerts(RULE)] == ["ann", "bob"]
    assert {one["labels"]["customer"] for body in watch.hook.messages(RULE) for one in body["alerts"]} == {"bob"}

    spend(watch, 25 * 60, {"user:ann|f00d": 90})
    watch.run(25 * 60 + 5)
    assert [one.labels["customer"] for one in watch.alerts(RULE)] == ["ann", "bob", "ann"]
    assert len(forget_in_state(watch.service.state, Name("ann"))["alerts"]) == 2


def test_only_a_route_that_asks_for_it_gets_it():
    labels = {"rule": RULE, "severity": "info", "cause": "quota", "service": "shop", "customer": "ann"}
    receivers = {"mail": {"webhook": "http://127.0.0.1:1"}}
    for match, expected in [({}, []), ({"service": "shop"}, []), ({"cause": "quota"}, ["mail"])]:
        assert (
            AlertSettings(receivers=receivers, routes=[{"match": match, "to": "mail"}]).receivers_for(labels)
            == expected
        )


def test_people_get_one_message_and_none_that_it_is_over(watch):
    sales = {"apprise": watch.hook.url.replace("http", "json")}
    watch.start(receivers={"sales": sales}, routes=[{"match": {"rule": RULE}, "to": "sales"}])
    watch.run(0)
    spend(watch, 1, {"ann|f00d": 100})
    for minutes in 5, 6:
        watch.run(minutes)
    [page] = [call.json for call in watch.hook.calls]
    assert page["title"] == "FIRING (info) quota: ann on shop/quota"
    assert page["message"].startswith("On shop/quota, ann has used 100 of 100 (100%).")
