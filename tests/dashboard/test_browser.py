import re

import pytest
from playwright.sync_api import expect

from tests.support.attack import at, attack
from tests.support.browser import PHONE, let_refresh_fall_due, settled, state, tile
from tests.support.events import rejection


@pytest.mark.long
def test_from_a_firing_alert_to_a_silence(site, opened):
    guesser = "<img src=x onerror=alert(1)>\r"
    site.write(attack(client=guesser))
    site.evaluate()
    with opened("/") as page:
        totals = {
            "Requests": "1,000",
            "Rejections": "310",
            "Rejection rate": "31.0%",
            "Throttled clients": "2",
            "Alerts": "2",
        }
        assert {label: tile(page, label).inner_text() for label in totals} == totals
        page.get_by_role("region", name="Incidents").get_by_role("link", name="refusals on shop/login").click()
        page.get_by_role("link", name="client-throttles").click()
        expect(page.get_by_text("Rule: more than 100")).to_be_visible()
        expect(page.locator(".chart .scatterlayer .trace")).to_be_visible()
        alert_page = page.url

        page.locator(".headline").get_by_role("link", name="See the caller").click()
        expect(page.get_by_role("heading", level=1)).to_contain_text("onerror=alert(1)>\\r")
        expect(tile(page, "Retry-After")).to_have_text("Ignored")
        expect(tile(page, "Rejections")).to_have_text("300")

        page.get_by_role("link", name="Deny list").click()
        with page.expect_download() as deny_list:
            page.get_by_role("button", name="Download", exact=True).click()
        assert re.findall(r"^deny (.*?);", deny_list.value.path().read_text(), re.MULTILINE) == ["203.0.113.7"]
        page.go_back()

        page.get_by_role("link", name="All events").click()
        expect(page.locator(".events tbody tr")).to_have_count(50)
        page.get_by_role("link", name="Older").click()
        expect(page.locator(".events tbody tr").first).to_contain_text("12:08:18.000")
        page.get_by_role("button", name="Details").first.click()
        expect(page.locator(":popover-open")).to_contain_text("account-0")
        page.keyboard.press("Escape")

        page.get_by_role("link", name="Open as SQL").click()
        expect(page.get_by_role("heading", name="300 rows")).to_be_visible()
        page.get_by_label("Query").fill("SELECT nothing FROM rejections")
        page.keyboard.press("Control+Enter")
        expect(page.get_by_role("alert")).to_contain_text("nothing")
        page.go_back()
        expect(page.get_by_role("heading", name="300 rows")).to_be_visible()

        page.goto(alert_page)
        page.get_by_role("button", name="Acknowledge").click()
        expect(page.locator(".headline")).to_contain_text("Acknowledged by admin")
        page.get_by_label("Reason").fill("blocked at the edge")
        page.get_by_role("button", name="Silence").click()
        expect(page.locator(".headline")).to_contain_text("Silenced")
        assert [silence.matchers for silence in site.alert_api.silences()] == [
            {"rule": "client-throttles", "client": guesser}
        ]
        page.get_by_role("button", name="End now").click()
        expect(page.get_by_text("No silence is in force")).to_be_visible()
        settled(page).get_by_role("button", name="Log out").click()
        expect(page.get_by_role("button", name="Log in")).to_be_visible()


@pytest.mark.long
def test_zoom_filters_and_zone_are_in_the_url(site, opened):
    site.write(attack())
    with opened("/?range=15m") as page:
        page.locator("#range").click()
        page.get_by_label("Time zone").fill("Asia/Tokyo")
        page.keyboard.press("Enter")
        expect(page.locator("#range")).to_contain_text("20:56 – 21:11 JST")  # noqa: RUF001

        plot = settled(page).locator(".nsewdrag").first.bounding_box()
        height = plot["y"] + plot["height"] / 2
        page.mouse.move(plot["x"] + plot["width"] * 5.5 / 15, height)
        page.mouse.down()
        page.mouse.move(plot["x"] + plot["width"] * 8.5 / 15, height, steps=5)
        page.mouse.up()
        expect(tile(page, "Rejections")).to_have_text("124")
        assert state(page)["from"].startswith("2026-06-01T12:01")

        settled(page).get_by_label("Policy", exact=True).select_option("search")
        expect(tile(page, "Requests")).to_have_text("160")
        page.reload()
        expect(tile(page, "Requests")).to_have_text("160")
        page.go_back()
        expect(tile(page, "Requests")).to_have_text("400")

        plot = settled(page).locator(".nsewdrag").first.bounding_box()
        page.mouse.click(plot["x"] + plot["width"] * 0.375, plot["y"] + plot["height"] * 0.9, delay=150)
        expect(page.locator("#range")).to_contain_text("21:02 – 21:03")  # noqa: RUF001

        page.get_by_label("Switch between light and dark").click()
        page.reload()
        expect(page.locator("body")).to_have_css("background-color", "rgb(14, 17, 22)")


