"""Each action in Chromium, with a second tab, against a real `serve` and a real application."""

import re

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import settled, tile
from tests.support.pipeline import TOKENS, api
from tests.support.services import THROTTLEWATCH, Process, wait_for
from tests.support.workers import GUNICORN, Server
from throttlewatch.server.people.credentials import login_url

ADMIN = TOKENS["THROTTLEWATCH_ADMIN_TOKEN"]
STUFFER, LATE, OFFICE, HOME, JOB = "203.0.113.7", "203.0.113.8", "192.0.2.10", "192.0.2.50", "192.0.2.60"
SHOP = {
    "service": "shop",
    "trusted_proxies": ["127.0.0.1"],
    "identity": {"client_header": "X-Client"},
    "policies": {
        "account": {"limit": "3/hour", "key": "target", "count": "failures", "manual": True},
        "api": {"limit": "10/hour", "key": "client", "match": {"path": "/api"}},
        "quota": {"limit": "2/month", "key": "client", "match": {"path": "/report"}},
        "search": {"limit": "5/hour", "key": "ip", "match": {"path": "/search"}},
    },
}


@pytest.mark.long
def test_each_action_does_what_its_page_showed(tmp_path, browser):
    url, port = browser.url, browser.port
    serve = Process([*THROTTLEWATCH, "serve", "--port", port], tmp_path / "log", port=port, env=TOKENS, cwd=tmp_path)
    command = GUNICORN.replace("worker_app", "login_app")
    shop = Server(command, tmp_path / "shop", workers=2, env=TOKENS, events=url, **SHOP)
    callers = httpx.Client(base_url=f"http://127.0.0.1:{shop.port}", trust_env=False, timeout=60)

    def ask(ip, path="/", client=""):
        return callers.get(path, headers={"X-Forwarded-For": ip, "X-Client": client}).status_code

    def applied():
        return all(one["applied"] == 2 for one in admin.get("/api/overrides").json())

    def stuff(ip, count):
        for n in range(count):
            ask(ip, f"/login/stranger-{n}-{ip}/wrong")
        wait_for(lambda: ip in admin.get("/api/deny-list.conf?by=ip").text, "the attempts")

    def save(page, action):
        expect(page.locator("[data-preview]")).to_have_attribute("aria-busy", "false")
        page.get_by_label("Reason").fill("a test")
        with page.expect_response("**/api/overrides") as answer:
            page.get_by_role("button", name=action).click()
        if answer.value.ok:  # The page then moves on by itself, which would interrupt the next `goto`.
            expect(page.locator("#override")).to_have_count(0)
            page.wait_for_load_state()
        wait_for(applied, "the limiters")

    with serve, shop, callers, api(url, ADMIN) as admin:
        for account in [f"user-{n}" for n in range(12) for _ in range(4 if n else 3)]:
            ask(STUFFER, f"/login/{account}/wrong")
        for n in range(44):
            ask(OFFICE, f"/login/staff-{n}/right"), ask(OFFICE, "/search"), ask(JOB, "/api", "hooli")
        for n in range(330 + 5):
            ask(f"2001:db8::{n + 1:x}", "/search")
        assert [ask(HOME, "/report", "user-0") for _ in range(3)] == [200, 200, 429]
        stuff(STUFFER, 0)
        wait_for(lambda: admin.get("/api/alerts?rule=credential-stuffing").json(), "the alert")
        [alert] = admin.get("/api/alerts?rule=credential-stuffing").json()
        wait_for(lambda: admin.get("/api/panels/profile?client=user-0").json()["rejections"], "the last refusal")

        with browser.visit(login_url(url, ADMIN, f"/offender?ip={OFFICE}"), refusals=1) as page:
            expect(tile(page, "Assessment")).to_have_text("Shared address")

            page.goto("/customer?client=user-0")
            page.get_by_role("link", name="Unlock", exact=True).click()
            save(page, "Unlock")
            assert [ask(HOME, "/login/user-0/right"), ask(HOME, "/login/user-1/right")] == [200, 429]
            assert ask(HOME, "/report", "user-0") == 429

            page.goto(f"/alerts/{alert['id']}")
            page.get_by_role("link", name="Unlock", exact=True).click()
            expect(page.locator("[data-subject]:checked")).to_have_count(12)
            save(page, "Unlock")
            assert {ask(HOME, f"/login/user-{n}/right") for n in range(12)} == {200}

            page.goto("/customer?client=hooli")
            page.get_by_role("link", name="Change a limit").click()
            expect(page.get_by_label("Policy")).to_have_value("api")
            expect(page.locator("#effects")).to_contain_text("shop/api allows them 10/hour")
            page.get_by_label("New limit").fill("11/hour")
            save(page, "Change a limit")
            assert [ask(JOB, "/api", "hooli") for _ in range(2)] == [200, 429]

            page.goto("/overrides/new?action=block&clients=Hooli")
            save(page, "Block")
            expect(page.locator("#refusal")).to_contain_text("did you mean hooli?")
            expect(page.get_by_label("Save it anyway")).to_be_visible()

            page.goto("/offenders?by=ip")
            expect(page.locator(".deny tr", has_text="2001:db8::/64")).to_contain_text("330")
            expect(page.get_by_role("checkbox", name=JOB)).not_to_be_checked()
            page.get_by_role("checkbox", name="2001:db8::/64").uncheck()
            page.get_by_role("checkbox", name=JOB).check()
            page.get_by_role("link", name="Top 100", exact=True).click()
            page.wait_for_url("**limit=100*")
            settled(page)
            stuff(LATE, 20)
            with page.expect_download() as download:
                page.get_by_role("button", name="Download", exact=True).click()
            assert re.findall(r"^deny (.*?);", download.value.path().read_text(), re.MULTILINE) == [STUFFER, JOB]
            with page.context.expect_page() as opened:
                page.get_by_role("link", name="Block the ticked").click(modifiers=["Control"])
            with opened.value as second:
                expect(second.locator("#effects")).to_be_attached()
                second.get_by_label("For", exact=True).fill("5s")
                page.goto(f"/overrides/new?ips={JOB}&duration=30d")
                save(page, "Block")
                save(second, "Block")
                expect(second.locator("#saved")).to_contain_text("which stays in force")
            wait_for(lambda: len(admin.get("/api/panels/overrides?action=block").json()["rows"]) == 1, "five seconds")
            assert [ask(ip) for ip in (JOB, STUFFER, LATE, "2001:db8::1", OFFICE)] == [403, 200, 200, 200, 200]

        serve.stop()
        (tmp_path / "throttlewatch.yaml").write_text(f"never_block: [{JOB}]")
        serve.start()
        wait_for(lambda: ask(JOB) == 200, "the block to be lifted")
        assert "Traceback" not in serve.output() + shop.output()
