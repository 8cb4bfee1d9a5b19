"""What spares a test the migrations and the engine's start: emptying tables is ten times as quick as either."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

_SCHEMA = """SELECT sum(cityHash64(create_table_query)), (SELECT arraySort(groupArray(version)) FROM migrations)
    FROM system.tables WHERE database = currentDatabase()"""
_USED_TABLES = """SELECT DISTINCT table FROM system.parts
    WHERE database = currentDatabase() AND active AND rows > 0 AND table != 'migrations'"""


def schema_of(store):
    """The embedded engine's definitions are read from its files, which is many times as quick."""
    if store.url:
        return store.query(_SCHEMA)
    files = sorted(store.engine_directory.glob(f"metadata/{store.database}/*.sql"))
    return [file.read_bytes() for file in files], store.query("SELECT version FROM migrations ORDER BY version")


def emptied(store, schema):
    """Whether it could be made as good as new."""
    from throttlewatch.analytics.engine.store import StoreError
    from throttlewatch.analytics.writing.maintenance import kill_mutations

    try:
        if schema_of(store) != schema:
            return False
        kill_mutations(store, "1")
        store.command("SYSTEM START MERGES")
        for (table,) in store.query(_USED_TABLES):
            store.command(f"TRUNCATE TABLE {table}")
    except StoreError:
        return False
    return True


def migrated_engine_in(run_directory):
    """The embedded engine's directory, with empty tables. The first caller of a run makes it."""
    data = run_directory / "migrated"
    with FileLock(f"{data}.lock"):
        if not data.exists():
            from throttlewatch.analytics.engine.store import EventStore

            (new := data.with_suffix(".new") / "clickhouse").mkdir(parents=True, exist_ok=True)
            with EventStore(new.parent) as store:
                store.value("SELECT 1")
            for path in [new, *new.rglob("*")]:
                path.chmod(path.stat().st_mode & 0o700)
            new.parent.rename(data)
    return data / "clickhouse"


def start_new_stores_migrated(run_directory):
    """A test that wants to see the migrations run makes the empty directory `clickhouse` first."""
    from throttlewatch.analytics.engine import embedded

    def copy_first(engine):
        if not engine.exists():
            shutil.copytree(migrated_engine_in(run_directory), engine, symlinks=True)
        before_opening(engine)

    before_opening, embedded.remove_rows_files = embedded.remove_rows_files, copy_first


class KeptEngine:
    """Runs from one test to the next."""

    def __init__(self):
        self._data = self._connection = self._schema = None

    @contextmanager
    def store(self, data, run_directory):
        """An engine cannot move, so `data` is a link to the directory that it runs in."""
        import chdb

        from throttlewatch.analytics.engine.store import EventStore

        if not self._connection:
            self._data = Path(tempfile.mkdtemp(prefix="store-", dir=run_directory))
        data.symlink_to(self._data)
        with EventStore(data) as store:
            store.value("SELECT 1")
            self._schema = self._schema or schema_of(store)
            self._disconnect()  # So that the test can close the store, and let another process have it.
            yield store
            store.on_close.close()
            if store._engine._interface and emptied(store, self._schema):
                self._connection = chdb.connect(str(store.engine_directory))
        self._remove(but="clickhouse" if self._connection else None)

    def close(self):
        if self._connection:
            self._disconnect()
            self._remove()

    def _disconnect(self):
        if self._connection:
            self._connection.close()
            self._connection = None

    def _remove(self, but=None):
        for path in self._data.iterdir():
            if path.name != but:
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
