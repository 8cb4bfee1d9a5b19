"""Single sign-on, against a certified provider in several configurations."""

import html
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from fastapi.testclient import TestClient
from playwright.sync_api import expect
from pydantic import ValidationError

from tests.support.attack import attack
from tests.support.browser import settled
from tests.support.oidc import ROLES, SECRET, oidc_providers
from tests.support.people import audited
from tests.support.services import free_port
from tests.support.trickle import Trickler
from throttlewatch import ThrottlewatchError
from throttlewatch.server.dashboard_app import create_dashboard_app
from throttlewatch.server.people.sso import claims
from throttlewatch.server.settings import Settings, load_settings
from throttlewatch.server.wiring import listen, serving

ON = {"enabled": True}
IN_ID_TOKEN = {"conformIdTokenClaims": False}
PUSHED = {"features": {"pushedAuthorizationRequests": {"requirePushedAuthorizationRequests": True}}}
NO_GROUPS_SCOPE = {"claims": {"email": ["email", "groups"], "groups": []}}
HS256 = {
    "server": {"enabledJWA": {"idTokenSigningAlgValues": ["RS256", "HS256"]}},
    "client": {"id_token_signed_response_alg": "HS256"},
}
PUBLIC = {"client": {"token_endpoint_auth_method": "none"}, "ours": {"client_secret": None}}


def only(method, **server):
    return {"server": {"clientAuthMethods": [method], **server}, "client": {"token_endpoint_auth_method": method}}


WORKING = {
    "only client_secret_post": only("client_secret_post"),
    "only client_secret_jwt, and pushed requests": only("client_secret_jwt", **PUSHED),
    "a client that is held to a later method": {"client": {"token_endpoint_auth_method": "client_secret_jwt"}},
    "a public client": PUBLIC,
    "HS256": HS256,
    "ES256, and signed userinfo": {
        "server": {"features": {"jwtUserinfo": ON}},
        "client": {"id_token_signed_response_alg": "ES256", "userinfo_signed_response_alg": "PS256"},
    },
    "userinfo answers 401": {"server": IN_ID_TOKEN, "statuses": {"/me": 401}, "user": "dan", "gets": ("dan", "admin")},
    "the same, with no e-mail address": {
        "server": IN_ID_TOKEN,
        "statuses": {"/me": 401},
        "ours": {"groups_claim": "realm_access.roles"},
        "user": "u5",
        "gets": ("eve", "responder"),
    },
    "no userinfo": {"server": {"features": {"userinfo": {"enabled": False}}}},
    "a groups scope that this client lacks": {"server": NO_GROUPS_SCOPE, "client": {"scope": "openid email"}},
    "the same, with pushed requests": {"server": NO_GROUPS_SCOPE | PUSHED, "client": {"scope": "openid email"}},
    "roles only in the access token": {
        "access_token_claims": {"realm_access": {"roles": ["leads"]}},
        "ours": {"groups_claim": "realm_access.roles"},
        "gets": ("ann@example.org", "admin"),
    },
    "only form_post": {
        "metadata": {"response_modes_supported": ["form_post"]},
        "client": {"response_modes": ["form_post"]},
    },
}
REFUSED = {
    "answered invalid_client (client authentication failed). Check oidc.client_id, and oidc.client_secret": {
        "ours": {"client_secret": "a wrong secret, which is long enough to sign with"}
    },
    "set oidc.client_secret unless the client is public": {"ours": {"client_secret": None}},
    "offers only the client authentication private_key_jwt": {
        "metadata": {"token_endpoint_auth_methods_supported": ["private_key_jwt"]}
    },
    "offers only the response type id_token": {"server": {"responseTypes": ["id_token"]}},
    "requires signed request objects": {
        "server": {"features": {"requestObjects": ON | {"requireSignedRequestObject": True}}}
    },
    "put your tenant's ID in place of `common`": {"metadata": {"issuer": "https://login.example/{tenantid}/v2.0"}},
    "and the provider's metadata says https://login.example": {"metadata": {"issuer": "https://login.example"}},
    "names http://login.example/token, which is not https://": {
        "metadata": {"token_endpoint": "http://login.example/token"}
    },
    "signed with HS256, which needs oidc.client_secret": HS256
    | PUBLIC
    | {"client": HS256["client"] | PUBLIC["client"]},
    "signature does not match": HS256
    | {"client": HS256["client"] | PUBLIC["client"], "metadata": {"token_endpoint_auth_methods_supported": ["none"]}}
    | {"ours": {"client_secret": "a wrong secret, which is long enough to sign with"}},
    "signed with RS256, which the provider's metadata rules out": {
        "metadata": {"id_token_signing_alg_values_supported": ["ES256", "none"]}
    },
    "the ID token is encrypted": {
        "server": {"features": {"encryption": ON}},
        "client": {"id_token_encrypted_response_alg": "dir"},
    },
    "Allow this client the scopes openid, email, profile, or set oidc.scopes": {"client": {"scope": "openid"}},
    "access_denied (not assigned to this application)": {"user": "stranger"},
    "as Entra ID does when there are over 200": {"user": "fay"},
    "no groups as `groups`. It sent the claims sub, and userinfo failed: ": {"statuses": {"/me": 401}},
    "no `upn`, which oidc.name_claim names. It sent the claims email, groups, sub": {"ours": {"name_claim": "upn"}},
    "/jwks answered 503": {"statuses": {"/jwks": 503}},
}


