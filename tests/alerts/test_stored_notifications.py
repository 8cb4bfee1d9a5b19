"""What waited in the outbox of 0.2.0."""

import sqlite3
import tarfile
from contextlib import closing
from datetime import timedelta

import msgspec

from tests.support.alerting import at, responder
from tests.upgrade.release import DATA, SECOND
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


def test_people_get_what_was_queued_and_no_second_page_for_what_was_firing(watch, hook):
    watch.stop()
    with tarfile.open(SECOND.frozen / "stored.tar.xz") as archive:
        (watch.store.data / "alerts.sqlite").write_bytes(archive.extractfile(f"{DATA}/alerts.sqlite").read())
    watch.start(receivers={"soc": {"apprise": hook.url.replace("http", "json")}})
    watch.now = max(alert.fired_at for alert in watch.alert_api.firing()) + timedelta(minutes=6)
    for _ in range(2):
        watch.service.evaluate()
        watch.deliver()
    titles = [call.json["title"] for call in hook.calls if "pipeline" not in call.json["title"]]
    assert titles == ["FIRING (warning) client-throttles: client=unsent"]
    incidents = watch.alert_api.incidents(watch.alert_api.alerts(at(-(10**6)), at(10**7)))
    assert {alert.id for one in incidents for alert in one.alerts} >= {one["id"] for one in SECOND.expected["alerts"]}