def test_the_tail_shows_new_events_and_keeps_the_readers_place(site, opened):
    site.write(attack())
    with opened("/events", "viewer") as page:
        page.get_by_role("link", name="Live tail").press("Enter")
        expect(page.get_by_role("link", name="Stop the tail")).to_be_focused()
        settled(page).get_by_role("link", name="Open as SQL").focus()
        page.evaluate("scrollTo(0, 600)")
        offset = page.evaluate("scrollY")
        site.write([rejection(ts=at(601), client="newcomer")])
        let_refresh_fall_due(page)
        expect(page.locator(".events tbody tr").first).to_contain_text("newcomer")
        expect(page.get_by_role("link", name="Open as SQL")).to_be_focused()
        assert page.evaluate("scrollY") == offset > 0


@pytest.mark.long
def test_every_page_fits_a_phone_empty_and_full(site, opened):
    with opened("/", phone=True, color_scheme="dark") as page:
        expect(page.get_by_role("heading", name="No events yet")).to_be_visible()
        site.write(attack(client="a-very-long-name-" * 12))
        site.evaluate()
        let_refresh_fall_due(page)
        expect(tile(page, "Rejections")).to_have_text("310")
        alert = site.alert_api.firing()[-1]
        pages = "/offenders /offender?ip=203.0.113.7 /events /alerts /rules?backtest=1 /tuning /sql /health"
        for path in [*pages.split(), "/overrides", f"/alerts/{alert.id}", "/"]:
            page.goto(path)
            expect(settled(page).locator(".failure")).to_have_count(0)
            expect(page).to_have_title(re.compile("Throttlewatch"))
            assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"], path


def test_the_deny_lists_ticks_are_downloaded_blocked_and_ended(site, opened):
    site.write(attack())
    with opened("/offenders?by=ip") as page:
        page.get_by_role("checkbox", name="203.0.113.7").uncheck()
        page.get_by_role("checkbox", name="192.0.2.9").check()
        for view in ("Networks", "Top 10", "Clients"):
            page.get_by_role("link", name=view, exact=True).click()
            expect(page.get_by_role("link", name=view, exact=True)).to_have_attribute("aria-current", "true")
        expect(settled(page).locator("[data-tick]:checked")).to_have_value("192.0.2.9")
        site.write(rejection(ts=at(n), ip="192.0.2.66", target=f"account-{n}") for n in range(20))
        with page.expect_download() as deny_list:
            page.get_by_role("button", name="Download", exact=True).click()
        assert re.findall(r"^deny (.*?);", deny_list.value.path().read_text(), re.MULTILINE) == ["192.0.2.9"]

        site.now += 180
        let_refresh_fall_due(page)
        expect(page.locator("#range")).to_contain_text("12:14")

        page.get_by_role("link", name="Block the ticked").click()
        preview = page.get_by_role("region", name="Preview")
        expect(preview).to_contain_text("10 refusals")
        page.get_by_label("Name or address").fill("198.51.100.200")
        expect(page.locator("#effects")).to_contain_text("never_block")
        page.get_by_label("Name or address").fill("203.0.113.0/24")
        expect(preview).to_contain_text("310 refusals")
        page.get_by_label("Reason").fill("bots")
        longer = {"action": "block", "ip": "192.0.2.9", "duration": "30d", "reason": "in another tab"}
        site.admin.post("/api/overrides", json=longer).raise_for_status()
        page.get_by_label("For", exact=True).fill("1h")
        page.get_by_role("checkbox", name="End the longer one now").check()
        page.get_by_role("button", name="Block").click()
        expect(page.locator("#saved")).to_contain_text("It replaced the block that admin put on 192.0.2.9")
        page.get_by_role("link", name="Continue").click()
        page.get_by_role("row").filter(has_text="192.0.2.9").get_by_role("button", name="End now").click()
        expect(page.get_by_role("button", name="End now")).to_have_count(1)
        assert site.viewer.get("/api/overrides").json()[0]["ip"] == "203.0.113.0/24"
