"""Real Chromium, driven by Playwright."""

from contextlib import contextmanager
from urllib.parse import urlsplit

from playwright.sync_api import sync_playwright

from tests.support.services import require

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
DESKTOP = {"viewport": {"width": 1440, "height": 900}}
PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}


@contextmanager
def chromium():
    program = require("chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser:
        yield browser


@contextmanager
def visit(browser, login_link, **options):
    """A logged-in page. Leaving the block fails on any console error or any request to another host."""
    host, problems = urlsplit(login_link).netloc, []
    with browser.new_context(base_url=f"http://{host}", **(DESKTOP | options)) as context:
        page = context.new_page()
        page.set_default_timeout(20_000)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on(
            "request", lambda request: urlsplit(request.url).netloc not in (host, "") and problems.append(request.url)
        )
        page.goto(login_link)
        page.wait_for_url(lambda url: "/login" not in url)
        yield settled(page)
    assert problems == []


def settled(page):
    """Wait until every panel has loaded and drawn."""
    page.locator("[data-panel]").first.wait_for(state="attached")
    page.locator("[data-panel]:not([aria-busy=false])").first.wait_for(state="detached")
    return page
