"""Single sign-on, against a real provider process."""

from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from fastapi.testclient import TestClient
from playwright.sync_api import expect
from pydantic import ValidationError

from tests.support.attack import attack
from tests.support.browser import settled
from tests.support.people import ROLES, audited, oidc_provider
from tests.support.services import free_port
from throttlewatch import ThrottlewatchError
from throttlewatch.server.dashboard_app import create_dashboard_app
from throttlewatch.server.settings import Settings, load_settings
from throttlewatch.server.wiring import listen, serving


@pytest.fixture(scope="module")
def oidc(tmp_path_factory):
    with oidc_provider(tmp_path_factory.mktemp("oidc")) as issuer:
        yield {"issuer": issuer, "client_id": "throttlewatch", "client_secret": "the-client-secret", "roles": ROLES}


def app_with(site, oidc, url="http://testserver"):
    settings = Settings(oidc=oidc, public_url=url)
    return create_dashboard_app(site.store, site.alert_api, settings, site.tokens, clock=site.clock)


def browser_at(site, oidc, **options):
    return TestClient(app_with(site, oidc), follow_redirects=False, **options)


def authorized(browser, page="/", **choice):
    """The URL to which the provider sends the browser back."""
    at_provider = browser.get("/login/oidc", params={"next": page}).headers["Location"]
    assert parse_qs(urlsplit(at_provider).query)["code_challenge_method"] == ["S256"]
    return httpx.post(at_provider, data=choice, trust_env=False).headers["Location"]


def test_the_highest_role_of_a_persons_groups_is_theirs(site, oidc):
    browser = browser_at(site, oidc)
    answers = [browser.get(authorized(browser, "/sql?range=6h", sub=sub)) for sub in ("u1", "u2", "u3", "u4", "u5")]
    assert [answer.status_code for answer in answers] == [303, 303, 403, 303, 403]
    assert answers[0].headers["Location"] == "/sql?range=6h"
    assert "none of the groups sales has a role" in answers[2].text
    assert "the provider sent no groups" in answers[4].text
    nested = browser_at(site, oidc | {"groups_claim": "realm_access.roles"})
    nested.get(authorized(nested, sub="u5"))
    assert audited(site, "actor", "role", "action") == [
        ("ann@example.org", "responder", "login"),
        ("bob@example.org", "viewer", "login"),
        ("cat@example.org", "", "login-refused"),
        ("u4", "admin", "login"),
        ("eve", "", "login-refused"),
        ("eve", "responder", "login"),
    ]


def test_an_answer_counts_once_and_only_in_the_browser_that_asked(site, oidc):
    browser, another = browser_at(site, oidc), browser_at(site, oidc)
    first, second = authorized(browser, "/rules", sub="u1"), authorized(browser, "//example.org", sub="u1")
    assert "began in another browser" in another.get(first).text
    kept = dict(browser.cookies)
    assert [browser.get(url).headers["Location"] for url in (second, first)] == ["/", "/rules"]
    replayed = browser_at(site, oidc, cookies=kept).get(first)
    assert (replayed.status_code, "invalid_grant" in replayed.text) == (502, True)
    own, others = authorized(browser, sub="u2"), authorized(another, sub="u4")
    [own_code], [other_code] = (parse_qs(urlsplit(url).query)["code"] for url in (own, others))
    assert browser.get(own.replace(own_code, other_code)).status_code == 502
    assert "access_denied" in browser.get(authorized(browser, action="deny")).text
    assert audited(site, "actor") == [("ann@example.org",)] * 2


def test_a_session_ends_with_its_time_or_its_groups_role(site, oidc):
    browser = browser_at(site, oidc)
    browser.get(authorized(browser, sub="u1"))
    demoted = browser_at(site, oidc | {"roles": {"viewer": "soc"}}, cookies=dict(browser.cookies))
    assert demoted.get("/api/silences").json() == {"detail": "Your group no longer gives the role responder."}
    site.now += 12 * 3600 - 1
    assert browser.get("/api/silences").status_code == 200
    site.now += 1
    assert "expired" in browser.get("/api/silences").text


