"""Moves a data directory's state to PostgreSQL."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from throttlewatch import ThrottlewatchError
from throttlewatch.state import StateUnavailable, transfer
from throttlewatch.state.database import SQLITE_FILE, SqliteState, StateDatabase
from throttlewatch.state.leadership import election
from throttlewatch.state.tables import checkpoints

MOVED_FILE = f"{SQLITE_FILE}.moved"


def move(data: Path, target: StateDatabase) -> Counter[str]:
    """Copy every table in one transaction, and set the file aside. Returns the rows by table."""
    source = SqliteState(data / SQLITE_FILE)
    if not source.path.exists():
        done = f"; {MOVED_FILE} shows that it has been moved" if (data / MOVED_FILE).exists() else ""
        raise ThrottlewatchError(f"there is no {SQLITE_FILE} in {data}{done or ': name its directory with --data'}")
    sole_use = election(source)
    if not sole_use.campaign():
        raise ThrottlewatchError(f"a scheduler is using {source.path}: stop `throttlewatch serve` first")
    try:
        if (rows := transfer.copy(source, target)) is None:
            raise ThrottlewatchError(
                f"{target.place} has alert state already, so {source.path} stays where it is. "
                "Name an empty database, or delete the file if that state is the one to keep"
            )
        source.path.rename(data / MOVED_FILE)
    except OSError as error:
        raise ThrottlewatchError(
            f"the state is copied, but {source.path} cannot be renamed: {error.strerror}"
        ) from None
    finally:
        sole_use.resign()
    return rows


def require_moved(data: Path, state: StateDatabase) -> None:
    """A scheduler that began from zero in PostgreSQL would drop the file's silences, and page again for its alerts."""
    local = SqliteState(data / SQLITE_FILE)
    with suppress(StateUnavailable):
        if state.shared and local.path.exists() and not _has_been_used(state) and _has_been_used(local):
            raise ThrottlewatchError(
                f"{state.place} has no alert state, and {local.path} has: run `throttlewatch move-state`, "
                "or delete that file to start from zero"
            )


def _has_been_used(state: StateDatabase) -> bool:
    with state.reading() as db:
        return checkpoints.exist(db)
