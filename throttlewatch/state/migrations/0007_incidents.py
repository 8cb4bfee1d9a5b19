"""Each alert names its incident, and each page what people were told of it."""

import sqlalchemy as sa
from alembic.operations import Operations


def upgrade(op: Operations) -> None:
    for table, column in (("alerts", "incident"), ("notices", "cause"), ("notices", "severity")):
        op.add_column(table, sa.Column(column, sa.Text, nullable=False, server_default=""))
    op.add_column("notice_alerts", sa.Column("joined", sa.Boolean, nullable=False, server_default=sa.false()))
    op.create_index("alerts_by_incident", "alerts", ["incident", "rule", "fired_at_ms"])
    op.create_index("notices_by_incident", "notices", ["incident"])
