"""An ingest token may name the one service that it is for."""

import sqlalchemy as sa
from alembic.operations import Operations


def upgrade(op: Operations) -> None:
    op.add_column("tokens", sa.Column("service", sa.Text, nullable=False, server_default=""))
