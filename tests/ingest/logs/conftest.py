import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.support.logs import empty
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.ingest.logs import files, log_import


@pytest.fixture(scope="module")
def module_store(request, migrated_engine):
    """These tests make many small inserts, and files and rollups would take half of their time.

    No import reads a rollup for its own sake, so only a module with `WITH_ROLLUPS` keeps them.
    """
    with TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as data:
        shutil.copytree(migrated_engine, Path(data, "clickhouse"), symlinks=True)
        with EventStore(Path(data)) as store:
            for table in [] if hasattr(request.module, "WITH_ROLLUPS") else ["rejections", "snapshots"]:
                rollups = re.findall(r"PROJECTION (\w+)", store.value(f"SHOW CREATE {table}"))
                store.command(f"ALTER TABLE {table} {', '.join(f'DROP PROJECTION {name}' for name in rollups)}")
            yield store


@pytest.fixture
def store(module_store):
    empty(module_store)
    return module_store


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(log_import, "PIECE_RECORDS", 25)
    monkeypatch.setattr(log_import, "CONTEXT_RECORDS", 12)
    monkeypatch.setattr(files, "BLOCK_BYTES", 700)
