"""Health shows the present, whatever was chosen on another page."""

import re

import pytest

from tests.support.alerting import at
from throttlewatch.analytics.writing.pipeline_health import HealthRecord, write_health
from throttlewatch.events import Heartbeat

ELSEWHERE = [{}, {"service": "nothing"}, {"range": "5m"}, {"from": at(-600).isoformat(), "to": at(-590).isoformat()}]


def beat(source, minutes, service="shop", **fields):
    seq = 10**6 + round(minutes * 60)
    return Heartbeat(1, source, seq, at(minutes), service, at(minutes), host=f"{source}-host", **fields)


@pytest.fixture
def troubled(site):
    site.write([beat("dead", -60, "billing"), beat("killed", -60), beat("left", -120, final=True)])
    site.write([beat("overflowed", minute, dropped_rejections=count) for minute, count in ((5, 0), (6, 40), (10, 40))])
    site.write([beat("recovered", minute, dropped_snapshots=1) for minute in (-30, 10)])
    site.write([beat("no-redis", 10, degraded=True), beat("restarted", 9, final=True)])
    write_health(site.store, [HealthRecord(at(-200), "gap", "events/0", 3)])
    return site


def test_every_source_has_its_present_state_and_each_loss_is_stated_once(troubled):
    for query in ELSEWHERE:
        found = troubled.panel("pipeline", **query)
        assert [(source["source"], source["state"]) for source in found["sources"]] == [
            ("dead", "silent"),
            ("overflowed", "dropping"),
            ("no-redis", "degraded"),
            ("recovered", "reporting"),
            ("killed", "ended"),
            ("restarted", "stopped"),
        ]
        assert [(loss["at"], loss["what"][:26]) for loss in found["losses"]] == [
            ("2026-06-01T12:06:00Z", "40 rejections dropped"),
            ("2026-06-01T11:30:00Z", "1 snapshot dropped"),
            ("2026-06-01T11:00:00Z", "It stopped without a final"),
            ("2026-06-01T11:00:00Z", "It stopped without a final"),
            ("2026-06-01T08:40:00Z", "3 records removed unread"),
        ]
    assert "/panels/notices" not in troubled.viewer.get("/health").text

    for _ in range(2):
        troubled.evaluate()
        troubled.now += 5
    shown = troubled.html("faults") + troubled.html("pipeline")
    assert "THROTTLEWATCH_SPOOL_MEGABYTES" in shown
    assert len(re.findall(r"\d+ (?:events|rejections) dropped", shown)) == 1


def test_a_fault_has_its_cause_start_cost_and_next_step_and_goes_when_it_is_over(site):
    [nobody] = site.panel("faults")["rows"]
    assert (nobody["what"], nobody["severity"]) == ("No scheduler is evaluating the rules", "critical")

    for minute in (10, 11):
        site.write([beat("<b>", minute, degraded=True)])
        site.now = at(minute).timestamp()
        site.evaluate()
    for query in ELSEWHERE:
        [fault] = site.panel("faults", **query)["rows"]
        assert (fault["rule"], fault["since"]) == ("limiter-degraded", "2026-06-01T12:10:00Z")
        assert fault["alert"] == site.alert_api.firing()[0].id
        assert "1 source" in fault["what"]
        assert "cannot use its store" in fault["cost"]
    shown = site.html("faults") + site.html("pipeline")
    assert "<code>store</code>" in shown
    assert "<b>-host" not in shown

    site.write([beat("<b>", 11.2)])
    site.now = at(11.2).timestamp()
    site.evaluate()
    assert "All is well" in site.html("faults")
    assert [(one["rule"], one["alert"]) for one in site.panel("faults")["resolving"]] == [
        (fault["rule"], fault["alert"])
    ]
    assert "is over" in site.html("faults")
