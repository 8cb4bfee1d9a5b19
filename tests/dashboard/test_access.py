import asyncio
import re
import stat
from urllib.parse import urlsplit

import httpx
import pytest
from fastapi.openapi.utils import get_openapi
from fastapi.testclient import TestClient

from throttlewatch import ThrottlewatchError
from throttlewatch.ingest import bodies
from throttlewatch.server.app import create_app
from throttlewatch.server.dashboard_app import MAX_PAGE_REQUESTS
from throttlewatch.server.people.credentials import login_url
from throttlewatch.server.people.login import FAILURES_A_MINUTE
from throttlewatch.server.people.sessions import SESSION_LASTS
from throttlewatch.server.people.tokens import load_tokens

SILENCE = {"matchers": {"client": "acme"}, "duration": "1h", "reason": "a load test"}


def log_in(site, token, **fields):
    return site.anonymous.post("/login", data={"token": token, **fields})


def test_tokens_are_generated_once_and_kept_private(tmp_path, monkeypatch):
    monkeypatch.setenv("THROTTLEWATCH_VIEWER_TOKEN", "chosen\n")
    tokens = load_tokens(tmp_path / "data")
    assert tokens == load_tokens(tmp_path / "data")
    assert tokens.viewer == "chosen"
    assert {role: stat.S_IMODE(path.stat().st_mode) for role, path in tokens.files.items()} == {
        "ingest": 0o600,
        "admin": 0o600,
    }
    assert tokens.admin not in repr(tokens)
    assert urlsplit(login_url("http://localhost", tokens.admin, "/alerts")).fragment == f"token={tokens.admin}"


def test_tokens_that_are_missing_or_alike_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("THROTTLEWATCH_INGEST_TOKEN", "same")
    monkeypatch.setenv("THROTTLEWATCH_ADMIN_TOKEN", "same")
    with pytest.raises(ThrottlewatchError, match="set THROTTLEWATCH_VIEWER_TOKEN"):
        load_tokens(tmp_path, must_be_set=True)
    with pytest.raises(ThrottlewatchError, match="must differ"):
        load_tokens(tmp_path)


def test_only_health_login_and_static_files_are_open(site):
    opened, walked = set(), 0
    for path, methods in get_openapi(title="routes", version="1", routes=site.app.routes)["paths"].items():
        for method in methods:
            url, walked = re.sub(r"\{\w+\}", "x", path), walked + 1
            statuses = [
                site.anonymous.request(method, url, headers=headers).status_code
                for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer ingest-token"})
            ]
            if statuses != [401, 401, 403]:
                opened.add(path)
    assert walked > 50
    assert opened == {"/healthz", "/login", "/logout", "/static/{name}"}
    assert [site.anonymous.get(path).status_code for path in ("/docs", "/redoc", "/openapi.json")] == [404] * 3


def test_without_pages_there_is_only_health(site):
    client = TestClient(create_app(site.app.state.access.sessions))
    assert [client.get(path).status_code for path in ("/healthz", "/", "/login")] == [200, 404, 404]


def test_a_browser_logs_in_and_returns_to_its_page(site):
    sent_away = site.anonymous.get("/events?range=6h", headers={"Accept": "text/html"})
    assert sent_away.headers["Location"] == "/login?next=%2Fevents%3Frange%3D6h"
    answer = log_in(site, " viewer-token ", next="/events?range=6h")
    assert answer.headers["Location"] == "/events?range=6h"
    assert {"HttpOnly", "SameSite=lax"} <= set(answer.headers["Set-Cookie"].split("; "))
    assert "viewer-token" not in answer.headers["Set-Cookie"]
    assert site.anonymous.get("/events").status_code == 200
    site.now += SESSION_LASTS.total_seconds() + 1
    assert site.anonymous.get("/events").status_code == 401


def test_login_leads_to_no_other_site(site):
    for target in ["https://example.org", "//example.org", "/\\example.org", "/\t/example.org"]:
        assert log_in(site, "admin-token", next=target).headers["Location"] == "/"


def test_a_viewers_cookie_cannot_be_made_an_admins(site):
    cookie = log_in(site, "viewer-token").headers["Set-Cookie"].split(";")[0]
    assert TestClient(site.app).get("/sql", headers={"Cookie": cookie}).status_code == 200
    assert TestClient(site.app).get("/people", headers={"Cookie": cookie}).status_code == 403
    assert TestClient(site.app).get("/sql", headers={"Cookie": cookie + ".admin"}).status_code == 401


def test_wrong_tokens_are_limited_and_right_ones_are_not(site):
    assert {log_in(site, "admin-token").status_code for _ in range(FAILURES_A_MINUTE + 1)} == {303}
    assert {log_in(site, "ingest-token").status_code for _ in range(FAILURES_A_MINUTE)} == {401}
    locked = log_in(site, "admin-token")
    assert locked.status_code == 429
    site.now += int(locked.headers["Retry-After"])
    assert log_in(site, "admin-token").status_code == 303


def test_a_cookie_changes_nothing_without_the_csrf_token(site):
    site.evaluate()
    from_elsewhere = site.anonymous.post(
        "/login", data={"token": "admin-token"}, headers={"Sec-Fetch-Site": "cross-site"}
    )
    assert from_elsewhere.status_code == 403
    log_in(site, "admin-token")
    assert site.anonymous.post("/api/silences", json=SILENCE).status_code == 403
    token = re.search(r'name="csrf-token" content="(\w+)"', site.anonymous.get("/alerts").text)[1]
    assert site.anonymous.post("/api/silences", json=SILENCE, headers={"X-CSRF-Token": token}).status_code == 201


def test_viewers_cannot_silence_or_acknowledge(site):
    assert site.viewer.post("/api/silences", json=SILENCE).status_code == 403
    assert site.viewer.delete("/api/silences/1").status_code == 403
    assert site.viewer.post("/api/alerts/1/acknowledge").status_code == 403
    assert site.viewer.get("/api/panels/backtest", params={"draft": "rules: {}"}).status_code == 403


def test_pages_run_only_our_own_script_files(site):
    page = site.viewer.get("/")
    assert "script-src 'self';" in page.headers["Content-Security-Policy"]
    assert page.text.count("<script") == page.text.count('<script defer src="/static/') > 0
    plotly = site.anonymous.get(re.search(r'name="plotly" content="(.*?)"', page.text)[1])
    assert plotly.headers["Content-Encoding"] == "gzip"
    assert "immutable" in plotly.headers["Cache-Control"]
    assert "plotly.js" in plotly.text[:100]


def test_uploads_that_stall_give_up_their_turns(site, monkeypatch):
    monkeypatch.setattr(bodies, "_SECONDS_TO_SEND", 0.05)

    async def stalled():
        yield b"SELECT"
        await asyncio.Event().wait()

    async def ask():
        transport, headers = httpx.ASGITransport(site.app), site.viewer.headers
        async with httpx.AsyncClient(transport=transport, base_url="http://test", headers=headers) as client:
            uploads = [client.post("/api/sql", content=stalled()) for _ in range(MAX_PAGE_REQUESTS)]
            return await asyncio.wait_for(asyncio.gather(*uploads, client.get("/api/silences")), 30)

    assert [answer.status_code for answer in asyncio.run(ask())] == [408] * MAX_PAGE_REQUESTS + [200]