@pytest.fixture(scope="module")
def providers(tmp_path_factory):
    with oidc_providers(tmp_path_factory.mktemp("oidc")) as providers:
        yield providers


@pytest.fixture(scope="module")
def oidc(providers):
    return providers.add()


def app_with(site, oidc, url="http://testserver"):
    settings = Settings(oidc=oidc, public_url=url)
    return create_dashboard_app(site.store, site.alert_api, settings, site.tokens, clock=site.clock)


def browser_at(site, oidc, **options):
    return TestClient(app_with(site, oidc), follow_redirects=False, **options)


@pytest.fixture
def authorized(providers):
    """Gives the URL to which the provider sends the browser back."""

    def authorized(browser, user, page="/"):
        return providers.answer(browser.get("/login/oidc", params={"next": page}).headers["Location"], user)[1]

    return authorized


def sign_in(site, providers, ours=None, user="ann", **configuration):
    """Our last answer."""
    browser = browser_at(site, providers.add(**configuration) | (ours or {}))
    answer = browser.get("/login/oidc?next=/rules")
    while (location := answer.headers.get("Location", "/rules")) != "/rules":
        method, url, form = providers.answer(location, user)
        # A browser leaves our cookies out of another site's POST.
        answer = browser.request(method, url, data=form, headers={"Cookie": ""} if form else {})
    return answer


def test_it_follows_what_each_provider_supports(site, providers):
    for name, configuration in WORKING.items():
        answer = sign_in(site, providers, **configuration)
        assert answer.status_code == 303, (name, answer.text)
    expected = [each.get("gets", ("ann@example.org", "responder")) for each in WORKING.values()]
    assert audited(site, "actor", "role") == expected


def test_each_refusal_names_its_cause(site, providers, caplog):
    for cause, configuration in REFUSED.items():
        answer = sign_in(site, providers, **configuration)
        assert cause in html.unescape(answer.text)
        assert not answer.cookies
    assert set(audited(site, "action")) == {("login-refused",)}
    assert "invalid_client" in caplog.text
    assert SECRET not in caplog.text
    assert "a wrong secret" not in caplog.text


@pytest.mark.parametrize(
    ("listed", "methods", "scope"),
    [
        (None, ["S256"], "openid email profile"),
        (["plain", "email"], ["plain"], "openid email"),
        (["x"], None, "openid"),
    ],
)
def test_it_asks_only_for_what_the_metadata_allows(site, providers, listed, methods, scope):
    oidc = providers.add(metadata={"code_challenge_methods_supported": listed, "scopes_supported": listed})
    asked = parse_qs(urlsplit(browser_at(site, oidc).get("/login/oidc").headers["Location"]).query)
    assert (asked.get("code_challenge_method"), asked["scope"]) == (methods, [scope])


def test_a_wrong_clock_is_named(site, oidc, authorized, monkeypatch):
    browser = browser_at(site, oidc)
    for seconds, cause in (-7200, "issued +7"), (7200, "issued -7"):
        monkeypatch.setattr(claims, "time", SimpleNamespace(time=lambda seconds=seconds: time.time() + seconds))
        answer = browser.get(authorized(browser, "ann")).text
        assert cause in answer
        assert "check both clocks" in answer


@pytest.mark.parametrize("endpoint", ["discovery", "token_endpoint"])
def test_a_provider_that_trickles_is_cut_off_and_so_are_those_who_wait(site, providers, monkeypatch, endpoint):
    with Trickler() as slow:
        url = f"http://127.0.0.1:{slow.port}"
        oidc = providers.add(metadata={endpoint: url}) | ({"issuer": url} if endpoint == "discovery" else {})
        browser = browser_at(site, oidc)
        paths = ["/login/oidc"] * 6
        if endpoint != "discovery":
            paths = [providers.answer(browser.get(paths[0]).headers["Location"], "ann")[1]]
        monkeypatch.setattr("throttlewatch.server.people.sso.routes._DEADLINE_SECONDS", 0.3)
        with ThreadPoolExecutor(len(paths)) as people:
            answers = list(people.map(browser.get, paths))
        assert {(each.status_code, "did not finish within 0.3 s" in each.text) for each in answers} == {(502, True)}
        assert not slow.connected.is_set() or slow.hung_up.wait(60)


