"""The transactional database, SQLite or PostgreSQL, and all of its SQL.

    with state.writing() as db:
        silences.add(db, silence)

Each module of `tables/` declares its tables, and functions that take and return typed records. To add one, write that
module and a file `migrations/NNNN_name.py` with `upgrade(op)`. Backups and moves find it by themselves.
"""

from throttlewatch import ThrottlewatchError


class StateUnavailable(ThrottlewatchError):
    """The state database is down, full or damaged. Nothing of the transaction is stored, unless it was committing."""
