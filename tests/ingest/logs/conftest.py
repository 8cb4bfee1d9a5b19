import pytest

from tests.support.logs import empty
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.ingest.logs import files, log_import


@pytest.fixture(scope="module")
def module_store(tmp_path_factory):
    with EventStore(tmp_path_factory.mktemp("logs") / "data") as store:
        yield store


@pytest.fixture
def store(module_store):
    """One store for a module, emptied for each test, which is far quicker than a new one."""
    empty(module_store)
    return module_store


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(log_import, "PIECE_RECORDS", 25)
    monkeypatch.setattr(log_import, "CONTEXT_RECORDS", 12)
    monkeypatch.setattr(files, "BLOCK_BYTES", 700)