def test_the_highest_role_of_a_persons_groups_is_theirs(site, oidc, authorized):
    browser = browser_at(site, oidc)
    answers = [browser.get(authorized(browser, user, "/sql?range=6h")) for user in ("ann", "bob", "cat", "dan", "u5")]
    assert [answer.status_code for answer in answers] == [303, 303, 403, 303, 403]
    assert answers[0].headers["Location"] == "/sql?range=6h"
    assert "none of the groups sales has a role" in answers[2].text
    assert "no groups as `groups`. It sent the claims preferred_username, realm_access, sub." in answers[4].text
    nested = browser_at(site, oidc | {"groups_claim": "realm_access.roles"})
    nested.get(authorized(nested, "u5"))
    assert audited(site, "actor", "role", "action") == [
        ("ann@example.org", "responder", "login"),
        ("bob@example.org", "viewer", "login"),
        ("cat@example.org", "", "login-refused"),
        ("dan", "admin", "login"),
        ("eve", "", "login-refused"),
        ("eve", "responder", "login"),
    ]


def test_an_answer_counts_once_and_only_in_the_browser_that_asked(site, oidc, authorized):
    browser, another = browser_at(site, oidc), browser_at(site, oidc)
    first, second = authorized(browser, "ann", "/rules"), authorized(browser, "ann", "//example.org")
    assert "began in another browser" in another.get(first).text
    kept = dict(browser.cookies)
    assert [browser.get(url).headers["Location"] for url in (second, first)] == ["/", "/rules"]
    replayed = browser_at(site, oidc, cookies=kept).get(first)
    assert (replayed.status_code, "invalid_grant" in replayed.text) == (502, True)
    own, others = authorized(browser, "bob"), authorized(another, "dan")
    [own_code], [other_code] = (parse_qs(urlsplit(url).query)["code"] for url in (own, others))
    assert browser.get(own.replace(own_code, other_code)).status_code == 502
    denied = authorized(browser, "stranger")
    assert [
        (answer.status_code, "not assigned" in answer.text) for answer in (another.get(denied), browser.get(denied))
    ] == [
        (401, False),
        (401, True),
    ]
    assert audited(site, "actor") == [("ann@example.org",)] * 2


def test_without_pkce_the_nonce_refuses_another_persons_code(site, providers, authorized):
    oidc = providers.add(server={"pkce": {}}, metadata={"code_challenge_methods_supported": ["other"]})
    browser, another = browser_at(site, oidc), browser_at(site, oidc)
    own, others = authorized(browser, "bob"), authorized(another, "dan")
    [own_code], [other_code] = (parse_qs(urlsplit(url).query)["code"] for url in (own, others))
    assert "`nonce` is missing, or is not for this sign-in" in browser.get(own.replace(own_code, other_code)).text
    assert browser.get(authorized(browser, "bob")).status_code == 303


def test_while_the_state_is_unavailable_it_lets_people_read_and_no_more(site, oidc, authorized):
    browser = browser_at(site, oidc)
    site.viewer.get("/api/silences").raise_for_status()
    (site.store.data / "alerts.sqlite").write_bytes(b"damaged" * 1000)
    assert [browser.get(authorized(browser, user)).status_code for user in ("cat", "dan")] == [503, 303]
    assert [browser.get(path).status_code for path in ("/api/panels/examples", "/people")] == [200, 403]


def test_a_session_ends_with_its_time_or_its_groups_role(site, oidc, authorized):
    browser = browser_at(site, oidc)
    browser.get(authorized(browser, "ann"))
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
        assert (answer.status_code, f"{issuer}/.well-known/openid-configuration {cause}" in answer.text) == (502, True)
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


@pytest.mark.long
def test_in_two_tabs_from_an_alerts_link_to_its_report_and_out_again(site, providers, browser):
    site.write(attack())
    site.evaluate()
    [alert] = [alert for alert in site.alert_api.firing() if alert.rule == "client-throttles"]
    with (
        listen("127.0.0.1", browser.port) as listener,
        serving(app_with(site, providers.add(browser.url), browser.url), listener),
        browser.tab() as older,
        older.context.new_page() as newer,
    ):
        older.goto(f"/alerts/{alert.id}")
        older.get_by_role("link", name="Sign in with single sign-on").click()
        older.get_by_role("link", name="ann").click()
        expect(older.locator(".account")).to_contain_text("ann@example.org")
        expect(older.get_by_role("link", name="Admin", exact=True)).to_have_count(0)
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
        newer.get_by_role("link", name="Admin", exact=True).click()
        expect(newer.get_by_role("link", name="acknowledged the alert")).to_be_visible()

        older.get_by_role("button", name="Log out").click()
        expect(older.get_by_role("status")).to_have_text("You logged out.")
        newer.reload()
        expect(newer.get_by_role("status")).to_have_text("You logged out.")
    [silence] = site.alert_api.silences()
    assert (silence.created_by, (silence.expires_at - silence.created_at).seconds) == ("ann@example.org", 6300)
