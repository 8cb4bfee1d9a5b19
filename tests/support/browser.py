"""Real Chromium, driven by Playwright."""

import socket
import threading
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlsplit

import uvicorn
from playwright.sync_api import expect, sync_playwright

from tests.support.services import require, wait_for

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

expect.set_options(timeout=30_000)


@contextmanager
def served(app):
    """The URL of a server for the application."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        wait_for(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def chromium():
    program = require("chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser:
        yield browser


@contextmanager
def visit(browser, login_link, refusals=0, **options):
    """A logged-in page. Leaving the block fails on any console error or any request to another host.

    `refusals` is how many requests the server is meant to answer with 400, which Chromium logs as errors.
    """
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
    assert [problem for problem in problems if "status of 400" not in problem] == []
    assert len(problems) == refusals, problems


def settled(page):
    """Wait until every panel has loaded and drawn."""
    page.locator("[data-panel]").first.wait_for(state="attached")
    page.locator("[data-panel]:not([aria-busy=false])").first.wait_for(state="detached")
    return page


def tile(page, label):
    return page.locator(".tile", has=page.get_by_role("heading", name=label, exact=True)).locator(".value")


def state(page):
    return dict(parse_qsl(urlsplit(page.url).query))
