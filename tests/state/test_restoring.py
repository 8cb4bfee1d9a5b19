"""An old backup must not bring back, in silence, what was ended after it."""

from datetime import UTC, datetime

from tests.support.commands import command
from throttlewatch.analytics.admin.audit_copy import copy_audit
from throttlewatch.state.database import SqliteState
from throttlewatch.state.tables import overrides, silences, tokens


def test_what_was_ended_stays_ended_if_anything_knows_and_is_named_if_not(store, tmp_path):
    def run(*arguments):
        return command(*arguments, "--data", store.data)

    def in_force():
        with state.reading() as db:
            now = datetime.now(UTC)
            found = [one.client for one in overrides.in_force(db, now)]
            found += [one.matchers["client"] for one in silences.in_force(db, now)]
            return sorted(found + [one.name for one in tokens.everything(db) if one.works(now)])

    state, why = SqliteState(store.data / "alerts.sqlite"), ["--for", "1h", "--reason", "a test"]
    state.migrate()
    for fate in ("ended", "kept"):
        run("overrides", "block", "--client", f"{fate}-block", *why)
        run("alerts", "silence", f"client={fate}-silence", *why, "--offline")
        run("tokens", "create", f"{fate}-token", "--role", "viewer")
    run("backup", backup := tmp_path / "old.zip")
    with state.reading() as db:
        block, silence = overrides.everything(db)[-1], silences.everything(db)[-1]
    run("overrides", "end", block.id)
    run("alerts", "expire", silence.id, "--offline")
    run("tokens", "revoke", "ended-token")
    copy_audit(state, store)

    def restore():
        staying, _, returning = run("restore", backup).stderr.partition("in force again")
        return in_force(), *([name for name in ended + kept if name in text] for text in (staying, returning))

    ended, kept = ([f"{fate}-{kind}" for kind in ("block", "silence", "token")] for fate in ("ended", "kept"))
    assert restore() == (kept, ended, [])
    state.path.unlink()
    assert restore() == (kept, ended, kept)
    state.path.unlink()
    store.command("TRUNCATE TABLE audit_entries")
    assert restore() == (ended + kept, [], ended + kept)
