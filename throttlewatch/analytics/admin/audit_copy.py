"""Copies the audit to ClickHouse, where admins' SQL reads it."""

from collections.abc import Collection

import msgspec

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.identities import string_literal
from throttlewatch.analytics.writing.maintenance import delete_rows
from throttlewatch.state.database import StateDatabase
from throttlewatch.state.schema import in_batches
from throttlewatch.state.tables import audit

_ENTRIES_AT_ONCE = 1000


def copy_audit(state: StateDatabase, store: EventStore) -> None:
    """Any number of processes may do this at once."""
    while True:
        with state.reading() as db:
            entries = audit.not_yet(db, "copied", _ENTRIES_AT_ONCE)
        if not entries:
            return
        lines = msgspec.json.Encoder().encode_lines([entry.as_row() for entry in entries])
        store.insert("audit_entries", lines, {"date_time_input_format": "best_effort"})
        with state.writing() as db:
            current = {entry.id: entry for entry in audit.with_ids(db, [entry.id for entry in entries])}
            erased_meanwhile = [entry for entry in entries if current.get(entry.id, entry) != entry]
            audit.mark(db, "copied", entries)
        if erased_meanwhile:
            replace_copies(state, store, [entry.id for entry in erased_meanwhile])


def replace_copies(state: StateDatabase, store: EventStore, ids: Collection[str]) -> None:
    """Delete the copies of these entries, whose text has been erased, and leave them to be copied again."""
    for batch in in_batches(ids):
        delete_rows(store, "audit_entries", f"id IN ({', '.join(map(string_literal, batch))})")
    with state.writing() as db:
        audit.mark(db, "copied", audit.with_ids(db, ids), done=False)
