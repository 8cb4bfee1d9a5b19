"""Stores for tests. A process can have only one embedded store open at a time."""

import pytest


@pytest.fixture
def store(tmp_path):
    from throttlewatch.analytics.store import Store

    with Store(tmp_path / "data") as store:
        yield store
