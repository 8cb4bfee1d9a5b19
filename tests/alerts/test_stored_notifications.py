"""What waited in the outbox of 0.2.0."""

import sqlite3
from contextlib import closing

import msgspec

from tests.support.alerting import at, responder
from throttlewatch.notify.audit import AuditNotification
from throttlewatch.notify.notification import decode_notification
from throttlewatch.state import migrations
from throttlewatch.state.database import SqliteState
from throttlewatch.state.people_records import AuditEntry
from throttlewatch.state.tables import notifications


def test_an_unsent_audit_entry_is_migrated(tmp_path):
    entry, path = AuditEntry(at(0), responder(), "login", "logged in"), tmp_path / "alerts.sqlite"
    old = {"key": "k", "receiver": "soc", "rule": "the audit", "description": "", "kind": "firing", "alerts": []}
    with SqliteState(path) as state, state._transaction(writes=True) as db:
        migrations.run(db, migrations.MIGRATIONS[:3])
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript("CREATE TABLE schema_version (version); INSERT INTO schema_version VALUES (3)")
        connection.execute(
            "INSERT INTO notices VALUES (1, 'soc', 'the audit', 'firing', 'k', '', ?, 1, 0, 0, 0, 0, NULL, NULL, '')",
            [msgspec.json.encode(old | {"total": 1, "incident": "", "audit": [entry]})],
        )
    with SqliteState(path) as state, state.reading() as db:
        assert decode_notification(notifications.body(db, 1)) == AuditNotification("k", "soc", [entry])
