"""One incident, from the notification to its report, in Chromium and against four real workers."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import settled
from tests.support.pipeline import TOKENS, api, webhook
from tests.support.services import THROTTLEWATCH, Process, wait_for
from tests.support.workers import GUNICORN, Server
from throttlewatch.server.people.credentials import login_url

ATTACKER, ANN = "203.0.113.7", "192.0.2.50"
POLICIES = {"account": {"limit": "3/hour", "key": "target", "count": "failures", "manual": True}}


@pytest.mark.long
def test_a_responder_blocks_unlocks_and_reports_and_a_viewer_cannot(tmp_path, browser):
    url, port = browser.url, browser.port
    serve = Process([*THROTTLEWATCH, "serve", "--port", port], tmp_path / "log", port=port, env=TOKENS, cwd=tmp_path)
    settings = {"service": "shop", "events": url, "trusted_proxies": ["127.0.0.1"], "policies": POLICIES}
    shop = Server(f"{GUNICORN.replace('worker_app', 'login_app')} --preload", tmp_path / "shop", env=TOKENS, **settings)
    callers = httpx.Client(base_url=f"http://127.0.0.1:{shop.port}", trust_env=False, timeout=60)

    def ask(ip, path="/"):
        response = callers.get(path, headers={"X-Forwarded-For": ip})
        return response.status_code, response.headers["pid"]

    def from_all_workers(ip):
        seen = set()
        with ThreadPoolExecutor(8) as pool:
            wait_for(lambda: seen.update(pool.map(ask, [ip] * 16)) or len({pid for _, pid in seen}) == 4, "4 workers")
        return {status for status, _ in seen}

    with webhook() as (hook, notified), callers:
        config = {"public_url": url, "receivers": {"soc": {"webhook": hook}}}
        (tmp_path / "throttlewatch.yaml").write_text(json.dumps(config))
        with serve, shop, api(url, TOKENS["THROTTLEWATCH_ADMIN_TOKEN"]) as admin:
            assert from_all_workers(ATTACKER) == {200}
            for account in ["ann"] * 9 + [f"customer-{n}" for n in range(11) for _ in range(4)]:
                ask(ATTACKER, f"/login/{account}/wrong")
            assert ask(ANN, "/login/ann/right")[0] == 429
            responder, viewer = (
                admin.post("/api/tokens", json={"name": name, "role": role}).json()["token"]
                for name, role in [("on-call", "responder"), ("support", "viewer")]
            )
            wait_for(lambda: any(one["labels"]["alertname"] == "credential-stuffing" for one in notified), "the page")
            [link] = [one["generatorURL"] for one in notified if one["labels"]["alertname"] == "credential-stuffing"]

            with browser.visit(login_url(url, responder, link.removeprefix(url))) as page:
                page.get_by_role("link", name="Block", exact=True).click()
                expect(page.get_by_role("checkbox", name=ATTACKER)).to_be_checked()
                expect(page.get_by_role("region", name="Preview")).to_contain_text("0 successful logins")
                page.get_by_label("For", exact=True).fill("1h")
                page.get_by_role("button", name="Block").click()
                page.wait_for_url(link)
                wait_for(lambda: from_all_workers(ATTACKER) == {403}, "the block")
                assert from_all_workers(ANN) == {200}
                [block] = admin.get("/api/overrides").json()

                page.get_by_role("link", name="Unlock").click()
                expect(page.get_by_role("checkbox", name="account ann")).to_be_checked()
                page.get_by_role("button", name="Unlock").click()
                page.wait_for_url(link)
                wait_for(lambda: ask(ANN, "/login/ann/right")[0] == 200, "the unlock")
                with page.expect_download() as download:
                    page.get_by_role("link", name="Incident report").click()
                report = download.value.path().read_text()
                assert all(words in report for words in ("on-call", "blocked", ATTACKER, "reset the counters of"))

            with browser.visit(login_url(url, viewer, link.removeprefix(url))) as page, api(url, viewer) as script:
                for place in (None, f"/offender?ip={ATTACKER}", "/offenders", "/overrides?state=all"):
                    if place:
                        page.goto(place)
                    assert (
                        settled(page)
                        .locator("[href*='/overrides/new'], [href$='report.md'], [data-send] button")
                        .count()
                        == 0
                    )
                expect(page.get_by_role("row").filter(has_text=ATTACKER)).to_contain_text("on-call")
                refused = [
                    script.get("/overrides/new"),
                    script.post("/api/overrides", json={"action": "reset", "target": "ann", "reason": "no"}),
                    script.delete(f"/api/overrides/{block['id']}"),
                    script.get(f"/api/alerts/{block['alert']}/report.md"),
                ]
                assert [response.status_code for response in refused] == [403] * 4

            assert "Traceback" not in serve.output() + shop.output()
