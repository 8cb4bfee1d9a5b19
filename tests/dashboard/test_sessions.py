"""Named tokens, links and sessions."""

import asyncio
from dataclasses import replace

import pytest
from fastapi.testclient import TestClient

from tests.support.attack import attack
from tests.support.commands import command
from tests.support.people import audited, csrf, logged_in, new_token, script
from tests.support.postgres import on_both_databases
from throttlewatch.server.dashboard_app import create_dashboard_app
from throttlewatch.server.people.credentials import create_link

SILENCE = {"matchers": {"client": "acme"}, "duration": "1h", "reason": "a load test"}


@pytest.fixture
def state_url(request):
    return request.getfixturevalue("postgres_url") if getattr(request, "param", "") == "postgresql" else None


@pytest.fixture
def site_settings(state_url):
    return {"state": state_url}


def why_ended(browser):
    answer = browser.get("/api/silences")
    assert answer.status_code == 401
    assert answer.json()["detail"] in browser.get("/login").text
    return answer.json()["detail"]


def restarted(site, browser, tokens):
    app = create_dashboard_app(site.store, site.alert_api, site.settings, tokens, clock=site.clock)
    return TestClient(app, cookies=dict(browser.cookies))


def link(site, role="admin"):
    with site.alert_api.state.writing() as db:
        return create_link(db, site.app.state.access.sessions.now(), "ann", role)


def test_each_role_may_do_its_own_and_no_more(site):
    requests = [("GET", "/api/silences"), ("POST", "/api/silences"), ("GET", "/api/alerts/1/report.md")]
    requests += [("GET", path) for path in ("/api/tokens", "/api/sessions", "/people", "/audit", "/api/panels/audit")]
    requests += [("POST", "/api/tokens"), ("DELETE", "/api/tokens/x"), ("DELETE", "/api/sessions/x")]
    statuses = {
        role: [client.request(*request, json=SILENCE).status_code for request in requests]
        for role in ("viewer", "responder", "admin")
        if (client := script(site, f"a {role}", role))
    }
    assert statuses == {
        "viewer": [200] + [403] * 10,
        "responder": [200, 201, 404] + [403] * 8,
        "admin": [200, 201, 404, 200, 200, 200, 200, 200, 400, 404, 404],
    }


@on_both_databases
def test_a_revoked_token_stops_at_once_with_its_sessions(site):
    secret = new_token(site, "ann", "responder")
    browser, bearer = logged_in(site, secret), {"Authorization": f"Bearer {secret}"}
    assert site.anonymous.get("/api/silences", headers=bearer).status_code == 200
    [listed] = site.admin.get("/api/tokens").json()
    assert (listed["name"], listed["created_by"], bool(listed["last_used_at"])) == ("ann", "admin", True)
    assert secret not in site.admin.get("/panels/tokens").text + site.admin.get("/api/panels/audit").text
    assert site.admin.delete(f"/api/tokens/{listed['id']}").status_code == 204
    assert site.anonymous.get("/api/silences", headers=bearer).json() == {"detail": "this token was revoked"}
    assert why_ended(browser) == "The token that you logged in with was revoked."
    assert site.anonymous.post("/login", data={"token": secret}).status_code == 401
    assert site.admin.get("/api/tokens").json() == site.admin.get("/api/sessions").json() == []
    assert audited(site, "sentence") == [
        ("admin gave the role responder to the new token name=ann",),
        ("ann logged in with their token",),
        ("admin revoked the token name=ann",),
        ("someone tried a token or link that does not work",),
    ]


def test_a_token_needs_a_name_of_its_own(site):
    new_token(site, "ann", "viewer")
    for asked, cause in [
        ({"name": "Ann "}, "already"),
        ({"name": "Admin"}, "a shared token"),
        ({"name": "a\nb"}, "printable"),
        ({"name": "bob", "role": "owner"}, "role"),
        ({"name": "bob", "service": "shop"}, "only a token with the role ingest"),
        ({"name": "bob", "duration": "90"}, "with its unit"),
    ]:
        answer = site.admin.post("/api/tokens", json={"role": "viewer"} | asked)
        assert (answer.status_code, cause in answer.json()["detail"]) == (400, True), answer.text


@on_both_databases
def test_a_copy_of_the_cookie_is_worth_nothing_after_log_out(site):
    browser = logged_in(site, "admin-token")
    copy = restarted(site, browser, site.tokens)
    assert copy.get("/api/silences").status_code == 200
    assert browser.post("/logout", headers={"Sec-Fetch-Site": "same-site"}).status_code == 403
    assert browser.post("/logout").headers["Location"] == "/login"
    assert why_ended(copy) == "You logged out."


def test_log_out_in_a_tab_older_than_the_last_login_ends_both(site):
    browser = logged_in(site, "viewer-token")
    older_tab, older_cookie = csrf(browser), restarted(site, browser, site.tokens)
    browser.post("/login", data={"token": "admin-token"})
    assert "older than your last login" in browser.post("/api/silences", json=SILENCE, headers=older_tab).text
    browser.post("/logout", headers=older_tab)
    assert why_ended(browser) == "You logged out."
    assert why_ended(older_cookie) == "A newer login in this browser replaced this session."


