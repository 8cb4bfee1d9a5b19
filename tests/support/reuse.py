"""Keeps the embedded engine running between tests, since emptying its tables is quicker than starting it."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

_SCHEMA = """SELECT (SELECT sum(cityHash64(create_table_query)) FROM system.tables WHERE database = 'throttlewatch'),
    (SELECT count() FROM system.mutations), (SELECT count() FROM system.databases)"""
_USED_TABLES = """SELECT DISTINCT table FROM system.parts
    WHERE database = 'throttlewatch' AND active AND rows > 0 AND table != 'migrations'"""


class KeptEngine:
    def __init__(self):
        self._data = self._connection = self._schema = None

    @contextmanager
    def store(self, data, migrated_engine):
        """An engine cannot move, so `data` is a link to the directory that it runs in."""
        from throttlewatch.analytics.engine.store import EventStore

        if not self._connection:
            self._data = Path(tempfile.mkdtemp(prefix="store-", dir=migrated_engine.parents[1]))
            shutil.copytree(migrated_engine, self._data / "clickhouse", symlinks=True)
        data.symlink_to(self._data)
        with EventStore(data) as store:
            store.value("SELECT 1")
            self._schema = self._schema or store.query(_SCHEMA)
            self._disconnect()  # So that the test can close the store, and let another process have it.
            yield store
            store.on_close.close()
            if self._is_owned_here(store) and store.query(_SCHEMA) == self._schema:
                self._keep(store)
        self._remove(but="clickhouse" if self._connection else None)

    def close(self):
        if self._connection:
            self._disconnect()
            self._remove()

    def _is_owned_here(self, store):
        return (self._data / "engine.url").exists() and store._engine._interface

    def _keep(self, store):
        import chdb

        store.command("SYSTEM START MERGES")
        for (table,) in store.query(_USED_TABLES):
            store.command(f"TRUNCATE TABLE {table}")
        self._connection = chdb.connect(str(store.engine_directory))

    def _disconnect(self):
        if self._connection:
            self._connection.close()
            self._connection = None

    def _remove(self, but=None):
        for path in self._data.iterdir():
            if path.name != but:
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
