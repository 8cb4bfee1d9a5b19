"""A draft changes the rules in force, and the page says what they are."""

import pytest

from tests.support.attack import attack
from tests.support.dashboard import OWN_RULES
from throttlewatch.alerts.rules.loading import load_rules


@pytest.fixture
def site_settings(tmp_path):
    (tmp_path / "rules.yaml").write_text(OWN_RULES)
    return {"rules": tmp_path / "rules.yaml"}


def backtest(site, draft):
    return site.admin.get("/api/panels/backtest", params={"draft": draft}).raise_for_status().json()


def test_a_draft_changes_a_rule_of_ones_own_and_says_what_to_write(site, tmp_path):
    site.write(attack())
    assert backtest(site, "")["by_rule"]["quick"] == 1
    for draft in ("rules:\n  quick: {above: 2}", "quick: {above: 2}"):
        found = backtest(site, draft)
        assert (found["by_rule"]["quick"], found["by_rule"]["slow"]) == (2, 1)
    assert found["change"]["file"] == str(site.settings.rules)
    (tmp_path / "changed.yaml").write_text(found["change"]["yaml"])
    before, after = (
        next(rule for rule in load_rules(path) if rule.name == "quick")
        for path in (site.settings.rules, tmp_path / "changed.yaml")
    )
    assert after == before.model_copy(update={"above": 2})

    for draft, line, cause in [
        ("quick:\n  window: 1h\n  above: many", 3, "quick.above"),
        ("rules:\n  quick: {above: 2\n", 3, "not valid YAML"),
        ("rules:\n  own:\n    window: 1h\n    sql: SELECT nothing AS value FROM rejections", 4, "nothing"),
    ]:
        found = backtest(site, draft)
        assert (found["line"], cause in found["error"]) == (line, True), found


def test_the_page_shows_a_rules_filters_and_warns_of_a_broken_file(site):
    [quick] = [row for row in site.panel("rules")["rows"] if row["name"] == "quick"]
    assert (quick["where"], quick["exclude"]) == ({"policy": ["login"]}, {"client": ["friend"]})
    site.settings.rules.write_text("rules:\n  quick: {kind: cuont}")
    site.panel("rules")  # An edit is taken at the second look.
    html = site.html("rules")
    assert "The rules file is broken" in html
    assert "rules.yaml:2" in html
    assert "<code>friend</code>" in html
