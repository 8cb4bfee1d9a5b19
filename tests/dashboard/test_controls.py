"""The page's controls in Chromium: filters, history, time, the keyboard and a narrow window. All share one server."""

import re
import shutil
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.support.attack import at, two_services
from tests.support.browser import let_refresh_fall_due, settled, state, tile
from tests.support.dashboard import OWN_RULES, dashboard
from tests.support.events import rejection
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.events import Heartbeat

CLOCKS_GO_BACK = datetime(2025, 10, 26, 1, tzinfo=UTC)
SECOND_HOUR = "/?tz=Europe/Paris&from=2025-10-26T01:05:00Z&to=2025-10-26T01:55:00Z"
OUT_OF_VIEW = """() => [...document.querySelectorAll("main :is(td, .button, a.chip, input, select), nav a")]
    .filter((each) => each.checkVisibility() && each.getBoundingClientRect().right > innerWidth)
    .map((each) => each.textContent)"""


@pytest.fixture(scope="module")
def site(tmp_path_factory, migrated_engine):
    directory = tmp_path_factory.mktemp("controls")
    (directory / "rules.yaml").write_text(OWN_RULES)
    shutil.copytree(migrated_engine, directory / "data/clickhouse", symlinks=True)
    with EventStore(directory / "data") as store, dashboard(store, rules=directory / "rules.yaml") as site:
        dropping = [Heartbeat(1, "web", n, at(60 * n), "shop", at(60 * n), dropped_rejections=n * 4) for n in (9, 10)]
        site.write([*two_services(), *dropping])
        site.write(rejection(ts=CLOCKS_GO_BACK + timedelta(minutes=n)) for n in [-30] * 3 + [30] * 5)
        in_may = datetime(2026, 5, 1, 12, tzinfo=UTC)
        site.write(rejection(ts=in_may, **own) for own in ({"ip": "192.0.2.4"}, {"ip": "192.0.2.44"}, {"endpoint": ""}))
        site.evaluate()
        silence = {"matchers": {"client": "scraper"}, "duration": "2h", "reason": "a partner's migration, as agreed"}
        site.admin.post("/api/silences", json=silence).raise_for_status()
        yield site


@pytest.mark.long
def test_a_filter_narrows_the_alerts_and_back_undoes_it_after_the_skip_link(opened):
    with opened("/") as page:
        everything = tile(page, "Alerts").inner_text()
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.get_by_role("main")).to_be_focused()
        page.get_by_label("Service", exact=True).select_option("maps")
        expect(tile(page, "Alerts")).to_have_text("1")
        expect(page.locator(".incidents li")).to_have_text([re.compile("scraper")])
        page.go_back()
        expect(tile(page, "Alerts")).to_have_text(everything)
        expect(tile(page, "Rejections")).to_have_text("461")


@pytest.mark.long
def test_quick_choices_on_a_slow_connection_add_up(opened):
    with opened("/events") as page:
        held = []
        page.route(re.compile(r"/events\?"), lambda route: held.append(route))
        page.get_by_label("Service", exact=True).select_option("shop")
        page.get_by_label("Policy", exact=True).select_option("search")
        with page.expect_request(re.compile("range=6h")):
            page.get_by_role("link", name="6h").click()
        page.unroute_all()
        expect(page.locator(".events tbody tr")).to_have_count(20)
        assert state(page) == {"service": "shop", "policy": "search", "range": "6h"}


@pytest.mark.long
def test_the_hour_that_comes_twice(opened):
    with opened(SECOND_HOUR) as page:
        expect(tile(page, "Rejections")).to_have_text("5")
        page.locator("#range").click()
        page.get_by_role("button", name="Show this range").click()
        page.wait_for_url(re.compile("02%3A05"))
        expect(tile(settled(page), "Rejections")).to_have_text("5")

        plot = page.locator(".nsewdrag").first.bounding_box()
        page.mouse.move(plot["x"] + plot["width"] * 0.31, plot["y"] + plot["height"] / 2)
        page.mouse.down()
        page.mouse.move(plot["x"] + plot["width"] * 0.71, plot["y"] + plot["height"] / 2, steps=3)
        page.mouse.up()
        expect(page.locator("#range")).to_contain_text("02:20 – 02:41 CET")  # noqa: RUF001
        expect(tile(settled(page), "Rejections")).to_have_text("5")

        page.goto("/events?tz=Europe/Paris&from=2025-10-26T00:00:00Z&to=2025-10-26T02:00:00Z")
        times = settled(page).evaluate("document.querySelector('.chart').data[0].x")
        assert times == sorted(set(times))
        expect(page.locator(".chart")).to_contain_text("All times here are CET")
        expect(page.locator(".events tbody tr").first).to_contain_text("02:30:00.000 CET")
        expect(page.locator(".events tbody tr").last).to_contain_text("02:30:00.000 CEST")


def test_a_bad_range_or_zone_is_refused_beside_its_field(opened):
    with opened("/alerts?service=shop", refusals=3) as page:
        page.locator("#range").click()
        page.get_by_label("From").fill("2026-06-02T10:00")
        page.keyboard.press("Enter")
        expect(page.locator(".menu").get_by_role("alert")).to_have_text("From must be before To")
        expect(page.get_by_label("From")).to_be_focused()

        page.get_by_label("Time zone").press_sequentially("America/New")
        page.keyboard.press("Enter")
        expect(page.locator(".menu").get_by_role("alert").last).to_contain_text("Time zone: 'America/New' is not")
        assert state(page) == {"service": "shop"}
        page.get_by_label("Time zone").fill("america/new york")
        page.keyboard.press("Enter")
        expect(page.locator("#range")).to_contain_text("08:11 EDT")
        expect(page.locator("#range")).to_be_focused()
        assert state(page)["service"] == "shop"

        page.goto("/alerts?service=shop&from=2026-06-02&to=2026-06-01")
        page.get_by_role("link", name="Show it without this").click()
        expect(page.get_by_label("Service", exact=True)).to_have_value("shop")


