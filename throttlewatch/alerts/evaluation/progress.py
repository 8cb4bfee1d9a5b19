"""Where evaluation stands. It is saved with the alerts and notifications that it led to, or not at all.

It is stored as JSON: a new field needs a default, and a renamed one keeps its stored name.
"""

import msgspec

from throttlewatch.health.faults import Fault
from throttlewatch.health.sources import Source
from throttlewatch.state.database import Transaction
from throttlewatch.state.records import Labels
from throttlewatch.state.tables import checkpoints

_CHECKPOINT = "evaluation"


class RuleProgress(msgspec.Struct):
    evaluated_until_ms: int = msgspec.field(name="evaluated_until")
    added_at_ms: int = msgspec.field(default=0, name="added_at")  # Late rows reopen no time before this.
    backlog: list[tuple[int, int]] = []  # Earlier times that have had rows since they were evaluated.
    pending: list[tuple[Labels, int]] = []


class Progress(msgspec.Struct):
    stored_until_ms: int | None = msgspec.field(default=None, name="stored_until")  # On the store's clock.
    evaluated_at_ms: int | None = msgspec.field(default=None, name="looked_at")
    rules: dict[str, RuleProgress] = {}
    sources: dict[str, Source] = {}
    faults: list[Fault] = []  # Those that are present, and those whose alerts still fire.


def load_progress(db: Transaction) -> Progress:
    return checkpoints.load(db, _CHECKPOINT, Progress) or Progress()


def save_progress(db: Transaction, progress: Progress) -> None:
    checkpoints.save(db, _CHECKPOINT, progress)