def test_an_ended_session_says_why(site):
    viewer, by_link = logged_in(site, "viewer-token"), logged_in(site, link(site, "viewer"))
    changed = replace(site.tokens, admin="another")
    assert restarted(site, viewer, changed).get("/api/silences").status_code == 200
    assert why_ended(restarted(site, by_link, changed)) == "The admin token was changed."
    assert why_ended(restarted(site, viewer, replace(site.tokens, viewer="new"))) == "The viewer token was changed."
    [session] = [one for one in site.admin.get("/api/sessions").json() if one["via"] == "link"]
    site.admin.delete(f"/api/sessions/{session['id']}").raise_for_status()
    assert why_ended(by_link) == "An admin ended your session."
    brief = logged_in(site, new_token(site, "ann", "viewer", duration="1h"))
    site.now += 3600
    assert why_ended(brief) == "The token that you logged in with expired."
    site.now += 7 * 86_400
    assert why_ended(viewer).startswith("Your session expired on")
    assert why_ended(TestClient(site.app, cookies={"throttlewatch": "x"})) == "The server no longer knows your session."


@on_both_databases
def test_a_link_works_once_and_briefly_and_is_no_token(site):
    used, stale = link(site), link(site)
    assert site.anonymous.get("/api/silences", headers={"Authorization": f"Bearer {used}"}).status_code == 401
    browser = logged_in(site, used)
    assert browser.post("/login", data={"token": used, "next": "/sql"}).headers["Location"] == "/sql"
    site.now += 600
    for secret in (used, stale):
        refused = site.anonymous.post("/login", data={"token": secret})
        assert (refused.status_code, "throttlewatch login` prints a new one" in refused.text) == (401, True)
    assert audited(site, "actor", "via", action="login") == [("ann", "link")]


def test_while_the_state_is_unavailable_the_overview_counts_events_and_does_not_say_that_nothing_fires(site):
    site.write(attack())
    site.evaluate()
    before = site.panel("summary")["current"], site.panel("timeline")
    assert before[0]["alerts_still_firing"] > 0
    (site.store.data / "alerts.sqlite").write_bytes(b"damaged" * 1000)
    unknown = dict.fromkeys(["alerts", "alerts_still_firing", "alerts_in_history"])
    assert site.panel("summary")["current"] == before[0] | unknown
    assert site.panel("timeline") == before[1] | {"spans": None, "rate_spans": None}
    assert "The state database is unavailable" in site.html("summary")
    assert "None firing" not in site.html("summary")
    assert "Alerts cannot be read" in site.html("timeline")


def test_while_the_state_is_unavailable_people_read_and_nothing_goes_unrecorded(site):
    browser, named = logged_in(site, "admin-token"), script(site, "ann", "viewer")
    token, file = csrf(browser), site.store.data / "alerts.sqlite"
    whole = file.read_bytes()
    file.write_bytes(b"damaged" * 1000)
    sent_to = browser.get("/health", headers={"Accept": "text/html"}).headers["Location"]
    assert "To read pages meanwhile, use single sign-on or a shared token" in browser.get(sent_to).text
    assert browser.post("/login", data={"token": "admin-token"}).status_code == 303
    assert [client.get("/api/panels/offenders").status_code for client in (browser, site.viewer)] == [200, 200]
    assert browser.get("/people").status_code == 403
    assert asyncio.run(site.app.state.access.identify("ingest-token")).may("ingest")
    refused = [
        named.get("/api/panels/offenders"),
        site.viewer.post("/api/sql", content="SELECT 1"),
        site.viewer.get("/api/offenders.csv"),
        browser.post("/api/silences", json=SILENCE, headers=token),
        site.anonymous.post("/login", data={"token": named.headers["Authorization"].split()[1]}),
        browser.post("/logout"),
    ]
    assert [answer.status_code for answer in refused] == [503] * 6
    for path, headers in (
        ("/api/silences", {"Cookie": "throttlewatch=guess"}),
        ("/api/silences", {"Authorization": "Bearer twt_guess"}),
        ("/clickhouse", {"X-ClickHouse-Key": "twt_guess"}),
    ):
        answer = site.anonymous.get(path, headers=headers)
        assert (answer.status_code, file.name in answer.text) == (503, False)
    assert browser.get("/api/panels/offenders").status_code == 401
    file.write_bytes(whole)
    assert named.get("/api/offenders.csv").status_code == 200


def test_a_revoked_session_does_not_read_again_while_the_state_is_unavailable(site):
    by_token, by_shared = logged_in(site, new_token(site, "ann", "viewer")), logged_in(site, "viewer-token")
    assert [each.get("/api/silences").status_code for each in (by_token, by_shared)] == [200, 200]
    command("tokens", "revoke", "ann", "--data", site.store.data)
    another_process = restarted(site, by_shared, site.tokens)
    assert another_process.post("/logout", follow_redirects=False).status_code == 303
    (site.store.data / "alerts.sqlite").write_bytes(b"damaged" * 1000)
    assert [each.get("/api/panels/offenders").status_code for each in (by_token, by_shared)] == [503, 503]


def test_a_login_during_an_outage_holds_in_every_process_for_an_hour_and_not_past_the_outage(site):
    def status(browser):
        return browser.get("/api/panels/examples").status_code

    site.viewer.get("/api/silences").raise_for_status()
    whole = (file := site.store.data / "alerts.sqlite").read_bytes()
    file.write_bytes(b"damaged" * 1000)
    browser = logged_in(site, "viewer-token")
    [(name, value)] = browser.cookies.items()
    assert status(restarted(site, browser, site.tokens)) == 200
    assert status(restarted(site, browser, replace(site.tokens, viewer="new"))) == 503
    assert status(TestClient(site.app, cookies={name: f"61{value}"})) == 503
    file.write_bytes(whole)
    assert status(browser) == 401
    file.write_bytes(b"damaged" * 1000)
    site.now += 3599
    assert status(browser) == 200
    site.now += 1
    assert status(browser) == 503
