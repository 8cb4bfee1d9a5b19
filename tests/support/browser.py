"""Real Chromium, driven by Playwright. The `browser` fixture shares one, and its tabs, among a worker's tests."""

import asyncio
import shutil
from contextlib import ExitStack, contextmanager
from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.services import free_port, require

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
DESKTOP = {"viewport": {"width": 1440, "height": 900}}
PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}
_SHARED = {"timezone_id": "America/Denver", "permissions": ["clipboard-read", "clipboard-write"]}

expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    """The headless shell takes half the processor time of the whole browser."""
    program = shutil.which("chromium-headless-shell") or require("chromium", "chromium-headless-shell")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser:
        yield browser


@contextmanager
def visit(browser, login_link):
    """A logged-in page in a new profile."""
    with browser.new_context(base_url=f"http://{urlsplit(login_link).netloc}", **DESKTOP) as context:
        page = context.new_page()
        with _watched(page, login_link):
            yield page


@contextmanager
def _watched(page, login_link, refusals=0):
    """Leaving the block fails on any console error, which a request to another host is too.

    `refusals` is how many requests the server is meant to answer with 400, which Chromium logs as errors.
    """
    problems = []
    listeners = {
        "console": lambda message: message.type == "error" and problems.append(message.text),
        "pageerror": lambda error: problems.append(str(error)),
    }
    with ExitStack() as undo:
        for event, listener in listeners.items():
            page.on(event, listener)
            undo.callback(page.remove_listener, event, listener)
        page.set_default_timeout(60_000)
        page.goto(login_link)
        page.wait_for_url(lambda url: "/login" not in url)
        settled(page)
        yield
    assert [problem for problem in problems if "status of 400" not in problem] == []
    assert len(problems) == refusals, problems


class SharedBrowser:
    """Plotly takes a second to compile, and a tab keeps the result for each URL. So serve on `port`."""

    def __init__(self, browser):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._browser, self._tabs = browser, {}

    @contextmanager
    def tab(self, phone=False):
        """It has no cookies, and its clock is not in UTC."""
        if phone not in self._tabs:
            context = self._browser.new_context(base_url=self.url, **_SHARED, **PHONE if phone else DESKTOP)
            context.set_default_timeout(60_000)
            self._tabs[phone] = context.new_page()
        page = self._tabs[phone]
        try:
            yield page
        finally:
            page.unroute_all()
            page.mouse.move(0, 0)
            page.goto("about:blank")
            page.emulate_media(color_scheme="light")
            page.context.clear_cookies()

    @contextmanager
    def visit(self, login_link, refusals=0, *, phone=False, color_scheme="light"):
        with self.tab(phone) as page:
            page.emulate_media(color_scheme=color_scheme)
            with _watched(page, login_link, refusals):
                yield page


@pytest.fixture(scope="session")
def _parked_browser():
    """Playwright leaves its event loop marked as running, which would stop other tests from running their own."""
    with chromium() as browser:
        loop = asyncio.get_running_loop()
        asyncio._set_running_loop(None)
        yield SharedBrowser(browser), loop
        asyncio._set_running_loop(loop)


@pytest.fixture
def browser(_parked_browser):
    browser, loop = _parked_browser
    asyncio._set_running_loop(loop)
    yield browser
    asyncio._set_running_loop(None)


def settled(page):
    """Wait until every panel has loaded and drawn."""
    page.wait_for_selector(
        "body:has([data-panel]):not(:has([data-panel]:not([aria-busy=false])))", state="attached", strict=False
    )
    return page


def let_refresh_fall_due(page):
    page.evaluate("{ const now = Date.now; Date.now = () => now() + 5000; }")


def tile(page, label):
    return page.locator(".tile", has=page.get_by_role("heading", name=label, exact=True)).locator(".value")


def state(page):
    return dict(parse_qsl(urlsplit(page.url).query))
