import os
import secrets

import pytest
from hypothesis import settings

from tests.support.services import ROOT, unavailable

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest_plugins = [f"tests.support.{name}" for name in ("browser", "parallel", "postgres", "selection", "stores")]


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path_factory):
    """Keep the developer's settings out of tests, and tests out of the developer's home."""
    for name in list(os.environ):
        if name.startswith("THROTTLEWATCH_") and not name.startswith("THROTTLEWATCH_TEST_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state" / secrets.token_hex(8)))


@pytest.fixture(scope="session")
def access_log():
    """A day of a production site's requests, from the Rootly AI Labs logs data set."""
    path = ROOT.parent / "shared" / "data" / "access.log"
    return path if path.exists() else unavailable(f"needs the Rootly AI Labs Apache access log at {path}")
