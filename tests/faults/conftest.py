from contextlib import ExitStack

import pytest

from tests.support.deployment import Deployment


@pytest.fixture
def deployment(tmp_path, migrated_engine):
    with ExitStack() as cleanup:
        yield Deployment(tmp_path, migrated_engine, cleanup)
