"""Alerts, notices, silences, actions and leases. The rows of 0.1.0, which kept no version, move into them."""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations

from throttlewatch.state.schema import SERIAL

# Each new table, with the old one and what it gives for the new columns, in their order.
_FROM_RELEASE = {
    "checkpoints": ("progress", "'evaluation', body"),
    "alerts": (
        "alerts",
        """id, rule, fired_at, quiet_at, resolved, episode, NULL, acknowledged_at, acknowledged_by, settled, uncopied,
           ''""",
    ),
    "notices": (
        "notices",
        """id, receiver, rule, kind, '', '', body, 1, false, created_at, next_attempt_at, attempts, finished_at,
           CASE WHEN finished_at IS NULL THEN NULL WHEN error = '' THEN 'delivered' ELSE 'failed' END, error""",
    ),
    "notice_alerts": ("told", "alert, notice, false"),
    "silences": ("silences", "rowid, id, matchers, reason, created_by, created_at, expires_at"),
    "actions": ("actions", 'rowid, at, "by", action, subject, detail'),
}


def upgrade(op: Operations) -> None:
    moved = _FROM_RELEASE if sa.inspect(op.get_bind()).has_table("told") else {}
    for old, _ in moved.values():
        op.rename_table(old, f"old_{old}")
    if moved:  # Erasing a client left these behind.
        op.execute("DELETE FROM old_told WHERE notice NOT IN (SELECT id FROM old_notices)")
    _create_tables(op)
    for new, (old, columns) in moved.items():
        op.execute(f"INSERT INTO {new} SELECT {columns} FROM old_{old}")
    for old, _ in reversed(moved.values()):
        op.drop_table(f"old_{old}")
    op.create_index("alerts_by_end", "alerts", ["resolved", "resolves_at_ms"])
    op.create_index("alerts_by_settled", "alerts", ["settled"])
    op.create_index("alerts_by_uncopied_changes", "alerts", ["uncopied_changes"])
    op.create_index("notices_by_end", "notices", ["finished_at_ms"])
    op.create_index("notices_by_start", "notices", ["created_at_ms"])
    op.create_index("notice_alerts_by_notice", "notice_alerts", ["notice"])
    op.create_index("notice_attempts_by_notice", "notice_attempts", ["notice"])


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _create_tables(op: Operations) -> None:
    op.create_table("checkpoints", sa.Column("name", sa.Text, primary_key=True), *_required(sa.LargeBinary, "body"))
    op.create_table(
        "alerts",
        sa.Column("id", sa.Text, primary_key=True),
        *_required(sa.Text, "rule"),
        *_required(sa.BigInteger, "fired_at_ms", "resolves_at_ms"),
        *_required(sa.Boolean, "resolved"),
        *_required(sa.LargeBinary, "episode"),
        sa.Column("rule_definition", sa.Text),
        sa.Column("acknowledged_at_ms", sa.BigInteger),
        *_required(sa.Text, "acknowledged_by"),
        *_required(sa.Boolean, "settled"),
        *_required(sa.Integer, "uncopied_changes"),
        *_required(sa.Text, "not_sent"),
    )
    op.create_table(
        "notices",
        sa.Column("id", SERIAL, primary_key=True),
        *_required(sa.Text, "receiver", "rule", "kind", "idempotency_key", "incident"),
        sa.Column("body", sa.LargeBinary),
        *_required(sa.Integer, "alert_count"),
        *_required(sa.Boolean, "late"),
        *_required(sa.BigInteger, "created_at_ms", "next_attempt_at_ms"),
        *_required(sa.Integer, "attempts"),
        sa.Column("finished_at_ms", sa.BigInteger),
        sa.Column("outcome", sa.Text),
        *_required(sa.Text, "error"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "notice_alerts",
        sa.Column("alert", sa.Text, sa.ForeignKey("alerts.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("notice", sa.BigInteger, sa.ForeignKey("notices.id", ondelete="CASCADE"), primary_key=True),
        *_required(sa.Boolean, "held"),
    )
    op.create_table(
        "notice_attempts",
        sa.Column("id", SERIAL, primary_key=True),
        sa.Column("notice", sa.BigInteger, sa.ForeignKey("notices.id", ondelete="CASCADE"), nullable=False),
        *_required(sa.BigInteger, "at_ms"),
        *_required(sa.Text, "error"),
    )
    op.create_table(
        "silences",
        sa.Column("number", SERIAL, primary_key=True),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        *_required(sa.LargeBinary, "matchers"),
        *_required(sa.Text, "reason", "created_by"),
        *_required(sa.BigInteger, "created_at_ms", "expires_at_ms"),
    )
    op.create_table(
        "leases", sa.Column("name", sa.Text, primary_key=True), *_required(sa.BigInteger, "token", "expires_at_ms")
    )
    op.create_table(
        "actions",
        sa.Column("number", SERIAL, primary_key=True),
        *_required(sa.BigInteger, "at_ms"),
        *_required(sa.Text, "actor", "action", "subject", "detail"),
    )
