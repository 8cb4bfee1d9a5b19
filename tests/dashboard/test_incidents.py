"""An incident's page, its actions and its report."""

import html
import json
import re

from msgspec.structs import replace
from playwright.sync_api import expect

from tests.support.alerting import Hook, responder
from tests.support.attack import at, attack
from tests.support.dashboard import dashboard
from tests.support.events import attempt, rejection
from throttlewatch.alerts import reading
from throttlewatch.events import BLOCKED
from throttlewatch.state.tables import alerts


def test_an_attack_leads_to_a_form_that_ticks_its_attackers_alone_and_to_a_report(site):
    guesses = [attempt(ts=at(n), ip=f"203.0.113.{n % 3}", target=f"<b>{n}", endpoint="/session") for n in range(60)]
    mistakes = [attempt(ts=at(5), ip="192.0.2.1", target="typo")]
    blocked = [
        rejection(ts=at(70), ip="203.0.113.0", client="203.0.113.0", policy=BLOCKED, status=403) for _ in range(7)
    ]
    site.write(guesses + mistakes + blocked)
    site.evaluate()
    [incident] = site.viewer.get("/api/incidents", params={"cause": "attack"}).json()
    assert (len(incident["alerts"]), "finding" in incident["alerts"][0]) == (4, False)
    assert "3 addresses failed on up to 20 accounts each" in site.html("incidents")
    assert "/overrides/new" not in site.html("incidents") + site.html("incident", id=incident["id"])
    form = site.admin.get(incident["offers"][0]["link"]).text
    ticked = [json.loads(html.unescape(one))["ip"] for one in re.findall(r"data-subject='(.*?)' checked", form)]
    assert sorted(ticked) == ["203.0.113.0", "203.0.113.1", "203.0.113.2"]
    block = {"action": "block", "ip": ticked[0], "duration": "1h", "reason": "stuffing", "alert": incident["id"]}
    assert f'name="alert" value="{incident["id"]}"' in form
    site.admin.post("/api/overrides", json=block).raise_for_status()
    for path in (f"/alerts/{incident['id']}", f"/incidents/{incident['alerts'][1]['id']}"):
        assert site.viewer.get(path).url.path == f"/incidents/{incident['id']}"
    assert site.viewer.get("/incidents/0123456789abcdef").status_code == 404
    report = site.admin.get(f"/api/incidents/{incident['id']}/report.md").text
    for line in ("| `/session` | 60 | 0 |", "- Refusals: 0 limited, 7 blocked, 0 log-only", "stuffing"):
        assert line in report
    assert "typo" not in report


def test_a_list_sums_up_a_very_large_incident_from_some_alerts_and_says_so(site, monkeypatch):
    site.write([attempt(ts=at(n), ip=f"203.0.113.{n // 12}", target=f"account-{n}") for n in range(72)])
    site.evaluate()
    [whole] = site.panel("incidents")["rows"]
    monkeypatch.setattr(reading, "LARGE_INCIDENT", 3)
    monkeypatch.setattr(reading, "LATEST_OF_A_RULE", 1)
    assert site.panel("incidents")["rows"] == [whole]
    with site.alert_api.state.writing() as db:
        alerts.update(db, [(one, replace(one, resolved=True)) for one, *_ in alerts.everything(db)])
    listed, total = site.panel("incidents"), len(whole["alerts"])
    [brief] = listed["rows"]
    assert (listed["sizes"], brief["started_at"]) == ({whole["id"]: total}, whole["started_at"])
    assert 2 <= len(brief["alerts"]) < total == len(site.panel("incident", id=whole["id"])["incident"]["alerts"])
    assert re.search(rf"{total} alerts.\s+This sums up {len(brief['alerts'])} of them", site.html("incidents"))


def test_a_page_keeps_its_own_record_and_shows_a_failed_receiver_first(store):
    with Hook() as first, Hook() as second:
        second.answers = [(503, {})]
        with dashboard(store, receivers={"a": {"webhook": first.url}, "b": {"webhook": second.url}}) as site:
            site.write(attack())
            site.evaluate()
            site.deliver("a")
            site.deliver("b")
            [incident] = [one for one in site.alert_api.incidents(site.alert_api.firing()) if one.cause != "pipeline"]
            rate = next(one for one in incident.alerts if one.rule == "sustained-429-rate")
            answer = site.admin.post(f"/api/incidents/{incident.id}/acknowledge", json={"note": "mine"}).json()
            assert [one["acknowledged_note"] for one in answer["alerts"]] == ["mine", "mine"]
            site.alert_api.silence({"policy": "login"}, "1h", "own silence", responder())
            for number in range(10):
                site.alert_api.silence({"client": f"other-{number}"}, "1h", "another", responder())
            for id in (incident.id, rate.id):
                record = site.html("record", id=id)
                assert ("mine" in record, "own silence" in record, "another" in record) == (True, True, False)
            failing = next(one for one in incident.alerts if one.deliveries[-1].attempts)
            for shown in (site.html("incident", id=incident.id), site.html("alert", id=failing.id)):
                assert re.findall(r">([ab]): \w+<", shown)[0] == "b"
            assert [*failing.delivery_statuses] == ["b", "a"]
            report = site.admin.get(f"/api/alerts/{rate.id}/report.md").text
            assert re.search(r"- Requests to `policy=login`, `service=shop`: 600\n", report)


def test_a_double_click_acknowledges_once_and_the_incident_can_be_silenced(site, opened):
    site.write(attack())
    site.evaluate()
    with opened("/incidents") as page:
        page.get_by_role("link", name="come from guesser").click()
        box = page.get_by_role("button", name="Acknowledge").bounding_box()
        page.mouse.click(box["x"] + 5, box["y"] + 5)
        expect(page.locator(".headline")).to_contain_text("Acknowledged by admin")
        page.get_by_role("button", name="Undo").hover()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
        page.get_by_label("Reason").fill("load test")
        page.get_by_role("button", name="Silence").click()
        expect(page.locator(".headline")).to_contain_text("Silenced")
    assert [action.action for action in site.alert_api.actions()] == ["silence", "acknowledge"]


def test_a_crowd_that_an_unreported_release_may_have_made_flood_is_listed_and_not_ticked(site):
    flood = {"policy": "web", "key_kind": "ip", "limit": 60, "retry_after": 20.0}
    addresses = [f"203.0.113.{n}" for n in range(6)]
    site.write([rejection(ts=at(n / 4), ip=ip, client=ip, key=ip, **flood) for ip in addresses for n in range(400)])
    site.evaluate()
    [incident] = site.viewer.get("/api/incidents", params={"cause": "attack"}).json()
    form = site.admin.get(incident["offers"][0]["link"]).text
    assert form.count("unless a release made it retry") == len(addresses)
    assert not re.findall(r"data-subject='(.*?)' checked", form)
