"""An alert's own page: its rule, why nothing was sent, and what can be done from it."""

import html
import json
import re
from datetime import timedelta

import pytest

from tests.support.alerting import Hook
from tests.support.dashboard import dashboard
from tests.support.events import NOON, rejection
from throttlewatch.alerts.paging.messages import moment_link


@pytest.fixture
def site_settings(tmp_path):
    (tmp_path / "rules.yaml").write_text("rules: {agents: {kind: count, group_by: user_agent, above: 5, window: 1h}}")
    return {"rules": tmp_path / "rules.yaml"}


def test_an_alert_with_an_empty_label_can_be_silenced_alone(site):
    site.write(rejection(user_agent=agent) for agent in ("", "curl") for _ in range(6))
    site.evaluate()
    [alert] = [alert for alert in site.alert_api.firing() if alert.labels == {"user_agent": ""}]
    panel = site.html("alert", id=alert.id)
    assert "Rule: more than 5 refusals in 1h." in panel
    assert "the settings file names no receiver" in panel
    boxes = re.findall(r'name="matchers\.(\w+)" value="([^"]*)"', site.admin.get(f"/alerts/{alert.id}").text)
    matchers = {name: json.loads(html.unescape(value)) for name, value in boxes}
    site.admin.post("/api/silences", json={"matchers": matchers, "duration": "1h", "reason": "x"}).raise_for_status()
    assert {one.labels["user_agent"]: one.silenced for one in site.alert_api.firing()} == {"": True, "curl": False}


def test_the_link_of_an_attack_on_an_account_shows_that_account_alone(site):
    soon = NOON + timedelta(minutes=5)
    site.write([rejection(ts=soon, ip=f"192.0.2.{n}", target="ann@example.org") for n in range(11)])
    site.write([rejection(ts=soon, ip="198.51.100.1", target="bob@example.org")])
    site.evaluate()
    [alert] = [alert for alert in site.alert_api.firing() if alert.rule == "account-attack"]
    link = moment_link(alert, "")
    site.viewer.get(link).raise_for_status()
    rows = site.viewer.get(f"/api/panels{link}").raise_for_status().json()["rows"]
    assert [row["target"] for row in rows] == ["ann@example.org"] * 11


def test_a_refused_page_raises_a_health_alert_and_is_sent_again_by_a_responder(store):
    with Hook() as hook, dashboard(store, receivers={"soc": {"webhook": hook.url}}) as site:
        hook.answers = [(400, {})] * 3
        site.write(rejection(ts=NOON + timedelta(minutes=9)) for _ in range(101))
        for seconds in (0, 2, 4, 1):
            site.now += seconds
            site.evaluate()
            site.deliver("soc")
        health, lost = site.alert_api.firing()
        assert hook.heard()[3:] == [("firing", "notification-failed")]
        assert health.summary.startswith("It refused 1 notification about client-throttles: answered 400.")
        for alert in (health, lost):
            assert "1 notification that soc refused" in site.admin.get("/panels/alert", params={"id": alert.id}).text
            assert "Send again</button>" not in site.html("alert", id=alert.id)
        url = f"/api/alerts/{health.id}/send-again"
        assert site.viewer.post(url).status_code == 403
        assert site.admin.post(url, json={"receiver": "other"}).status_code == 400
        assert site.admin.post(url, json={"receiver": "soc"}).json() == {"queued": {"soc": 1}}
        assert "no failed notification" in site.admin.post(url).text
        site.now += 1
        site.evaluate()
        site.deliver("soc")
        assert hook.heard()[4:] == [("firing", "client-throttles"), ("resolved", "notification-failed")]
        assert "1 to soc" in site.admin.get("/panels/audit").text
