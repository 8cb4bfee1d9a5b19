"""Each notification that waits in the outbox says what type it is, and how soon it may be tried again."""

import json

import sqlalchemy as sa
from alembic.operations import Operations

_outbox = sa.table("notices", sa.column("id"), sa.column("late", sa.Boolean), sa.column("body", sa.LargeBinary))


def upgrade(op: Operations) -> None:
    op.add_column("notices", sa.Column("not_before_ms", sa.BigInteger, nullable=False, server_default="0"))
    db = op.get_bind()
    for row in db.execute(_outbox.select().where(_outbox.c.body.is_not(None))).all():
        old = json.loads(row.body)
        if entries := old.pop("audit", None):
            new = {"type": "audit", "key": old["key"], "receiver": old["receiver"], "entries": entries}
        else:
            new = {"type": "alerts", "incident": "", "late": row.late} | old
        db.execute(_outbox.update().where(_outbox.c.id == row.id).values(body=json.dumps(new).encode()))
