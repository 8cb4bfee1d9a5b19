import pytest

from tests.support.browser import chromium
from tests.support.dashboard import dashboard


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def site_settings():
    return {}


@pytest.fixture
def site(store, site_settings):
    with dashboard(store, **site_settings) as site:
        yield site
