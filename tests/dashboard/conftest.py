import pytest

from tests.support.dashboard import dashboard
from throttlewatch.server.people.credentials import login_url
from throttlewatch.server.wiring import listen, serving


@pytest.fixture
def site_settings():
    return {}


@pytest.fixture
def site(store, site_settings):
    with dashboard(store, **site_settings) as site:
        yield site


@pytest.fixture
def opened(site, browser):
    """`with opened(path) as page` shows the `site` in Chromium."""
    with listen("127.0.0.1", browser.port) as listener, serving(site.app, listener):
        yield lambda path, role="admin", **options: browser.visit(
            login_url(browser.url, site.tokens.of(role), path), **options
        )
