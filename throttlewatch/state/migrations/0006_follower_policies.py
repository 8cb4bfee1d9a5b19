"""Limiters report their policies as events."""

from alembic.operations import Operations


def upgrade(op: Operations) -> None:
    with op.batch_alter_table("override_followers") as table:  # SQLite before 3.35 cannot drop a column.
        table.drop_column("policies")