@pytest.mark.long
def test_a_search_for_an_address_and_the_row_with_no_endpoint_give_their_own_events(opened):
    with opened("/events?from=2026-05-01&to=2026-05-02") as page:
        rows = page.locator(".events tbody tr")
        page.get_by_role("searchbox").fill("192.0.2.4")
        page.keyboard.press("Enter")
        expect(rows).to_have_count(1)
        page.get_by_role("link", name="Show all that contain this text").click()
        expect(rows).to_have_count(2)

        page.get_by_role("link", name="Overview").click()
        expect(tile(page, "Rejections")).to_have_text("3")
        page.get_by_role("link", name="(none)").click()
        expect(tile(page, "Rejections")).to_have_text("1")


def test_a_draft_stays_is_tried_and_has_its_mistake_beside_it(opened):
    with opened("/rules", phone=True) as page:
        draft = page.get_by_label("A draft")
        draft.fill("quick: {above: 2}")
        page.get_by_role("link", name="6h").click()
        page.wait_for_url(re.compile("range=6h"))
        expect(draft).to_have_value("quick: {above: 2}")

        page.get_by_role("button", name="Run the backtest").click()
        expect(page.get_by_role("link", name="quick 2")).to_be_visible()
        expect(page.locator("#change")).to_contain_text("above: 2")
        page.get_by_label("Backtest quick").click()
        expect(page.get_by_role("link", name="quick 1")).to_be_in_viewport()
        expect(draft).to_have_value("quick: {above: 2}")

        draft.fill("quick:\n  above: many")
        page.get_by_role("button", name="Run the backtest").click()
        mistake = page.get_by_role("alert")
        expect(mistake).to_contain_text("Line 2 of the draft")
        expect(mistake).to_be_in_viewport(ratio=1)
        expect(draft).to_be_in_viewport()
        expect(page.locator("table.alerts")).to_have_count(0)


@pytest.mark.long
def test_the_keyboard_pages_through_a_list(opened):
    with opened("/events?client=scraper") as page:
        for key in ("Tab", "Tab", "Enter"):
            page.keyboard.press(key)
        older, first = page.get_by_role("link", name="Older"), page.locator(".events tbody tr").first
        for time in ("12:01:40", "12:00:50"):
            expect(older).to_be_focused()
            page.keyboard.press("Enter")
            expect(first).to_contain_text(time)
            expect(first).to_be_in_viewport()
            expect(older).to_be_in_viewport()
        page.keyboard.press("Enter")
        expect(page.get_by_role("link", name="Newest", exact=True)).to_be_focused()

        page.goto("/alerts?show=all&limit=1")
        settled(page).get_by_role("link", name="Next").press("Enter")
        expect(page.locator(".pager")).to_contain_text("2 to 2")
        expect(page.get_by_role("link", name="Next")).to_be_focused()
        expect(page.get_by_role("link", name="Next")).to_be_in_viewport()


@pytest.mark.long
def test_the_tail_says_when_it_has_paused(site, opened):
    with opened("/events?tail=1&range=15m") as page:
        first = page.locator(".events tbody tr").first
        first.locator("td").first.select_text()
        let_refresh_fall_due(page)
        expect(page.locator("#paused")).to_have_text("Updates are paused while text is selected.")
        site.write([rejection(ts=at(601), client="newcomer", enforced=False)])
        page.evaluate("getSelection().empty()")
        expect(first).to_contain_text("newcomer")
        expect(page.locator("#paused")).to_be_empty()


def test_nothing_is_off_to_the_side_on_a_phone(opened):
    with opened("/", phone=True) as page:
        for path, row, shown in [
            ("/", "search shop", r"\s20\s"),
            ("/offenders", "crawler", r"0\s+20"),
            ("/alerts", "migration", "End now"),
            ("/health", "rejections dropped", r"\d+ rejections dropped"),
        ]:
            if path != "/":
                page.goto(path)
            found = settled(page).get_by_role("row").filter(has_text=row).last
            expect(found).to_contain_text(re.compile(shown), use_inner_text=True)
            assert page.evaluate(OUT_OF_VIEW) == [], path


@pytest.mark.long
def test_events_with_long_names_fit_a_laptop(site, opened):
    names = dict.fromkeys(["client", "user", "target", "policy", "request_id"], "a-very-long-name-" * 5)
    in_april = datetime(2026, 4, 1, 12, tzinfo=UTC)
    site.write(rejection(ts=in_april, service=f"a-long-service-{n}", path="/orders" * 20, **names) for n in range(5))
    with opened("/events?from=2026-04-01&to=2026-04-02") as page:
        usual = page.viewport_size
        page.set_viewport_size({"width": 1280, "height": 800})
        row = page.locator(".events tbody tr").first
        expect(row.get_by_role("button", name="Details")).to_be_in_viewport(ratio=1)
        expect(row.get_by_text("a-long-service-4").first).to_be_in_viewport(ratio=1)
        page.set_viewport_size(usual)