def test_tokens_work_while_the_provider_is_unavailable_or_misnamed(site, oidc):
    for issuer, cause in (
        (f"http://127.0.0.1:{free_port()}", "does not answer"),
        (oidc["issuer"] + "/x", "answered 404"),
    ):
        browser = browser_at(site, oidc | {"issuer": issuer})
        answer = browser.get("/login/oidc")
        assert (answer.status_code, f"{issuer} {cause}" in answer.text) == (502, True)
        assert browser.post("/login", data={"token": "admin-token"}).status_code == 303


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"issuer": "http://login.example"}, "expected https://"),
        ({"roles": {}}, "name the groups"),
        ({"roles": {"owner": "sre"}}, "'viewer', 'responder' or 'admin'"),
    ],
)
def test_a_wrong_setting_is_named(change, cause):
    with pytest.raises(ValidationError, match=cause):
        Settings(oidc={"issuer": "https://login.example", "client_id": "id", "roles": ROLES} | change)


@pytest.mark.parametrize("url", ["https://example.org/throttlewatch", "https://example.org/?a=b"])
def test_a_public_url_with_a_path_is_refused_at_start(tmp_path, url):
    (tmp_path / "throttlewatch.yaml").write_text(f"public_url: {url}")
    with pytest.raises(ThrottlewatchError, match=r"throttlewatch.yaml:1.*public_url.*only at the root"):
        load_settings(tmp_path / "throttlewatch.yaml")
    assert Settings(public_url="https://example.org:8443/").public_url


def test_in_two_tabs_from_an_alerts_link_to_its_report_and_out_again(site, oidc, browser):
    site.write(attack())
    site.evaluate()
    [alert] = [alert for alert in site.alert_api.firing() if alert.rule == "client-throttles"]
    with (
        listen("127.0.0.1", browser.port) as listener,
        serving(app_with(site, oidc, browser.url), listener),
        browser.tab() as older,
        older.context.new_page() as newer,
    ):
        older.goto(f"/alerts/{alert.id}")
        older.get_by_role("link", name="Sign in with single sign-on").click()
        older.get_by_role("button", name="u1").first.click()
        expect(older.locator(".account")).to_contain_text("ann@example.org")
        expect(older.get_by_role("link", name="Audit")).to_have_count(0)
        settled(older).get_by_label("Note").fill("on it")
        site.now += 60
        older.evaluate("panels.reloadAll()")
        older.get_by_role("button", name="Acknowledge").click()
        expect(older.locator(".headline q")).to_have_text("on it")
        older.get_by_role("button", name="Undo acknowledgement").click()
        expect(older.locator(".headline")).not_to_contain_text("Acknowledged")
        older.get_by_label("For", exact=True).fill("1h45m")
        older.get_by_label("Reason").fill("blocked at the edge")
        older.get_by_role("button", name="Silence").click()
        expect(older.locator(".headline")).to_contain_text("Silenced")
        with older.expect_download() as report:
            older.get_by_role("link", name="Incident report").click()
        assert "`ann@example.org` silenced `rule=client-throttles`" in report.value.path().read_text()
        older.goto("/people")
        expect(older.get_by_text("this needs the role admin")).to_be_visible()
        older.goto("/rules?range=1h&refresh=off")
        settled(older)

        newer.goto("/login?next=/people#token=admin-token")
        newer.get_by_label("The person, script or application").fill("grafana")
        newer.get_by_role("button", name="Create").click()
        expect(newer.locator(".secret")).to_contain_text("twt_")
        newer.once("dialog", lambda dialog: dialog.accept())
        newer.get_by_role("button", name="Revoke").click()
        expect(newer.get_by_text("No named token yet")).to_be_visible()
        newer.get_by_role("link", name="Audit").click()
        expect(newer.get_by_role("link", name="acknowledged the alert")).to_be_visible()

        older.get_by_role("button", name="Log out").click()
        expect(older.get_by_role("status")).to_have_text("You logged out.")
        newer.reload()
        expect(newer.get_by_role("status")).to_have_text("You logged out.")
    [silence] = site.alert_api.silences()
    assert (silence.created_by, (silence.expires_at - silence.created_at).seconds) == ("ann@example.org", 6300)
