"""The SQL page in a browser."""

import csv

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.attack import at
from tests.support.browser import PHONE, settled
from tests.support.events import rejection
from tests.support.queries import UNINTERRUPTIBLE, busy_sandbox, ended
from tests.support.services import wait_for


@pytest.fixture
def site(site):
    site.write(rejection(ts=at(n / 100), client=f"c{n % 5}") for n in range(1926))
    return site


def run(page, sql):
    page.get_by_label("Query", exact=True).fill(sql)
    page.keyboard.press("Control+Enter")
    return page.get_by_role("region", name="Result")


def downloaded_rows(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    assert download.value.suggested_filename == "query.csv"
    with download.value.path().open(newline="") as file:
        return list(csv.reader(file))[1:]


@pytest.mark.long
def test_a_download_holds_every_row_of_a_search_and_of_a_long_query(opened):
    with opened("/events", "viewer", refusals=1) as page:
        settled(page).get_by_role("link", name="Open as SQL").click()
        expect(page.get_by_role("heading", name="The first 1,000 rows")).to_contain_text("Truncated")
        assert len(downloaded_rows(page)) == 1926

        others = ", ".join(f"'client-{number}'" for number in range(3300))
        sql = f"SELECT count() FROM rejections WHERE client NOT IN ({others})"
        assert len(sql) > 47_000
        expect(run(page, sql).get_by_role("cell")).to_have_text("1926")
        assert downloaded_rows(page) == [["1926"]]
        page.reload()
        expect(page.get_by_role("cell")).to_have_text("1926")
        expect(page.get_by_text("too long for a URL")).to_be_visible()
        expect(page.get_by_label("Query", exact=True)).to_have_value(sql)

        result = run(page, "SELECT 1 % (number - 90000) FROM numbers(100000)")
        result.get_by_role("button", name="Download JSON").click()
        expect(result.get_by_role("alert")).to_contain_text("The download failed: Division by zero")


@pytest.mark.long
def test_typed_text_stays_through_a_range_an_example_and_going_back(opened):
    with opened("/sql", "viewer") as page:
        editor, result = page.get_by_label("Query", exact=True), run(page, "SELECT 41")
        expect(result.get_by_role("cell")).to_have_text("41")
        editor.fill("SELECT half_a_thought")
        page.get_by_role("link", name="6h").click()
        expect(page.get_by_role("link", name="6h")).to_have_attribute("aria-current", "true")
        expect(editor).to_have_value("SELECT half_a_thought")
        expect(result.get_by_role("cell")).to_have_text("41")

        settled(page).get_by_role("link", name="Most refused clients").click()
        expect(result.get_by_role("heading")).to_contain_text("5 rows")
        expect(editor).to_have_value("SELECT half_a_thought")
        page.get_by_role("button", name="Edit the example instead").click()
        assert "GROUP BY client" in editor.input_value()
        page.keyboard.press("Control+z")
        expect(editor).to_have_value("SELECT half_a_thought")

        page.go_back()
        expect(result.get_by_role("cell")).to_have_text("41")
        expect(editor).to_have_value("SELECT half_a_thought")


def test_the_editor_completes_points_at_errors_and_cancels(opened):
    with opened("/sql", "viewer") as page:
        editor = page.get_by_label("Query", exact=True)
        with page.expect_response("**/api/panels/schema"):
            editor.focus()
        for typed, offered in [("SELECT uniqEx", "uniqExact"), ("user_a", "user_agent"), (" FROM rej", "rejections")]:
            page.keyboard.type(typed, delay=10)
            expect(page.get_by_role("listbox", name="Completions").get_by_role("option").first).to_contain_text(offered)
            page.keyboard.press("Tab")
            if offered == "user_agent":
                page.keyboard.press("End")
        expect(editor).to_have_value("SELECT uniqExact(user_agent) FROM rejections")
        page.keyboard.type(" WHERE path = 'rej")
        expect(page.get_by_role("listbox", name="Completions")).to_be_hidden()

        result = run(page, "SELECT '😀<b>',\n  '😀', clent FROM rejections")
        expect(result.get_by_role("alert")).to_contain_text("Line 2, column 8")
        expect(result.locator("mark")).to_have_text("clent")
        assert editor.evaluate("e => e.value.slice(e.selectionStart, e.selectionEnd)") == "clent"

        run(page, UNINTERRUPTIBLE)
        sandbox = busy_sandbox(psutil.Process())
        page.get_by_role("button", name="Cancel").click()
        expect(result).to_have_text("Cancelled.")
        wait_for(lambda: ended(sandbox), "the query to end", timeout=20)  # Its time limit is further off.


@pytest.mark.long
def test_a_result_scrolls_into_view_on_a_phone(opened):
    with opened("/sql", "viewer", phone=True) as page:
        result = run(settled(page), "SELECT client, count()" + "\n" * 20 + "FROM rejections GROUP BY client")
        expect(result.get_by_role("row").last).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]
