"""Loads a backup's state. A backup cannot know what was ended after it was made."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from throttlewatch.state import transfer
from throttlewatch.state.database import SqliteState, StateDatabase, Transaction
from throttlewatch.state.tables import audit, overrides, silences, tokens
from throttlewatch.times import iso

ENDINGS = ("end-override", "expire", "revoke-token")
"""The audit's actions that end something for good."""


@dataclass
class RestoredState:
    is_whole: bool = False
    """Whether the database had no state of its own, and so took all of the backup's."""
    revived: list[str] = field(default_factory=list)
    """The overrides, silences and tokens that are in force again, in words."""
    still_ended: list[str] = field(default_factory=list)
    """Those that were in force in the backup, and that the audit shows were ended later."""


def load(
    path: Path, state: StateDatabase, now: datetime, endings: Iterable[tuple[str, datetime, str]] = ()
) -> RestoredState:
    """The file is migrated first, so it may be from any earlier release.

    `endings` are the subject, time and actor of further audit entries, such as those that only ClickHouse still has.
    """
    ended = {subject: (at, actor) for subject, at, actor in endings}
    with SqliteState(path) as file:
        with file.writing() as db, state.reading() as present:
            offered, before = _in_force(db, now), _in_force(present, now)
            for entry in audit.of_subjects(present, offered):
                ended |= {entry.subject: (entry.at, entry.actor.signature)} if entry.action in ENDINGS else {}
            for subject in offered.keys() & ended.keys():
                _end(db, subject, *ended[subject])
        is_whole = bool(transfer.copy(file, state))
    with state.reading() as db:
        added = _in_force(db, now).keys() - before.keys()
    revived = [words for subject, words in offered.items() if subject in added]
    return RestoredState(is_whole, revived, [words for subject, words in offered.items() if subject in ended])


def _in_force(db: Transaction, now: datetime) -> dict[str, str]:
    """By id, in words."""

    def pairs(labels: dict[str, str]) -> str:
        return ", ".join(f"{name}={value}" for name, value in labels.items())

    found = {one.id: f"token {one.name} ({one.role})" for one in tokens.everything(db) if one.works(now)}
    for override in overrides.in_force(db, now):
        terms = f"{pairs(override.subject)}, until {iso(override.expires_at)}"
        found[override.id] = f"{override.action} {override.id} of {terms}"
    for silence in silences.in_force(db, now):
        found[silence.id] = f"silence {silence.id} of {pairs(silence.matchers)}, until {iso(silence.expires_at)}"
    return found


def _end(db: Transaction, subject: str, at: datetime, actor: str) -> None:
    if override := overrides.with_id(db, subject):
        overrides.end(db, override, actor, at)
    silences.expire(db, subject, at)
    tokens.update(db, subject, revoked_at=at)
