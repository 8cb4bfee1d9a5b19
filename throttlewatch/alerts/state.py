"""The scheduler's memory, in SQLite: alerts, progress, the outbox, silences, and the record of what people did."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from throttlewatch import ThrottlewatchError
from throttlewatch.alerts.evaluation.episodes import Episode, Labels
from throttlewatch.alerts.evaluation.sources import Source
from throttlewatch.alerts.records import Silence, to_time
from throttlewatch.alerts.settings import DAY_MS

RETENTION = 400 * DAY_MS

_SCHEMA = """
PRAGMA journal_mode = WAL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS progress (only INTEGER PRIMARY KEY CHECK (only = 1), body BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS alerts (
    id TEXT PRIMARY KEY, rule TEXT NOT NULL, fired_at INTEGER NOT NULL, quiet_at INTEGER NOT NULL,
    resolved INTEGER NOT NULL, episode BLOB NOT NULL, acknowledged_at INTEGER, acknowledged_by TEXT NOT NULL DEFAULT '',
    settled INTEGER NOT NULL DEFAULT 0,  -- Resolved, with nothing left to tell anyone.
    uncopied INTEGER NOT NULL DEFAULT 1  -- Changes that ClickHouse has not had.
);
CREATE INDEX IF NOT EXISTS alerts_by_end ON alerts (resolved, quiet_at);
CREATE INDEX IF NOT EXISTS alerts_unsettled ON alerts (settled) WHERE settled = 0;
CREATE INDEX IF NOT EXISTS alerts_uncopied ON alerts (uncopied) WHERE uncopied > 0;
CREATE TABLE IF NOT EXISTS notices (
    id INTEGER PRIMARY KEY AUTOINCREMENT, receiver TEXT NOT NULL, rule TEXT NOT NULL, kind TEXT NOT NULL, body BLOB,
    created_at INTEGER NOT NULL, next_attempt_at INTEGER NOT NULL DEFAULT 0, attempts INTEGER NOT NULL DEFAULT 0,
    finished_at INTEGER, error TEXT NOT NULL DEFAULT ''
);
CREATE INDEX IF NOT EXISTS notices_by_end ON notices (finished_at);
CREATE INDEX IF NOT EXISTS notices_by_start ON notices (created_at);
CREATE TABLE IF NOT EXISTS told (  -- The latest notice about each alert to each receiver.
    alert TEXT NOT NULL REFERENCES alerts ON DELETE CASCADE, receiver TEXT NOT NULL, notice INTEGER NOT NULL,
    PRIMARY KEY (alert, receiver)
);
CREATE TABLE IF NOT EXISTS silences (
    id TEXT PRIMARY KEY, matchers BLOB NOT NULL, reason TEXT NOT NULL, created_by TEXT NOT NULL,
    created_at INTEGER NOT NULL, expires_at INTEGER NOT NULL
);
CREATE TABLE IF NOT EXISTS actions (
    at INTEGER NOT NULL, by TEXT NOT NULL, action TEXT NOT NULL, subject TEXT NOT NULL, detail TEXT NOT NULL
);
COMMIT;
"""

decode_episode = msgspec.json.Decoder(Episode).decode


class RuleProgress(msgspec.Struct):
    evaluated_until: int
    added_at: int = 0  # Late rows reopen no time before this.
    backlog: list[tuple[int, int]] = []  # Earlier times that have had rows since they were evaluated.
    pending: list[tuple[Labels, int]] = []


class Progress(msgspec.Struct):
    """Where evaluation stands. It is saved with the alerts and notices that it led to, or not at all."""

    stored_until: int | None = None  # On the store's clock.
    looked_at: int | None = None
    rules: dict[str, RuleProgress] = {}
    sources: dict[str, Source] = {}


class State:
    """Usable from any thread or process: each transaction has its own connection."""

    def __init__(self, data: Path) -> None:
        self.path = data / "alerts.sqlite"

    def create(self) -> None:
        if not self.path.exists():
            self.path.touch(0o600)
        with self._connection() as db:
            db.executescript(_SCHEMA)

    def exists(self) -> bool:
        if not self.path.exists():
            return False
        with self.reading() as db:
            return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'alerts'").fetchone())

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._connection() as db:
            db.execute("BEGIN")
            yield db

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """All of the block is on disk when it ends, or none of it."""
        with self._connection() as db:
            db.executescript("PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
            db.execute("BEGIN IMMEDIATE")
            yield db
            db.execute("COMMIT")

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=30, isolation_level=None)) as db:
                db.row_factory = sqlite3.Row
                yield db
        except sqlite3.DatabaseError as error:
            raise ThrottlewatchError(f"cannot use the alert state in {self.path}: {error}") from None


def load_progress(db: sqlite3.Connection) -> Progress:
    row = db.execute("SELECT body FROM progress").fetchone()
    return msgspec.json.decode(row["body"], type=Progress) if row else Progress()


def save_progress(db: sqlite3.Connection, progress: Progress) -> None:
    db.execute("REPLACE INTO progress VALUES (1, ?)", [msgspec.json.encode(progress)])


def active_since(db: sqlite3.Connection, since: int, condition: str = "1", *values: Any) -> list[sqlite3.Row]:
    """The rows of the alerts that are firing, or that resolved at `since` or later."""
    return db.execute(
        f"SELECT * FROM alerts WHERE (resolved = 0 OR resolved = 1 AND quiet_at >= ?) AND {condition}", [since, *values]
    ).fetchall()


def save_episodes(db: sqlite3.Connection, changes: Iterable[tuple[Episode | None, Episode]]) -> None:
    """Store `(before, after)` pairs. An alert that was erased meanwhile stays erased."""
    for before, after in changes:
        values = [after.rule, after.fired_at, after.quiet_at, after.resolved, msgspec.json.encode(after), after.id]
        if before is None:
            db.execute(
                "INSERT OR IGNORE INTO alerts (rule, fired_at, quiet_at, resolved, episode, id) VALUES (?,?,?,?,?,?)",
                values,
            )
        elif before != after:
            worth_copying = after.resolved or before.resolved or before.fired_at != after.fired_at
            db.execute(
                """UPDATE alerts SET uncopied = uncopied + ?, settled = settled AND ?,
                   rule = ?, fired_at = ?, quiet_at = ?, resolved = ?, episode = ? WHERE id = ?""",
                [worth_copying, after.resolved, *values],
            )


def load_silences(db: sqlite3.Connection, after: int) -> list[Silence]:
    """The silences that expire after that time, newest first."""
    return [
        Silence(
            row["id"],
            msgspec.json.decode(row["matchers"]),
            row["reason"],
            row["created_by"],
            to_time(row["created_at"]),
            to_time(row["expires_at"]),
        )
        for row in db.execute("SELECT * FROM silences WHERE expires_at > ? ORDER BY rowid DESC", [after])
    ]


def prune(db: sqlite3.Connection, now: int) -> None:
    db.execute("DELETE FROM alerts WHERE resolved = 1 AND quiet_at < ? AND settled AND NOT uncopied", [now - RETENTION])
    db.execute("DELETE FROM notices WHERE finished_at < ? AND id NOT IN (SELECT notice FROM told)", [now - DAY_MS])
    db.execute("DELETE FROM silences WHERE expires_at < ?", [now - RETENTION])
    db.execute("DELETE FROM actions WHERE at < ?", [now - RETENTION])
