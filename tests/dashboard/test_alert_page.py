"""An alert's own page: its rule, why nothing was sent, and what can be done from it."""

import html
import json
import re
from datetime import timedelta

import pytest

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
