"""Transactions, migrations and copies, on SQLite and on PostgreSQL."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests.support.events import NOON
from tests.support.services import free_port
from throttlewatch import ThrottlewatchError
from throttlewatch.state import StateUnavailable, migrations, transfer
from throttlewatch.state.database import PostgresState, SqliteState
from throttlewatch.state.people_records import Actor, AuditEntry
from throttlewatch.state.records import DeliveryAttempt, Episode, Silence, StoredNotification
from throttlewatch.state.schema import all_tables, metadata
from throttlewatch.state.settings import StateSettings
from throttlewatch.state.tables import alerts, audit, checkpoints, notifications, silences


class Count(msgspec.Struct):
    value: int = 0


def episode(number):
    return Episode(
        f"{number:016x}", "rule", (("client", f"c\0{number}"),), "warning", 100, "", 2**41, 2, 3, 101, "many"
    )


def fill(state):
    with state.writing() as db:
        alerts.add(db, map(episode, range(3)), "{}")
        alerts.acknowledge(db, episode(1).id, NOON, "ann")
        added = notifications.add(db, StoredNotification(0, "soc", "rule", "firing", 2**41), b"body", [episode(1).id])
        notifications.add_attempts(db, added, [DeliveryAttempt(NOON, "answered 503")])
        silences.add(db, Silence("a", {"client": "c"}, "why\0", "ann", NOON, NOON))
        audit.add(db, AuditEntry(NOON, Actor("ann", "admin", "sso"), "silence", "silenced", "a", detail="detail"))
        checkpoints.save(db, "count", Count(7))


def contents(state):
    with state.reading() as db:
        return {table.name: db.execute(table.select().order_by(*table.primary_key)).all() for table in all_tables()}


def test_migrations_are_numbered_from_one_without_a_gap():
    assert [int(name[:4]) for name in migrations.MIGRATIONS] == list(range(1, len(migrations.MIGRATIONS) + 1))


def test_the_migrations_give_the_tables_as_they_are_declared(state):
    with state.writing() as db:
        metadata.drop_all(db, all_tables())
        migrations.schema_version.drop(db)
        migrations.run(db, migrations.MIGRATIONS)
        assert compare_metadata(MigrationContext.configure(db), metadata) == []


def test_a_newer_schema_is_refused(state, state_url, tmp_path):
    with state.writing() as db:
        db.execute(migrations.schema_version.update().values(version=9999))
    again = StateSettings(state=state_url).open_state_in(tmp_path / "data")
    with again, pytest.raises(ThrottlewatchError, match="newer release"):
        again.reading()


def test_a_new_or_current_database_loads_no_migration_tool(tmp_path):
    script = """import sys, pathlib, throttlewatch.state.database as database
for _ in range(2): database.SqliteState(pathlib.Path(sys.argv[1])).migrate()
assert not {"alembic", "psycopg"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "state.sqlite"], check=True)
    assert (tmp_path / "state.sqlite").stat().st_mode & 0o777 == 0o600


def test_writers_take_turns_from_the_first_use_on(state, state_url, tmp_path):
    def count(_):
        with StateSettings(state=state_url).open_state_in(tmp_path / "data") as own:
            for _ in range(5):
                with own.writing() as db:
                    checkpoints.save(db, "count", Count((checkpoints.load(db, "count", Count) or Count()).value + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))
    with state.reading() as db:
        assert checkpoints.load(db, "count", Count) == Count(20)


def test_a_failed_transaction_leaves_nothing(state):
    def fail():
        with state.writing() as db:
            checkpoints.save(db, "count", Count(1))
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert not any(contents(state).values())


def test_a_reader_sees_one_moment(state):
    with state.reading() as db:
        assert alerts.everything(db) == []
        fill(state)
        assert silences.everything(db) == []


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(text=st.text("\0\uffff01'%:\\é"))
@example(text="\uffff0\0")
def test_any_text_comes_back_as_it_was(state, text):
    entry = AuditEntry(NOON, Actor(text, None, "sso"), "silence", text, text, labels={text: text}, detail=text)
    with state.writing() as db:
        audit.add(db, entry)
        assert audit.latest(db, 1) == [entry]


@pytest.mark.long
def test_more_alerts_than_a_statement_has_parameters(state):
    many = list(map(episode, range(5001)))
    with state.writing() as db:
        alerts.add(db, many, "{}")
        alerts.add(db, many[:2], "{}")
        notifications.add(db, StoredNotification(0, "soc", "rule", "firing", 1), b"", [one.id for one in many])
        assert len(notifications.latest(db, [f"{number:016x}" for number in range(70_000)])) == len(many)
        alerts.delete(db, (one.id for one in many[1:]))
        assert notifications.latest(db, (one.id for one in many)).keys() == {many[0].id}


def test_a_copy_there_and_back_keeps_every_row_and_the_numbering(state, tmp_path):
    source, back = SqliteState(tmp_path / "source.sqlite"), SqliteState(tmp_path / "back.sqlite")
    fill(source)
    assert transfer.copy(source, state)["alerts"] == 3
    transfer.copy(state, back)
    assert contents(back) == contents(state) == contents(source)
    assert transfer.copy(source, state) is None
    with state.writing() as db:
        notifications.add(db, StoredNotification(0, "soc", "rule", "resolved", 1), b"")
        assert [notification.kind for notification in notifications.pending(db)] == ["firing", "resolved"]


def test_an_absent_server_is_named_without_its_password():
    with pytest.raises(StateUnavailable, match=r"PostgreSQL at 127\.0\.0\.1.*Connection refused") as caught:
        PostgresState(f"postgresql://watch:s3cret@127.0.0.1:{free_port()}/watch").reading()
    assert "s3cret" not in str(caught.value)
    with pytest.raises(ThrottlewatchError, match="not a URL") as caught:
        PostgresState("postgresql://watch:s3cret%zz@127.0.0.1/watch")
    assert "s3cret" not in str(caught.value)


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "state.sqlite").write_text("not a database, and long enough to be read as one" * 10)
    with pytest.raises(StateUnavailable, match=r"state\.sqlite: file is not a database"):
        SqliteState(tmp_path / "state.sqlite").reading()
